"""Checks of hyperparameters, and the group of Parameters that shares a set of them."""

import inspect
import math
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from functools import wraps
from typing import Any, TypeVar, cast

import numpy as np

from rowtensor.lowlevel import rules
from sparse_grad import _migrations
from sparse_grad.autodiff import Parameter

Init = TypeVar("Init", bound=Callable[..., None])
LearningRate = float | Callable[[int], float]

_RANGES: dict[str, Callable[[float], bool]] = {
    "finite and at least 0": lambda x: 0 <= x < math.inf,
    "finite and at most 0": lambda x: -math.inf < x <= 0,
    "finite and above 0": lambda x: 0 < x < math.inf,
    "finite and at least 1": lambda x: 1 <= x < math.inf,
    "finite and above 1": lambda x: 1 < x < math.inf,
    "at least 0": lambda x: x >= 0,
    "above 0": lambda x: x > 0,
    "in [0, 1]": lambda x: 0 <= x <= 1,
    "in [0, 1)": lambda x: 0 <= x < 1,
    "a number": lambda x: not math.isnan(x),
}


def as_number(value: Any, name: str, within: str = "finite and at least 0") -> float:
    """`value` as a float. `within` words the range that it must lie in, and is a key of `_RANGES`."""
    if type(value) is not float:
        if isinstance(value, bool | np.bool_) or np.iscomplexobj(value) or np.ndim(value) != 0:
            raise TypeError(f"{name} must be a real number, got {value!r}")
        if isinstance(value, str | bytes) or not hasattr(value, "__float__"):
            raise TypeError(f"{name} must be a real number, got {value!r}")
        value = float(value)
    if not _RANGES[within](value):
        raise ValueError(f"{name} must be {within}, got {value!r}")
    return value


def as_flag(value: Any, name: str) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def check_keys(state: Any, expected: Mapping[str, Any], owner: str) -> None:
    """Require of a state dict the keys of `expected`, and no others."""
    if not isinstance(state, Mapping):
        raise TypeError(f"the state of {owner} must be a dict, got {type(state).__name__}")
    if missing := [key for key in expected if key not in state]:
        raise ValueError(f"the state of {owner} lacks the keys {missing}")
    if unexpected := [key for key in state if key not in expected]:
        raise ValueError(f"the state of {owner} has the unexpected keys {unexpected}")


def noting_choices(init: Init) -> Init:
    """Have a constructor note which arguments it was given, even at their defaults, for `resume_setting`."""
    positional = list(inspect.signature(init).parameters)[1:]

    @wraps(init)
    def construct(self: Any, *args: Any, **kwargs: Any) -> None:
        init(self, *args, **kwargs)
        self._chosen_settings = {*positional[: len(args)], *kwargs}

    return cast(Init, construct)


def resume_setting(owner: Any, name: str, default: Any, saved: Any) -> None:
    """Give an attribute its saved value, unless the user has chosen it: as an argument, or by setting it."""
    loaded = getattr(owner, "_loaded_settings", {})
    if name not in getattr(owner, "_chosen_settings", ()) and getattr(owner, name) == loaded.get(
        name, default
    ):
        setattr(owner, name, saved)
        owner._loaded_settings = loaded | {name: saved}


# What every optimizer takes, a user's own too, with the defaults.
SHARED = {"lr": 1e-3, "weight_decay": 0.0, "maximize": False, "lazy": True, "deferred": None}


def checked_settings(settings: Mapping[str, Any], algorithm: rules.Algorithm | None) -> dict[str, Any]:
    """A checked copy. The meaning of a user's own hyperparameters is not known, so those pass as they are."""
    ranges: dict[str, rules.Range] = {**(algorithm or rules.Algorithm).ranges, "lazy": bool, "deferred": bool}
    checked = dict(settings)
    for name, value in settings.items():
        is_exempt = (name == "lr" and callable(value)) or (name == "deferred" and value is None)
        if name in ranges and not is_exempt:
            checked[name] = _within(ranges[name], value, name)
    return checked


def _within(allowed: rules.Range, value: Any, name: str) -> Any:
    if isinstance(allowed, str):
        return as_number(value, name, allowed)
    if not isinstance(allowed, tuple):
        return as_flag(value, name)
    if np.shape(value) != (2,):
        raise ValueError(f"{name} must be a pair of numbers, got {value!r}")
    return tuple(as_number(number, f"{name}[{i}]", allowed[i]) for i, number in enumerate(value))


class ParamGroup(MutableMapping[str, Any]):
    """Some Parameters, under "params", and their hyperparameters, which are checked when they are set."""

    def __init__(
        self, params: list[Parameter], defaults: dict[str, Any], options: dict[str, Any], kind: Any
    ) -> None:
        name = options.pop("name", None)
        self._fixed = {"params": tuple(params)} | ({} if name is None else {"name": name})
        self._kind = kind  # the optimizer's class
        self._settings = self._checked(defaults, options)
        self._slots = kind._slots_for(self._settings)

    def _checked(self, settings: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
        for name in changes:
            if name not in settings:
                raise ValueError(f"unknown hyperparameter {name!r}; there are {', '.join(settings)}")
        algorithm = self._kind._algorithm
        settings = checked_settings({**settings, **changes}, algorithm)
        if algorithm is not None:
            algorithm.check(settings)
        return settings

    def _changed(self, changes: Mapping[str, Any]) -> dict[str, Any]:
        settings = self._checked(self._settings, changes)
        if missing := [slot for slot in self._kind._slots_for(settings) if slot not in self._slots]:
            raise ValueError(
                f"{dict(changes)} needs the state {missing}, which this optimizer was built without"
            )
        return settings

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(_migrations.group_attributes(state))

    def __getitem__(self, key: str) -> Any:
        return self._fixed[key] if key in self._fixed else self._settings[key]

    def __setitem__(self, key: str, value: Any) -> None:
        if key in self._fixed:
            raise ValueError(f"the {key} of a group can't be changed; build a new optimizer")
        self._settings = self._changed({key: value})

    def __delitem__(self, key: str) -> None:
        raise TypeError(f"can't delete {key!r} from a parameter group")

    def __iter__(self) -> Iterator[str]:
        return iter((*self._fixed, *self._settings))

    def __len__(self) -> int:
        return len(self._fixed) + len(self._settings)

    def __repr__(self) -> str:
        return repr(dict(self))
