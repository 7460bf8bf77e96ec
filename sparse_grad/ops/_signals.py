"""Convolution and interpolation in one dimension."""

from __future__ import annotations

from typing import Any

import numpy as np

from sparse_grad.autodiff._authoring import conj, implements, plain, primitive, select

from ._shape import as_operand
from ._support import divide_or_zero, masked, widen, with_value


@primitive(np.convolve, "convolve")
def _convolved(out: Any, a: Any, v: Any, mode: str) -> Any:
    cut = len(a) + len(v) - 1 - len(out)  # from the two ends of the full convolution

    def against(other: Any) -> Any:
        widths = (cut // 2, cut - cut // 2)
        return lambda g: np.convolve(np.pad(widen(g), widths), conj(widen(other))[::-1], "valid")

    return against(v), against(a)


@implements(np.convolve)
def _convolve(a: Any, v: Any, mode: str = "full") -> Any:
    return _convolved(np.atleast_1d(as_operand(a)), np.atleast_1d(as_operand(v)), mode)


@implements(np.correlate)
def _correlate(a: Any, v: Any, mode: str = "valid") -> Any:
    a, v = as_operand(a), as_operand(v)
    if len(a) < len(v):  # NumPy exchanges them, which moves the centre of mode "same"
        return _convolve(conj(v), a[::-1], mode)[::-1]
    return _convolve(a, conj(v)[::-1], mode)


@implements(np.interp)
def _interp(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None, period: Any = None) -> Any:
    value = np.interp(*map(plain, (x, xp, fp, left, right, period)))
    x, xp, fp = as_operand(x).astype(float), as_operand(xp).astype(float), as_operand(fp).astype(value.dtype)
    if period is not None:
        period = abs(period)
        x, xp = x % period, xp % period
        order = np.argsort(xp)
        around = np.concatenate([order[-1:], order, order[:1]])
        laps = np.repeat([-1, 0, 1], [1, len(order), 1])
        xp, fp = select(xp, around) + laps * period, select(fp, around)
    knots = plain(xp)
    for i in np.flatnonzero(knots[1:] < knots[:-1]):
        raise ValueError(f"xp must not decrease, got xp[{i + 1}] = {knots[i + 1]} after {knots[i]}")
    is_left, is_right = x < knots[0], x > knots[-1]
    after = np.minimum(np.searchsorted(knots, x, "right"), len(knots) - 1)
    before = np.maximum(after - 1, 0)
    end = select(xp, after)
    share = divide_or_zero(masked(end - x, ~(is_left | is_right)), end - select(xp, before))
    inside = share * select(fp, before) + (1 - share) * select(fp, after)
    outside = np.where(is_left, fp[0] if left is None else left, fp[-1] if right is None else right)
    return with_value("interp", value, np.where(is_left | is_right, outside, inside))
