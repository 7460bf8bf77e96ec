"""Products, extremes and statistics over axes. Half precision accumulates in float32."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from sparse_grad.autodiff._authoring import cast, conj, constant, implements, is_traced, primitive

from ._cumulative import shifted_in_one
from ._shape import as_operand
from ._sums import spread
from ._support import divide_or_zero, entries_where, masked, narrow, widen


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


@implements(np.prod)
def _prod(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False, where: Any = True) -> Any:
    a = a if where is True else np.where(entries_where(a, where), a, np.ones((), a.dtype))
    return _product(a, axis, dtype, keepdims=keepdims)


@primitive(np.prod, "prod")
def _product(out: Any, a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Any:
    wide = np.promote_types(a.dtype, out.dtype)
    return lambda g: spread(g, a.shape, axis, keepdims) * conj(product_of_others(cast(a, wide), axis))


def _extreme(out: Any, a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    values, extreme = constant(a), constant(out)

    def pullback(g: Any) -> Any:
        reached = values == spread(extreme, values.shape, axis, keepdims)
        is_lazy = is_traced(reached)  # then looking for NaN and ties would cost more than allowing for them
        if is_lazy or np.isnan(extreme).any():
            reached = reached | (values != values)
        if is_lazy or np.count_nonzero(reached) > extreme.size:
            g = widen(g)
            g = g / reached.sum(axis, g.dtype, keepdims=keepdims)
        return masked(spread(g, values.shape, axis, keepdims), reached)

    return pullback


def _bounded(function: Any, of_two: np.ufunc, loser: float) -> Any:
    reduce = primitive(function, function.__name__)(_extreme)

    def extreme(
        a: Any, axis: Any = None, *, keepdims: bool = False, initial: Any = None, where: Any = True
    ) -> Any:
        if initial is None:
            if where is not True:
                raise ValueError(
                    f"{function.__name__} with where needs initial, for slices that are left empty"
                )
            return reduce(a, axis, keepdims=keepdims)
        a = as_operand(a)
        if a.size == 0:
            found = function(np.empty(a.shape, a.dtype), axis, keepdims=keepdims, initial=loser)
        else:
            candidates = np.where(entries_where(a, where), a, np.array(loser, a.dtype))
            found = reduce(candidates, axis, keepdims=keepdims)
        return of_two(found, as_operand(initial).astype(a.dtype))

    return extreme


_max = implements(np.max, np.amax)(_bounded(np.max, np.maximum, -np.inf))
_min = implements(np.min, np.amin)(_bounded(np.min, np.minimum, np.inf))


@implements("numpy.minmax")  # from NumPy 2.6
def _minmax(
    a: Any, axis: Any = None, *, keepdims: bool = False, initial: Any = None, where: Any = True
) -> Any:
    initials = initial if isinstance(initial, tuple) else (initial, initial)
    if len(initials) != 2:
        raise ValueError(f"initial must be a number or a pair, got {initial!r}")
    return (
        _min(a, axis, keepdims=keepdims, initial=initials[0], where=where),
        _max(a, axis, keepdims=keepdims, initial=initials[1], where=where),
    )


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


def _masked_deviations(a: Any, axis: Any, ddof: float, keepdims: bool, mask: np.ndarray) -> tuple[Any, Any]:
    """Return how far the entries under `mask` lie from their mean, and the degrees of freedom."""
    freedom = np.maximum(mask.sum(axis, keepdims=keepdims) - ddof, 0).astype(np.finfo(a.dtype).dtype)
    return masked(a - np.mean(a, axis, keepdims=True, where=mask), mask), freedom


def _variance_where(a: Any, axis: Any, ddof: float, keepdims: bool, mask: np.ndarray) -> Any:
    deviations, freedom = _masked_deviations(a, axis, ddof, keepdims, mask)
    return np.real(deviations * conj(deviations)).sum(axis, keepdims=keepdims) / freedom


def _deviation_where(a: Any, axis: Any, ddof: float, keepdims: bool, mask: np.ndarray) -> Any:
    deviations, freedom = _masked_deviations(a, axis, ddof, keepdims, mask)
    return np.linalg.vector_norm(deviations, axis=axis, keepdims=keepdims) / np.sqrt(freedom)


def _statistic(compute: Any, compute_where: Any) -> Any:
    def statistic(
        a: Any,
        axis: Any = None,
        dtype: Any = None,
        *,
        ddof: float = 0,
        keepdims: bool = False,
        where: Any = True,
        correction: float | None = None,
    ) -> Any:
        if correction is not None:
            if ddof:
                raise ValueError(f"give ddof or correction, not both: got {ddof} and {correction}")
            ddof = correction
        if dtype is not None:
            a = a.astype(dtype, copy=False)
        if where is not True:
            return narrow(compute_where(widen(a), axis, ddof, keepdims, entries_where(a, where)), a.dtype)
        return narrow(compute(widen(a), axis, ddof=ddof, keepdims=keepdims), a.dtype)

    return statistic


implements(np.var)(_statistic(_variance, _variance_where))
implements(np.std)(_statistic(_deviation, _deviation_where))


@implements(np.nansum)
def _nansum(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False, where: Any = True) -> Any:
    return np.sum(masked(a, ~np.isnan(a) & entries_where(a, where)), axis, dtype, keepdims=keepdims)


@implements(np.nanmean)
def _nanmean(a: Any, axis: Any = None, *, keepdims: bool = False, where: Any = True) -> Any:
    return np.mean(a, axis, keepdims=keepdims, where=~np.isnan(a) & entries_where(a, where))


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
