"""Arrays as the kernels like them: aligned to cache lines, on huge pages, and packed."""

import numpy as np
from numpy.typing import DTypeLike

from .. import _kernels
from .dtypes import native


def empty(shape: int | tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Like `np.empty`. Batch-sized blocks are recycled, so they cost no page faults."""
    return _kernels.new_array(shape if isinstance(shape, tuple) else (shape,), np.dtype(dtype), False)


def zeros(shape: int | tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Like `np.zeros`. Pages are committed when they are first written."""
    return _kernels.new_array(shape if isinstance(shape, tuple) else (shape,), np.dtype(dtype), True)


def packed(array: np.ndarray) -> np.ndarray:
    """`array`, or a copy if the elements of a row are not adjacent, aligned and in native byte order."""
    if _kernels.is_packed(array):
        return array
    copy = empty(array.shape, native(array.dtype))
    copy[...] = array
    return copy
