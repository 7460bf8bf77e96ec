"""The kinds of object that a checkpoint can hold, and how the state of each is read and set."""

from collections.abc import Mapping, MutableMapping
from typing import Any

import numpy as np

from rowtensor.lowlevel import RowStore
from sparse_grad.autodiff import Parameter
from sparse_grad.nn._random_state import random_state, set_random_state
from sparse_grad.optim import Optimizer


def is_plain(part: object) -> bool:
    """Whether the part is its own state, as a dict is."""
    return isinstance(part, Mapping) and not hasattr(part, "state_dict")


def state_of(name: str, part: Any) -> Mapping[str, Any]:
    if is_plain(part):
        return part
    if isinstance(part, np.random.Generator):
        return random_state(part)
    if not hasattr(part, "state_dict"):
        raise TypeError(
            f"{name} must have a state_dict method, or be a NumPy Generator or a dict, "
            f"got {type(part).__name__}; put single values in a dict"
        )
    state = part.state_dict()
    if not isinstance(state, Mapping):
        raise TypeError(f"{name}.state_dict() must return a dict, got {type(state).__name__}")
    return state


def check_loadable(name: str, part: object) -> None:
    if not (isinstance(part, MutableMapping | np.random.Generator) or hasattr(part, "load_state_dict")):
        raise TypeError(f"{name} can't be loaded into: {type(part).__name__} has no load_state_dict method")


def set_state(part: Any, state: Mapping[str, Any]) -> None:
    if is_plain(part):
        _fill(part, state)
    elif isinstance(part, np.random.Generator):
        set_random_state(part, state)
    else:
        part.load_state_dict(state)


def listed_stores(parts: Mapping[str, Any]) -> set[RowStore]:
    """The stores of the Parameters that the Modules, optimizers and TrainSteps among `parts` list."""
    listed = (param for part in parts.values() for param in _listed_parameters(part))
    return {param._store for param in listed if isinstance(param, Parameter)}


def _listed_parameters(part: Any) -> Any:
    if callable(getattr(part, "parameters", None)):
        return part.parameters()
    optimizer = getattr(part, "optimizer", part)
    return optimizer.params if isinstance(optimizer, Optimizer) else ()


def _fill(target: MutableMapping[str, Any], saved: Mapping[str, Any]) -> None:
    """Make `target` equal to `saved`, keeping the dicts and lists that the caller may hold on to."""
    for key in target.keys() - saved.keys():
        del target[key]
    for key, value in saved.items():
        present = target.get(key)
        if isinstance(present, dict) and isinstance(value, dict):
            _fill(present, value)
        elif isinstance(present, list) and isinstance(value, list):
            present[:] = value
        else:
            target[key] = value
