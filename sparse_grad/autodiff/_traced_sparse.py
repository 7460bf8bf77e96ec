"""The sparse gradient of a nested differentiation: plain indices with traced values."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from rowtensor import COOTensor, RowTensor
from rowtensor.lowlevel import Moment, dtypes

from ._dense import Scatter, assemble, cast, select
from ._operand import is_traced, plain, resolve
from ._registry import WITH_SPARSE, call, name_of

_KEEP_ZERO = {np.absolute, np.square, np.sqrt, np.expm1, np.log1p, np.sin, np.tan, np.sinh, np.tanh}
_KEEP_ZERO |= {np.arcsin, np.arctan, np.arcsinh, np.arctanh}


def make_sparse(indices: np.ndarray, values: Any, shape: tuple[int, ...]) -> Any:
    """Return a RowTensor for `indices` of one axis or a COOTensor for two, or their traced equivalent."""
    values = resolve(values)
    if is_traced(values):
        return TracedSparse(indices, values, shape)
    return (RowTensor if indices.ndim == 1 else COOTensor)(indices, values, shape)


def key_of(sparse: Any) -> Any:
    """Return the index that picks the listed entries of `sparse` from a dense array."""
    indices = sparse.indices
    return indices if indices.ndim == 1 else tuple(indices.T)


class TracedSparse(NDArrayOperatorsMixin):
    """A RowTensor (`indices` has one axis) or a COOTensor (two) whose `values` are being differentiated."""

    __slots__ = ("indices", "is_coalesced", "shape", "values")
    _sum_priority = 2

    def __init__(
        self, indices: np.ndarray, values: Any, shape: tuple[int, ...], is_coalesced: bool = False
    ) -> None:
        self.indices = indices
        self.values = values
        self.shape = shape
        self.is_coalesced = is_coalesced

    @property
    def dense_shape(self) -> tuple[int, ...]:
        """The shape of the dense equivalent."""
        return self.shape

    @property
    def ndim(self) -> int:
        """The number of axes of the dense equivalent."""
        return len(self.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        """The dtype of the values."""
        return self.values.dtype

    def to_dense(self) -> Any:
        """Return the dense equivalent."""
        return assemble([Scatter(key_of(self), self.values, not self.is_coalesced)], self.shape, self.dtype)

    def to_row_tensor(self) -> TracedSparse:
        """Return the same value with whole rows listed."""
        if self.indices.ndim == 1:
            return self
        count = len(self.indices)
        key = (np.arange(count), *self.indices.T[1:])
        rows = assemble([Scatter(key, self.values)], (count, *self.shape[1:]), self.dtype)
        return TracedSparse(self.indices[:, 0], rows, self.shape)

    def coalesce(self) -> TracedSparse:
        """Return the same value with sorted, unique indices."""
        if self.is_coalesced:
            return self
        indices, groups = np.unique(self.indices, axis=0, return_inverse=True)
        piece = Scatter(groups.reshape(-1), self.values, may_repeat=True)
        values = assemble([piece], (len(indices), *self.values.shape[1:]), self.dtype)
        return TracedSparse(indices, values, self.shape, is_coalesced=True)

    def astype(self, dtype: Any) -> Any:
        """Cast the values. A narrowing cast sums duplicates first."""
        dtype = dtypes.as_dtype(dtype)
        source = self if np.can_cast(self.dtype, dtype) else self.coalesce()
        return source._with_values(cast(source.values, dtype))

    def copy(self) -> TracedSparse:
        """Return a copy."""
        return self._with_values(self.values.copy())

    def sum(self) -> Any:
        """Return the sum of all elements."""
        return self.values.sum()

    def _with_values(self, values: Any) -> TracedSparse:
        return TracedSparse(self.indices, values, self.shape, self.is_coalesced)

    @classmethod
    def _sum_of(cls, terms: list[Any]) -> Any:
        """Return the sum of sparse values, some of them traced. They have one shape, or one keyed table."""
        parts, shape = list(map(lift, terms)), terms[0].shape
        if any(part.indices.ndim == 1 for part in parts):
            parts = [part.to_row_tensor() for part in parts]
            if moment := Moment.of_sum([part.shape for part in parts]):
                parts, shape = [part._without_lost_rows() for part in parts], moment.shape(shape[1:])
        indices = np.concatenate([part.indices for part in parts])
        return make_sparse(indices, np.concatenate([part.values for part in parts]), shape)

    def _without_lost_rows(self) -> TracedSparse:
        if (moment := Moment.of(self.shape)) is None or (lost := moment.lost(self.indices)) is None:
            return self
        kept = np.flatnonzero(~lost)
        return TracedSparse(self.indices[kept], select(self.values, kept, False), self.shape)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        if method != "__call__":
            raise _needs_dense(f"{name_of(ufunc)}.{method}")
        return sparse_ufunc(ufunc, inputs, kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function is np.sum and len(args) == 1 and not kwargs:
            return self.sum()
        if function is np.shape or function is np.ndim:
            return getattr(self, function.__name__)
        raise _needs_dense(name_of(function))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        raise _needs_dense("Conversion to an array")

    # Sparse values are immutable, so these rebind.
    __iadd__, __isub__ = NDArrayOperatorsMixin.__add__, NDArrayOperatorsMixin.__sub__
    __imul__, __itruediv__ = NDArrayOperatorsMixin.__mul__, NDArrayOperatorsMixin.__truediv__

    def __repr__(self) -> str:
        return f"TracedSparse(shape={self.shape}, dtype={self.dtype}, entries={len(self.indices)})"


# A set, because isinstance is slow on classes with an abstract base.
SPARSE_TYPES = frozenset({RowTensor, COOTensor, TracedSparse})


def is_sparse(x: Any) -> bool:
    """Tell whether `x` is a RowTensor, a COOTensor or the traced form of either."""
    return type(x) in SPARSE_TYPES


def lift(sparse: Any) -> TracedSparse:
    """Return any sparse value as a TracedSparse, so that it can be combined with traced values."""
    if isinstance(sparse, TracedSparse):
        return sparse
    return TracedSparse(sparse.indices, sparse.values, sparse.shape, sparse.is_coalesced)


def values_at(x: Any, listed: Any) -> Any:
    """Return what `x`, dense or sparse, has at each entry of the sparse `listed`. Nothing is made dense."""
    if not is_sparse(x):
        return select(x, key_of(listed))
    x, wanted, within_row = lift(x), listed.indices, ()
    if wanted.ndim == 1:
        x = x.to_row_tensor()
    elif x.indices.ndim == 1:
        wanted, within_row = wanted[:, 0], tuple(wanted.T[1:])
    places, labels = np.unique(np.concatenate([x.indices, wanted]), axis=0, return_inverse=True)
    own_labels, wanted_labels = np.split(labels.reshape(-1), [len(x.indices)])
    sums = assemble([Scatter(own_labels, x.values, True)], (len(places), *x.values.shape[1:]), x.dtype)
    return select(sums, (wanted_labels, *within_row))


def sparse_ufunc(ufunc: np.ufunc, inputs: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Apply `ufunc` to sparse and dense operands, of which at least one is traced."""
    if kwargs:
        raise TypeError(f"{name_of(ufunc)} does not support {', '.join(kwargs)} with traced sparse values")
    if ufunc.nin == 1:
        x = lift(inputs[0])
        if ufunc not in (np.negative, np.conjugate):
            if ufunc not in _KEEP_ZERO:
                raise _needs_dense(name_of(ufunc))
            x = x.coalesce()
        return x._with_values(ufunc(x.values))
    a, b = inputs[:2]
    if ufunc is np.matmul:
        return call(operator.matmul, inputs, {})
    if is_sparse(a) and is_sparse(b) and a.shape != b.shape and not _adds_as_it_grows(ufunc, a, b):
        raise ValueError(f"sparse operands must have one shape, got {a.shape} and {b.shape}")
    if ufunc is np.add or ufunc is np.subtract:
        return _add(ufunc, a, b)
    if ufunc is np.multiply and not is_sparse(a):
        a, b = b, a
    if ufunc is np.multiply and is_sparse(b):
        return np.square(a) if a is b else lift(a)._with_values(a.values * values_at(b, a))
    if is_sparse(a) and not is_sparse(b):
        is_number = np.ndim(plain(b)) == 0
        if ufunc is np.multiply or ufunc is np.divide:
            factor = b if is_number else np.broadcast_to(b, a.shape)[key_of(a)]
            return lift(a)._with_values(ufunc(a.values, factor))
        if ufunc is np.power and is_number and b > 0:
            a = lift(a).coalesce()
            return a._with_values(a.values**b)
    raise _needs_dense(name_of(ufunc))


