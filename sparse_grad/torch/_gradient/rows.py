"""Adding up `Rows`, at a cost that follows the term that is added and not the total so far."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from rowtensor.lowlevel import rules

from .._backend import Rows, Update, backend_for

# A total with this many times the entries of a new term is worth summing before it moves to larger buffers.
_MANY_TERMS = 3


def summed(rows: Rows, dtype: torch.dtype | None = None) -> Rows:
    """The same gradient with one entry for each listed row."""
    if rows.is_summed and dtype in (None, rows.values.dtype):
        return rows
    return backend_for(rows.values).sum_duplicates([rows], [dtype or rows.values.dtype])[0]


def all_summed(gradients: Sequence[Rows]) -> list[Rows]:
    """`summed` for each, in one call for each device."""
    by_device = defaultdict(list)
    results: dict[Rows, Rows] = {}
    for rows in gradients:
        by_device[rows.values.device].append(rows)
    for listed in by_device.values():
        sums = backend_for(listed[0].values).sum_duplicates(listed, [rows.values.dtype for rows in listed])
        results.update(zip(listed, sums, strict=True))
    return [results[rows] for rows in gradients]


def add_into(dense: Tensor, rows: Rows) -> None:
    """`dense += rows`, touching only the listed rows."""
    update = Update(dense, None, {}, rows, rules.ADDITION, "stay", "the dense gradient")
    backend_for(dense).prepare_updates([update])()


def add(total: Rows, term: Rows) -> Rows:
    """The running sum of gradients of one shape and dtype. `total` stays valid, and `term` is copied.

    Entries are appended to buffers that double. Summing the duplicates at a move keeps those within a few
    times the distinct rows.
    """
    buffers = total.buffers
    if buffers is None or not buffers.can_append(total, term):
        if len(total.indices) > _MANY_TERMS * len(term.indices):
            total = summed(total)
        buffers = _Buffers(total, term)
        buffers.append(total)
    buffers.append(term)
    return buffers.rows(total.length, total.unchecked or term.unchecked)


class _Buffers:
    """The tensors of `Rows`, with space for as much again as two terms take."""

    def __init__(self, first: Rows, second: Rows) -> None:
        entries = 2 * (len(first.indices) + len(second.indices))
        value_rows = 2 * (len(first.values) + len(second.values))
        self._n_entries = self._n_values = 0
        self._sources = self._weights = None
        with torch.inference_mode(False):  # so that they can be written to outside it
            self._indices = first.indices.new_empty(entries)
            self._values = first.values.new_empty((value_rows, *first.values.shape[1:]))
            if first.sources is not None or second.sources is not None:
                self._sources = first.indices.new_empty(entries)
            if first.weights is not None or second.weights is not None:
                self._weights = first.indices.new_empty(entries, dtype=torch.float64)

    def can_append(self, total: Rows, term: Rows) -> bool:
        """Whether `term` fits, and no other sum has been continued from `total`."""
        return (
            (len(total.indices), len(total.values)) == (self._n_entries, self._n_values)
            and self._n_entries + len(term.indices) <= len(self._indices)
            and self._n_values + len(term.values) <= len(self._values)
            and (term.sources is None or self._sources is not None)
            and (term.weights is None or self._weights is not None)
        )

    def append(self, term: Rows) -> None:
        entries = slice(self._n_entries, self._n_entries + len(term.indices))
        values = slice(self._n_values, self._n_values + len(term.values))
        self._indices[entries], self._values[values] = term.indices, term.values
        if self._sources is not None:
            sources = term.sources
            if sources is None:
                sources = torch.arange(len(term.values), device=term.values.device)
            self._sources[entries] = sources + values.start
        if self._weights is not None:
            self._weights[entries] = 1 if term.weights is None else term.weights
        self._n_entries, self._n_values = entries.stop, values.stop

    def rows(self, length: int, unchecked: str | None) -> Rows:
        indices, sources, weights = (
            column if column is None else column[: self._n_entries]
            for column in (self._indices, self._sources, self._weights)
        )
        assert indices is not None
        values = self._values[: self._n_values]
        return Rows(length, indices, values, sources, weights, unchecked=unchecked, buffers=self)
