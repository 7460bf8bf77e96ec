"""What all our PyTorch optimizers share: groups, and saving and loading. The engine takes the step."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.optim.optimizer import ParamsT

from rowtensor.lowlevel import uninterrupted

from .._backend import backend_for
from .._internals import uncompiled
from .._keyed.states import KeyedStates
from .._keyed.weight import KeyedWeight
from .._namesakes import Namesake, State
from .._table.owner import MANY_ROWS, guard_table, settle
from .._update import Group, Updates, parameter_name
from ._overhead import LeanOptimizer


@dataclass(frozen=True)
class _Sealed:
    """Carries a parameter's state past `Optimizer.load_state_dict`, which casts tensors to half precision."""

    state: State


class KernelOptimizer(LeanOptimizer):
    """An optimizer that runs one of rowtensor's algorithms in the place of its namesake in `torch.optim`."""

    _namesake: ClassVar[Namesake]

    @classmethod
    def __subclasses__(cls) -> list[Any]:
        """PyKEEN indexes the descendants of `Optimizer` by name, and can't be imported if two share one."""
        return []

    def __init__(self, params: ParamsT, **options: Any) -> None:
        own = {key: options.pop(key) for key in ("lazy",) if key in options}
        if options.pop("deferred", False):
            own["deferred"] = True
        # The namesake checks the options and lays out the groups, so both always agree with PyTorch's.
        super().__init__(
            params, self._namesake.stock([torch.empty(0, device="cpu")], **options).defaults | own
        )

    @functools.cached_property
    def _keyed_states(self) -> KeyedStates:
        return KeyedStates(self._namesake.algorithm)

    def add_param_group(self, param_group: Group) -> None:
        """Add a group of parameters, with options that override the optimizer's."""
        super().add_param_group(param_group)
        try:
            _check_options(param_group)
            if param_group.get("deferred"):
                param_group["lazy"] = False  # A saved state is to resume with the dense algorithm.
            parameters = param_group["params"]
            for number, parameter in enumerate(parameters):
                backend_for(parameter, parameter_name(param_group, len(self.param_groups) - 1, number))
            if len(set(parameters)) < len(parameters):
                raise ValueError("params holds a parameter twice; list a tied weight once")
        except ValueError:
            self.param_groups.pop()
            raise
        if param_group.get("deferred"):
            _guard_likely_tables(parameters)
        self._keyed_states.follow_all(self)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:  # type: ignore[override]
        """Update every parameter that has a gradient, and return the result of `closure`, if there is one.

        Everything is checked before the first write, so a step that raises an error has changed nothing.
        """
        loss = None
        try:
            if closure is not None:
                with torch.enable_grad():
                    loss = closure()
            self._update()
        finally:
            self._keyed_states.end_step()
        return loss

    @uncompiled
    def _update(self) -> None:
        updates = Updates(self, self._namesake)
        for group_number, group in enumerate(self.param_groups):
            _check_options(group)
            for number, parameter in enumerate(group["params"]):
                if (gradient := parameter.grad) is None:
                    continue
                backend_for(parameter, name := parameter_name(group, group_number, number))
                if not self._namesake.can_update(parameter):
                    raise TypeError(
                        f"{type(self).__name__} can't update {name}, "
                        f"of dtype {parameter.dtype} and layout {parameter.layout}"
                    )
                updates.add(parameter, gradient, self.state.get(parameter, {}), group, name)
        updates.apply()

    def flush(self) -> None:
        """Bring every row up to date. With `deferred=True`, any read of a table or its state does so too."""
        for group in self.param_groups:
            settle(group["params"])

    def state_dict(self) -> dict[str, Any]:
        """As `torch.optim.Optimizer.state_dict`. A keyed table's state says which keys it is for."""
        saved = super().state_dict()
        for group, saved_group in zip(self.param_groups, saved["param_groups"], strict=False):
            for parameter, key in zip(group["params"], saved_group["params"], strict=False):
                if type(parameter) is KeyedWeight and saved["state"].get(key):
                    saved["state"][key] = self._keyed_states.saved(self, parameter, saved["state"][key])
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Copy in a state saved by this optimizer or by its namesake in `torch.optim`.

        The state of half-precision parameters stays float32. An option that wasn't saved keeps its present
        value. A lazy group stays lazy, and `deferred` never changes.
        """
        # As the last hook it sees the state as the user's hooks have left it.
        with self.register_load_state_dict_pre_hook(lambda _, saved: self._adopt(saved)), uninterrupted:
            super().load_state_dict(state_dict)

    def _adopt(self, saved: dict[str, Any]) -> dict[str, Any]:
        sizes = [len(group["params"]) for group in self.param_groups]
        saved_sizes = [len(group["params"]) for group in saved["param_groups"]]
        if saved_sizes != sizes:
            raise ValueError(f"state_dict has parameter groups of sizes {saved_sizes}, expected {sizes}")
        groups, states = [], dict(saved["state"])
        for group_number, group in enumerate(self.param_groups):
            saved_group = saved["param_groups"][group_number]
            _check_options(saved_group)
            groups.append({**{key: group[key] for key in self.defaults if key in group}, **saved_group})
            if group.get("lazy"):  # A saved False is only the default, which nobody need have chosen.
                groups[-1]["lazy"] = True
            groups[-1].pop("deferred", None)
            if "deferred" in group:
                groups[-1]["deferred"] = group["deferred"]
                groups[-1]["lazy"] &= not group["deferred"]
            for number, key in enumerate(saved_group["params"]):
                if key in states:
                    name = parameter_name(group, group_number, number)
                    copy = self._copy_state(states[key], group["params"][number], groups[-1], name)
                    states[key] = _Sealed(copy)
        return {**saved, "state": states, "param_groups": groups}

    def _copy_state(self, saved: State, parameter: Tensor, group: Group, name: str) -> State:
        namesake, state = self._namesake, dict(saved)
        if not namesake.can_update(parameter):
            return state
        present = [key for key in namesake.algorithm.state if saved.get(key) is not None]
        shape = namesake.state_shape(parameter)
        if type(parameter) is KeyedWeight and not len(parameter) and present:  # It is yet to be loaded too.
            shape = (len(saved[present[0]]), *shape[1:])
        if not present and any(value is not None for value in saved.values()):
            raise ValueError(f"state_dict holds {list(saved)} for {name}, not {type(self).__name__}'s state")
        for key in present:
            value = saved[key]
            found = tuple(value.shape) if isinstance(value, Tensor) else type(value).__name__
            if found != shape:
                raise ValueError(f"state_dict needs {key!r} of shape {shape} for {name}, got {found}")
            # Stock SGD keeps the momentum of a sparse gradient sparse.
            state[key] = namesake.new_state(key, parameter, {}, shape).copy_(value.detach().to_dense())
        if "step" in state:
            namesake.count_step(state, int(state.pop("step")), parameter, group)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for parameter, value in self.state.items():
            if isinstance(value, _Sealed):
                self.state[parameter] = value.state
        self._keyed_states.follow_all(self)


def _check_options(group: Group) -> None:
    for option in ("differentiable", "capturable"):
        if group.get(option):
            raise ValueError(f"{option}=True is not supported by sparse_grad.torch.optim")


def _guard_likely_tables(parameters: list[Tensor]) -> None:
    """The first sparse gradient would show a table too, but DistributedDataParallel may hold it by then."""
    for parameter in parameters:
        if type(parameter) is nn.Parameter and parameter.dim() == 2 and len(parameter) >= MANY_ROWS:
            guard_table(parameter)