def _adds_as_it_grows(ufunc: np.ufunc, a: Any, b: Any) -> bool:
    """Tell whether this is a sum or a difference of rows of a keyed table, which may have grown."""
    are_rows = a.indices.ndim == b.indices.ndim == 1 and a.shape[1:] == b.shape[1:]
    return ufunc in (np.add, np.subtract) and are_rows and Moment.of_sum([a.shape, b.shape]) is not None


def _add(ufunc: np.ufunc, a: Any, b: Any) -> Any:
    if is_sparse(a) and is_sparse(b):
        return TracedSparse._sum_of([a, b if ufunc is np.add else -b])
    sparse, dense = (a, b) if is_sparse(a) else (b, a)
    if np.ndim(plain(dense)) or not sparse.ndim:
        return ufunc(*(x.to_dense() if x is sparse else x for x in (a, b)))
    # Zero is allowed because the built-in sum() starts from it.
    if is_traced(dense) or dense != 0:
        raise TypeError(
            f"adding the number {plain(dense)} to a sparse value makes it dense; call to_dense() first"
        )
    return -b if ufunc is np.subtract and sparse is b else sparse


def _needs_dense(what: str) -> TypeError:
    return TypeError(f"{what} does not take a traced sparse value. Use .coalesce().values or .to_dense()")


WITH_SPARSE.update(ufunc=sparse_ufunc, make=make_sparse)
