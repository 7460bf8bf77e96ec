"""Differentiable segment reductions: kernels at first order, differentiable ops when gradients nest."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

import rowtensor as rt
from rowtensor.lowlevel import SegmentPlan, dtypes
from sparse_grad.autodiff._authoring import cast, is_traced, kept, plain, record, resolve, select


def segment_sum(data: Any, segment_ids: ArrayLike, num_segments: int | None = None) -> Any:
    """Add up the rows of `data` that share an id, as `rowtensor.segment_sum` does, with a gradient."""
    return _reduce("sum", data, segment_ids, num_segments)


def segment_mean(data: Any, segment_ids: ArrayLike, num_segments: int | None = None) -> Any:
    """Average the rows of `data` that share an id, as `rowtensor.segment_mean` does, with a gradient."""
    return _reduce("mean", data, segment_ids, num_segments)


def segment_prod(data: Any, segment_ids: ArrayLike, num_segments: int | None = None) -> Any:
    """Multiply the rows of `data` that share an id, as `rowtensor.segment_prod` does, with a gradient.

    That is the product of the other entries: exact with zeros, and when the whole product underflows.
    """
    return _reduce("prod", data, segment_ids, num_segments)


def segment_max(data: Any, segment_ids: ArrayLike, num_segments: int | None = None) -> Any:
    """Take each segment's maximum, as `rowtensor.segment_max` does. Ties share the gradient evenly."""
    return _reduce("max", data, segment_ids, num_segments)


def segment_min(data: Any, segment_ids: ArrayLike, num_segments: int | None = None) -> Any:
    """Take each segment's minimum, as `rowtensor.segment_min` does. Ties share the gradient evenly."""
    return _reduce("min", data, segment_ids, num_segments)


def _reduce(kind: str, data: Any, segment_ids: ArrayLike, num_segments: int | None) -> Any:
    name, data = f"segment_{kind}", resolve(data)
    if kind not in ("sum", "mean") and np.iscomplexobj(plain(data)):
        raise TypeError(f"{name} does not take complex data, got dtype {np.asarray(plain(data)).dtype}")
    if not is_traced(data):
        return getattr(rt, name)(data, segment_ids, num_segments)
    values = plain(data) if kind in ("sum", "mean") else kept(data)  # the other plans read them again
    out, plan = SegmentPlan.run(kind, values, segment_ids, num_segments)

    def rule(out: Any, data: Any) -> Any:
        factors = data if kind == "prod" else None  # only a product's slopes vary with the data

        def pullback(g: Any) -> Any:
            if is_traced(factors):
                slopes = _products_of_others(factors, plan)
            elif is_traced(g):
                slopes = plan.gradient(np.ones(g.shape, g.dtype))
            else:
                return plan.gradient(g)
            return _rows_or_fill(g, plan.ids, 0).reshape(plan.data_shape) * slopes

        return pullback

    return record(name, out, (data,), rule)


def _rows_or_fill(x: Any, rows: np.ndarray, fill: float) -> Any:
    """Return ``x[rows]``, with `fill` where a row is -1."""
    return select(np.concatenate([x, np.full((1, *x.shape[1:]), fill, x.dtype)]), rows)


def _products_of_others(data: Any, plan: SegmentPlan) -> Any:
    """Return, for each entry, the product of the rest of its segment.

    It is what lies before times what lies after, each by a scan that doubles its reach. With no division,
    derivatives of every order are exact at zeros.
    """
    ids = plan.ids
    rows = cast(data, dtypes.accumulator(data.dtype)).reshape(len(ids), *plan.out_shape[1:])
    order = np.argsort(ids, kind="stable")
    order = order[ids[order] >= 0]
    longest = plan.counts.max(initial=0)

    def scan(order: np.ndarray) -> Any:
        def earlier(distance: int) -> np.ndarray:
            sources, targets = order[:-distance], order[distance:]
            neighbours = np.full(len(ids), -1)
            neighbours[targets] = np.where(ids[sources] == ids[targets], sources, -1)
            return neighbours

        products, reach = _rows_or_fill(rows, earlier(1), 1), 1
        while reach < longest - 1:
            products = products * _rows_or_fill(products, earlier(reach), 1)
            reach *= 2
        return products

    return (scan(order) * scan(order[::-1])).reshape(data.shape)
