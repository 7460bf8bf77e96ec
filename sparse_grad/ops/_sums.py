"""sum and mean. Half precision accumulates in float32."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from rowtensor.lowlevel import dtypes
from sparse_grad.autodiff._authoring import cast, implements, is_traced, primitive

from ._support import entries_where, masked, narrow, widen

_FILL_UP_TO = 4096  # elements; below this, filling an array is quicker than making a broadcast view


def spread(g: Any, shape: tuple[int, ...], axis: Any = None, keepdims: bool = False) -> Any:
    """Broadcast the result of a reduction over `axis`, or its gradient, back to the input's `shape`."""
    if axis is not None and not keepdims and shape:
        kept = list(shape)
        for reduced in axis if isinstance(axis, tuple) else (axis,):
            kept[reduced] = 1
        g = g.reshape(kept)
    if is_traced(g) or math.prod(shape) > _FILL_UP_TO:
        return np.broadcast_to(g, shape)
    full = np.empty(shape, g.dtype)
    full[...] = g
    return full


def _widening(method: str) -> Any:
    def forward(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Any:
        result_dtype = a.dtype if dtype is None else np.dtype(dtype)
        if not dtypes.is_half(result_dtype):
            return getattr(a, method)(axis, dtype, keepdims=keepdims)
        return getattr(a, method)(axis, dtypes.accumulator(result_dtype), keepdims=keepdims).astype(
            result_dtype
        )

    return forward


@primitive(_widening("sum"))
def _sum(out: Any, a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Any:
    shape = a.shape
    return lambda g: spread(g, shape, axis, keepdims)


@primitive(_widening("mean"))
def _mean(out: Any, a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Any:
    shape = a.shape
    count = max(a.size // max(out.size, 1), 1)
    # A count above 65504 would be infinite in float16.
    return lambda g: spread(cast(g, dtypes.accumulator(g.dtype)) / count, shape, axis, keepdims)


@implements(np.sum)
def _sum_where(
    a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False, where: Any = True
) -> Any:
    return _sum(a if where is True else masked(a, entries_where(a, where)), axis, dtype, keepdims=keepdims)


@implements(np.mean)
def _mean_where(
    a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False, where: Any = True
) -> Any:
    if where is True:
        return _mean(a, axis, dtype, keepdims=keepdims)
    a, mask = a if dtype is None else a.astype(dtype, copy=False), entries_where(a, where)
    total = _sum(masked(widen(a), mask), axis, keepdims=keepdims)
    return narrow(total / mask.sum(axis, keepdims=keepdims).astype(total.dtype), a.dtype)
