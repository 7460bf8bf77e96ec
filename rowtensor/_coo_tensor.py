"""COOTensor: an array of any dimension of which only some elements are listed."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.typing import ArrayLike

from ._bag import embedding_bag
from ._checks import as_ids, as_int, as_values
from ._dtypes import has_kernel, is_inexact
from ._elementwise import common_dtype
from ._entries import Entries
from ._groups import per_row
from ._row_tensor import RowTensor
from ._sparse import MAX_LENGTH, SparseTensor, as_shape, borrowed_values, is_increasing, read_only


class COOTensor(SparseTensor):
    """An array of `shape` that is zero but for `values[i]` added to the element `indices[i]`.

    `indices` has shape (nnz, ndim), in any order and with repeats; it is checked and copied. `values` has
    shape (nnz,) and is borrowed, as by a NumPy view: `copy()` detaches it.

    >>> COOTensor([[0, 1], [1, 0], [0, 1]], [1.0, 5.0, 3.0], (2, 2)).to_dense()
    array([[0., 4.],
           [5., 0.]])
    """

    # Each element has an int64 key that sorts as its coordinates do, so the row kernels serve here too.
    # The key is its flat position, or, where that may not fit, its rank in `_distinct`.
    __slots__ = ("_distinct", "_indices", "_shape")

    _distinct: np.ndarray | None
    _indices: np.ndarray | None
    _shape: tuple[int, ...]

    def __init__(self, indices: ArrayLike, values: ArrayLike, shape: Any) -> None:
        lengths = as_shape(shape, "shape")
        coordinates = _checked_coordinates(indices, lengths)
        self._fill(coordinates, borrowed_values(values, (len(coordinates),)), lengths)

    @classmethod
    def _build(cls, indices: np.ndarray, values: np.ndarray, shape: tuple[int, ...]) -> COOTensor:
        """Make a COOTensor of int64 indices that are known to be valid, and that nobody will change."""
        tensor = object.__new__(cls)
        tensor._fill(indices, values, shape)
        return tensor

    def _fill(self, indices: np.ndarray, values: np.ndarray, shape: tuple[int, ...]) -> None:
        keys, n_keys, self._distinct = _keys(indices, shape)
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
            self._indices = _unravel(keys, self._shape) if self._distinct is None else self._distinct[keys]
        return read_only(self._indices)

    @property
    def nnz(self) -> int:
        """The number of entries, duplicates and listed zeros included."""
        return len(self._entries.indices)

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
        return RowTensor._wrap(Entries(rows, self._shape[0], values, is_coalesced=True))

    def transpose(self, *axes: Any) -> COOTensor:
        """Permute the axes, as `ndarray.transpose` does. By default they are reversed."""
        given = axes[0] if len(axes) == 1 else axes or None
        order = range(self.ndim)[::-1] if given is None else normalize_axis_tuple(given, self.ndim, "axes")
        if len(order) != self.ndim:
            raise ValueError(f"axes must name each of the {self.ndim} axes once, got {given}")
        return self._moved(self.indices[:, list(order)], tuple(self._shape[axis] for axis in order))

    def reshape(self, *shape: Any) -> COOTensor:
        """Give the elements, in C order, a new shape. One length may be -1."""
        size = math.prod(self._shape)
        lengths = _resolve_shape(shape[0] if len(shape) == 1 else shape, size)
        # Python integers hold the flat positions that int64 cannot.
        flat = (
            self._entries.indices
            if self._distinct is None
            else _ravel(self.indices.astype(object), self._shape)
        )
        return self._moved(_unravel(flat, lengths), lengths)

    def sum(self, axis: int | tuple[int, ...] | None = None, *, keepdims: bool = False) -> Any:
        """Sum over `axis`, by default over all. The result is a COOTensor, or a scalar if no axis is left."""
        axes = range(self.ndim) if axis is None else normalize_axis_tuple(axis, self.ndim, "axis")
        terms = self if is_inexact(self.dtype) else self.astype(np.zeros(0, self.dtype).sum().dtype)
        if keepdims:
            indices = terms.indices * np.array([i not in axes for i in range(self.ndim)], np.int64)
            shape = tuple(1 if i in axes else n for i, n in enumerate(self._shape))
        else:
            kept = [i for i in range(self.ndim) if i not in axes]
            indices, shape = terms.indices[:, kept], tuple(self._shape[i] for i in kept)
        total = terms._moved(indices, shape).coalesce()
        return total if shape else total.to_dense()[()]

    def _moved(self, indices: np.ndarray, shape: tuple[int, ...]) -> COOTensor:
        """The same entries at other coordinates. Factors stay unapplied, so nothing is rounded."""
        moved = object.__new__(type(self))
        keys, n_keys, moved._distinct = _keys(indices, shape)
        moved._shape, moved._indices = shape, indices
        moved._entries = self._entries.moved(keys, n_keys, is_coalesced=is_increasing(keys))
        return moved

    def _like(self, entries: Entries) -> COOTensor:
        tensor = object.__new__(type(self))
        tensor._entries, tensor._shape, tensor._distinct = entries, self._shape, self._distinct
        tensor._indices = self._indices if entries.indices is self._entries.indices else None
        return tensor

    def _common_kind(self, other: SparseTensor) -> tuple[SparseTensor, SparseTensor]:
        if not isinstance(other, COOTensor):
            return self.to_row_tensor(), other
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
        rows, columns = matrix._coordinates()
        shape = left[:-1] + right[1:]
        if not has_kernel(dtype):
            terms = per_row(matrix.values, dense.ndim) * dense[columns].astype(dtype)
            return Entries(rows, matrix.shape[0], terms).to_dense().reshape(shape)[()]
        # Each row of the sparse matrix is a weighted bag of rows of the dense one.
        if dense.dtype != dtype:
            used, columns = np.unique(columns, return_inverse=True)
            dense = dense[used].astype(dtype)
        offsets = np.concatenate([[0], np.cumsum(np.bincount(rows, minlength=matrix.shape[0]))])
        return embedding_bag(dense, columns, offsets, weights=matrix.values).reshape(shape)[()]


def _checked_coordinates(indices: ArrayLike, shape: tuple[int, ...]) -> np.ndarray:
    """Return an int64 copy of `indices`, checked against `shape`."""
    coordinates = np.array(as_ids(indices, "indices"), np.int64)
    if coordinates.shape == (0,):
        coordinates = np.empty((0, len(shape)), np.int64)
    if coordinates.ndim != 2 or coordinates.shape[1] != len(shape):
        is_transposed = coordinates.ndim == 2 and len(coordinates) == len(shape)
        raise ValueError(
            f"indices must have shape (nnz, {len(shape)}) for shape {shape}, got {coordinates.shape}"
            + ("; if there is one row for each axis, pass np.transpose(indices)" if is_transposed else "")
        )
    outside = coordinates.view(np.uint64) >= np.array(shape, np.uint64)
    if outside.any():
        entry, axis = np.argwhere(outside)[0]
        raise IndexError(
            f"indices[{entry}, {axis}] is {coordinates[entry, axis]}, outside axis {axis} of shape {shape}"
        )
    return coordinates


def _keys(indices: np.ndarray, shape: tuple[int, ...]) -> tuple[np.ndarray, int, np.ndarray | None]:
    """The key of each entry, the number of possible keys and, if keys are ranks, what they rank."""
    size = math.prod(shape)
    if size <= MAX_LENGTH:
        return _ravel(indices, shape), size, None
    distinct, ranks = np.unique(indices, axis=0, return_inverse=True)
    return ranks.reshape(-1), len(distinct), distinct


def _ravel(indices: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    flat = np.zeros(len(indices), indices.dtype)
    for coordinate, length in zip(indices.T, shape, strict=True):
        flat *= length
        flat += coordinate
    return flat


def _unravel(flat: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    indices = np.empty((len(flat), len(shape)), np.int64)
    for axis in reversed(range(len(shape))):
        quotient = flat // shape[axis]
        indices[:, axis] = flat - quotient * shape[axis]
        flat = quotient
    return indices


def _resolve_shape(shape: Any, size: int) -> tuple[int, ...]:
    """Return `shape` with its -1 replaced, so that it has `size` elements."""
    given = tuple(as_int(n, "shape", minimum=-1) for n in (shape if np.iterable(shape) else (shape,)))
    known = math.prod(n for n in given if n != -1)
    lengths = given
    if given.count(-1) == 1 and known > 0:
        lengths = tuple(size // known if n == -1 else n for n in given)
    if -1 in lengths or math.prod(lengths) != size:
        raise ValueError(f"cannot reshape {size} elements to shape {given}")
    return as_shape(lengths, "shape")
