"""Tensors that catch up on their deferred updates before anything reads or writes their values.

`__torch_function__` sees lookups, and calls that read memory directly. `__torch_dispatch__` sees the
operators that never pass through Python's methods, such as those of `torch.tensor` and TorchScript.
"""

import copy
import functools
import sys
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from .._gradient.hollow import Hollow
from .._internals import (
    delegate_raw_reads,
    give_class,
    on_data_assignment,
    uncompiled,
    unguarded,
    without_torch_function,
)
from .._nested import replaced

F = TypeVar("F", bound=Callable[..., Any])

_DETACH = torch.ops.aten.detach.default
_SHORTCUTS: dict[Any, Callable[..., Any]] = {}
METADATA = {
    *("__len__", "size", "dim", "ndimension", "numel", "nelement"),
    *("stride", "element_size", "storage_offset"),
    *("get_device", "is_contiguous", "is_floating_point", "is_complex", "is_inference", "is_shared"),
    *("new_empty", "new_zeros", "new_ones", "new_full", "new_tensor"),
    *("empty_like", "zeros_like", "ones_like", "full_like", "rand_like", "randn_like"),
}
# The others read values only through operators, where `__torch_dispatch__` sees it.
WITHOUT_VALUES = METADATA | {
    *("__get__", "__dir__", "requires_grad_", "register_hook", "register_post_accumulate_grad_hook"),
    *(
        "retain_grad",
        "backward",
        "grad",
        "to",
        "cpu",
        "cuda",
        "float",
        "double",
        "type",
        "type_as",
        "contiguous",
    ),
    "_has_compatible_shallow_copy_type",
}
_OPERATORS_WITHOUT_VALUES = {name for name in WITHOUT_VALUES if name.startswith("new_") or "_like" in name}


def replaces(*functions: Any) -> Callable[[F], F]:
    """Register a shortcut: a way to do these functions of PyTorch without settling all of a table.

    It takes their arguments. If it returns NotImplemented, or refuses them, the call is left to PyTorch. So
    the error for bad input is PyTorch's own.
    """

    def register(shortcut: F) -> F:
        _SHORTCUTS.update(dict.fromkeys(functions, shortcut))
        return shortcut

    return register


class _Attributes(dict[str, Any]):
    """A tensor's `__dict__`, which keeps its owner beside the attributes and not among them.

    Libraries copy and pickle a Parameter's attributes, and `swap_tensors` refuses one with a weak reference.
    """

    __slots__ = ("owner",)
    owner: Any

    def __reduce__(self) -> tuple[Any, ...]:
        return OrderedDict, (), None, None, iter(self.items())  # a type that `torch.load` trusts


def owner_of(tensor: Tensor) -> Any:
    """Its `Table`, or None. A guarded tensor has one."""
    return attributes.owner if type(attributes := tensor.__dict__) is _Attributes else None


def set_owner(tensor: Tensor, owner: Any) -> None:
    attributes = _Attributes(tensor.__dict__)
    attributes.owner = owner
    tensor.__dict__ = attributes


