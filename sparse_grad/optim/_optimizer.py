"""What all optimizers share: groups, state, step counts, and a step that checks before it writes."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np

from rowtensor import RowTensor
from rowtensor._checks import as_int
from rowtensor._dtypes import accumulator, is_floating
from rowtensor._rules import Rule
from rowtensor._updates import apply_updates, prepare_update
from sparse_grad.autodiff import Parameter
from sparse_grad.autodiff._owners import owned

from ._arguments import Params, as_gradient, as_pairs, describe, in_order, parse_groups
from ._settings import LearningRate, ParamGroup, as_flag, as_number, check_keys, checked_settings
from ._state import Directory, new_state


class Optimizer(ABC):
    """The base of the optimizers. Each takes dense and sparse gradients, together, and these arguments.

    params: Modules, Parameters, or groups such as `{"params": [...], "lr": 0.1}`.
    lr: a number, or a function of the number of steps applied so far.
    weight_decay: adds `weight_decay * w` to the gradient, except in AdamW.
    maximize: ascend instead.
    lazy: a sparse gradient updates only the rows that it lists, decay and momentum included. With False the
        result is that of the dense gradient.
    stochastic_rounding, seed: float16 and bfloat16 Parameters are rounded up or down at random, so that
        small updates are kept on average. With False they are rounded to nearest.
    state_dir: keep the state in temporary files in this directory, not in memory.

    Attributes: `params`; `param_groups`, whose hyperparameters may be set between steps; `state`, a dict of
    arrays for each of `params`; and `steps`, the number of steps applied.
    """

    def __init__(
        self, params: Params, stochastic_rounding: bool, seed: int, state_dir: Directory, **defaults: Any
    ) -> None:
        self._stochastic_rounding = as_flag(stochastic_rounding, "stochastic_rounding")
        self._seed = _as_count(seed, "seed")
        self.params: list[Parameter] = []
        self.state: list[dict[str, np.ndarray]] = []
        self.steps = 0
        self._group_of: list[ParamGroup] = []
        self._names: list[str] = []
        defaults = checked_settings(defaults, {})
        self.param_groups = tuple(
            self._add_group(members, options, defaults, state_dir)
            for members, options in parse_groups(params)
        )
        self._parameter_steps = [0] * len(self.params)

    @property
    def lr(self) -> LearningRate:
        """The learning rate, or the schedule, of the first group. Setting it sets that of every group."""
        return self.param_groups[0]["lr"]

    @lr.setter
    def lr(self, lr: LearningRate) -> None:
        for group in self.param_groups:
            group["lr"] = lr

    def step(self, grads: Any) -> None:
        """Update the Parameters in place. If it raises, nothing has changed.

        `grads` is a Gradients, for some or all of `params` or for more than those, or a sequence in the order
        of `params`. Each is an array, a RowTensor, a COOTensor (whole rows update), or None, which skips that
        Parameter and its step count.
        """
        updates, updated = [], []
        last_group, last_count = None, 0
        for i, grad in enumerate(in_order(grads, self.params)):
            if grad is None:
                continue
            group, count = self._group_of[i], self._parameter_steps[i] + 1
            settings, name, table, state = group._settings, self._names[i], self.params[i].data, self.state[i]
            if group is not last_group:
                lr = settings["lr"]
                if callable(lr):
                    lr = as_number(lr(self.steps), f"lr({self.steps})")
            if group is not last_group or count != last_count:
                rule = self._rule(lr, count, settings)
                last_group, last_count = group, count
            if type(grad) is not RowTensor or grad.dtype.kind != "f":
                grad = as_gradient(grad, name)
            if table.dtype.kind == "c":
                table, grad = _complex_operands(table, grad, name)
            rounding = (self._seed, i, count) if table.itemsize == 2 and self._stochastic_rounding else None
            arrays = [state[slot] for slot in rule.state]
            updates.append(
                prepare_update(rule, table, grad, arrays, lazy=settings["lazy"], rounding=rounding, name=name)
            )
            updated.append(i)
        if not updates:
            return
        apply_updates(updates)
        for i in updated:
            self._parameter_steps[i] += 1
            self.params[i]._mark_updated()
        self.steps += 1

    def state_dict(self) -> dict[str, Any]:
        """The step counts, the hyperparameters, and the live state arrays, under keys such as "0.exp_avg".

        A schedule is code, so its `lr` is given as None.
        """
        groups = [
            {
                **group._settings,
                "lr": None if callable(group["lr"]) else group["lr"],
                "size": len(group["params"]),
            }
            for group in self.param_groups
        ]
        return {
            "optimizer": self._kind(),
            "steps": self.steps,
            "parameter_steps": list(self._parameter_steps),
            "seed": self._seed,
            "groups": groups,
            **self._arrays(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Copy in what `state_dict` gave, hyperparameters too; a schedule stays. Checks before it writes."""
        kind = self._kind()
        if isinstance(state, Mapping) and state.get("optimizer", kind) != kind:
            raise ValueError(f"the state is that of {state['optimizer']}, not of {kind}")
        check_keys(state, self.state_dict(), kind)
        steps, seed = _as_count(state["steps"], "steps"), _as_count(state["seed"], "seed")
        parameter_steps = [_as_count(count, "parameter_steps") for count in state["parameter_steps"]]
        if len(parameter_steps) != len(self.params):
            raise ValueError(f"the state is for {len(parameter_steps)} Parameters, not {len(self.params)}")
        settings = self._saved_settings(state["groups"])
        copies = [(array, _like(array, state[key], key)) for key, array in self._arrays().items()]

        for array, saved in copies:
            if saved is not array:
                np.copyto(array, saved, casting="unsafe")
        for group, saved_settings in zip(self.param_groups, settings, strict=True):
            group._settings = saved_settings
        self.steps, self._seed, self._parameter_steps = steps, seed, parameter_steps

    def __repr__(self) -> str:
        return f"{type(self).__name__}({len(self.params)} Parameters, lr={self.lr!r}, steps={self.steps})"

    @staticmethod
    @abstractmethod
    def _rule(lr: float, step: int, settings: dict[str, Any]) -> Rule:
        """The update of one step. It raises ValueError for hyperparameters that don't go together."""

    @classmethod
    def _first_rule(cls, settings: dict[str, Any]) -> Rule:
        return cls._rule(1.0 if callable(settings["lr"]) else settings["lr"], 1, settings)

    @classmethod
    def _slots_for(cls, settings: dict[str, Any]) -> tuple[str, ...]:
        return tuple(cls._first_rule(settings).state)

    @classmethod
    def _kind(cls) -> str:
        """The name of the library's class, so that a user's subclass shares its checkpoints."""
        return next(base.__name__ for base in cls.__mro__ if base.__module__.startswith(f"{__package__}."))

    def _add_group(
        self,
        members: list[Parameter],
        options: dict[str, Any],
        defaults: dict[str, Any],
        state_dir: Directory,
    ) -> ParamGroup:
        group_name = options.pop("name", None)
        settings = checked_settings(defaults, options)
        rule = self._first_rule(settings)
        group = ParamGroup(members, settings, tuple(rule.state), self._slots_for, group_name)
        initial = dict.fromkeys(("sum", "accumulator"), settings.get("initial_accumulator_value", 0.0))
        for param in members:
            name = describe(param, len(self.params))
            table = as_pairs(param.data) if param.data.dtype.kind == "c" else param.data
            if not is_floating(table.dtype):
                raise TypeError(f"{name} must be floating or complex, got {table.dtype}")
            shape, dtype = table.shape[:1] if rule.row_wise else table.shape, accumulator(table.dtype)
            self.state.append(
                {slot: new_state(shape, dtype, initial.get(slot, 0), state_dir) for slot in rule.state}
            )
            self.params.append(param)
            self._names.append(name)
            self._group_of.append(group)
        return group

    def _arrays(self) -> dict[str, np.ndarray]:
        return {
            f"{i}.{slot}": owned(array, self.params[i])
            for i, state in enumerate(self.state)
            for slot, array in state.items()
        }

    def _saved_settings(self, saved_groups: list[dict[str, Any]]) -> list[dict[str, Any]]:
        saved_sizes = [saved["size"] for saved in saved_groups]
        sizes = [len(group["params"]) for group in self.param_groups]
        if saved_sizes != sizes:
            raise ValueError(f"the state is for groups of {saved_sizes} Parameters, not {sizes}")
        settings = []
        for group, saved in zip(self.param_groups, saved_groups, strict=True):
            changes = {key: value for key, value in saved.items() if key != "size"}
            if changes.get("lr") is None or callable(group["lr"]):
                changes.pop("lr", None)
            settings.append(group._changed(changes))
        return settings


def _as_count(value: Any, name: str) -> int:
    count = as_int(value, name, minimum=0)
    if count >= 2**63:
        raise ValueError(f"{name} must be below 2**63, got {count}")
    return count


def _like(array: np.ndarray, saved: Any, key: str) -> np.ndarray:
    saved = np.asanyarray(saved)
    if not is_floating(saved.dtype):
        raise TypeError(f"state {key!r} must be floating, got {saved.dtype}")
    if saved.shape != array.shape:
        raise ValueError(f"state {key!r} has shape {saved.shape}, expected {array.shape}")
    return saved


def _complex_operands(table: np.ndarray, grad: Any, name: str) -> tuple[np.ndarray, Any]:
    """As in PyTorch, the real and the imaginary parts are updated as separate numbers."""
    if grad.shape != table.shape:
        raise ValueError(f"the gradient of {name} has shape {grad.shape}, expected {table.shape}")
    return as_pairs(table), as_pairs(grad if grad.dtype.kind == "c" else grad.astype(table.dtype))
