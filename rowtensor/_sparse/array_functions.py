"""The NumPy functions, other than ufuncs, that accept sparse values."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from .._base.checks import as_int
from .._base.dtypes import common_dtype
from .base import SparseTensor
from .elementwise import is_sparse, map_values, no_sparse_form
from .moments import with_date


def call(function: Callable, args: tuple, kwargs: dict[str, Any]) -> Any:
    """Run the sparse form of a NumPy function, or raise TypeError."""
    name = f"{function.__module__}.{function.__name__}"
    if function not in _SPARSE_FORMS:
        raise no_sparse_form(name)
    try:
        inspect.signature(_SPARSE_FORMS[function]).bind(*args, **kwargs)
    except TypeError as error:
        raise no_sparse_form(f"{name} with these arguments ({error})") from None
    return _SPARSE_FORMS[function](*args, **kwargs)


def concatenate(tensors: Sequence[SparseTensor], axis: int = 0) -> SparseTensor:
    if not all(map(is_sparse, tensors)):
        raise no_sparse_form("concatenating sparse values with dense arrays")
    first = tensors[0]
    axis = normalize_axis_index(as_int(axis, "axis"), first.ndim)
    before, after = first.shape[:axis], first.shape[axis + 1 :]
    for tensor in tensors:
        if (tensor.ndim, tensor.shape[:axis], tensor.shape[axis + 1 :]) != (first.ndim, before, after):
            raise ValueError(f"cannot concatenate shapes {first.shape} and {tensor.shape} on axis {axis}")
    length = sum(tensor.shape[axis] for tensor in tensors)
    if length > np.iinfo(np.int64).max:
        raise ValueError(f"the concatenated axis must be shorter than 2**63, got {length}")
    dtype = common_dtype(*tensors)
    parts = [tensor.astype(dtype) for tensor in tensors]
    if len(set(map(type, parts))) > 1:
        parts = [part.to_row_tensor() for part in parts]
    unchanged = [None if i == axis else i for i in range(first.ndim)]
    return parts[0]._concatenate(parts, axis, with_date((*before, length, *after), first.shape, unchanged))


def nan_to_num(x: np.ndarray, copy: Any = True, *args: Any, **kwargs: Any) -> np.ndarray:
    """It always copies, since the values may be borrowed."""
    return np.nan_to_num(x, True, *args, **kwargs)


def _on_values(function: Callable) -> Callable:
    """The sparse form of an elementwise function whose other arguments are numbers."""

    def sparse_form(*args: Any, **kwargs: Any) -> SparseTensor:
        def evaluate(*operands: Any) -> np.ndarray:
            return function(*operands[: len(args)], **dict(zip(kwargs, operands[len(args) :], strict=True)))

        return map_values(evaluate, [*args, *kwargs.values()], function.__name__)

    return sparse_form


def _on_dtype(function: Callable) -> Callable:
    """The sparse form of a function that reads only the dtypes of its arguments."""
    return lambda *args: function(*(np.empty(0, x.dtype) if is_sparse(x) else x for x in args))


def _method(name: str) -> Callable:
    """The sparse form of a function that only one of the two types has, as a method."""

    def sparse_form(a: Any, *args: Any, **kwargs: Any) -> Any:
        if not (is_sparse(a) and hasattr(a, name)):
            raise TypeError(
                f"{name} is not defined for a {type(a).__name__}; call to_coo() or to_dense() first"
            )
        return getattr(a, name)(*args, **kwargs)

    return sparse_form


_SPARSE_FORMS: dict[Callable, Callable] = {
    np.concatenate: concatenate,
    np.shape: lambda a: a.shape,
    np.ndim: lambda a: a.ndim,
    np.size: lambda a, axis=None: math.prod(a.shape) if axis is None else a.shape[axis],
    np.copy: lambda a: a.copy(),
    np.astype: lambda x, dtype, copy=True: x.astype(dtype, copy=copy),
    np.transpose: lambda a, axes=None: _method("transpose")(a, axes),
    np.reshape: lambda a, shape: _method("reshape")(a, shape),
    np.sum: lambda a, axis=None, *, keepdims=False: _method("sum")(a, axis, keepdims=keepdims),
    np.nan_to_num: _on_values(nan_to_num),
    **{f: _on_values(f) for f in (np.clip, np.round, np.around, np.real, np.imag)},
    **{f: _on_dtype(f) for f in (np.result_type, np.iscomplexobj, np.isrealobj)},
}
