"""Ops that pick among their inputs. What is not picked gets exactly 0, even from an infinite gradient."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from sparse_grad.autodiff._authoring import (
    constant,
    implements,
    is_traced,
    plain,
    primitive,
    rule_for,
    select,
)

from ._shape import as_operand
from ._support import masked


def _extremum_rule(loses: Callable[[Any, Any], Any]) -> Any:
    def share(g: Any, mine: Any, other: Any) -> Any:
        g = masked(g, ~loses(mine, other))
        tied = np.equal(mine, other)
        return g * (1 - tied * np.float32(0.5)) if is_traced(tied) or tied.any() else g

    def rule(out: Any, x: Any, y: Any) -> Any:
        x, y = constant(x), constant(y)
        return lambda g: share(g, x, y), lambda g: share(g, y, x)

    return rule


rule_for(np.maximum)(_extremum_rule(np.less))
rule_for(np.minimum)(_extremum_rule(np.greater))
rule_for(np.fmax)(_extremum_rule(lambda x, y: np.less(x, y) | np.isnan(x)))
rule_for(np.fmin)(_extremum_rule(lambda x, y: np.greater(x, y) | np.isnan(x)))


@primitive(np.clip, "clip")
def _clipped(out: Any, a: Any, low: Any, high: Any) -> Any:
    a = constant(a)
    low = -np.inf if low is None else constant(low)
    high = np.inf if high is None else constant(high)
    return (
        lambda g: masked(g, np.greater_equal(a, low) & np.less_equal(a, high)),
        lambda g: masked(g, np.less(a, low) & np.less_equal(low, high)),
        lambda g: masked(g, np.greater(a, high) | np.greater(low, high)),
    )


@implements(np.clip)
def _clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    if min is None and max is None:
        return _clipped(a, a_min, a_max)
    if a_min is not None or a_max is not None:
        raise ValueError("clip takes a_min and a_max, or min and max, but not both")
    return _clipped(a, min, max)


@primitive(np.where, "where")
def _chosen(out: Any, condition: np.ndarray, x: Any, y: Any) -> Any:
    return None, lambda g: masked(g, condition), lambda g: masked(g, ~condition)


@implements(np.where)
def _where(condition: Any, *choices: Any) -> Any:
    condition = np.array(plain(condition), dtype=bool)  # a copy: the caller may reuse the mask
    return _chosen(condition, *choices) if choices else np.nonzero(condition)


@implements(np.nan_to_num)
def _nan_to_num(x: Any, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    if not copy:
        raise TypeError("numpy.nan_to_num does not support copy=False with traced values: it writes in place")
    x = as_operand(x)
    if x.dtype.kind == "c":
        real, imag = (_nan_to_num(part, True, nan, posinf, neginf) for part in (x.real, x.imag))
        return real + 1j * imag
    return _made_finite(x, True, nan, posinf, neginf)


@primitive(np.nan_to_num, "nan_to_num")
def _made_finite(out: Any, x: Any, *settings: Any) -> Any:
    finite = np.isfinite(x)
    return lambda g: masked(g, finite)


@rule_for(np.triu)
def _triu(out: Any, m: Any, k: int = 0) -> Any:
    return lambda g: np.triu(g, k)


@rule_for(np.tril)
def _tril(out: Any, m: Any, k: int = 0) -> Any:
    return lambda g: np.tril(g, k)


@implements(np.sort)
def _sort(
    a: Any, axis: int | None = -1, kind: Any = None, *, stable: bool | None = None, descending: Any = None
) -> Any:
    if axis is None:
        a, axis = a.reshape(-1), 0
    if kind is None and stable is None:
        stable = True  # so that the gradients of equal values don't depend on the instruction set
    return _reordered(
        a, np.argsort(plain(a), axis, kind, stable=stable, **_given(descending=descending)), axis
    )


@implements(np.partition)
def _partition(a: Any, kth: Any, axis: int | None = -1, kind: Any = None, *, descending: Any = None) -> Any:
    if axis is None:
        a, axis = a.reshape(-1), 0
    parted = np.partition(plain(a), kth, axis, **_given(kind=kind, descending=descending))
    # `argpartition` may order the two sides differently, so entries are matched by rank.
    places = np.argsort(parted, axis, stable=True)
    return _reordered(_sort(a, axis), np.argsort(places, axis), axis)


def _given(**options: Any) -> dict[str, Any]:
    """Return the options that are not None. Older NumPy lacks some, or has other defaults."""
    return {name: value for name, value in options.items() if value is not None}


@implements("numpy.top_k")  # from NumPy 2.6
def _top_k(a: Any, k: int, *, axis: int | None = -1, mode: str = "largest", sorted: bool = True) -> Any:
    if axis is None:
        a, axis = a.reshape(-1), 0
    _, indices = np.top_k(plain(a), k, axis=axis, mode=mode, sorted=sorted)  # type: ignore[attr-defined]
    return _reordered(a, indices.copy(), axis), indices  # a copy: the caller may change the indices


def _reordered(a: Any, order: np.ndarray, axis: int) -> Any:
    key = list(np.indices(a.shape, sparse=True))
    key[normalize_axis_index(axis, a.ndim)] = order
    return select(a, tuple(key), False)
