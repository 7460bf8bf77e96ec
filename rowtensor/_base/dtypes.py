"""The value types: which have kernels, what they are summed in, and casts between them.

bfloat16 comes from ml_dtypes, which is slower to import than NumPy and all of this library together. So we
recognise the type by its name, and import it only to make an array of it.
"""

import functools
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike

from .. import _kernels

PYTHON_NUMBERS = (bool, int, float, complex)
_FLOAT32: np.dtype = np.dtype(np.float32)
# Every op asks these questions. By type too, since dtypes with different C types can be equal.
_remembered = functools.lru_cache(maxsize=None, typed=True)

if TYPE_CHECKING:
    bfloat16: np.dtype
else:

    def __getattr__(name: str) -> np.dtype:
        if name != "bfloat16":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return globals().setdefault(name, as_dtype(name))


def as_dtype(dtype: DTypeLike) -> np.dtype:
    """`np.dtype`, which also knows the name "bfloat16" in a process that has not used that type yet."""
    try:
        return np.dtype(dtype)
    except TypeError:
        import ml_dtypes  # noqa: F401  (tells NumPy its names)
    return np.dtype(dtype)


@_remembered
def is_bfloat16(dtype: np.dtype) -> bool:
    return dtype.type.__name__ == "bfloat16" and dtype.type.__module__ == "ml_dtypes"


@_remembered
def is_half(dtype: DTypeLike) -> bool:
    dtype = np.dtype(dtype)
    return dtype.type is np.float16 or is_bfloat16(dtype)


@_remembered
def has_kernel(dtype: DTypeLike) -> bool:
    dtype = np.dtype(dtype)
    return dtype.type in (np.float32, np.float64) or is_half(dtype)


@_remembered
def is_floating(dtype: DTypeLike) -> bool:
    dtype = np.dtype(dtype)
    return dtype.kind == "f" or is_bfloat16(dtype)


@_remembered
def is_inexact(dtype: DTypeLike) -> bool:
    dtype = np.dtype(dtype)
    return dtype.kind in "fc" or is_bfloat16(dtype)


def native(dtype: np.dtype) -> np.dtype:
    return dtype if dtype.isnative else dtype.newbyteorder("=")


@_remembered
def accumulator(dtype: DTypeLike) -> np.dtype:
    """The type in which values of `dtype` are summed, and in which their kernels compute."""
    dtype = np.dtype(dtype)
    return _FLOAT32 if is_half(dtype) else native(dtype)


def common_dtype(*operands: Any) -> np.dtype:
    """NumPy's promotion of arrays, sparse values and numbers, with bfloat16 treated as float16 is."""
    kinds = [x if type(x) in PYTHON_NUMBERS else x.dtype for x in operands]
    bfloat16s = [kind for kind in kinds if isinstance(kind, np.dtype) and is_bfloat16(kind)]
    if not bfloat16s:
        return np.result_type(*kinds)
    dtypes = [kind for kind in kinds if isinstance(kind, np.dtype)]
    result = np.result_type(*(np.float16 if isinstance(k, np.dtype) and k in bfloat16s else k for k in kinds))
    if result != np.float16:
        return result
    return np.dtype(np.float32) if np.float16 in dtypes else native(bfloat16s[0])


@_remembered
def share_kernel(a: np.dtype, b: np.dtype) -> bool:
    """Whether one kernel can take values of both types."""
    return has_kernel(a) and has_kernel(b) and accumulator(a) == accumulator(b)


def finfo(dtype: DTypeLike) -> Any:
    """`np.finfo`, for bfloat16 too."""
    dtype = native(np.dtype(dtype))
    if dtype.type.__module__ != "ml_dtypes":
        return np.finfo(dtype)
    import ml_dtypes

    return ml_dtypes.finfo(dtype)


def cast(array: np.ndarray, dtype: DTypeLike) -> np.ndarray:
    """`array.astype(dtype, copy=False)`, with vector instructions between float32 and half precision."""
    source, target = array.dtype, np.dtype(dtype)
    if source == target:
        return array
    narrows = source == _FLOAT32 and is_half(target) and target.isnative
    widens = target == _FLOAT32 and is_half(source) and source.isnative
    if (
        (narrows or widens)
        and isinstance(array, np.ndarray)
        and array.flags.c_contiguous
        and array.flags.aligned
    ):
        return _kernels.cast_half(array.reshape(-1), target).reshape(array.shape)
    return array.astype(target)
