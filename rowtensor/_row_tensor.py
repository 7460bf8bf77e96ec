"""RowTensor: a table of which only some rows are listed."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from ._checks import as_values, checked_ids
from ._entries import Entries
from ._sparse import SparseTensor, as_shape, borrowed_values, is_increasing, read_only

if TYPE_CHECKING:
    from ._coo_tensor import COOTensor


class RowTensor(SparseTensor):
    """A table of shape `dense_shape` that is zero but for `values[i]` added to row `indices[i]`.

    `indices` has shape (n,), in any order and with repeats; it is checked and copied. `values` has shape
    (n, *dense_shape[1:]) and is borrowed, as by a NumPy view: `copy()` detaches it.

    >>> RowTensor([2, 0, 2], [1.0, 5.0, 3.0], (4,)).to_dense()
    array([5., 0., 4., 0.])
    """

    __slots__ = ()

    def __init__(self, indices: ArrayLike, values: ArrayLike, dense_shape: Any) -> None:
        shape = as_shape(dense_shape, "dense_shape")
        if not shape:
            raise ValueError("dense_shape must have at least one dimension, got ()")
        rows = checked_ids(indices, shape[0], "indices")
        if rows.ndim != 1:
            raise ValueError(f"indices must be one-dimensional, got shape {rows.shape}")
        source = borrowed_values(values, (len(rows), *shape[1:]))
        self._entries = Entries(rows, shape[0], source, is_coalesced=is_increasing(rows))

    @classmethod
    def _wrap(cls, entries: Entries) -> RowTensor:
        """Make a RowTensor of entries that are known to be valid."""
        tensor = object.__new__(cls)
        tensor._entries = entries
        return tensor

    @classmethod
    def from_dense(cls, a: ArrayLike) -> RowTensor:
        """List the rows of `a` that hold anything but zeros."""
        array = as_values(a, "a")
        if array.ndim == 0:
            raise ValueError("a must have at least one dimension, got shape ()")
        rows = np.flatnonzero(array.any(axis=tuple(range(1, array.ndim))))
        return cls(rows, array[rows], array.shape)

    @classmethod
    def from_scipy(cls, m: Any) -> RowTensor:
        """List the rows in which a SciPy sparse array or matrix stores an entry."""
        from ._coo_tensor import COOTensor

        return COOTensor.from_scipy(m).to_row_tensor()

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the dense equivalent."""
        return self._entries.shape

    @property
    def indices(self) -> np.ndarray:
        """The row of each entry: read-only int64, of shape (n,)."""
        return read_only(self._entries.indices)

    def to_dense(self) -> np.ndarray:
        """Return the whole table as a new array."""
        return self._entries.to_dense()

    def to_row_tensor(self) -> RowTensor:
        """Return this tensor."""
        return self

    def to_coo(self) -> COOTensor:
        """Return a coalesced COOTensor that lists every element of the listed rows, zeros too."""
        from ._coo_tensor import COOTensor

        sums = self._entries.summed()
        values = sums.values()
        positions = np.indices(values.shape, np.int64)
        positions[0] = sums.indices.reshape(-1, *[1] * (self.ndim - 1))
        indices = positions.reshape(self.ndim, math.prod(values.shape)).T
        return COOTensor._build(indices, values.reshape(-1), self.shape)

    def _like(self, entries: Entries) -> RowTensor:
        return self._wrap(entries)

    def _common_kind(self, other: SparseTensor) -> tuple[SparseTensor, SparseTensor]:
        return self, other.to_row_tensor()

    def _coordinates(self) -> tuple[np.ndarray, ...]:
        return (self._entries.indices,)

    @classmethod
    def _concatenate(cls, parts: list[RowTensor], axis: int, shape: tuple[int, ...]) -> RowTensor:
        sums = [part._entries.summed() for part in parts]
        starts = np.cumsum([0, *(part.shape[axis] for part in parts)])
        if axis == 0:
            rows = np.concatenate([part.indices + start for part, start in zip(sums, starts, strict=False)])
            values = np.concatenate([part.values() for part in sums])
        else:
            rows = np.unique(np.concatenate([part.indices for part in sums]))
            values = np.zeros((len(rows), *shape[1:]), parts[0].dtype)
            for part, block in zip(sums, np.split(values, starts[1:-1], axis), strict=True):
                block[np.searchsorted(rows, part.indices)] = part.values()
        return cls._wrap(Entries(rows, shape[0], values, is_coalesced=True))
