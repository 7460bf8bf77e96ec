"""Ops that repeat, pad, reverse or rotate entries, and diagonals."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from sparse_grad.autodiff._authoring import Scatter, assemble, implements, primitive, rule_for, select

from ._shape import as_operand
from ._support import along, widen

_COPYING_MODES = ("edge", "reflect", "symmetric", "wrap")


@rule_for(np.tile)
def _tile(out: Any, A: Any, reps: Any) -> Any:
    original = A.shape
    tile = (1,) * (out.ndim - A.ndim) + original
    blocks = [
        n for total, length in zip(out.shape, tile, strict=True) for n in (total // (length or 1), length)
    ]
    return lambda g: widen(g).reshape(blocks).sum(tuple(range(0, len(blocks), 2))).reshape(original)


@primitive(np.repeat, "repeat")
def _repeated(out: Any, a: Any, repeats: Any, axis: int) -> Any:
    shape = a.shape
    if np.size(repeats) == 1:
        runs = (*shape[: axis + 1], int(np.ravel(repeats)[0]), *shape[axis + 1 :])
        return lambda g: widen(g).reshape(runs).sum(axis + 1)
    sources = np.repeat(np.arange(shape[axis]), repeats)
    return lambda g: Scatter(along(axis, sources), g, may_repeat=True)


@implements(np.repeat)
def _repeat(a: Any, repeats: Any, axis: int | None = None) -> Any:
    if axis is None or a.ndim == 0:
        a = a.reshape(-1)
    return _repeated(a, repeats, normalize_axis_index(axis or 0, a.ndim))


@primitive(lambda array, widths, values: np.pad(array, widths, constant_values=values), "pad")
def _padded(out: Any, array: Any, widths: np.ndarray, values: Any) -> Any:
    interior = tuple(slice(before, before + n) for (before, _), n in zip(widths, array.shape, strict=True))
    return lambda g: g[interior]


@implements(np.pad)
def _pad(array: Any, pad_width: Any, mode: str = "constant", *, constant_values: Any = None) -> Any:
    if np.asarray(pad_width).dtype.kind not in "iu":
        raise TypeError(f"pad_width must be an integer or pairs of integers, got {pad_width!r}")
    widths = np.broadcast_to(np.array(pad_width, np.intp), (array.ndim, 2))
    if mode == "constant":
        return _padded(array, widths, 0 if constant_values is None else constant_values)
    if mode not in _COPYING_MODES:
        raise TypeError(f"numpy.pad does not support mode={mode!r} with traced values")
    if constant_values is not None:
        raise ValueError(f"constant_values does not go with mode={mode!r}")
    for axis, width in enumerate(widths):
        if width.any():
            sources = np.pad(np.arange(array.shape[axis]), width, mode)  # type: ignore[call-overload]
            array = select(array, along(axis, sources))
    return array


@implements(np.append)
def _append(arr: Any, values: Any, axis: int | None = None) -> Any:
    return np.concatenate([as_operand(arr), as_operand(values)], axis)


@rule_for(np.flip)
def _flip(out: Any, m: Any, axis: Any = None) -> Any:
    return lambda g: np.flip(g, axis)


@implements(np.flipud)
def _flipud(m: Any) -> Any:
    return _flip(m, 0)


@implements(np.fliplr)
def _fliplr(m: Any) -> Any:
    return _flip(m, 1)


@rule_for(np.rot90)
def _rot90(out: Any, m: Any, k: int = 1, axes: Any = (0, 1)) -> Any:
    first, second = axes
    return lambda g: np.rot90(g, k, (second, first))


@implements(np.rollaxis)
def _rollaxis(a: Any, axis: int, start: int = 0) -> Any:
    return np.transpose(a, np.rollaxis(np.empty(range(a.ndim)), axis, start).shape)


@rule_for(np.roll)
def _roll(out: Any, a: Any, shift: Any, axis: Any = None) -> Any:
    back = -np.array(shift, np.intp)
    return lambda g: np.roll(g, back, axis)


def _diagonal_key(length: int, offset: int) -> tuple[Any, ...]:
    steps = np.arange(length)
    return ..., steps + max(-offset, 0), steps + max(offset, 0)


@rule_for(np.diagonal)
def _diagonal(out: Any, a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Any:
    plane = a.shape[axis1], a.shape[axis2]

    def pullback(g: Any) -> Any:
        planes = assemble([Scatter(_diagonal_key(g.shape[-1], offset), g)], g.shape[:-1] + plane, g.dtype)
        return np.moveaxis(planes, (-2, -1), (axis1, axis2))

    return pullback


@rule_for(np.diag)
def _diag(out: Any, v: Any, k: int = 0) -> Any:
    if v.ndim == 1:
        return lambda g: np.diagonal(g, k)
    return lambda g: Scatter(_diagonal_key(len(g), k), g)


@implements(np.trace)
def _trace(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None) -> Any:
    return _diagonal(a, offset, axis1, axis2).sum(-1, dtype)


@implements(np.linalg.diagonal)
def _matrix_diagonal(x: Any, *, offset: int = 0) -> Any:
    return _diagonal(x, offset, -2, -1)


@implements(np.linalg.trace)
def _matrix_trace(x: Any, *, offset: int = 0, dtype: Any = None) -> Any:
    return _trace(x, offset, -2, -1, dtype)
