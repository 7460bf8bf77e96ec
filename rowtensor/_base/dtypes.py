"""The value types: which have kernels, what they are summed in, and casts between them."""

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

from .. import _kernels

bfloat16: np.dtype = np.dtype(ml_dtypes.bfloat16)
PYTHON_NUMBERS = (bool, int, float, complex)
_FLOAT32: np.dtype = np.dtype(np.float32)
_HALVES = frozenset({np.float16, ml_dtypes.bfloat16})
# The types that have kernels, and what those compute in.
COMPUTED_IN: dict[type, np.dtype] = {
    **dict.fromkeys([*_HALVES, np.float32], _FLOAT32),
    np.float64: np.dtype(np.float64),
}


def is_half(dtype: DTypeLike) -> bool:
    return np.dtype(dtype).type in _HALVES


def has_kernel(dtype: DTypeLike) -> bool:
    return np.dtype(dtype).type in COMPUTED_IN


def is_floating(dtype: DTypeLike) -> bool:
    dtype = np.dtype(dtype)
    return dtype.kind == "f" or dtype.type in _HALVES


def is_inexact(dtype: DTypeLike) -> bool:
    dtype = np.dtype(dtype)
    return dtype.kind in "fc" or dtype.type in _HALVES


def native(dtype: np.dtype) -> np.dtype:
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def accumulator(dtype: DTypeLike) -> np.dtype:
    """The type in which values of `dtype` are summed."""
    dtype = np.dtype(dtype)
    return _FLOAT32 if dtype.type in _HALVES else native(dtype)


def common_dtype(*operands: Any) -> np.dtype:
    """NumPy's promotion of arrays, sparse values and numbers, with bfloat16 treated as float16 is."""
    kinds = [x if type(x) in PYTHON_NUMBERS else x.dtype for x in operands]
    dtypes = [kind for kind in kinds if isinstance(kind, np.dtype)]
    if bfloat16 not in dtypes:
        return np.result_type(*kinds)
    result = np.result_type(*(np.float16 if isinstance(k, np.dtype) and k == bfloat16 else k for k in kinds))
    if result != np.float16:
        return result
    return np.dtype(np.float32) if np.float16 in dtypes else bfloat16


def share_kernel(a: np.dtype, b: np.dtype) -> bool:
    """Whether one kernel can take values of both types."""
    return a.type in COMPUTED_IN and COMPUTED_IN[a.type] is COMPUTED_IN.get(b.type)


def finfo(dtype: DTypeLike) -> Any:
    """`np.finfo`, for bfloat16 too."""
    return ml_dtypes.finfo(native(np.dtype(dtype)))


def cast(array: np.ndarray, dtype: DTypeLike) -> np.ndarray:
    """`array.astype(dtype, copy=False)`, with vector instructions between float32 and half precision."""
    source, target = array.dtype, np.dtype(dtype)
    if source == target:
        return array
    narrows = source == _FLOAT32 and target.type in _HALVES and target.isnative
    widens = target == _FLOAT32 and source.type in _HALVES and source.isnative
    if (
        (narrows or widens)
        and isinstance(array, np.ndarray)
        and array.flags.c_contiguous
        and array.flags.aligned
    ):
        return _kernels.cast_half(array.reshape(-1), target).reshape(array.shape)
    return array.astype(target)
