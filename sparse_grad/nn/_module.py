"""Module: finds the Parameters of a model, and saves and restores them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from types import MemberDescriptorType
from typing import Any, TypeVar

import numpy as np

from rowtensor._checks import as_values
from rowtensor._dtypes import accumulator
from sparse_grad.autodiff import Parameter
from sparse_grad.autodiff._owners import owned

from ._random_state import pack_state, unpack_state

M = TypeVar("M", bound="Module")


class Module:
    """A part of a model. Subclasses assign Parameters and Modules to attributes, and define `forward`.

    These are found in attributes, lists, tuples and dicts, in order of assignment, under dotted names such as
    ``"layers.0.weight"``. One that appears twice counts once, under its first name.
    """

    training: bool = True

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.forward(*args, **kwargs)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Compute the result of calling the module."""
        raise NotImplementedError(f"{type(self).__name__} defines neither forward nor __call__")

    def parameters(self) -> list[Parameter]:
        """Return the Parameters of this module and of those inside it."""
        return [member for _, member in _members(self) if isinstance(member, Parameter)]

    def named_parameters(self) -> list[tuple[str, Parameter]]:
        """Return each Parameter with its dotted name."""
        return [(name, member) for name, member in _members(self) if isinstance(member, Parameter)]

    def train(self: M, mode: bool = True) -> M:
        """Set `training` on this module and on those inside it, and return this one."""
        for _, member in _members(self):
            if isinstance(member, Module):
                member.training = bool(mode)
        return self

    def eval(self: M) -> M:
        """Switch off what only training uses, such as dropout, and return this module."""
        return self.train(False)

    def state_dict(self) -> dict[str, np.ndarray]:
        """Return the array of each Parameter, not a copy, and the state of each NumPy Generator as bytes."""
        return {
            name: owned(member.data, member) if isinstance(member, Parameter) else pack_state(member)
            for name, member in _stateful_members(self).items()
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Copy `state` into the module's own arrays. If a name or a shape differs, nothing is changed."""
        members = _stateful_members(self)
        missing, unexpected = [n for n in members if n not in state], [n for n in state if n not in members]
        if missing or unexpected:
            raise ValueError(f"state does not fit the module: missing {missing}, unexpected {unexpected}")
        own_arrays = [member.data for member in members.values() if isinstance(member, Parameter)]
        values = {name: _checked(name, member, state[name], own_arrays) for name, member in members.items()}
        for name, member in members.items():
            if isinstance(member, Parameter):
                if values[name] is not member.data:
                    np.copyto(member.data, values[name], casting="unsafe")
                member._mark_updated()
            else:
                member.bit_generator.state = values[name]


_SEARCHED = (Parameter, Module, np.random.Generator, list, tuple, dict)


def _members(root: Module) -> list[tuple[str, Any]]:
    """Return the Modules, Parameters and Generators reached from `root`, depth first, each once."""
    return list(_walk("", root, set()))


def _walk(name: str, item: Any, seen: set[int]) -> Iterator[tuple[str, Any]]:
    seen.add(id(item))
    if not isinstance(item, (list, tuple, dict)):
        yield name, item
        if not isinstance(item, Module):
            return
        item = _attributes(item)
    # A vocabulary can be large; this passes over it without a Python loop.
    kinds = set(map(type, item.values() if isinstance(item, dict) else item))
    if any(issubclass(kind, _SEARCHED) for kind in kinds):
        for key, child in item.items() if isinstance(item, dict) else enumerate(item):
            if isinstance(child, _SEARCHED) and id(child) not in seen:
                yield from _walk(f"{name}.{key}" if name else str(key), child, seen)


def _attributes(module: Module) -> dict[str, Any]:
    slots = {
        name: getattr(module, name, None)
        for base in reversed(type(module).__mro__)
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if isinstance(member, MemberDescriptorType)
    }
    return slots | vars(module)


def _stateful_members(root: Module) -> dict[str, Any]:
    members: dict[str, Any] = {}
    for name, member in _members(root):
        if not isinstance(member, Module) and members.setdefault(name, member) is not member:
            raise ValueError(f"two members of the module have the dotted name {name!r}")
    return members


def _checked(name: str, member: Any, value: Any, own_arrays: list[np.ndarray]) -> Any:
    """Return `value` in a form that can be stored into `member` without failing."""
    label = f"state[{name!r}]"
    is_parameter = isinstance(member, Parameter)
    current = member.data if is_parameter else pack_state(member)
    if value is current:
        return value
    value = as_values(value, label)
    if value.shape != current.shape:
        raise ValueError(f"{label} must have shape {current.shape}, got {value.shape}")
    if not np.can_cast(accumulator(value.dtype), accumulator(current.dtype), "same_kind"):
        raise TypeError(f"{label} has dtype {value.dtype}, which cannot be stored as {current.dtype}")
    if not is_parameter:
        return unpack_state(member, value.astype(np.uint8), label)
    if not current.flags.writeable:
        if np.array_equal(value, current, equal_nan=True):  # a frozen table needs no loading
            return current
        raise ValueError(f"the Parameter {name!r} is read-only, and differs from {label}")
    # It could be overwritten before it is read.
    overlaps = any(array is not current and np.may_share_memory(array, value) for array in own_arrays)
    return value.copy() if overlaps else value
