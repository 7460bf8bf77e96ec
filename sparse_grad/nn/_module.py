"""Module: finds the Parameters of a model, and saves and restores them."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator, Mapping
from itertools import accumulate
from types import MemberDescriptorType
from typing import Any, TypeVar

import numpy as np
from numpy.lib.array_utils import byte_bounds

from rowtensor.lowlevel import KeyedStore, StoredArray, as_values, dtypes, locked, uninterrupted
from sparse_grad import _migrations
from sparse_grad.autodiff import Parameter
from sparse_grad.autodiff._tree import children, is_container_type, is_record

from ._random_state import pack_state, set_random_state, unpack_state

M = TypeVar("M", bound="Module")


class Module:
    """A part of a model. Subclasses assign Parameters and Modules to attributes, and define `forward`.

    These are found in attributes, lists, tuples, mappings and dataclasses, in order of assignment, under
    dotted names such as ``"layers.0.weight"``. One that appears twice counts once, under its first name.
    """

    training: bool = True

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.forward(*args, **kwargs)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Compute the result of calling the module."""
        raise NotImplementedError(f"{type(self).__name__} defines neither forward nor __call__")

    def parameters(self) -> list[Parameter]:
        """Return the Parameters of this module and of those inside it."""
        return [param for _, param in Module.named_parameters(self)]

    def named_parameters(self) -> list[tuple[str, Parameter]]:
        """Return each Parameter with its dotted name."""
        members, in_records = _search(self)
        named = [(name, member) for name, member in members if isinstance(member, Parameter)]
        for name, param in named if in_records else ():
            if name in in_records:
                param._is_in_record = True
        return named

    def _names_in_records(self) -> set[str]:
        return _search(self)[1]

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
        """Return the array of each Parameter, not a copy, and the state of each NumPy Generator as bytes.

        A keyed table adds its keys, ages, counts, seed and settings, under names such as ``"weight.keys"``.
        """
        state: dict[str, np.ndarray] = {}
        for name, member in _stateful_members(self).items():
            if _is_keyed(member):
                state |= member._store.state_dict(name)
            else:
                state[name] = (
                    StoredArray.rows_of(member._store)
                    if isinstance(member, Parameter)
                    else pack_state(member)
                )
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Copy `state` into the module's own arrays. If a name or a shape differs, nothing is changed.

        A keyed table takes on the number of rows that `state` has for it.
        """
        if not hasattr(state, "keys"):
            raise TypeError(f"state must be a dict of arrays, got {type(state).__name__}")
        members = _stateful_members(self)
        params = [member for member in members.values() if isinstance(member, Parameter)]
        with locked([param._store for param in params]):
            present = Module.state_dict(self)
            state = _migrations.module_state(state, present, self._names_in_records)
            missing = [name for name in present if name not in state]
            unexpected = [name for name in state if name not in present]
            del present  # or a keyed table would move, to leave it its rows
            if missing or unexpected:
                raise ValueError(f"state does not fit the module: missing {missing}, unexpected {unexpected}")
            own = _Extents([param.data for param in params])
            values = {name: _checked(name, member, state[name], own) for name, member in members.items()}
            resizes = [m._store.prepare_state(state, name) for name, m in members.items() if _is_keyed(m)]
            with uninterrupted:
                for resize in resizes:
                    resize()
                for name, member in members.items():
                    _store(member, values[name])


def _store(member: Any, value: Any) -> None:
    if not isinstance(member, Parameter):
        set_random_state(member, value)
        return
    if value is not member.data:
        np.copyto(member.data, value, casting="unsafe")
    member._store.mark_loaded()


class _Extents:
    """Where some arrays lie in memory."""

    def __init__(self, arrays: list[np.ndarray]) -> None:
        bounds = sorted(byte_bounds(array) for array in arrays if array.size)
        self._starts = [start for start, _ in bounds]
        self._furthest = list(accumulate((stop for _, stop in bounds), max))

    def may_overlap(self, array: np.ndarray) -> bool:
        start, stop = byte_bounds(array)
        before = bisect_left(self._starts, stop)
        return before > 0 and self._furthest[before - 1] > start


_MEMBERS = (Parameter, Module, np.random.Generator)


def _search(root: Module) -> tuple[list[tuple[str, Any]], set[str]]:
    """Return `_members`, and the names of those that only a record holds."""
    direct: dict[int, Any] = {}
    members = list(_walk("", root, direct, None))
    if any(map(is_record, direct.values())):
        # What is also held outside a record keeps that name and place, under which checkpoints have it.
        members = list(_walk("", root, {}, direct))
    return members, {name for name, member in members if id(member) not in direct}


def _members(root: Module) -> list[tuple[str, Any]]:
    """Return the Modules, Parameters and Generators reached from `root`, depth first, each once."""
    return _search(root)[0]


def _walk(
    name: str, item: Any, seen: dict[int, Any], direct: dict[int, Any] | None, in_record: bool = False
) -> Iterator[tuple[str, Any]]:
    """Yield the members at or under `item`. Records are opened once `direct` has all that is outside them."""
    seen[id(item)] = item
    if isinstance(item, _MEMBERS):
        yield name, item
    elif is_record(item):
        if direct is None or (isinstance(item, Mapping) and hasattr(item, "close")):  # a file, as of np.load
            return
        in_record = True
    items = _attributes(item) if isinstance(item, Module) else children(item) or {}
    # A vocabulary can be large; this passes over it without a Python loop.
    kinds = set(filter(_is_searched, set(map(type, items.values()))))
    for key, child in items.items() if kinds else ():
        if type(child) in kinds:
            inner = child.__wrapped__ if hasattr(type(child), "_is_transparent") else child
            if id(inner) not in seen and not (in_record and id(inner) in (direct or ())):
                yield from _walk(f"{name}.{key}" if name else str(key), inner, seen, direct, in_record)


def _is_searched(kind: type) -> bool:
    return issubclass(kind, _MEMBERS) or is_container_type(kind) or hasattr(kind, "_is_transparent")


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


def _is_keyed(member: Any) -> bool:
    return isinstance(member, Parameter) and isinstance(member._store, KeyedStore)


def _is_view_of(value: Any, array: np.ndarray) -> bool:
    return isinstance(value, np.ndarray) and value.__array_interface__ == array.__array_interface__


def _checked(name: str, member: Any, value: Any, own: _Extents) -> Any:
    """Return `value` in a form that can be stored into `member` without failing."""
    label = f"state[{name!r}]"
    is_parameter = isinstance(member, Parameter)
    current = member.data if is_parameter else pack_state(member)
    if is_parameter and (value is current or _is_view_of(value, current)):
        return current
    value = as_values(value, label)
    if not is_parameter and _migrations.is_generator_without_seeds(value.shape, current):
        value = np.concatenate([value, current[len(value) :]])
    if value.shape != current.shape and not _is_keyed(member):
        raise ValueError(f"{label} must have shape {current.shape}, got {value.shape}")
    if not np.can_cast(dtypes.accumulator(value.dtype), dtypes.accumulator(current.dtype), "same_kind"):
        raise TypeError(f"{label} has dtype {value.dtype}, which cannot be stored as {current.dtype}")
    if not is_parameter:
        return unpack_state(member, value.astype(np.uint8), label)
    if not current.flags.writeable:
        if np.array_equal(value, current, equal_nan=True):  # a frozen table needs no loading
            return current
        raise ValueError(f"the Parameter {name!r} is read-only, and differs from {label}")
    return value.copy() if own.may_overlap(value) else value  # it could be overwritten before it is read
