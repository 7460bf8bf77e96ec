"""Building lazy arrays from the interpreter's instructions. Shapes and dtypes follow NumPy's rules."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from rowtensor.lowlevel import Opcode, can_change, dtypes, empty

from ._lazy import Lazy, viewed
from ._program import Region, Shape

BOOL, FLOAT32, FLOAT64 = np.dtype(bool), np.dtype(np.float32), np.dtype(np.float64)
_FROM_AND_TO_FLOAT32 = {
    FLOAT64: (Opcode.FROM_FLOAT64, Opcode.TO_FLOAT64),
    np.dtype(np.float16): (Opcode.FROM_FLOAT16, Opcode.TO_FLOAT16),
    BOOL: (Opcode.FROM_BOOL, Opcode.TO_BOOL),
}
NUMBERS = (float, int, bool)
_MOST_AXES = 7
_WIDEST_EXAMPLE = 2**17  # elements

broadcast_shapes = functools.lru_cache(maxsize=256)(np.broadcast_shapes)


class Unfusable(Exception):
    """The op is left to NumPy. The message says why, for `explain`."""


def require(condition: Any, reason: str) -> None:
    if not condition:
        raise Unfusable(reason)


@functools.lru_cache(maxsize=256)
def is_float(dtype: np.dtype[Any]) -> bool:
    return dtypes.has_kernel(dtype) and dtype.isnative


@functools.lru_cache(maxsize=256)
def is_storable(dtype: np.dtype[Any]) -> bool:
    return dtype == BOOL or is_float(dtype)


@functools.cache
def _from_and_to_float32(dtype: np.dtype[Any]) -> tuple[Opcode, Opcode]:
    return (
        (Opcode.FROM_BFLOAT16, Opcode.TO_BFLOAT16)
        if dtypes.is_bfloat16(dtype)
        else _FROM_AND_TO_FLOAT32[dtype]
    )


@functools.cache
def computed_in(dtype: np.dtype[Any]) -> np.dtype[Any]:
    if not is_float(dtype):
        raise Unfusable("it does not compute in real floating point")
    return FLOAT64 if dtype == FLOAT64 else FLOAT32


def node(
    op: Any, operands: tuple[Lazy, ...], shape: Shape, dtype: np.dtype[Any], settings: Any = None
) -> Lazy:
    lazy = Lazy(operands[0].fuser, op, operands, shape, dtype, settings)
    if not 0 < lazy.size <= _WIDEST_EXAMPLE * shape[0] or len(shape) > _MOST_AXES:
        raise Unfusable("one example is empty, too large for the cache, or has too many axes")
    return lazy


def holding(fuser: Any, array: np.ndarray) -> Lazy:
    """Return a lazy array that has its value already."""
    lazy = Lazy(fuser, None, (), array.shape, array.dtype)
    lazy.value = array
    return lazy


def is_readable(array: np.ndarray) -> bool:
    """Tell whether the interpreter can read `array` where it lies."""
    return is_storable(array.dtype) and array.flags.aligned and array.size > 0 < array.ndim


def unrepeated(array: np.ndarray, first_axis: int = 0) -> np.ndarray:
    """Undo broadcasting, from an axis on."""
    if 0 not in array.strides[first_axis:]:
        return array
    key = [slice(None if stride or axis < first_axis else 1) for axis, stride in enumerate(array.strides)]
    return array[tuple(key)]


def compact(x: Lazy) -> Lazy:
    """Undo broadcasting within an example, so that no element is computed twice."""
    if x.value is None:
        return x.operands[0] if x.op == "broadcast" else x
    array = unrepeated(x.value, 1)
    return x if array is x.value else holding(x.fuser, array)


def constant(fuser: Any, x: Any, dtype: np.dtype[Any]) -> np.ndarray:
    """Return an operand as an array. The user may refill their own, so in the forward pass it is a copy."""
    if type(x) is Lazy:
        return x._plain()
    if isinstance(x, np.generic):
        return np.asarray(x, dtype)
    require(type(x) is np.ndarray, "an operand is not a NumPy array")
    if is_readable(x) and (fuser.is_backward or not can_change(x)):
        return x
    once = unrepeated(x)
    copy = empty(once.shape, x.dtype if is_storable(x.dtype) else dtype)
    copy[...] = once
    return copy if once is x else np.broadcast_to(copy, x.shape)


def as_lazy(fuser: Any, x: Any) -> Lazy:
    return x if type(x) is Lazy else holding(fuser, constant(fuser, x, x.dtype))


def operand(fuser: Any, x: Any, shape: Shape, dtype: np.dtype[Any], wide: np.dtype[Any]) -> Lazy:
    """Return `x` rounded to `dtype`, computed in `wide`, and with the axes of `shape`."""
    if type(x) in NUMBERS:
        return holding(fuser, _number(x, math.copysign(1, x), dtype, len(shape)))
    if type(x) is not Lazy or len(x.shape) != len(shape) or x.shape[0] != shape[0]:
        array = constant(fuser, x, dtype)
        array = array.reshape((1,) * (len(shape) - array.ndim) + array.shape)
        if len(array) != shape[0]:
            return holding(fuser, unrepeated(array).astype(dtype, copy=False).astype(wide, copy=False))
        x = holding(fuser, array)
    x = compact(x)
    return x if x.dtype == dtype == wide else converted(converted(x, dtype), wide)


@functools.lru_cache(maxsize=256)
def _number(x: float, _sign: float, dtype: np.dtype[Any], ndim: int) -> np.ndarray:
    return np.full((1,) * ndim, x, dtype).astype(computed_in(dtype))


def converted(x: Lazy, dtype: np.dtype[Any]) -> Lazy:
    if x.dtype == dtype:
        return x
    require(is_storable(dtype), "it does not compute in real floating point")
    require(x.dtype != FLOAT64 or dtype == FLOAT32, "it rounds float64 to half precision")
    if x.value is None and x.op == "broadcast":
        return broadcast(converted(x.operands[0], dtype), x.shape)
    if x.value is None and x.op == Opcode.TO_BOOL:  # it is only ever applied to zeros and ones
        return converted(x.operands[0], dtype)
    if x.dtype != FLOAT32:
        x = node(_from_and_to_float32(x.dtype)[0], (x,), x.shape, FLOAT32)
    return x if dtype == FLOAT32 else node(_from_and_to_float32(dtype)[1], (x,), x.shape, dtype)


def fuser_of(operands: Sequence[Any]) -> Any:
    for x in operands:
        if type(x) is Lazy:
            return x.fuser
    raise Unfusable("none of its operands is lazy")


def elementwise(opcode: Opcode, dtype: np.dtype[Any], *operands: Any) -> Lazy:
    """Apply an instruction to operands that are brought to `dtype` and to one shape. Round to `dtype`."""
    fuser, wide = fuser_of(operands), computed_in(dtype)
    shape = broadcast_shapes(*[getattr(x, "shape", ()) for x in operands])
    nodes = tuple([operand(fuser, x, shape, dtype, wide) for x in operands])
    out = node(opcode, nodes, broadcast_shapes(*[x.shape for x in nodes]), wide)
    return out if out.shape == shape and wide == dtype else broadcast(converted(out, dtype), shape)


def copied(x: Lazy) -> Lazy:
    return node(Opcode.COPY, (x,), x.shape, x.dtype)


def _view(op: str, x: Lazy, shape: Shape, settings: Any = None) -> Lazy:
    require(shape[:1] == x.shape[:1], "it changes the first axis, which is the batch")
    if x.value is not None:
        return holding(x.fuser, viewed(x.value, op, shape, settings))
    return node(op, (x,), shape, x.dtype, settings)


def reshaped(x: Lazy, shape: Shape) -> Lazy:
    return x if shape == x.shape else _view("reshape", x, shape)


def broadcast(x: Lazy, shape: Shape) -> Lazy:
    require(len(shape) == len(x.shape), "it changes the first axis, which is the batch")
    return x if shape == x.shape else _view("broadcast", compact(x), shape)


def transposed(x: Lazy, axes: Sequence[int]) -> Lazy:
    require(axes[0] == 0, "it changes the first axis, which is the batch")
    return _view("transpose", x, tuple([x.shape[axis] for axis in axes]), tuple(axes))


def sliced(x: Lazy, region: Region) -> Lazy:
    shape = (x.shape[0], *[length for _, _, length in region])
    return x if region == whole(x.shape) else _view("slice", x, shape, region)


def whole(shape: Shape) -> Region:
    return tuple([(0, 1, n) for n in shape[1:]])


def filled(fuser: Any, value: float, shape: Shape, dtype: np.dtype[Any]) -> Lazy:
    """Return a constant that all examples share."""
    return holding(fuser, _full(value, (1, *shape), dtype))


@functools.lru_cache(maxsize=64)
def _full(value: float, shape: Shape, dtype: np.dtype[Any]) -> np.ndarray:
    return np.full(shape, value, dtype)


def product(a: Lazy, b: Lazy) -> Lazy:
    """Return ``a @ b`` for stacks of matrices that have as many axes and the type that is computed in."""
    loops = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    if b.shape[-1] > 1:
        return node(Opcode.PRODUCT, (a, b), (*loops, a.shape[-2], b.shape[-1]), a.dtype)
    row = reshaped(b, (*b.shape[:-2], 1, b.shape[-2]))
    return node(Opcode.DOT, (a, row), (*loops, a.shape[-2], 1), a.dtype)


def folded(x: Lazy, axes: tuple[int, ...], fold: Any) -> Lazy:
    """Reduce the sorted `axes`, none of them the batch, to length 1: one run of neighbours at a time."""
    for start, stop in _runs(axes):
        shape = x.shape[:start] + (1,) * (stop - start) + x.shape[stop:]
        if shape != x.shape:
            x = reshaped(fold(x, start, stop), shape)
    return x


@functools.cache
def _runs(axes: tuple[int, ...]) -> list[tuple[int, int]]:
    starts, stops = [a for a in axes if a - 1 not in axes], [a + 1 for a in axes if a + 1 not in axes]
    return list(zip(starts, stops, strict=True))


def _as_matrices(x: Lazy, start: int, stop: int) -> Lazy:
    return reshaped(x, (*x.shape[:start], math.prod(x.shape[start:stop]), math.prod(x.shape[stop:])))


def _as_rows(x: Lazy, start: int) -> Lazy:
    return reshaped(x, (*x.shape[:start], math.prod(x.shape[start:])))


def sum_run(x: Lazy, start: int, stop: int) -> Lazy:
    """Sum neighbouring axes. The sum of a product is one instruction, with the bits of the two."""
    count, is_last = math.prod(x.shape[start:stop]), math.prod(x.shape[stop:]) == 1
    left, right = None, x
    if x.value is None and x.op == Opcode.MULTIPLY:
        a, b = sorted(x.operands, key=lambda factor: math.prod(factor.shape[stop:]))
        if a.shape[start:stop] == b.shape[start:stop] and math.prod(a.shape[stop:]) == 1:
            left, right = _as_rows(a, start), b
    if left is None:
        left = filled(x.fuser, 1, (1,) * (start - 1) + (count,), x.dtype)
    if is_last:
        return node(Opcode.DOT, (left, _as_rows(right, start)), (*x.shape[:start], 1), x.dtype)
    return product(reshaped(left, (*left.shape[:-1], 1, count)), _as_matrices(right, start, stop))


def max_run(x: Lazy, start: int, stop: int) -> Lazy:
    if stop < len(x.shape):
        x = transposed(_as_matrices(x, start, stop), (*range(start), start + 1, start))
        start += 1
    return node(Opcode.LARGEST, (_as_rows(x, start),), (*x.shape[:start], 1), x.dtype)
