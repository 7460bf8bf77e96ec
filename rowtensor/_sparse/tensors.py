"""RowTensor and COOTensor, of which some rows or some elements are listed. Each converts to the other."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.typing import ArrayLike

from .. import _kernels
from .._base.checks import as_values, checked_ids
from .._base.dtypes import cast, common_dtype, has_kernel, is_inexact
from .._base.memory import empty
from .._kernels import gather
from .base import MAX_LENGTH, SparseTensor, as_shape, borrowed_values, is_increasing, read_only
from .coordinates import checked_coordinates, keys_of, ravel, resolve_shape, unravel
from .entries import Entries
from .groups import per_row, sum_groups
from .moments import Moment, with_date
from .operators import SparseOperand
from .sums import RankedSum, is_waiting


class RowTensor(SparseOperand):
    """A table of shape `dense_shape` that is zero but for `values[i]` added to row `indices[i]`.

    `indices` has shape (n,), in any order and with repeats; it is checked and copied. `values` has shape
    (n, *dense_shape[1:]) and is borrowed, as by a NumPy view: `copy()` detaches it.

    >>> RowTensor([2, 0, 2], [1.0, 5.0, 3.0], (4,)).to_dense()
    array([5., 0., 4., 0.])
    """

    __slots__ = ()
    _lists_rows, _sum_priority = True, 1

    def __init__(self, indices: ArrayLike, values: ArrayLike, dense_shape: Any) -> None:
        shape = as_shape(dense_shape, "dense_shape")
        if not shape:
            raise ValueError("dense_shape must have at least one dimension, got ()")
        rows = checked_ids(indices, shape[0], "indices")
        if rows.ndim != 1:
            raise ValueError(f"indices must be one-dimensional, got shape {rows.shape}")
        source = borrowed_values(values, (len(rows), *shape[1:]))
        self._entries = Entries(
            rows, shape[0], source, is_coalesced=is_increasing(rows), moment=Moment.of(shape)
        )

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
        sums = self._entries.summed()
        values = sums.values()
        positions = np.indices(values.shape, np.int64)
        positions[0] = sums.indices.reshape(-1, *[1] * (self.ndim - 1))
        indices = positions.reshape(self.ndim, math.prod(values.shape)).T
        return COOTensor._build(indices, values.reshape(-1), self.shape)

    def _like(self, entries: Entries) -> RowTensor:
        return self._wrap(entries)

    @classmethod
    def _sum_of(cls, terms: list[Any]) -> RowTensor:
        return cls._wrap(Entries.concatenate([term.to_row_tensor()._entries for term in terms]))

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
        return cls._wrap(Entries(rows, shape[0], values, is_coalesced=True, moment=Moment.of(shape)))


class COOTensor(SparseOperand):
    """An array of `shape` that is zero but for `values[i]` added to the element `indices[i]`.

    `indices` has shape (nnz, ndim), in any order and with repeats; it is checked and copied. `values` has
    shape (nnz,) and is borrowed, as by a NumPy view: `copy()` detaches it.

    >>> COOTensor([[0, 1], [1, 0], [0, 1]], [1.0, 5.0, 3.0], (2, 2)).to_dense()
    array([[0., 4.],
           [5., 0.]])
    """

    # Each element has an int64 key that sorts as its coordinates do, so the row kernels serve here too.
    # The key is its flat position, or, where that may not fit, its rank in `_distinct`.
    __slots__ = ("_indices", "_ranked", "_shape")
    _lists_rows, _sum_priority = False, 0

    _ranked: np.ndarray | None
    _indices: np.ndarray | None
    _shape: tuple[int, ...]

    def __init__(self, indices: ArrayLike, values: ArrayLike, shape: Any) -> None:
        lengths = as_shape(shape, "shape")
        coordinates = checked_coordinates(indices, lengths)
        self._fill(coordinates, borrowed_values(values, (len(coordinates),)), lengths)

    @classmethod
    def _build(cls, indices: np.ndarray, values: np.ndarray, shape: tuple[int, ...]) -> COOTensor:
        """Make a COOTensor of int64 indices that are known to be valid, and that nobody will change."""
        tensor = object.__new__(cls)
        tensor._fill(indices, values, shape)
        return tensor

    def _fill(self, indices: np.ndarray, values: np.ndarray, shape: tuple[int, ...]) -> None:
        keys, n_keys, self._ranked = keys_of(indices, shape)
        self._shape, self._indices = shape, indices
        self._entries = Entries(keys, n_keys, values, is_coalesced=is_increasing(keys))

    @classmethod
    def from_dense(cls, a: ArrayLike) -> COOTensor:
        """List the elements of `a` that are not zero."""
        array = as_values(a, "a")
        listed = array != 0
        return cls(np.argwhere(listed), array[listed], array.shape)

    @classmethod
    def from_scipy(cls, m: Any) -> COOTensor:
        """List the entries that a SciPy sparse array or matrix stores."""
        from scipy.sparse import issparse

        if not issparse(m):
            raise TypeError(f"m must be a SciPy sparse array or matrix, got {type(m).__name__}")
        coo = m.tocoo(copy=True)
        return cls(np.stack(coo.coords, axis=1), coo.data, coo.shape)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the dense equivalent."""
        return self._shape

    @property
    def indices(self) -> np.ndarray:
        """The coordinates of each entry: read-only int64, of shape (nnz, ndim)."""
        if self._indices is None:
            keys = self._entries.indices
            self._indices = unravel(keys, self._shape) if self._distinct is None else self._distinct[keys]
        return read_only(self._indices)

    @property
    def nnz(self) -> int:
        """The number of entries, duplicates and listed zeros included."""
        return self._entries.count

    @property
    def nbytes(self) -> int:
        """The bytes that the coordinates, their sort keys and the values take."""
        return self._entries.nbytes + self.nnz * self.ndim * np.dtype(np.int64).itemsize

    @property
    def T(self) -> COOTensor:
        """The tensor with its axes reversed."""
        return self.transpose()

    def to_dense(self) -> np.ndarray:
        """Return the whole array as a new one."""
        if self._distinct is not None:
            raise ValueError(f"shape {self._shape} has too many elements for a dense array")
        return self._entries.to_dense().reshape(self._shape)

    def to_coo(self) -> COOTensor:
        """Return this tensor."""
        return self

    def to_row_tensor(self) -> RowTensor:
        """Return a coalesced RowTensor that lists each row with an entry."""
        if self.ndim == 0:
            raise ValueError("a COOTensor of shape () has no rows")
        summed = self.coalesce()
        first, *others = summed._coordinates()
        starts_row = np.diff(first, prepend=-1) != 0
        rows = first[starts_row]
        values = np.zeros((len(rows), *self._shape[1:]), self.dtype)
        values[(np.cumsum(starts_row) - 1, *others)] = summed.values
        moment = Moment.of(self._shape)
        return RowTensor._wrap(Entries(rows, self._shape[0], values, is_coalesced=True, moment=moment))

    def transpose(self, *axes: Any) -> COOTensor:
        """Permute the axes, as `ndarray.transpose` does. By default they are reversed."""
        given = axes[0] if len(axes) == 1 else axes or None
        order = range(self.ndim)[::-1] if given is None else normalize_axis_tuple(given, self.ndim, "axes")
        if len(order) != self.ndim:
            raise ValueError(f"axes must name each of the {self.ndim} axes once, got {given}")
        shape = tuple(self._shape[axis] for axis in order)
        return self._moved(self.indices[:, list(order)], with_date(shape, self._shape, order))

    def reshape(self, *shape: Any) -> COOTensor:
        """Give the elements, in C order, a new shape. One length may be -1."""
        size = math.prod(self._shape)
        lengths = resolve_shape(shape[0] if len(shape) == 1 else shape, size)
        # Python integers hold the flat positions that int64 cannot.
        flat = (
            self._entries.indices
            if self._distinct is None
            else ravel(self.indices.astype(object), self._shape)
        )
        return self._moved(unravel(flat, lengths), lengths)

    def sum(self, axis: int | tuple[int, ...] | None = None, *, keepdims: bool = False) -> Any:
        """Sum over `axis`, by default over all. The result is a COOTensor, or a scalar if no axis is left."""
        axes = range(self.ndim) if axis is None else normalize_axis_tuple(axis, self.ndim, "axis")
        terms = self if is_inexact(self.dtype) else self.astype(np.zeros(0, self.dtype).sum().dtype)
        if keepdims:
            indices = terms.indices * np.array([i not in axes for i in range(self.ndim)], np.int64)
            shape = tuple(1 if i in axes else n for i, n in enumerate(self._shape))
            shape = with_date(shape, self._shape, [None if i in axes else i for i in range(self.ndim)])
        else:
            kept = [i for i in range(self.ndim) if i not in axes]
            indices = terms.indices[:, kept]
            shape = with_date(tuple(self._shape[i] for i in kept), self._shape, kept)
        moved = terms._moved(indices, shape)
        total = (moved.copy() if moved.is_coalesced else moved).coalesce()
        return total if shape else total.to_dense()[()]

    def _moved(self, indices: np.ndarray, shape: tuple[int, ...]) -> COOTensor:
        """The same entries at other coordinates. Factors stay unapplied, so nothing is rounded."""
        moved = object.__new__(type(self))
        keys, n_keys, moved._ranked = keys_of(indices, shape)
        moved._shape, moved._indices = shape, indices
        moved._entries = self._entries.moved(keys, n_keys, is_coalesced=is_increasing(keys))
        return moved

    def _like(self, entries: Entries) -> COOTensor:
        tensor = object.__new__(type(self))
        tensor._entries, tensor._shape = entries, self._shape
        tensor._ranked = None if isinstance(entries, RankedSum) else self._distinct
        tensor._indices = self._indices if entries.shares_indices(self._entries) else None
        return tensor

    @property
    def _distinct(self) -> np.ndarray | None:
        return self._entries.distinct if isinstance(self._entries, RankedSum) else self._ranked

    def _plus(self, other: COOTensor) -> SparseTensor:
        if math.prod(self._shape) <= MAX_LENGTH:
            return super()._plus(other)
        a, b = (
            x._entries if is_waiting(x._entries) else x._entries.moved(x.indices, 0) for x in (self, other)
        )
        return self._like(RankedSum(a, b))

    @classmethod
    def _sum_of(cls, terms: list[Any]) -> COOTensor:
        indices = np.concatenate([term.indices for term in terms])
        return cls._build(indices, np.concatenate([term.values for term in terms]), terms[0].shape)

    def _common_keys(self, other: COOTensor) -> tuple[SparseTensor, SparseTensor]:
        if self._distinct is other._distinct:
            return self, other
        indices = np.concatenate([self.indices, other.indices])
        joint = self._build(indices, np.zeros(len(indices)), self._shape)
        keys, n_keys = joint._entries.indices, joint._entries.n_rows
        return (
            joint._like(self._entries.moved(keys[: self.nnz], n_keys)),
            joint._like(other._entries.moved(keys[self.nnz :], n_keys)),
        )

    def _coordinates(self) -> tuple[np.ndarray, ...]:
        return tuple(self.indices.T)

    @classmethod
    def _concatenate(cls, parts: list[COOTensor], axis: int, shape: tuple[int, ...]) -> COOTensor:
        parts = [part.coalesce() for part in parts]
        indices = np.concatenate([part.indices for part in parts])
        starts = np.cumsum([0, *(part.shape[axis] for part in parts[:-1])])
        indices[:, axis] += np.repeat(starts, [part.nnz for part in parts])
        return cls._build(indices, np.concatenate([part.values for part in parts]), shape)

    def _matmul(self, dense: np.ndarray, *, reflected: bool) -> np.ndarray:
        left, right = (dense.shape, self._shape) if reflected else (self._shape, dense.shape)
        if not left or len(right) not in (1, 2) or left[-1] != right[0]:
            raise ValueError(f"@ needs shapes (..., k) and (k,) or (k, n), got {left} and {right}")
        if reflected:
            columns_first = dense.reshape(math.prod(left[:-1]), left[-1]).T
            return self.T._matmul(columns_first, reflected=False).T.reshape(left[:-1] + right[1:])[()]

        dtype = common_dtype(self, dense)
        matrix = self.reshape(math.prod(left[:-1]), left[-1]).coalesce().astype(dtype)
        rows, columns = np.ascontiguousarray(matrix.indices.T)
        shape = left[:-1] + right[1:]
        if not has_kernel(dtype):
            terms = per_row(matrix.values, dense.ndim) * dense[columns].astype(dtype)
            return Entries(rows, matrix.shape[0], terms).to_dense().reshape(shape)[()]
        # Each row of the sparse matrix is a weighted bag of rows of the dense one.
        if len(columns) < len(dense) and not (dense.dtype == dtype and _kernels.is_packed(dense)):
            dense, columns = gather(dense, columns), np.arange(len(columns))  # convert only what is read
        starts = np.concatenate([[0], np.cumsum(np.bincount(rows, minlength=matrix.shape[0]))])
        bags = _kernels.Groups(None, starts, columns, matrix.values.astype(np.float64))
        product = empty((matrix.shape[0], *dense.shape[1:]), dtype)
        sum_groups(bags, cast(dense, dtype), product)
        return product.reshape(shape)[()]


def from_entries(entries: Entries, like: SparseTensor | None = None) -> Any:
    """A RowTensor of valid entries, or one of the kind and shape of `like`, whose indexing they have."""
    return RowTensor._wrap(entries) if like is None else like._like(entries)
