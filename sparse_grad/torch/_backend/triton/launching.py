"""How kernels are declared and launched, the tile that a program works on, and the types of its numbers."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

TYPES = {
    torch.float16: tl.float16,
    torch.bfloat16: tl.bfloat16,
    torch.float32: tl.float32,
    torch.float64: tl.float64,
}
_NUMBERS_PER_WARP, _USUAL_WARPS, _MOST_WARPS = 128, 4, 16
# With assertions on, Triton would also check every sum of integers.
_OPTIONS = {"sanitize_overflow": False, "enable_fp_fusion": True}
_compiled: dict[tuple[Any, ...], tuple[Any, list[Any]]] = {}


def kernel(function: Callable[..., None]) -> Any:
    """`triton.jit`, with assertions on, and compiled once for all values of its integers."""
    parameters = inspect.signature(function).parameters
    integers = [name for name in parameters if str(parameters[name].annotation) in ("int32", "int64")]
    return triton.jit(function, do_not_specialize=integers, debug=True)


@functools.cache
def tile(width: int, is_pass: bool = False, has_whole_rows: bool = False) -> Mapping[str, int]:
    """A program takes `ROWS` rows, `COLUMNS` at a time. Only a pass over a table has enough for several."""
    columns = triton.next_power_of_2(max(width, 1))
    if not has_whole_rows:
        columns = min(columns, _USUAL_WARPS * _NUMBERS_PER_WARP)
    numbers = max(columns, (_USUAL_WARPS if is_pass else 1) * _NUMBERS_PER_WARP)
    warps = min(numbers // _NUMBERS_PER_WARP, _MOST_WARPS)
    return {"WIDTH": width, "ROWS": numbers // columns, "COLUMNS": columns, "num_warps": warps}


def blocks(count: int, size: int) -> int:
    return -(-count // size)


def prepared(function: Any, grid: tuple[int, int], *arguments: Any, **constants: Any) -> Callable[[], None]:
    """A function that queues a kernel on the device of its first argument. The kernel is compiled now.

    We keep what Triton compiles, since its own way to find that again would add a third to a step.
    """
    first = arguments[0]
    pointers = [(x.dtype, x.data_ptr() % 16) if isinstance(x, Tensor) else x is None for x in arguments]
    if (key := (function.fn, first.device, *pointers, *constants.values())) not in _compiled:
        with torch.cuda.device_of(first):
            compiled = function.warmup(*arguments, grid=grid, **constants, **_OPTIONS)
            if compiled is not None:  # The interpreter compiles nothing.
                compiled[1, 1, 1]  # This loads it onto the device.
        _compiled[key] = (
            compiled or function,
            [constants[name] for name in function.arg_names[len(arguments) :]],
        )
    runnable, in_order = _compiled[key]

    def queue() -> None:
        with torch.cuda.device_of(first):
            runnable[(*grid, 1)](*arguments, *in_order)

    return queue


def launch(function: Any, grid: tuple[int, int], *arguments: Any, **constants: Any) -> None:
    prepared(function, grid, *arguments, **constants)()


def wide(dtype: torch.dtype) -> torch.dtype:
    """The type in which it is summed and updated."""
    return torch.float64 if dtype is torch.float64 else torch.float32


@triton.jit
def load_wide(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    values = tl.load(pointers, mask, 0)
    if pointers.dtype.element_ty != tl.float64:
        values = values.to(tl.float32)
    return values


@triton.jit
def store_rounded(pointers: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    if pointers.dtype.element_ty == tl.bfloat16:  # The interpreter's own cast truncates.
        bits = values.to(tl.float32).to(tl.int32, bitcast=True)
        nearest_even = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        values = tl.where(values == values, nearest_even, 0x7FC0).to(tl.int16).to(tl.bfloat16, bitcast=True)
    tl.store(pointers, values, mask)
