"""Running sums and products, differences, and even steps."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from sparse_grad.autodiff._authoring import conj, implements, plain, primitive

from ._shape import as_operand
from ._support import along, widen, with_value


def carry_back(terms: Any, factors: Any) -> Any:
    """Solve ``r[i] = terms[i] + factors[i] * r[i + 1]`` in log(n) passes, without dividing."""
    reach = 1
    while reach < len(terms):
        terms = np.concatenate([terms[:-reach] + factors * terms[reach:], terms[-reach:]])
        factors = factors[:-reach] * factors[reach:]
        reach *= 2
    return terms


def shifted_in_one(x: Any) -> Any:
    """Return `x` moved one place along its first axis, with ones in the first place."""
    return np.concatenate([np.ones_like(plain(x)[:1]), x[:-1]])


@primitive(np.cumsum, "cumsum")
def _running_sum(out: Any, a: Any, axis: int) -> Any:
    backwards = along(axis, slice(None, None, -1))
    return lambda g: np.cumsum(g[backwards], axis)[backwards]


@primitive(np.cumprod, "cumprod")
def _running_product(out: Any, a: Any, axis: int) -> Any:
    def pullback(g: Any) -> Any:
        before = shifted_in_one(out.swapaxes(0, axis))
        after = carry_back(g.swapaxes(0, axis), conj(a.swapaxes(0, axis)[1:]))
        return (conj(before) * after).swapaxes(0, axis)

    return pullback


def _accumulating(running: Any) -> Any:
    def accumulate(a: Any, axis: int | None = None, dtype: Any = None) -> Any:
        if dtype is not None:
            a = a.astype(dtype, copy=False)
        if axis is None or a.ndim == 0:
            a = a.reshape(-1)
        axis = normalize_axis_index(axis or 0, a.ndim)
        return running(widen(a), axis).astype(a.dtype, copy=False)

    return accumulate


implements(np.cumsum)(_accumulating(_running_sum))
implements(np.cumprod)(_accumulating(_running_product))


def _from_identity(accumulate: Any, identity: int) -> Any:
    def cumulative(x: Any, *, axis: Any = None, dtype: Any = None, include_initial: bool = False) -> Any:
        if axis is None and x.ndim > 1:
            raise ValueError(f"axis must be given for an array of shape {x.shape}")
        result = accumulate(x, axis, dtype)
        if not include_initial:
            return result
        widths = np.zeros((result.ndim, 2), int)
        widths[axis or 0, 0] = 1
        return np.pad(result, widths, constant_values=identity)

    return cumulative


# By name, since NumPy 2.0 lacks them.
implements("numpy.cumulative_sum")(_from_identity(np.cumsum, 0))
implements("numpy.cumulative_prod")(_from_identity(np.cumprod, 1))


@implements(np.diff)
def _diff(a: Any, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Any:
    if n < 0:
        raise ValueError(f"n must not be negative, got {n}")
    a = as_operand(a)
    axis = normalize_axis_index(axis, a.ndim)
    if n and (prepend is not None or append is not None):
        edge = (*a.shape[:axis], 1, *a.shape[axis + 1 :])
        parts = [as_operand(part) for part in (prepend, a, append) if part is not None]
        a = np.concatenate([part if part.ndim else np.broadcast_to(part, edge) for part in parts], axis)
    for _ in range(n):
        a = a[along(axis, slice(1, None))] - a[along(axis, slice(-1))]
    return a


@implements(np.gradient)
def _gradient(f: Any, *varargs: Any, axis: Any = None) -> Any:
    if any(map(np.ndim, varargs)):
        raise TypeError("numpy.gradient supports only scalar spacings with traced values")
    values = np.gradient(plain(f), *map(plain, varargs), axis=axis)
    f = widen(as_operand(f))
    axes = normalize_axis_tuple(range(f.ndim) if axis is None else axis, f.ndim)
    spacings = varargs if len(varargs) > 1 else (varargs or (1,)) * len(axes)
    slopes = []
    for each, spacing, value in zip(axes, spacings, [values] if len(axes) == 1 else values, strict=True):
        steps = np.diff(f, axis=each) / spacing
        before = np.concatenate([steps[along(each, slice(1))], steps], each)
        after = np.concatenate([steps, steps[along(each, slice(-1, None))]], each)
        slopes.append(with_value("gradient", value, (before + after) / 2))
    return slopes[0] if len(axes) == 1 else tuple(slopes)


@implements(np.linspace)
def _linspace(start: Any, stop: Any, num: int = 50, endpoint: bool = True, *, axis: int = 0) -> Any:
    value = np.linspace(plain(start), plain(stop), num, endpoint)
    shares = np.linspace(0, 1, num, endpoint).reshape(num, *[1] * (value.ndim - 1))
    formula = (1 - shares) * as_operand(start) + shares * as_operand(stop)
    return np.moveaxis(with_value("linspace", value, formula), 0, axis)
