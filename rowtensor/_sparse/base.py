"""What RowTensor and COOTensor share: their entries, attributes and casts."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any, ClassVar, TypeVar

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from .._base.checks import as_int, as_values
from .._base.dtypes import accumulator, as_dtype, cast, is_floating, is_half
from .entries import Entries
from .moments import DatedShape
from .sums import add

Sparse = TypeVar("Sparse", bound="SparseTensor")

MAX_LENGTH = np.iinfo(np.int64).max


class SparseTensor(ABC):
    """The base of RowTensor and COOTensor: a list of entries that stands for a dense array.

    Entries with the same index add up, and whatever is not listed is zero.
    """

    __slots__ = ("__weakref__", "_entries")

    _entries: Entries
    _lists_rows: ClassVar[bool]
    _sum_priority: ClassVar[int]

    def __new__(cls, indices: Any = None, values: Any = None, *args: Any, **kwargs: Any) -> Any:
        # A stand-in for an array, such as a traced value, makes a sparse value that keeps what it carries.
        if hasattr(values, "_as_sparse"):
            return values._as_sparse(lambda array: cls(indices, array, *args, **kwargs))
        return object.__new__(cls)

    @property
    @abstractmethod
    def shape(self) -> tuple[int, ...]:
        """The shape of the dense equivalent."""

    @property
    @abstractmethod
    def indices(self) -> np.ndarray:
        """Where each entry lies, as a read-only int64 array."""

    @property
    def values(self) -> np.ndarray:
        """The value of each entry. Values held in factored form are expanded, and then read-only."""
        return self._entries.values().view()

    @property
    def dense_shape(self) -> tuple[int, ...]:
        """Another name for `shape`."""
        return self.shape

    @property
    def ndim(self) -> int:
        """The number of dimensions of the dense equivalent."""
        return len(self.shape)

    @property
    def dtype(self) -> np.dtype:
        """The type of the values."""
        return self._entries.dtype

    @property
    def nbytes(self) -> int:
        """The bytes that indices and values take as they are stored."""
        return self._entries.nbytes

    @property
    def is_coalesced(self) -> bool:
        """Whether the indices are known to be sorted and unique."""
        return self._entries.is_coalesced

    def coalesce(self: Sparse) -> Sparse:
        """Sort the indices and sum duplicates. An entry that sums to zero stays listed."""
        return self._like(self._entries.summed())

    def copy(self: Sparse) -> Sparse:
        """Return an equal tensor that shares no values with this one, or with what it borrowed."""
        return self._like(self._entries.copy())

    def astype(self: Sparse, dtype: DTypeLike, *, copy: bool = False) -> Sparse:
        """Cast the values. Duplicates are summed first, unless a float type is only widened.

        The result may share its values with this tensor, unless `copy` is true.
        """
        if dtype is self.dtype and not copy:
            return self
        target = as_values(np.empty(0, as_dtype(dtype)), "dtype").dtype.newbyteorder("=")
        entries = self._entries
        if target == self.dtype:
            result = self
        elif is_floating(self.dtype) and is_floating(target) and target.itemsize > self.dtype.itemsize:
            result = self._like(entries.widened(target))
        else:
            sums = entries.summed(accumulator(self.dtype))
            result = self._with_values(sums, cast(sums.values(), target))
        return result.copy() if copy else result

    @abstractmethod
    def to_dense(self) -> np.ndarray:
        """Return the dense equivalent as a new array."""

    @abstractmethod
    def to_coo(self) -> SparseTensor:
        """Return the same value as a COOTensor."""

    @abstractmethod
    def to_row_tensor(self) -> SparseTensor:
        """Return the same value as a RowTensor."""

    def to_scipy(self) -> Any:
        """Return a new `scipy.sparse.coo_array` in canonical format. Half precision becomes float32.

        More than two dimensions need SciPy 1.15.
        """
        from scipy.sparse import coo_array

        if self.ndim == 0:
            raise ValueError("SciPy has no sparse array of shape ()")
        widened = self.astype(np.float32) if is_half(self.dtype) else self
        coo = widened.coalesce().to_coo()
        # SciPy keeps the index type that it is given, and its solvers take only int32.
        index_type = np.int32 if max(self.shape) <= np.iinfo(np.int32).max else np.int64
        coordinates = tuple(axis.astype(index_type) for axis in coo.indices.T)
        array = coo_array((coo.values.copy(), coordinates), shape=self.shape)
        array.has_canonical_format = True
        return array

    @abstractmethod
    def _like(self: Sparse, entries: Entries) -> Sparse:
        """A tensor of this kind and shape, from entries that are indexed as this one's are."""

    def _common_keys(self, other: Any) -> tuple[SparseTensor, SparseTensor]:
        """This tensor and another of its kind and shape, with entries that are indexed in the same way."""
        return self, other

    def _plus(self, other: Any) -> SparseTensor:
        """The sum with a tensor of this kind, shape and dtype. Neither is empty."""
        return self._like(add(self._entries, other._entries))

    @classmethod
    @abstractmethod
    def _sum_of(cls, terms: list[Any]) -> SparseTensor:
        """The total of a RunningSum, whose terms have one dtype and no higher `_sum_priority` than ours."""

    @abstractmethod
    def _coordinates(self) -> tuple[np.ndarray, ...]:
        """One index array for each of the leading axes that an entry names."""

    @classmethod
    @abstractmethod
    def _concatenate(cls, parts: list[Any], axis: int, shape: tuple[int, ...]) -> SparseTensor:
        """Join checked tensors of one dtype into one of `shape`."""

    def _with_values(self: Sparse, sums: Entries, values: np.ndarray) -> Sparse:
        """A tensor that has `values` at the indices of the coalesced `sums`."""
        return self._like(sums.with_row_values(values))

    def _matmul(self, dense: np.ndarray, *, reflected: bool) -> np.ndarray:
        raise TypeError(f"@ is not defined for a {type(self).__name__}; call to_coo() or to_dense() first")

    def __reduce__(self) -> tuple:
        # Expanding factored entries one by one to half precision could overflow where their sum does not.
        tensor = self.coalesce() if is_half(self.dtype) and not self._entries.is_plain else self
        return type(self), (tensor.indices, tensor.values, self.shape)

    def __repr__(self) -> str:
        name = type(self).__name__
        fields = [
            label + np.array2string(array, separator=", ", threshold=60, prefix=f"{name}({label}")
            for label, array in (("indices=", self.indices), ("values=", self.values))
        ]
        fields.append(f"shape={self.shape}, dtype={self.dtype}")
        return name + "(" + (",\n " + " " * len(name)).join(fields) + ")"


