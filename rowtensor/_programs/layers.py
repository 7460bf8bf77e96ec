"""The passes around a dense layer's matrix products, each made once and on all threads."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from .._base.memory import empty
from .._kernels import Opcode
from .blocks import SCRATCH, BlockProgram, Place

_LEAST = 2**15  # elements
_ROWS_AT_ONCE = 64
# Right after a product, BLAS's threads still spin on the other cores, so a helper is slow to start.
_TASK_BYTES = 2**20


def worth_a_pass(*matrices: Any) -> bool:
    """Whether the functions here take these arrays, and are quicker at them than NumPy."""
    first = matrices[0]
    return all(
        type(x) is np.ndarray
        and x.size >= _LEAST
        and x.ndim == 2
        and (x.shape, x.dtype) == (first.shape, first.dtype)
        and x.dtype in (np.float32, np.float64)
        and x.strides[1] == x.itemsize
        and x.flags.aligned
        for x in matrices
    )


def add_bias(out: np.ndarray, bias: np.ndarray, rectify: bool) -> None:
    """`out += bias`, and then `maximum(out, 0)` if `rectify`, in place."""
    floor = np.full(1, 0 if rectify else -np.inf, out.dtype)
    program = _biasing(out.shape[1], out.itemsize, out.strides[0])
    program.run([out, np.array(bias), floor], len(out))


@functools.lru_cache(maxsize=64)
def _biasing(width: int, itemsize: int, stride: int) -> BlockProgram:
    program = BlockProgram(width * itemsize, _TASK_BYTES)
    out, bias, floor = Place(0, 0, (stride, itemsize)), Place(1, 0, (0, itemsize)), Place(2, 0, (0, 0))
    sums = Place(SCRATCH, program.reserve(width * itemsize), (width * itemsize, itemsize))
    program.add(Opcode.ADD, itemsize, (width,), sums, out, bias)
    program.add(Opcode.MAXIMUM, itemsize, (width,), out, sums, floor)
    return program


def where_positive(values: np.ndarray, x: np.ndarray) -> np.ndarray:
    """`where(x > 0, values, 0)`."""
    out = empty(x.shape, x.dtype)
    program = _selecting(x.shape[1], x.itemsize, values.strides[0], x.strides[0])
    program.run([out, values, x, np.zeros(1, x.dtype)], len(x))
    return out


@functools.lru_cache(maxsize=64)
def _selecting(width: int, itemsize: int, *strides: int) -> BlockProgram:
    program, row = BlockProgram(width * itemsize, _TASK_BYTES), width * itemsize
    out, values, x = (Place(array, 0, (stride, itemsize)) for array, stride in enumerate((row, *strides)))
    zero, is_positive = Place(3, 0, (0, 0)), Place(SCRATCH, program.reserve(row), (row, itemsize))
    program.add(Opcode.LESS, itemsize, (width,), is_positive, zero, x)
    program.add(Opcode.WHERE, itemsize, (width,), out, is_positive, values, zero)
    return program


def column_sums(x: np.ndarray) -> np.ndarray:
    """`x.sum(0)`."""
    runs = len(x) // _ROWS_AT_ONCE
    partial = empty((runs, x.shape[1]), x.dtype)
    _summing(x.shape[1], x.itemsize, x.strides[0]).run([partial, np.ones(1, x.dtype), x], runs)
    return partial.sum(0) + x[runs * _ROWS_AT_ONCE :].sum(0)


@functools.lru_cache(maxsize=64)
def _summing(width: int, itemsize: int, stride: int) -> BlockProgram:
    program = BlockProgram(_ROWS_AT_ONCE * width * itemsize, _TASK_BYTES)
    out, ones = Place(0, 0, (width * itemsize, 0, itemsize, 0)), Place(1, 0, (0, 0, 0, 0))
    x = Place(2, 0, (_ROWS_AT_ONCE * stride, 0, itemsize, stride))
    program.add(Opcode.PRODUCT, itemsize, (1, width, _ROWS_AT_ONCE), out, ones, x)
    return program
