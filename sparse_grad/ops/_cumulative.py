"""Running sums and products, and differences."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from sparse_grad.autodiff._authoring import conj, implements, plain, primitive

from ._shape import as_operand
from ._support import along, widen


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
