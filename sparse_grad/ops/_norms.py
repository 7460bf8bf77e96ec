"""Norms, and scaling by them. The gradient of a norm at 0 is 0."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from rowtensor.lowlevel import dtypes
from sparse_grad.autodiff._authoring import cast, implements, is_sparse, make_sparse, plain, primitive

from ._sums import spread
from ._support import as_floating, as_inexact, divide_or_zero, masked, narrow, widen


@primitive(lambda x, axis, keepdims, p: np.linalg.vector_norm(x, axis=axis, keepdims=keepdims, ord=p), "norm")
def _p_norm(out: Any, x: Any, axis: Any, keepdims: bool, p: float) -> Any:
    def pullback(g: Any) -> Any:
        if p == 2:
            return spread(divide_or_zero(g, out), x.shape, axis, keepdims) * x
        unit = divide_or_zero(x, spread(out, x.shape, axis, keepdims))
        slope = np.sign(unit) * np.where(unit == 0, 1, np.abs(unit)) ** (p - 1)
        return spread(g, x.shape, axis, keepdims) * slope

    return pullback


def _promoted(x: Any) -> Any:
    """NumPy's norms don't know bfloat16 as a floating type, and compute it in float64."""
    return cast(x, np.dtype(np.float64)) if dtypes.is_bfloat16(x.dtype) else x


@implements(np.linalg.vector_norm)
def _vector_norm(x: Any, *, axis: Any = None, keepdims: bool = False, ord: Any = 2) -> Any:
    x = _promoted(x)
    if isinstance(ord, str):
        raise ValueError(f"ord={ord!r} is not a norm of vectors")
    if ord == 0 or x.size == 0:
        return np.linalg.vector_norm(plain(x), axis=axis, keepdims=keepdims, ord=ord)
    if ord in (1, np.inf, -np.inf):
        reduce: Any = np.sum if ord == 1 else np.max if ord > 0 else np.min
        return reduce(np.abs(x), axis, keepdims=keepdims)
    return narrow(_p_norm(widen(x), axis, keepdims, 2 if ord is None else ord), x.dtype)


@implements(np.linalg.norm)
def _norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    if ord is None and axis is None:
        return _vector_norm(x, keepdims=keepdims)
    axes = normalize_axis_tuple(range(x.ndim) if axis is None else axis, x.ndim)
    if len(axes) == 1:
        return _vector_norm(x, axis=axes[0], keepdims=keepdims, ord=ord)
    if len(axes) != 2:
        raise ValueError(f"a norm is over one axis or two, got axes {axes}")
    if ord in (None, "fro", "f"):
        return _vector_norm(x, axis=axes, keepdims=keepdims)
    if ord not in ("nuc", 2, -2, 1, -1, np.inf, -np.inf):
        raise ValueError(f"ord={ord!r} is not a norm of matrices")
    if x.size == 0:
        return np.linalg.norm(plain(x), ord, axes, keepdims)  # type: ignore[arg-type]
    if ord in ("nuc", 2, -2):
        values = np.linalg.svdvals(np.moveaxis(_promoted(x), axes, (-2, -1)))
        norm = values.sum(-1) if ord == "nuc" else values[..., 0 if ord > 0 else -1]
        return np.expand_dims(norm, axes) if keepdims else norm
    sums = np.abs(_promoted(x)).sum(axes[0] if abs(ord) == 1 else axes[1], keepdims=True)
    return sums.max(axes, keepdims=keepdims) if ord > 0 else sums.min(axes, keepdims=keepdims)


@implements(np.linalg.matrix_norm)
def _matrix_norm(x: Any, *, keepdims: bool = False, ord: Any = "fro") -> Any:
    return _norm(x, ord, (-2, -1), keepdims)


def normalize(x: Any, axis: int | tuple[int, ...] | None = -1, eps: float = 1e-12) -> Any:
    """Return `x` scaled to unit length over `axis`: ``x / max(norm(x), eps)``."""
    if not eps >= 0:
        raise ValueError(f"eps must not be negative, got {eps}")
    x = as_inexact(x, "x")
    wide = widen(x)
    if not x.ndim and axis in (0, -1):  # as in NumPy's reductions
        axis = None
    return narrow(wide / np.clip(_vector_norm(wide, axis=axis, keepdims=True), float(eps), None), x.dtype)


def clip_by_norm(x: Any, max_norm: Any, axis: int | tuple[int, ...] | None = None) -> Any:
    """Scale `x` down where its L2 norm over `axis` is above the number `max_norm`.

    A RowTensor is clipped as its dense equivalent would be, and comes back coalesced; so is a COOTensor,
    with ``axis=None``.
    """
    limit = as_floating(max_norm, "max_norm")
    if limit.ndim or not limit >= 0:
        raise ValueError(f"max_norm must be one number that is not negative, got {plain(limit)}")
    if is_sparse(x):
        if axis is not None and x.indices.ndim != 1:
            raise TypeError(f"a COOTensor is clipped as a whole, got axis={axis}; use .to_row_tensor()")
        summed = x.astype(dtypes.accumulator(x.dtype)).coalesce()
        values = narrow(clip_by_norm(summed.values, limit, axis), x.dtype)
        return make_sparse(summed.indices, values, x.shape).coalesce()
    x = as_inexact(x, "x")
    wide = widen(x)
    # What needs clipping may be large enough for its squares to overflow float32.
    norm = _vector_norm(cast(wide, np.promote_types(wide.dtype, np.float64)), axis=axis, keepdims=True)
    too_long = norm > limit
    factor = np.where(too_long, divide_or_zero(masked(limit, too_long), masked(norm, too_long)), 1)
    return narrow(wide * cast(factor, np.finfo(wide.dtype).dtype), x.dtype)