def to_dense(x: Any) -> np.ndarray:
    """Return the dense equivalent of a sparse value, SciPy's too. An array comes back as it is."""
    if hasattr(x, "to_dense"):
        return x.to_dense()
    if hasattr(x, "toarray"):
        return x.toarray()
    # A stand-in for an array, such as a traced value, must not lose what it carries.
    if hasattr(x, "__array_function__") and not isinstance(x, np.ndarray):
        return x
    return as_values(x, "x")


def as_shape(shape: Any, name: str) -> tuple[int, ...]:
    """Return `shape` as a tuple of lengths that each fit in int64."""
    if type(shape) is DatedShape and shape.moment:
        return shape
    given = shape if np.iterable(shape) else (shape,)
    lengths = tuple(as_int(n, name, minimum=0) for n in given)
    if any(n > MAX_LENGTH for n in lengths):
        raise ValueError(f"each length in {name} must be below 2**63, got {lengths}")
    return lengths


def borrowed_values(values: ArrayLike, shape: tuple[int, ...]) -> np.ndarray:
    """Return a view of a constructor's `values`, which must have `shape`."""
    array = as_values(values, "values")
    if array.shape != shape and not (array.shape == (0,) and shape[0] == 0):
        raise ValueError(f"values must have shape {shape}, one entry for each index, got {array.shape}")
    # A view of our own keeps its shape even if the caller assigns to `values.shape`.
    return array.astype(array.dtype.newbyteorder("="), copy=False).reshape(shape).view()


def read_only(array: np.ndarray) -> np.ndarray:
    """A view that cannot be made writable again, since the kernels trust checked indices."""
    return np.asarray(array.data.toreadonly())


def is_increasing(keys: np.ndarray) -> bool:
    """Whether `keys` are sorted and unique."""
    return bool((keys[1:] > keys[:-1]).all())
