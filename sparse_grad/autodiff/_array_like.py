"""The operators, methods and dispatch protocols by which an Operand passes for a NumPy array."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator
from typing import Any

import numpy as np

from rowtensor.lowlevel import as_values

from . import _namespace
from ._operand import Operand, is_traced, map_operands, plain, resolve
from ._registry import IMPLEMENTATIONS, WITH_SPARSE, Function, call, name_of, no_rule

# Operand types that need no conversion, so that an operator can skip NumPy's dispatch.
# Traced and Parameter add themselves.
DIRECT_OPERANDS: set[type] = {np.ndarray, float, int, bool, complex, np.float32, np.float64}
_WRITE_TO_FIRST_ARGUMENT = (np.copyto, np.put, np.place, np.putmask, np.fill_diagonal, np.put_along_axis)


def _dispatch(target: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Differentiate `target` if an argument is traced; else call it on the plain arrays."""
    traced = []

    def visit(operand: Operand) -> Any:
        value = operand._resolved()
        if isinstance(value, Operand):
            traced.append(value)
        return value

    values, keywords = map_operands(visit, (args, kwargs))
    if traced:
        return call(target, values, keywords)
    result = target(*values, **keywords)
    writes_first = target in _WRITE_TO_FIRST_ARGUMENT or getattr(target, "__name__", "") == "at"
    map_operands(lambda operand: operand._mark_updated(), args[:1] if writes_first else kwargs.get("out"))
    return result


def _binary(ufunc: np.ufunc, on_arrays: Function) -> Function:
    def method(self: Operand, other: Any) -> Any:
        if type(other) in DIRECT_OPERANDS and ufunc in IMPLEMENTATIONS:
            return IMPLEMENTATIONS[ufunc][0](self, other)
        if not is_traced(self):
            return on_arrays(self._plain(), other)  # an array's operator may defer, as to a SciPy matrix
        return NotImplemented if _opts_out(other) else ufunc(self, other)

    return method


def _reflected(ufunc: np.ufunc, on_arrays: Function) -> Function:
    def method(self: Operand, other: Any) -> Any:
        if type(other) in DIRECT_OPERANDS and ufunc in IMPLEMENTATIONS:
            return IMPLEMENTATIONS[ufunc][0](other, self)
        if not is_traced(self):
            return on_arrays(other, self._plain())
        return NotImplemented if _opts_out(other) else ufunc(other, self)

    return method


def _opts_out(other: Any) -> bool:
    return getattr(other, "__array_ufunc__", True) is None


def _is_foreign(kind: type) -> bool:
    """Tell whether `kind` is another library's stand-in for an array, which NumPy should ask in turn.

    A data-frame column overrides only ufuncs and converts itself to an array, so it counts as data.
    """
    if issubclass(kind, (np.ndarray, Operand)) or hasattr(kind, "to_dense"):
        return False
    overrides_ufuncs = hasattr(kind, "__array_ufunc__")
    return hasattr(kind, "__array_function__") or (overrides_ufuncs and not hasattr(kind, "__array__"))


def _in_place(ufunc: np.ufunc, symbol: str, update: Function) -> Function:
    def method(self: Operand, other: Any) -> Any:
        if self._rebinds():
            return ufunc(self, other)
        if is_traced(self) or is_traced(other):
            raise TypeError(
                f"a {symbol}= b writes in place, which would lose the gradient. Write a = a {symbol} b"
            )
        update(self._plain(), resolve(other))
        self._mark_updated()
        return self

    return method


def _operators(ufunc: np.ufunc, symbol: str, name: str) -> tuple[Function, Function, Function]:
    on_arrays, update = getattr(operator, name), getattr(operator, f"i{name}")
    return _binary(ufunc, on_arrays), _reflected(ufunc, on_arrays), _in_place(ufunc, symbol, update)


def _method(name: str) -> Function:
    """Return the array method `name`, which on a traced value is the NumPy function of that name."""
    function = getattr(np, name)

    def method(self: Operand, *args: Any, **kwargs: Any) -> Any:
        value = self._resolved()
        if isinstance(value, Operand) or any(map(is_traced, (*args, *kwargs.values()))):
            return call(function, (value, *args), kwargs)
        return getattr(value, name)(*args, **kwargs)

    method.__name__ = name
    method.__doc__ = f"As `numpy.ndarray.{name}`."
    return method