@delegate_raw_reads
class Guarded(Tensor):
    """A tensor that is settled whenever it is used. Results and copies are plain tensors."""

    @classmethod
    @uncompiled
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with without_torch_function():
            if shortcut := _SHORTCUTS.get(func):
                try:
                    if (result := shortcut(*args, **kwargs)) is not NotImplemented:
                        return result
                except (IndexError, TypeError, ValueError, NotImplementedError):
                    pass
            name = getattr(func, "__name__", "")
            if not cls._is_settled_by(name, func, args):
                if name == "__get__" and func.__self__.__name__ in ("T", "mT"):
                    _note_whole_use(args[0], "its transpose")
                return func(*args, **kwargs)
            for tensor in guarded_in((*args, *kwargs.values())):
                _note_whole_use(tensor, f"`{name}`")
                if isinstance(tensor, Guarded):  # An alias that is given twice is plain by now.
                    tensor._settle()
            if all(kind in (Tensor, nn.Parameter) or issubclass(kind, Guarded | Hollow) for kind in types):
                return func(*args, **kwargs)
            args, kwargs = replaced((args, kwargs), Guarded, lambda tensor: tensor.view_as(tensor))
        return func(*args, **kwargs)  # Another subclass is to have its turn.

    @classmethod
    @uncompiled
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if not all(issubclass(kind, Guarded) for kind in types):
            return NotImplemented
        kwargs = kwargs or {}
        if func.overloadpacket.__name__ not in _OPERATORS_WITHOUT_VALUES:
            for tensor in guarded_in((*args, *kwargs.values())):
                owner_of(tensor).settle()
        with unguarded():
            result = func(*args, **kwargs)
            if func is _DETACH and (kind := _subclass_being_made()):
                return Tensor._make_subclass(kind, result)
            return result

    @staticmethod
    def _is_settled_by(name: str, func: Any, args: Any) -> bool:
        return _replaces_data(func, *args) if name == "__set__" else name not in WITHOUT_VALUES

    def _settle(self) -> None:
        owner_of(self).settle()

    def _stand_in(self) -> Tensor:
        """A tensor that may stand for this one in an `unguarded` block."""
        return self

    def _plain(self) -> Tensor:
        """An ordinary tensor over the same, settled memory."""
        plain = self.detach()
        if isinstance(self, nn.Parameter):
            plain = nn.Parameter(plain, self.requires_grad)
        vars(plain).update(vars(self))
        return plain

    @property
    def __cuda_array_interface__(self) -> Any:
        """CuPy and Numba take the address from this."""
        if not self.is_cuda:
            raise AttributeError("only a tensor on a GPU has __cuda_array_interface__")
        return self._plain().__cuda_array_interface__

    def as_subclass(self, cls: Any) -> Any:
        return self.view_as(self).as_subclass(cls)  # PyTorch 2.7 can't take it from `__torch_dispatch__`.

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return copy.deepcopy(self._plain(), memo)


def guard(tensor: Tensor, kind: type[Guarded], owner: Any) -> bool:
    """Make a tensor a `kind` in place, unless something in PyTorch keeps hold of it as it is."""
    _watch_data_assignments()
    if tensor.layout is not torch.strided or not give_class(tensor, kind):
        return False
    set_owner(tensor, owner)
    return True


@functools.cache
def _watch_data_assignments() -> object:
    """`x.data = table` calls no method of the table, and no operator on it."""

    def prepare(target: Tensor, source: Tensor) -> None:
        if isinstance(source, Guarded) and source is not target:
            owner_of(source).settle()
        elif isinstance(source, Hollow) and type(target) is not type(source):
            source.materialize()

    return on_data_assignment(prepare)


def _subclass_being_made() -> Any:
    """`Tensor._make_subclass(cls, data)`, in a `__new__`, detaches `data` and insists on getting a `cls`."""
    frame = sys._getframe(1)
    while frame.f_code.co_name == "__torch_dispatch__" and frame.f_back is not None:
        frame = frame.f_back
    code = frame.f_code
    if code.co_name != "__new__" or "_make_subclass" not in code.co_names or not code.co_argcount:
        return None
    kind = frame.f_locals.get(code.co_varnames[0])
    return kind if isinstance(kind, type) and issubclass(kind, Tensor) else None


def _replaces_data(setter: Any, tensor: Tensor, value: Any) -> bool:
    """`Module.to` assigns a parameter to its own `.data` if there is nothing to convert."""
    return setter.__self__.__name__ == "data" and value is not tensor


def _note_whole_use(tensor: Guarded, use: str) -> None:
    is_differentiated = isinstance(tensor, nn.Parameter) and tensor.requires_grad and torch.is_grad_enabled()
    if is_differentiated and use not in ("`detach`", "`__set__`"):
        owner_of(tensor).log.note_whole_use(use)


def guarded_in(values: Any) -> list[Guarded]:
    found = []
    for value in values:
        if isinstance(value, Guarded):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += guarded_in(value)
    return found
