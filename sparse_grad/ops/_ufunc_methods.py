"""The methods of ufuncs, as in ``np.add.reduce``. Each takes its ufunc as the first argument."""

from __future__ import annotations

from typing import Any

import numpy as np

from rowtensor.lowlevel import as_ids
from sparse_grad.autodiff._authoring import implements, select

from ._activations import logcumsumexp, logsumexp
from ._segments import segment_max, segment_min, segment_prod, segment_sum
from ._shape import as_operand
from ._support import entries_where


def _logsumexp(a: Any, axis: Any, keepdims: bool, where: Any) -> Any:
    return logsumexp(a if where is True else np.where(entries_where(a, where), a, -np.inf), axis, keepdims)


# For each ufunc, the function that does what the method does.
_REDUCE = {
    np.add: np.sum,
    np.multiply: np.prod,
    np.maximum: np.max,
    np.minimum: np.min,
    np.logaddexp: _logsumexp,
}
_ACCUMULATE = {np.add: np.cumsum, np.multiply: np.cumprod, np.logaddexp: logcumsumexp}
_REDUCEAT = {np.add: segment_sum, np.multiply: segment_prod, np.maximum: segment_max, np.minimum: segment_min}


def _equivalent(table: dict[Any, Any], ufunc: np.ufunc, method: str) -> Any:
    if ufunc not in table:
        names = ", ".join(known.__name__ for known in table)
        raise TypeError(f"{ufunc.__name__}.{method} has no gradient rule. {method} has one for {names}")
    return table[ufunc]


def _in_dtype(a: Any, dtype: Any) -> Any:
    return a if dtype is None else a.astype(dtype, copy=False)


@implements(np.ufunc.outer)
def _outer(ufunc: np.ufunc, a: Any, b: Any) -> Any:
    a, b = as_operand(a), as_operand(b)
    return ufunc(a.reshape(a.shape + (1,) * b.ndim), b)


@implements(np.ufunc.reduce)
def _reduce(
    ufunc: np.ufunc,
    array: Any,
    *,
    axis: Any = 0,
    dtype: Any = None,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> Any:
    reduce, array = _equivalent(_REDUCE, ufunc, "reduce"), _in_dtype(array, dtype)
    if ufunc.identity is None:
        return reduce(array, axis, keepdims=keepdims, initial=initial, where=where)
    result = reduce(array, axis, keepdims=keepdims, where=where)
    return result if initial is None else ufunc(result, as_operand(initial).astype(result.dtype))


@implements(np.ufunc.accumulate)
def _accumulate(ufunc: np.ufunc, array: Any, *, axis: int = 0, dtype: Any = None) -> Any:
    return _equivalent(_ACCUMULATE, ufunc, "accumulate")(_in_dtype(array, dtype), axis)


@implements(np.ufunc.reduceat)
def _reduceat(ufunc: np.ufunc, array: Any, indices: Any, *, axis: int = 0, dtype: Any = None) -> Any:
    reduce, rows = _equivalent(_REDUCEAT, ufunc, "reduceat"), np.moveaxis(_in_dtype(array, dtype), axis, 0)
    starts = as_ids(indices, "indices").astype(np.intp)
    if starts.ndim != 1:
        raise ValueError(f"indices must be a vector, got shape {starts.shape}")
    for index in starts[(starts < 0) | (starts >= len(rows))]:
        raise IndexError(f"indices holds {index}, which is outside an axis of length {len(rows)}")
    # A start that the next one does not exceed stands for its row alone, so runs may overlap.
    lengths = np.maximum(np.diff(starts, append=len(rows)), 1)
    runs = np.repeat(np.arange(len(starts)), lengths)
    members = np.arange(len(runs)) + (starts + lengths - lengths.cumsum())[runs]
    return np.moveaxis(reduce(select(rows, (members,)), runs, len(starts)), 0, axis)
