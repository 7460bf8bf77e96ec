"""The checks of an optimizer's state dict, which all come before a load writes anything."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from rowtensor.lowlevel import as_int, is_floating

from ._settings import ParamGroup


def as_count(value: Any, name: str) -> int:
    count = as_int(value, name, minimum=0)
    if count >= 2**63:
        raise ValueError(f"{name} must be below 2**63, got {count}")
    return count


def check_outline(state: Any, kind: str) -> None:
    """Require a state dict of the optimizer `kind`, whose counts and groups are in lists."""
    if not isinstance(state, Mapping):
        raise TypeError(f"the state of {kind} must be a dict, got {type(state).__name__}")
    if state.get("optimizer", kind) != kind:
        raise ValueError(f"the state is that of {state['optimizer']}, not of {kind}")
    if missing := [key for key in ("parameter_steps", "groups") if key not in state]:
        raise ValueError(f"the state of {kind} lacks the keys {missing}")
    counts, groups = state["parameter_steps"], state["groups"]
    if not isinstance(counts, Sequence) and np.ndim(counts) != 1:
        raise TypeError(f"parameter_steps must be a list of counts, got {counts!r:.80}")
    if not isinstance(groups, Iterable) or not all(isinstance(g, Mapping) and "size" in g for g in groups):
        raise TypeError(f"groups must be a list of dicts that have a 'size', got {groups!r:.80}")


def as_state_like(array: np.ndarray, saved: Any, key: str) -> np.ndarray:
    saved = np.asanyarray(saved)
    if not is_floating(saved.dtype):
        raise TypeError(f"state {key!r} must be floating, got {saved.dtype}")
    if saved.shape != array.shape:
        raise ValueError(f"state {key!r} has shape {saved.shape}, expected {array.shape}")
    return saved


def saved_group(group: ParamGroup) -> dict[str, Any]:
    return {
        **{key: value for key, value in group._settings.items() if key != "deferred"},
        "lazy": group["lazy"] and not group["deferred"],
        "lr": None if callable(group["lr"]) else group["lr"],
        "size": len(group["params"]),
    }


def loaded_settings(groups: Sequence[ParamGroup], saved_groups: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The hyperparameters that each group is to have. A schedule stays."""
    saved_sizes, sizes = [saved["size"] for saved in saved_groups], [len(group["params"]) for group in groups]
    if saved_sizes != sizes:
        raise ValueError(f"the state is for groups of {saved_sizes} Parameters, not {sizes}")
    settings = []
    for group, saved in zip(groups, saved_groups, strict=True):
        changes = {key: value for key, value in saved.items() if key != "size"}
        if changes.get("lr") is None or callable(group["lr"]):
            changes.pop("lr", None)
        settings.append(group._changed(changes))
    return settings


def completed(saved: Mapping[str, Any], present: dict[str, Any], lacking: Sequence[int]) -> dict[str, Any]:
    """Renumber a state that was saved without the Parameters at `lacking`, and give those their `present`."""
    positions = [i for i in range(len(present["parameter_steps"])) if i not in lacking]
    moves = {str(old): new for old, new in enumerate(positions)}
    state = {key: value for key, value in present.items() if key.partition(".")[0] in map(str, lacking)}
    for key, value in saved.items():
        number, _, slot = key.partition(".")
        state[f"{moves[number]}.{slot}" if number in moves else key] = value
    steps = dict(enumerate(present["parameter_steps"]))
    steps.update(zip(positions, saved["parameter_steps"], strict=True))
    groups, stop = list(saved["groups"]), 0
    for i, own in enumerate(present["groups"][: len(groups)]):
        start, stop = stop, stop + own["size"]
        groups[i] = {**groups[i], "size": groups[i]["size"] + sum(start <= at < stop for at in lacking)}
    return state | {"parameter_steps": list(steps.values()), "groups": groups}
