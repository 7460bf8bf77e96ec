"""Python's operators and NumPy's dispatch protocols, for sparse values."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from typing import Any, NoReturn

import numpy as np
from numpy.typing import DTypeLike

from .._base.dtypes import has_kernel
from . import array_functions, elementwise
from .base import Sparse, SparseTensor

_OPERANDS = (SparseTensor, float, int, complex, np.generic, np.ndarray, list, tuple)


def _operator(ufunc: np.ufunc, *, reflected: bool = False) -> Callable[[SparseTensor, Any], Any]:
    def method(self: SparseTensor, other: Any) -> Any:
        if not isinstance(other, _OPERANDS):
            return NotImplemented
        return elementwise.apply(ufunc, (other, self) if reflected else (self, other))

    return method


class SparseOperand(SparseTensor):
    """A sparse value that takes part in expressions."""

    __slots__ = ()

    __add__ = _operator(np.add)
    __radd__ = _operator(np.add, reflected=True)
    __sub__ = _operator(np.subtract)
    __rsub__ = _operator(np.subtract, reflected=True)
    __truediv__ = _operator(np.divide)
    __rtruediv__ = _operator(np.divide, reflected=True)
    __floordiv__ = _operator(np.floor_divide)
    __mod__ = _operator(np.remainder)
    __pow__ = _operator(np.power)
    __matmul__ = _operator(np.matmul)
    __rmatmul__ = _operator(np.matmul, reflected=True)
    __lt__ = _operator(np.less)
    __le__ = _operator(np.less_equal)
    __gt__ = _operator(np.greater)
    __ge__ = _operator(np.greater_equal)
    __eq__ = _operator(np.equal)  # type: ignore[assignment]
    __ne__ = _operator(np.not_equal)  # type: ignore[assignment]
    __hash__ = None  # type: ignore[assignment]

    def __mul__(self, other: Any) -> Any:
        # Clipping and loss scaling come here on every step, so a plain factor skips the dispatch.
        if type(other) is float and math.isfinite(other) and has_kernel(self.dtype):
            return self._like(self._entries.scaled(other))
        return (
            elementwise.apply(np.multiply, (self, other)) if isinstance(other, _OPERANDS) else NotImplemented
        )

    __rmul__ = __mul__

    def __neg__(self: Sparse) -> Sparse:
        return elementwise.apply(np.negative, (self,))

    def __pos__(self: Sparse) -> Sparse:
        return self.copy()

    def __abs__(self: Sparse) -> Sparse:
        return elementwise.apply(np.absolute, (self,))

    def __bool__(self) -> NoReturn:
        raise TypeError(f"a {type(self).__name__} has no truth value; test its values or to_dense()")

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NoReturn:
        raise TypeError(
            f"a {type(self).__name__} of shape {self.shape} does not turn dense by itself; call to_dense()"
        )

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if not all(isinstance(x, _OPERANDS) for x in (*inputs, *options.get("out", ()))):
            return NotImplemented
        if method != "__call__":
            raise elementwise.no_sparse_form(f"{ufunc.__name__}.{method}")
        return elementwise.apply(ufunc, inputs, **options)

    def __array_function__(
        self, function: Callable, types: Collection[type], args: tuple, kwargs: dict[str, Any]
    ) -> Any:
        if not all(issubclass(kind, (SparseTensor, np.ndarray)) for kind in types):
            return NotImplemented
        return array_functions.call(function, args, kwargs)
