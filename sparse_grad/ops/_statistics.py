"""Order statistics, covariances and weighted counts."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from sparse_grad.autodiff._authoring import cast, conj, implements, is_traced, plain, record, select

from ._shape import as_operand
from ._support import widen, with_value


def _in_order(a: Any, axis: Any) -> Any:
    """Return `a` sorted along a new first axis that joins `axis`. A NaN fills its whole slice."""
    axes = normalize_axis_tuple(range(a.ndim) if axis is None else axis, a.ndim)
    moved = np.moveaxis(a, axes, tuple(range(len(axes))))
    ordered = np.sort(moved.reshape(math.prod(moved.shape[: len(axes)]), *moved.shape[len(axes) :]), 0)
    has_nan = np.isnan(ordered[-1])
    return np.where(has_nan, ordered[-1], ordered) if has_nan.any() else ordered


@implements(np.median)
def _median(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    value = np.median(plain(a), axis, keepdims=keepdims)
    if a.size == 0:
        return value
    ordered = _in_order(a, axis)
    middle = ordered[(len(ordered) - 1) // 2 : len(ordered) // 2 + 1]
    return with_value("median", value, middle.mean(0).reshape(value.shape))


def _quantiles(function: Any, whole: int) -> Any:
    def quantile(a: Any, q: Any, axis: Any = None, *, method: str = "linear", keepdims: bool = False) -> Any:
        if is_traced(q) and method != "linear":
            raise TypeError(f"q is differentiable only with method='linear', got {method!r}")
        a = as_operand(a)
        value = function(plain(a), plain(q), axis, method=method, keepdims=keepdims)
        if a.size == 0:
            return value
        ordered = _in_order(widen(a), axis)
        last = len(ordered) - 1
        # Whatever the method, a quantile of the ranks says where that of the values lies.
        rank = (
            widen(q) * (last / whole) if is_traced(q) else function(np.arange(last + 1.0), q, method=method)
        )
        rank = rank.reshape(-1)
        below = np.clip(plain(rank).astype(np.intp), 0, max(last - 1, 0))
        share = (rank - below).reshape(-1, *[1] * (ordered.ndim - 1))
        with np.errstate(invalid="ignore"):  # 0 * inf, which `value` does not depend on
            mix = (1 - share) * select(ordered, below) + share * select(ordered, np.minimum(below + 1, last))
        return with_value(function.__name__, value, mix.reshape(value.shape))

    return quantile


implements(np.quantile)(_quantiles(np.quantile, 1))
implements(np.percentile)(_quantiles(np.percentile, 100))


def _variables_in_rows(x: Any, rowvar: bool) -> Any:
    x = as_operand(x)
    if x.ndim > 2:
        raise ValueError(f"observations must have at most two axes, got shape {x.shape}")
    return np.atleast_2d(x if rowvar else x.T)


@implements(np.cov)
def _cov(
    m: Any,
    y: Any = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: int | None = None,
    fweights: Any = None,
    aweights: Any = None,
    *,
    dtype: Any = None,
) -> Any:
    x = _variables_in_rows(m, rowvar)
    if y is not None:  # NumPy takes a `y` of one row for one variable, whatever `rowvar` says
        x = np.concatenate([x, _variables_in_rows(y, rowvar or np.shape(y)[:1] == (1,))])
    dtype = np.result_type(x.dtype, np.float64) if dtype is None else np.dtype(dtype)
    x, count = widen(cast(x, dtype)), x.shape[1]
    np.cov(np.zeros(count), None, True, bias, ddof, plain(fweights), plain(aweights))  # for its checks
    if is_traced(fweights):
        raise TypeError("cov is not differentiable in fweights, which are counts; use aweights")
    reliability = np.ones(count) if aweights is None else cast(as_operand(aweights), np.dtype(np.float64))
    weights = reliability if fweights is None else reliability * fweights
    total = weights.sum()
    lost = int(not bias) if ddof is None else ddof
    freedom = np.maximum(total - lost * (weights * reliability).sum() / total, 0)
    centred = x - (x @ cast(weights / total, x.dtype))[:, None]
    scatter = (centred * cast(weights, x.dtype)) @ conj(centred).T
    return cast(scatter / freedom, dtype).squeeze()


@implements(np.corrcoef)
def _corrcoef(x: Any, y: Any = None, rowvar: bool = True, *, dtype: Any = None) -> Any:
    covariance = _cov(x, y, rowvar, dtype=dtype)
    if covariance.ndim == 0:
        return covariance / covariance
    deviations = np.sqrt(np.diagonal(covariance).real)
    ratios = covariance / deviations[:, None] / deviations
    # Rounding can take a ratio past 1. Clipping it on the tape would lose its second derivative.
    clipped = np.array(plain(ratios))
    np.clip(clipped.real, -1, 1, out=clipped.real)
    return with_value("corrcoef", clipped, ratios)


@implements(np.bincount)
def _bincount(x: Any, weights: Any = None, minlength: int = 0) -> Any:
    totals = np.bincount(plain(x), plain(weights), minlength)
    bins = np.array(plain(x), np.intp)
    return record("bincount", totals, (weights,), lambda *_: lambda g: select(g, bins))