def _untraced_method(name: str, writes: bool = False) -> Function:
    """Return an array method that works only outside differentiation."""

    def method(self: Operand, *args: Any, **kwargs: Any) -> Any:
        result = getattr(self._untraced(f"the method {name}"), name)(*args, **kwargs)
        if writes:
            self._mark_updated()
        return result

    method.__name__ = name
    method.__doc__ = f"As `numpy.ndarray.{name}`; a TypeError on a value that is being differentiated."
    return method


class ArrayOperand(Operand):
    """An Operand with the interface of an array."""

    __slots__ = ()

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the array."""
        return self._source().shape

    @property
    def dtype(self) -> np.dtype[Any]:
        """The dtype of the array."""
        return self._source().dtype

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        """The bytes of one element."""
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        """The bytes of all elements."""
        return self.size * self.itemsize

    @property
    def T(self) -> Any:
        """The array with its axes reversed."""
        return self.transpose()

    @property
    def mT(self) -> Any:
        """The array with its last two axes swapped."""
        return self.swapaxes(-1, -2)

    @property
    def real(self) -> Any:
        """The real part."""
        return _dispatch(np.real, (self,), {})

    @property
    def imag(self) -> Any:
        """The imaginary part."""
        return _dispatch(np.imag, (self,), {})

    @property
    def device(self) -> str:
        """Where the values are, as the Array API asks: ``"cpu"``."""
        return "cpu"

    def to_device(self, device: str, /, *, stream: None = None) -> Any:
        """Return this value. The only device is ``"cpu"``."""
        if device != "cpu" or stream is not None:
            raise ValueError(f"the only device is 'cpu', which has no streams; got {device!r} and {stream!r}")
        return self

    def __array_namespace__(self, *, api_version: str | None = None) -> Any:
        np.empty(0).__array_namespace__(api_version=api_version)  # type: ignore[arg-type]  # checks the version
        return _namespace

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        if method != "__call__":
            if not any(map(is_traced, inputs)):
                return _dispatch(getattr(ufunc, method), inputs, kwargs)
            if method == "at":
                raise no_rule(f"{name_of(ufunc)}.at")
            return call(getattr(np.ufunc, method), (ufunc, *map(resolve, inputs)), kwargs)
        if not DIRECT_OPERANDS.issuperset(map(type, inputs)):
            inputs = tuple(map(resolve, inputs))
            if not any(map(is_traced, inputs)):
                return _dispatch(ufunc, inputs, kwargs)
            if any(_is_foreign(type(x)) for x in inputs):
                return NotImplemented
            if any(hasattr(x, "to_dense") or (ufunc is np.matmul and hasattr(x, "tocsr")) for x in inputs):
                return WITH_SPARSE["ufunc"](ufunc, inputs, kwargs)
            name = f"an operand of {ufunc.__name__}"
            inputs = tuple(x if type(x) in DIRECT_OPERANDS else as_values(x, name) for x in inputs)
        elif not isinstance(self._resolved(), Operand):
            return _dispatch(ufunc, inputs, kwargs)
        elif not kwargs and ufunc in IMPLEMENTATIONS:
            return IMPLEMENTATIONS[ufunc][0](*inputs)
        return call(ufunc, inputs, kwargs)

    def __array_function__(
        self, function: Function, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if not is_traced(self):
            return _dispatch(function, args, kwargs)
        if not DIRECT_OPERANDS.issuperset(types) and any(map(_is_foreign, types)):
            return NotImplemented
        return call(function, args, kwargs)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        value = self._untraced(
            "Conversion to an array (np.asarray, np.array, a write into an array, or a method of a data "
            "frame, as in frame @ x, for which write frame.to_numpy() @ x)"
        )
        return np.array(value, dtype=dtype, copy=copy)

    def _as_sparse(self, build: Function) -> Any:
        """Return the sparse value that ``build(array)`` makes, with these values in place of the array."""
        checked = build(self._plain())
        return WITH_SPARSE["make"](checked.indices, self.reshape(checked.values.shape), checked.shape)

    def __getitem__(self, key: Any) -> Any:
        value = self._resolved()
        return IMPLEMENTATIONS[operator.getitem][0](value, key) if isinstance(value, Operand) else value[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self._untraced("An in-place write")[key] = resolve(value)
        self._mark_updated()

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of unsized object")
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return (self[i] for i in range(len(self)))

    def __contains__(self, item: Any) -> bool:
        return plain(item) in self._plain()

    def __bool__(self) -> bool:
        return bool(self._plain())

    def __int__(self) -> int:
        return int(self._plain())

    def __float__(self) -> float:
        return float(self._untraced("float(x)"))

    def __complex__(self) -> complex:
        return complex(self._untraced("complex(x)"))

    def __round__(self, ndigits: int | None = None) -> Any:
        return round(self._plain()[()], ndigits)

    def __format__(self, spec: str) -> str:
        return format(self._plain(), spec) if spec else str(self)

    def __neg__(self) -> Any:
        return IMPLEMENTATIONS[np.negative][0](self)

    def __pos__(self) -> Any:
        return self.copy()

    def __abs__(self) -> Any:
        return np.absolute(self)

    __add__, __radd__, __iadd__ = _operators(np.add, "+", "add")
    __sub__, __rsub__, __isub__ = _operators(np.subtract, "-", "sub")
    __mul__, __rmul__, __imul__ = _operators(np.multiply, "*", "mul")
    __truediv__, __rtruediv__, __itruediv__ = _operators(np.divide, "/", "truediv")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators(np.floor_divide, "//", "floordiv")
    __mod__, __rmod__, __imod__ = _operators(np.remainder, "%", "mod")
    __pow__, __rpow__, __ipow__ = _operators(np.power, "**", "pow")
    __matmul__, __rmatmul__, __imatmul__ = _operators(np.matmul, "@", "matmul")

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __eq__(self, other: Any) -> Any:
        return self._plain() == plain(other)

    def __ne__(self, other: Any) -> Any:
        return self._plain() != plain(other)

    def __lt__(self, other: Any) -> Any:
        return self._plain() < plain(other)

    def __le__(self, other: Any) -> Any:
        return self._plain() <= plain(other)

    def __gt__(self, other: Any) -> Any:
        return self._plain() > plain(other)

    def __ge__(self, other: Any) -> Any:
        return self._plain() >= plain(other)

    __hash__ = object.__hash__

    def reshape(self, *shape: Any, **kwargs: Any) -> Any:
        """As `numpy.ndarray.reshape`."""
        return self._reshape(shape[0] if len(shape) == 1 else shape, **kwargs)

    def transpose(self, *axes: Any) -> Any:
        """As `numpy.ndarray.transpose`."""
        return self._transpose(axes[0] if len(axes) == 1 else axes or None)

    def flatten(self, order: str = "C") -> Any:
        """As `numpy.ndarray.flatten`."""
        return self.ravel(order).copy()

    def clip(self, min: Any = None, max: Any = None, **kwargs: Any) -> Any:
        """As `numpy.ndarray.clip`."""
        return np.clip(self, min, max, **kwargs)

    _reshape, _transpose = _method("reshape"), _method("transpose")
    astype, copy, ravel, squeeze, swapaxes = map(_method, ["astype", "copy", "ravel", "squeeze", "swapaxes"])
    sum, mean, prod, var, std = map(_method, ["sum", "mean", "prod", "var", "std"])
    max, min, cumsum, cumprod = map(_method, ["max", "min", "cumsum", "cumprod"])
    dot, take, repeat, diagonal, trace = map(_method, ["dot", "take", "repeat", "diagonal", "trace"])
    conj, conjugate, round, all, any = map(_method, ["conj", "conjugate", "round", "all", "any"])
    argmax, argmin, argsort, nonzero = map(_method, ["argmax", "argmin", "argsort", "nonzero"])
    argpartition, searchsorted = map(_method, ["argpartition", "searchsorted"])
    item, tolist, tobytes, view = map(_untraced_method, ["item", "tolist", "tobytes", "view"])
    fill, sort, put = (_untraced_method(name, writes=True) for name in ["fill", "sort", "put"])
