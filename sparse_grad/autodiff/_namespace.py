"""The Array API namespace of traced values: NumPy's, with an `asarray` that keeps the gradient."""

from __future__ import annotations

from typing import Any

import numpy as np

from ._operand import is_traced, resolve

__array_api_version__ = np.__array_api_version__


def asarray(obj: Any, /, dtype: Any = None, *, device: Any = None, copy: bool | None = None) -> Any:
    """As `numpy.asarray`, but a traced value stays traced."""
    if not is_traced(obj):
        return np.array(obj, dtype, copy=copy).to_device(device or "cpu")
    obj = resolve(obj).to_device(device or "cpu")
    if dtype is None or obj.dtype == dtype:
        return obj.copy() if copy else obj
    if copy is False:
        raise ValueError(f"copy=False, but going from {obj.dtype} to {np.dtype(dtype)} takes a copy")
    return obj.astype(dtype)


def __getattr__(name: str) -> Any:
    if name.startswith("_") and name != "__array_namespace_info__":
        raise AttributeError(f"the array namespace has no attribute {name!r}")
    return getattr(np, name)
