"""Fit a file from before there were checksums to today's parts.

Modules then passed over what they held only in a record: a dataclass, a UserDict or a deque. So such a file
lacks those Parameters, and its optimizers number theirs without them.
"""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from rowtensor.lowlevel import RowStore
from sparse_grad.nn._module import Module, names_in_records
from sparse_grad.optim import Optimizer

from ._format import Header, name_of
from ._snapshot import Snapshot


def complete(header: Header, snapshot: Snapshot) -> set[str]:
    """Add to `header` the present values of what the file could not have; return those arrays' names."""
    parts = {name: part for name, part in snapshot.parts.items() if name in header.values}
    kept: list[tuple[str, str]] = []
    for name, part in parts.items():
        if isinstance(part, Module):
            in_records = names_in_records(part)
            kept += [
                (name, key) for key in in_records & snapshot.states[name].keys() - header.values[name].keys()
            ]
    unsaved = {snapshot.tables.get(name_of(path)) for path in kept}
    for name, part in parts.items():
        if unsaved and isinstance(part, Optimizer):
            # A state that differs in other ways is refused later.
            with suppress(LookupError, TypeError, ValueError):
                kept += [(name, key) for key in _renumber(header, name, part, unsaved)]
    for name, key in kept:
        header.values[name][key] = snapshot.states[name][key]
    return set(map(name_of, kept))


def _renumber(header: Header, name: str, optimizer: Optimizer, unsaved: set[RowStore | None]) -> list[str]:
    """Move the saved state to the present positions of its Parameters; return the keys that have none."""
    saved, present = header.values[name], optimizer.state_dict()
    positions = [position for position, param in enumerate(optimizer.params) if param._store not in unsaved]
    steps = dict(enumerate(present["parameter_steps"])) | dict(
        zip(positions, saved["parameter_steps"], strict=True)
    )
    groups = [
        {**group, "size": group["size"] + sum(param._store in unsaved for param in own["params"])}
        for group, own in zip(saved["groups"], optimizer.param_groups, strict=True)
    ]
    state: dict[str, Any] = {**saved, "parameter_steps": list(steps.values()), "groups": groups}
    moved = {}
    for old, tensor in header.tensors.items():
        if tensor.path[0] == name:
            position, kind = str(tensor.path[1]).split(".", 1)
            moved[old] = replace(tensor, path=(name, f"{positions[int(position)]}.{kind}"))
            del state[str(tensor.path[1])]
    for old in moved:
        del header.tensors[old]
    header.tensors.update({name_of(tensor.path): tensor for tensor in moved.values()})
    header.values[name] = state | {str(tensor.path[1]): None for tensor in moved.values()}
    fresh = tuple(
        f"{position}." for position, param in enumerate(optimizer.params) if param._store in unsaved
    )
    return [key for key in present if key.startswith(fresh)]
