"""Products, extremes and statistics over axes. Half precision accumulates in float32."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from sparse_grad.autodiff._authoring import cast, conj, implements, plain, primitive, rule_for

from ._cumulative import shifted_in_one
from ._shape import as_operand
from ._sums import spread
from ._support import divide_or_zero, masked, narrow, widen


def _axes(axis: Any, ndim: int) -> tuple[int, ...]:
    return tuple(range(ndim)) if axis is None or ndim == 0 else normalize_axis_tuple(axis, ndim)


def product_of_others(x: Any, axis: Any) -> Any:
    """Return, for each entry, the product of the other entries over `axis`. Zeros need no special case."""
    axes = _axes(axis, x.ndim)
    front = tuple(range(len(axes)))
    moved = np.moveaxis(x, axes, front)
    flat = moved.reshape(math.prod(moved.shape[: len(axes)]), *moved.shape[len(axes) :])
    before = np.cumprod(shifted_in_one(flat), 0)
    after = np.cumprod(shifted_in_one(flat[::-1]), 0)[::-1]
    return np.moveaxis((before * after).reshape(moved.shape), front, axes)


@rule_for(np.prod)
def _prod(out: Any, a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Any:
    wide = np.promote_types(a.dtype, out.dtype)
    return lambda g: spread(g, a.shape, axis, keepdims) * conj(product_of_others(cast(a, wide), axis))


def _extreme(out: Any, a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    values, extreme = plain(a), plain(out)

    def pullback(g: Any) -> Any:
        reached = values == spread(extreme, values.shape, axis, keepdims)
        if np.isnan(extreme).any():
            reached |= np.isnan(values)
        if np.count_nonzero(reached) > extreme.size:
            g = widen(g)
            g = g / reached.sum(axis, keepdims=keepdims).astype(g.dtype)
        return masked(spread(g, values.shape, axis, keepdims), reached)

    return pullback


rule_for(np.max, np.amax)(_extreme)
rule_for(np.min, np.amin)(_extreme)


@implements(np.ptp)
def _ptp(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return np.max(a, axis, keepdims=keepdims) - np.min(a, axis, keepdims=keepdims)


def _through_deviations(g: Any, a: Any, axis: Any, ddof: float, keepdims: bool) -> Any:
    """Return the gradient of `a`, given that of half its variance."""
    freedom = max(math.prod(a.shape[i] for i in _axes(axis, a.ndim)) - ddof, 0)
    return spread(g / freedom, a.shape, axis, keepdims) * (a - a.mean(axis, keepdims=True))


@primitive(np.var, "var")
def _variance(out: Any, a: Any, axis: Any, *, ddof: float, keepdims: bool) -> Any:
    return lambda g: _through_deviations(2 * g, a, axis, ddof, keepdims)


@primitive(np.std, "std")
def _deviation(out: Any, a: Any, axis: Any, *, ddof: float, keepdims: bool) -> Any:
    return lambda g: _through_deviations(divide_or_zero(g, out), a, axis, ddof, keepdims)


def _statistic(compute: Any) -> Any:
    def statistic(
        a: Any,
        axis: Any = None,
        dtype: Any = None,
        *,
        ddof: float = 0,
        keepdims: bool = False,
        correction: float | None = None,
    ) -> Any:
        if correction is not None:
            if ddof:
                raise ValueError(f"give ddof or correction, not both: got {ddof} and {correction}")
            ddof = correction
        if dtype is not None:
            a = a.astype(dtype, copy=False)
        return narrow(compute(widen(a), axis, ddof=ddof, keepdims=keepdims), a.dtype)

    return statistic


implements(np.var)(_statistic(_variance))
implements(np.std)(_statistic(_deviation))


@implements(np.nansum)
def _nansum(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Any:
    return np.sum(masked(a, ~np.isnan(a)), axis, dtype, keepdims=keepdims)


@implements(np.nanmean)
def _nanmean(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    total = _nansum(widen(a), axis, keepdims=keepdims)
    return narrow(total / np.sum(~np.isnan(a), axis, keepdims=keepdims).astype(total.dtype), a.dtype)


@implements(np.average)
def _average(a: Any, axis: Any = None, weights: Any = None, *, keepdims: bool = False) -> Any:
    if weights is None:
        return np.mean(a, axis, keepdims=keepdims)
    a, weights = as_operand(a), as_operand(weights)
    axes = _axes(axis, a.ndim)
    if weights.shape != a.shape:
        if weights.shape != tuple(a.shape[i] for i in axes):
            raise ValueError(f"weights of shape {weights.shape} don't fit shape {a.shape} and axis={axis}")
        shape = [n if i in axes else 1 for i, n in enumerate(a.shape)]
        weights = weights.transpose(np.argsort(axes).tolist()).reshape(shape)
    total = widen(weights).sum(axes, keepdims=keepdims)
    if np.any(total == 0):
        raise ZeroDivisionError("weights sum to zero")
    dtype = np.result_type(a.dtype, weights.dtype)
    return cast((widen(a) * widen(weights)).sum(axes, keepdims=keepdims) / total, dtype)
