"""Adding up `Rows`, at a cost that follows the term that is added and not the total so far."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from rowtensor.lowlevel import rules

from .._backend import Rows, Update, backend_for, runs_ahead

# A total with this many times the entries of a new term is worth summing before it moves to larger buffers.
_MANY_TERMS = 3
_FEW_NUMBERS = 2**16


def merged(rows: Rows, dtype: torch.dtype | None = None) -> Rows:
    """The same gradient with its duplicates summed. On a GPU it has spares."""
    if rows.is_merged and dtype in (None, rows.values.dtype):
        return rows
    return backend_for(rows.values).sum_duplicates([rows], [dtype or rows.values.dtype])[0]


def summed(rows: Rows) -> Rows:
    """`merged`, with one entry for each listed row. On a GPU, the host has to wait for their number."""
    if (rows := merged(rows)).is_summed:
        return rows
    count = 1 + int((rows.indices != rows.indices[0]).sum())
    return Rows(rows.length, rows.indices[:count], rows.values[:count], is_summed=True)


def all_merged(gradients: Sequence[Rows], dtypes: Sequence[torch.dtype] | None = None) -> list[Rows]:
    """`merged` for each, in one call for each device."""
    by_device = defaultdict(list)
    wanted = dict(zip(gradients, dtypes or [rows.values.dtype for rows in gradients], strict=True))
    for rows, dtype in wanted.items():
        if not rows.is_merged or rows.values.dtype is not dtype:
            by_device[rows.values.device].append(rows)
    results: dict[Rows, Rows] = {}
    for listed in by_device.values():
        sums = backend_for(listed[0].values).sum_duplicates(listed, [wanted[rows] for rows in listed])
        results.update(zip(listed, sums, strict=True))
    return [results.get(rows, rows) for rows in gradients]


def all_summed(gradients: Sequence[Rows], dtypes: Sequence[torch.dtype] | None = None) -> list[Rows]:
    return [*map(summed, all_merged(gradients, dtypes))]


def add_into(dense: Tensor, rows: Rows) -> None:
    """`dense += rows`, touching only the listed rows."""
    update = Update(dense, None, {}, rows, rules.ADDITION, "stay", "the dense gradient")
    backend_for(dense).prepare_updates([update])()


def add(total: Rows, term: Rows) -> Rows:
    """The running sum of gradients of one shape and dtype. `total` stays valid, and `term` is copied.

    Entries are appended to buffers that double. Summing the duplicates at a move keeps those within a few
    times the distinct rows, or on a GPU the table's.
    """
    total.record_stream()
    term.record_stream()
    buffers = total.buffers
    if (
        buffers is None
        and _is_short(total)
        and _is_short(term)
        and len(total.indices) <= _MANY_TERMS * len(term.indices)
    ):
        # Most tables are looked up only a few times in a step, and buffers would cost more than these copies.
        indices, values = torch.cat([total.indices, term.indices]), torch.cat([total.values, term.values])
        return Rows(total.length, indices, values, unchecked=total.unchecked or term.unchecked)
    if buffers is None or not buffers.can_append(total, term):
        if _gains_from_merging(total, term):
            total = merged(total)
        buffers = _Buffers(total, term)
        buffers.append(total)
    buffers.append(term)
    return buffers.rows(total.length, total.unchecked or term.unchecked)


def _gains_from_merging(total: Rows, term: Rows) -> bool:
    if runs_ahead(total.values.device):  # Spares fill it up, to the table's length at most.
        return len(total.values) > total.length
    return total.indices.numel() > _MANY_TERMS * term.indices.numel()


def _is_short(rows: Rows) -> bool:
    is_plain = rows.sources is None and rows.weights is None
    return is_plain and (rows.values.numel() <= _FEW_NUMBERS or runs_ahead(rows.values.device))


class _Buffers:
    """The tensors of `Rows`, with space for as much again as two terms take."""

    def __init__(self, first: Rows, second: Rows) -> None:
        indices, values = first.indices, first.values
        n_entries = 2 * (indices.numel() + second.indices.numel())
        shape = 2 * (values.shape[0] + second.values.shape[0]), *values.shape[1:]
        self._n_entries = self._n_values = 0
        self._sources = self._weights = None
        with torch.inference_mode(False):  # so that they can be written to outside it
            self._indices = indices.new_empty(n_entries)
            self._values = backend_for(values).empty(shape, values.dtype, values.device)
            if first.sources is not None or second.sources is not None:
                self._sources = indices.new_empty(n_entries)
            if first.weights is not None or second.weights is not None:
                self._weights = indices.new_empty(n_entries, dtype=torch.float64)

    def can_append(self, total: Rows, term: Rows) -> bool:
        """Whether `term` fits, and no other sum has been continued from `total`."""
        return (
            (total.indices.numel(), total.values.shape[0]) == (self._n_entries, self._n_values)
            and self._n_entries + term.indices.numel() <= self._indices.numel()
            and self._n_values + term.values.shape[0] <= self._values.shape[0]
            and (term.sources is None or self._sources is not None)
            and (term.weights is None or self._weights is not None)
        )

    def append(self, term: Rows) -> None:
        entries = slice(self._n_entries, self._n_entries + term.indices.numel())
        values = slice(self._n_values, self._n_values + term.values.shape[0])
        self._indices[entries], self._values[values] = term.indices, term.values
        if self._sources is not None and term.sources is not None:
            self._sources[entries] = term.sources + values.start
        elif self._sources is not None:
            self._sources[entries] = torch.arange(values.start, values.stop, device=self._sources.device)
        if self._weights is not None:
            self._weights[entries] = 1 if term.weights is None else term.weights
        self._n_entries, self._n_values = entries.stop, values.stop

    def rows(self, length: int, unchecked: str | None) -> Rows:
        entries = slice(self._n_entries)
        return Rows(
            length,
            self._indices[entries],
            self._values[: self._n_values],
            None if self._sources is None else self._sources[entries],
            None if self._weights is None else self._weights[entries],
            unchecked=unchecked,
            buffers=self,
        )
