"""Embedding layers for many fields, stored one after another in one table."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from rowtensor.lowlevel import as_ids, as_int
from sparse_grad.autodiff import Parameter
from sparse_grad.ops._embedding import bag, lookup
from sparse_grad.ops._shape import as_operand

from ._embedding import TableLayer, checked_mode, checked_padding, zero_padding_row
from ._init import DEFAULT_INIT, Init, Seed, new_table


class _Collection(TableLayer):
    _fields: np.ndarray  # the first row of each field, then the row count

    def __init__(
        self,
        rows_per_field: Iterable[int],
        dim: int,
        *,
        padding_idx: int | None = None,
        init: Init = DEFAULT_INIT,
        dtype: DTypeLike = np.float32,
        seed: Seed = None,
    ) -> None:
        fields = _first_rows(rows_per_field)
        self.padding_idx = checked_padding(padding_idx)
        self.weight = Parameter(new_table(int(fields[-1]), dim, init, dtype, seed))
        self._split_into(fields)
        for field in range(len(fields) - 1):
            zero_padding_row(self.table(field), self.padding_idx)

    def _split_into(self, fields: np.ndarray) -> None:
        if fields[-1] != len(self.weight):
            raise ValueError(
                f"rows_per_field adds up to {fields[-1]}, but weight has {len(self.weight)} rows"
            )
        self._fields, store = fields, self.weight._store
        store.layout = store.layout._replace(fields=self.rows_per_field)

    @property
    def rows_per_field(self) -> tuple[int, ...]:
        """The number of rows of each field."""
        return tuple(np.diff(self._fields).tolist())

    def table(self, field: int) -> np.ndarray:
        """Return the rows of one field, as a view of ``weight.data``."""
        count = len(self._fields) - 1
        if not 0 <= as_int(field, "field") < count:
            raise IndexError(f"field must be from 0 to {count - 1}, got {field}")
        return self.weight.data[self._fields[field] : self._fields[field + 1]]


def _first_rows(rows_per_field: Iterable[int]) -> np.ndarray:
    if not np.iterable(rows_per_field):
        raise TypeError(f"rows_per_field must be a sequence of row counts, got {rows_per_field!r}")
    counts = [as_int(rows, f"rows_per_field[{i}]", minimum=0) for i, rows in enumerate(rows_per_field)]
    if not counts:
        raise ValueError("rows_per_field must have at least one field, got none")
    return np.array(list(itertools.accumulate(counts, initial=0)), np.int64)


class EmbeddingCollection(_Collection):
    """One embedding for each field, looked up in one kernel call, with one gradient.

    `weight` holds the fields' tables one after another. Ids count from 0 in each field, and each is checked
    against its own. `padding_idx` applies to every field. The other arguments are those of `Embedding`.
    """

    @classmethod
    def from_weight(
        cls, weight: Any, rows_per_field: Iterable[int], *, padding_idx: int | None = None
    ) -> EmbeddingCollection:
        """Return a layer that shares a Parameter, or wraps an array or memory map without a copy."""
        layer = cls._around(weight, padding_idx)
        layer._split_into(_first_rows(rows_per_field))
        return layer

    def forward(self, ids: ArrayLike) -> Any:
        """Return the vectors of `ids` of shape (batch, fields), in shape (batch, fields, dim)."""
        return lookup(self.weight, ids, padding_idx=self.padding_idx, fields=self._fields)


class EmbeddingBagCollection(_Collection):
    """An `EmbeddingCollection` for fields with any number of ids a sample, which are reduced by `mode`."""

    def __init__(
        self,
        rows_per_field: Iterable[int],
        dim: int,
        *,
        mode: str = "sum",
        padding_idx: int | None = None,
        init: Init = DEFAULT_INIT,
        dtype: DTypeLike = np.float32,
        seed: Seed = None,
    ) -> None:
        self.mode = checked_mode(mode)
        super().__init__(rows_per_field, dim, padding_idx=padding_idx, init=init, dtype=dtype, seed=seed)

    @classmethod
    def from_weight(
        cls, weight: Any, rows_per_field: Iterable[int], *, mode: str = "sum", padding_idx: int | None = None
    ) -> EmbeddingBagCollection:
        """Return a layer that shares a Parameter, or wraps an array or memory map without a copy."""
        layer = cls._around(weight, padding_idx)
        layer.mode = checked_mode(mode)
        layer._split_into(_first_rows(rows_per_field))
        return layer

    def forward(self, ids: ArrayLike, offsets: ArrayLike | None = None, weights: Any = None) -> Any:
        """Return one vector for each sample and field, in shape (batch, fields, dim).

        `offsets` delimits batch * fields bags in `ids`, sample by sample. Without it, `ids` and `weights`
        have shape (batch, fields, ids in a bag).
        """
        count = len(self._fields) - 1
        if offsets is None:
            ids = as_ids(ids, "ids")
            if ids.ndim != 3 or ids.shape[1] != count:
                raise ValueError(f"without offsets, ids must have shape (batch, {count}, n), got {ids.shape}")
            bags = (len(ids) * count, ids.shape[2])
            if weights is not None:
                weights = as_operand(weights)
                if weights.shape != ids.shape:
                    raise ValueError(f"weights must have the shape of ids, {ids.shape}, got {weights.shape}")
                weights = weights.reshape(bags)
            ids = ids.reshape(bags)
        out = bag(
            self.weight,
            ids,
            offsets,
            mode=self.mode,
            weights=weights,
            padding_idx=self.padding_idx,
            fields=self._fields,
        )
        return out.reshape(len(out) // count, count, *out.shape[1:])
