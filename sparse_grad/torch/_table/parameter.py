"""The guarded Parameter, and the guarded aliases that its `.data` and `.detach()` give."""

import sys
import weakref
from enum import Enum, auto
from typing import Any

from torch import Tensor, nn

from .._callers import is_users
from .._internals import (
    may_be_compiling,
    reporting_alias,
    swap,
    tensor_users,
    uncompiled,
    unguarded,
    without_torch_function,
)
from .guard import METADATA, Guarded, owner_of, set_owner

_DATA, _GRAD = (vars(Tensor.__base__)[name] for name in ("data", "grad"))
_OWN_ATTRIBUTES = ("requires_grad", "grad_fn", "requires_grad_")
_SHARED_ATTRIBUTES = ("shape", "ndim", "dtype", "device", "layout", "nbytes", "itemsize")


class _Caller(Enum):
    USER = auto()
    LIBRARY = auto()  # PyTorch's own code, such as `state_dict` or the compiler, gets plain tensors.
    NEW_PARAMETER = auto()  # `nn.Parameter(tensor)` insists that `detach` keeps the type.


def _caller() -> _Caller:
    """Who has called the method that asks."""
    if may_be_compiling():
        return _Caller.LIBRARY
    if (frame := sys._getframe(2)).f_code is nn.Parameter.__new__.__code__:
        return _Caller.NEW_PARAMETER
    return _Caller.USER if is_users(frame) else _Caller.LIBRARY


@uncompiled  # The compiler would turn this back into `tensor.data`, which calls it again.
def _plain_data(tensor: Tensor) -> Tensor:
    return _DATA.__get__(tensor)


class GuardedParameter(Guarded, nn.Parameter):
    """A table. The gradient of its lookups is a `RowGradient`."""

    __torch_function__ = vars(Guarded)["__torch_function__"]

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return nn.Parameter(*args, **kwargs)  # Libraries rebuild a parameter with `type(parameter)(data)`.

    def detach(self) -> Tensor:
        if (caller := _caller()) is _Caller.USER:
            return GuardedAlias.of(self, Tensor.detach)
        if caller is _Caller.LIBRARY:
            return Tensor.detach(self)
        table = Tensor._make_subclass(GuardedParameter, Tensor.detach(self))
        set_owner(table, owner_of(self).twin())
        return table

    @property  # type: ignore[override]
    def data(self) -> Tensor:
        return GuardedAlias.of(self, _DATA.__get__) if _caller() is _Caller.USER else _plain_data(self)

    @data.setter
    @uncompiled
    def data(self, value: Tensor) -> None:
        _DATA.__set__(self, value)
        if table := owner_of(self):
            with without_torch_function():
                table.follow(self)

    # Each `zero_grad` and clipping asks for this, and the guard would cost several times as much.
    @property  # type: ignore[override]
    @uncompiled
    def grad(self) -> Tensor | None:
        with without_torch_function():
            return _GRAD.__get__(self)

    @grad.setter
    @uncompiled
    def grad(self, gradient: Tensor | None) -> None:
        with without_torch_function():
            _GRAD.__set__(self, gradient)

    @grad.deleter
    def grad(self) -> None:
        self.grad = None


class GuardedAlias(Guarded):
    """It tells its shape and device, and gives single rows, without settling its table.

    Any other use settles the table and makes this a plain tensor. C++ code can read memory without calling
    an operator, but it asks for the sizes first. So here that question comes to Python, and settles too.
    """

    _inner: Tensor  # a plain tensor over the same memory

    @staticmethod
    def of(source: Guarded, detach: Any) -> "GuardedAlias":
        with unguarded():
            inner = detach(source._stand_in())
            alias = reporting_alias(GuardedAlias, inner)
        set_owner(alias, table := owner_of(source))
        alias._inner = inner
        table.log.note_access()
        return alias

    @classmethod
    @uncompiled
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if is_attribute := name == "__get__":
            name = func.__self__.__name__
        is_shared = (
            (name in _SHARED_ATTRIBUTES or name.startswith("is_")) if is_attribute else name in METADATA
        )
        if is_shared and args and type(args[0]) is cls:
            return func(args[0]._inner, *args[1:], **kwargs)
        return super().__torch_function__(func, types, args, kwargs)

    @staticmethod
    def _is_settled_by(name: str, func: Any, args: Any) -> bool:
        return (func.__self__.__name__ if name == "__get__" else name) not in _OWN_ATTRIBUTES

    @classmethod
    @uncompiled
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func.overloadpacket.__name__.removeprefix("sym_") not in _QUESTIONS:
            return super().__torch_dispatch__(func, types, args, kwargs)
        owner_of(args[0]).settle()
        return func(args[0]._inner, *args[1:], **(kwargs or {}))

    def _stand_in(self) -> Tensor:
        return self._inner

    def _settle(self, kind: type[Tensor] = Tensor) -> None:
        owner_of(self).settle()
        with unguarded():
            if tensor_users(self) == 1 and not weakref.getweakrefs(self):
                plain = Tensor._make_subclass(kind, self._inner, self.requires_grad)
                plain.grad = self.grad
                if swap(self, plain):
                    self.__dict__ = {key: value for key, value in vars(self).items() if key != "_inner"}

    def _plain(self) -> Tensor:
        self._settle()
        return self._inner.detach() if type(self) is GuardedAlias else self

    def detach(self) -> Tensor:
        return Tensor.detach(self) if _caller() is _Caller.LIBRARY else GuardedAlias.of(self, Tensor.detach)

    @property
    def _is_param(self) -> bool:
        return False

    @_is_param.setter
    def _is_param(self, _: bool) -> None:
        """This is how `nn.Parameter(alias)` marks a subclass. It is to give the class that was asked for."""
        caller = sys._getframe(1)
        self._settle(
            caller.f_locals["cls"] if caller.f_code is nn.Parameter.__new__.__code__ else nn.Parameter
        )


_QUESTIONS = {
    *("size", "stride", "dim", "numel", "storage_offset", "is_contiguous"),
    *("is_strides_like_format", "is_non_overlapping_and_dense"),
}
