"""The checks of an optimizer's state dict, which all come before a load writes anything."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from rowtensor.lowlevel import as_int, dtypes
from sparse_grad.autodiff import Parameter

from ._arguments import describe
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
    if not dtypes.is_floating(saved.dtype):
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
        if callable(group["lr"]):
            changes.pop("lr", None)
        elif changes.get("lr", 0) is None:
            raise ValueError(
                f"the state was saved with a schedule, which is code, but lr is {group['lr']} here; give the "
                "optimizer that schedule again, or for a constant rate one such as lambda steps: 0.001"
            )
        settings.append(group._changed(changes))
    return settings


def as_fingerprints(saved: Any, count: int) -> list[str | None]:
    if not (isinstance(saved, list | tuple) and len(saved) == count):
        raise ValueError(
            f"tables must be a list with an item for each of {count} Parameters, got {saved!r:.80}"
        )
    return [None if item is None else str(item) for item in saved]


def check_order(saved: Sequence[str | None], params: Sequence[Parameter]) -> None:
    """Refuse state whose Parameters are all here, by their values, but in other places."""
    places = [i for i, fingerprint in enumerate(saved) if fingerprint is not None]
    present = {i: params[i]._store.fingerprint() for i in places}
    if Counter(present.values()) != Counter(saved[i] for i in places):
        return  # these are other weights, or they are yet to be loaded
    for i in places:
        if present[i] != saved[i]:
            other = next(j for j in places if present[j] == saved[i])
            raise ValueError(
                f"the state at position {i} was saved for what is {describe(params[other], other)} here; "
                "give the optimizer its Parameters in the order that it had"
            )
