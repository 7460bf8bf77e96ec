"""Every way in which what an earlier release stored differs from what this one stores.

Each function takes something old or new, and returns it in today's form. `rowtensor/_moved.py` does the same
for the names in pickles, and `tests/released` has files of each release. Like `_job`, this stands outside the
layers.
"""

import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from rowtensor.lowlevel import Layout, RowState, RowStore, Shard

State = dict[str, Any]

# Pickles of 0.1


def parameter_attributes(state: State) -> State:
    if "_store" not in state:
        starts = state.pop("_fields", None)
        fields = None if starts is None else tuple(np.diff(starts).tolist())
        partition = state.pop("partition") if "_is_shard_of_layer" in state else None
        shard = None if partition is None else Shard(partition, state.pop("rank"), partition.size)
        state.pop("_updated_at", None)
        state["_store"] = RowStore(state.pop("_data"), Layout(fields, state.pop("placement"), shard))
    return state


def optimizer_attributes(state: State) -> State:
    if "state" in state:
        state["_states"] = list(map(RowState, state.pop("state")))
    return {name: value for name, value in state.items() if name not in ("_repeats", "_newly_listed")}


def group_attributes(state: State) -> State:
    if "_slots_for" in state:
        state["_kind"] = state.pop("_slots_for").__self__
        state["_settings"]["deferred"] = False
    return state


def recommender_attributes(state: State) -> State:
    """Those of 0.1 and 0.2 that the schema now holds go to `_saved_columns`, as a checkpoint has them."""
    state = {"_network" if name == "network_" else name: value for name, value in state.items()}
    keys = {
        "columns_": "columns",
        "_trained_on": "trained_on",
        "features_": "features",
        "_given_numeric": "amounts",
    }
    if "columns_" in state:
        state["_saved_columns"] = {key: state.pop(name) for name, key in keys.items() if name in state}
    return state


# What 0.2 did not save keeps its present value


def with_settings(saved: Any, present: Mapping[str, Any], *names: str) -> Any:
    """The state dict of a TrainStep, a loss scale or a guard, which lacked `names`."""
    return {name: present[name] for name in names} | dict(saved) if isinstance(saved, Mapping) else saved


def missing_policies(saved: Collection[str], present: Collection[str]) -> list[str]:
    """The names of the `policy` entries of keyed tables, where only the `present` state has one."""
    tables = (name.removesuffix(".policy") for name in present if name.endswith(".policy"))
    return [f"{t}.policy" for t in tables if f"{t}.waiting_counts" in saved and f"{t}.policy" not in saved]


SEEDS_MARK = b"\0seeds\0\0"  # in the bytes of a Module's Generator, where those of 0.2 ended


def is_generator_without_seeds(saved_shape: tuple[int, ...], present: np.ndarray) -> bool:
    """Whether what was saved is the start of the `present` bytes."""
    if present.dtype != np.uint8 or present.ndim != 1 or len(saved_shape) != 1:
        return False
    return present[saved_shape[0] :][: len(SEEDS_MARK)].tobytes() == SEEDS_MARK


# 0.1 passed over the Parameters that a Module holds only in a record: a dataclass, a UserDict or a deque.
# So its states lack those, and its optimizers number the others without them.


def module_state(saved: Mapping[str, Any], present: State, in_records: Callable[[], set[str]]) -> State:
    state = dict(saved) | {name: present[name] for name in missing_policies(saved, present)}
    missing = [name for name in present if name not in state]
    if missing and set(missing) == in_records() & present.keys() and state.keys() <= present.keys():
        message = f"state is from release 0.1, so {missing} keep their values"
        warnings.warn(message, RuntimeWarning, stacklevel=3)
        return present | state
    return state


def optimizer_state(
    saved: Mapping[str, Any], present: State, in_records: Sequence[int]
) -> tuple[State, bool]:
    """Also return whether the Parameters at the positions `in_records` had no state."""
    count = len(present["parameter_steps"])
    is_short = bool(in_records) and len(saved["parameter_steps"]) + len(in_records) == count
    state = _renumbered(saved, present, in_records)[0] if is_short else dict(saved)
    added = {"tables": [None] * count, "stochastic_rounding": present["stochastic_rounding"]}
    return added | state, is_short


def _renumbered(
    saved: Mapping[str, Any], present: State, lacking: Sequence[int]
) -> tuple[State, dict[str, str]]:
    """`saved` with the `present` state of the Parameters at `lacking`, and its keys' new names."""
    absent = set(map(str, lacking))
    positions = [i for i in range(len(present["parameter_steps"])) if str(i) not in absent]
    moves = {str(old): new for old, new in enumerate(positions)}
    state = {key: value for key, value in present.items() if key.partition(".")[0] in absent}
    keys = {}
    for key, value in saved.items():
        number, _, slot = key.partition(".")
        keys[key] = f"{moves[number]}.{slot}" if number in moves else key
        state[keys[key]] = value
    steps = dict(enumerate(present["parameter_steps"]))
    steps.update(zip(positions, saved["parameter_steps"], strict=True))
    groups, stop = list(saved["groups"]), 0
    for i, own in enumerate(present["groups"][: len(groups)]):
        start, stop = stop, stop + own["size"]
        groups[i] = {**groups[i], "size": groups[i]["size"] + sum(start <= at < stop for at in lacking)}
    return state | {
        "parameter_steps": list(steps.values()),
        "groups": groups,
        "tables": [None] * len(steps),
    }, keys


def complete_header(header: Any, snapshot: Any) -> set[str]:
    """Add to the header of a file of 0.1 the present values of what it lacks; return those arrays' names."""
    parts = {name: part for name, part in snapshot.parts.items() if name in header.values}
    kept = set()
    for name, part in parts.items():
        in_records = part._names_in_records() if hasattr(part, "_names_in_records") else set()
        for key in in_records & snapshot.states[name].keys() - header.values[name].keys():
            header.values[name][key] = snapshot.states[name][key]
            kept.add(f"{name}.{key}")
    unsaved = {snapshot.tables.get(name) for name in kept}
    for name, part in parts.items():
        if unsaved and hasattr(part, "param_groups"):
            lacking = [i for i, param in enumerate(part.params) if param._store in unsaved]
            # A state that differs otherwise is refused later.
            with suppress(LookupError, TypeError, ValueError):
                kept |= _renumber_part(header, name, snapshot.states[name], lacking)
    return kept


def _renumber_part(header: Any, name: str, present: State, lacking: list[int]) -> set[str]:
    state, keys = _renumbered(header.values[name], present, lacking)
    moved = [replace(t, path=(name, keys[t.path[1]])) for t in header.tensors.values() if t.path[0] == name]
    for key in keys:
        header.tensors.pop(f"{name}.{key}", None)
    header.tensors.update({".".join(tensor.path): tensor for tensor in moved})
    header.values[name] = state
    return {f"{name}.{key}" for key in state.keys() - keys.values() if "." in key}
