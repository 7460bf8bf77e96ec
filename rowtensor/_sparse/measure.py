"""The norm of a gradient and whether it is finite, in one pass."""

import math
from typing import NamedTuple

import numpy as np

from .. import _kernels
from .._base.dtypes import accumulator, cast, finfo, has_kernel, is_half
from .._base.memory import packed
from .tensors import RowTensor

# Below this, squares that underflowed in float32 could matter.
_LEAST_TRUSTED_SQUARES = 2.0**-70


class Measure(NamedTuple):
    norm: float
    finite: bool


def measure(x: np.ndarray | RowTensor) -> Measure:
    """The L2 norm of the dense equivalent of `x`, and whether all of that is finite."""
    if isinstance(x, RowTensor):
        entries = x._entries
        if has_kernel(x.dtype):
            squares = _kernels.sum_of_squares(entries.groups(), packed(entries.source), entries.scale)
            if _is_trusted(squares, x.dtype):
                return Measure(math.sqrt(squares), True)
        return _measure_carefully(entries.summed(accumulator(x.dtype)).source, x.dtype)
    array = np.asarray(x)
    if has_kernel(array.dtype):
        squares = _kernels.sum_of_squares(None, packed(array.ravel(order="K")), 1.0)
        if _is_trusted(squares, array.dtype):
            return Measure(math.sqrt(squares), True)
    return _measure_carefully(cast(array, accumulator(array.dtype)), array.dtype)


def _is_trusted(squares: float, dtype: np.dtype) -> bool:
    # A sum that is finite in float32 may still be beyond the range of a half-precision type.
    ceiling = float(finfo(dtype).max) ** 2 if is_half(dtype) else math.inf
    return _LEAST_TRUSTED_SQUARES < squares < ceiling


def _measure_carefully(values: np.ndarray, dtype: np.dtype) -> Measure:
    """Scale by the largest magnitude first, so that no square overflows or vanishes."""
    if values.dtype.kind == "c":  # A magnitude can overflow where its parts are finite.
        values = np.stack([values.real, values.imag])
    sizes = np.abs(values if values.dtype.kind == "f" else values.astype(np.float64))
    largest = sizes.max(initial=0)
    with np.errstate(over="ignore"):
        stored = float(largest.astype(dtype) if is_half(dtype) else largest)
    if stored == 0 == largest or not math.isfinite(stored):
        return Measure(stored, stored == 0)
    return Measure(float(largest) * math.sqrt(np.square(sizes / largest).sum(dtype=np.float64)), True)
