"""The step and the state handling that all our PyTorch optimizers share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT

from rowtensor import RowTensor, _memory
from rowtensor._rules import Rule
from rowtensor._updates import Update, apply_updates, prepare_update

from .._arrays import as_array, check_cpu
from .._sparse import as_rows
from ._overhead import LeanOptimizer

Group = dict[str, Any]
State = dict[str, Any]
Shortcut = Callable[[], object]

_STATE_DTYPES: dict[torch.dtype, type[np.generic]] = {
    torch.float16: np.float32,
    torch.bfloat16: np.float32,
    torch.float32: np.float32,
    torch.float64: np.float64,
    torch.complex64: np.complex64,
    torch.complex128: np.complex128,
}


@dataclass(frozen=True)
class _Sealed:
    """Carries a parameter's state past `Optimizer.load_state_dict`, which casts tensors to half precision."""

    state: State


class KernelOptimizer(LeanOptimizer):
    """An optimizer whose update is one of rowtensor's rules. A subclass names the rule and its state."""

    #: The keys of the tensors that the state of a parameter may hold, besides its step count.
    _buffers: ClassVar[tuple[str, ...]]
    _row_wise: ClassVar[bool] = False

    def __init__(self, params: ParamsT, namesake: type[Optimizer], lazy: bool | None, **options: Any) -> None:
        # The namesake checks the options and lays out the groups, so both always agree with PyTorch's.
        defaults = namesake([torch.empty(0, device="cpu")], **options).defaults
        super().__init__(params, defaults if lazy is None else {**defaults, "lazy": lazy})

    def _rule(self, group: Group, step: int) -> Rule:
        """Return the update of step number `step`, counted from 1."""
        raise NotImplementedError

    def _shortcut(self, group: Group, parameter: Tensor, gradient: Tensor, name: str) -> Shortcut | None:
        """Return an update that is cheaper than a call of the kernels and can't fail, if there is one."""
        return None

    def _steps_taken(self, state: State) -> int:
        return int(state.get("step", 0))

    def _count_step(self, state: State, step: int) -> None:
        if "step" in state:
            state["step"].fill_(step)
        else:
            dtype = torch.promote_types(torch.get_default_dtype(), torch.float32)
            state["step"] = torch.tensor(step, dtype=dtype, device="cpu")

    def _new_buffer(self, parameter: Tensor) -> Tensor:
        buffer = torch.from_numpy(
            _memory.zeros(self._buffer_shape(parameter), _STATE_DTYPES[parameter.dtype])
        )
        if self._row_wise or parameter.is_contiguous():
            return buffer
        # PyTorch's fused optimizers take for granted that a loaded state is laid out like its parameter.
        return buffer.as_strided(parameter.shape, torch.empty_like(parameter, device="meta").stride())

    def _buffer_shape(self, parameter: Tensor) -> tuple[int, ...]:
        return tuple(parameter.shape[:1] if self._row_wise else parameter.shape)

    def _can_update(self, parameter: Tensor) -> bool:
        return parameter.dtype in _STATE_DTYPES and parameter.layout is torch.strided

    def add_param_group(self, param_group: Group) -> None:
        """Add a group of CPU parameters, with options that override the optimizer's."""
        super().add_param_group(param_group)
        try:
            _check_options(param_group)
            parameters = param_group["params"]
            for number, parameter in enumerate(parameters):
                check_cpu(parameter, _name(param_group, len(self.param_groups) - 1, number))
            if len(set(parameters)) < len(parameters):
                raise ValueError("params holds a parameter twice; list a tied weight once")
        except ValueError:
            self.param_groups.pop()
            raise

    @torch.compiler.disable
    def step(self, closure: Callable[[], Any] | None = None) -> Any:  # type: ignore[override]
        """Update every parameter that has a gradient, and return the result of `closure`, if there is one.

        Everything is checked before the first write, so a step that raises has changed nothing.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()

        updates, outcomes, shortcuts = [], [], []
        for group_number, group in enumerate(self.param_groups):
            _check_options(group)
            rules: dict[int, Rule] = {}
            for number, parameter in enumerate(group["params"]):
                if (gradient := parameter.grad) is None:
                    continue
                name = _name(group, group_number, number)
                if not (parameter.is_cpu and self._can_update(parameter)):
                    check_cpu(parameter, name)
                    raise TypeError(
                        f"{type(self).__name__} can't update {name}, "
                        f"of dtype {parameter.dtype} and layout {parameter.layout}"
                    )
                if shortcut := self._shortcut(group, parameter, gradient, name):
                    shortcuts.append(shortcut)
                    continue
                state = self.state.get(parameter, {})
                step = self._steps_taken(state) + 1
                if (rule := rules.get(step)) is None:
                    rule = rules[step] = self._rule(group, step)
                buffers = {
                    key: self._new_buffer(parameter) if state.get(key) is None else state[key]
                    for key in rule.state
                }
                lazy = group.get("lazy", False)
                updates.append(self._prepare(rule, parameter, gradient, [*buffers.values()], lazy, name))
                outcomes.append((parameter, buffers, step))

        apply_updates(updates)
        for shortcut in shortcuts:
            shortcut()
        for parameter, buffers, step in outcomes:
            torch.autograd.graph.increment_version((parameter, *buffers.values()))
            if buffers:
                state = self.state[parameter]
                self._count_step(state, step)
                state.update(buffers)
        return loss

    def _prepare(
        self, rule: Rule, parameter: Tensor, gradient: Tensor, buffers: list[Tensor], lazy: bool, name: str
    ) -> Update:
        if parameter.is_complex():
            if gradient.is_sparse:
                raise TypeError(f"{name} is complex, so its gradient must be dense, got a sparse one")
            parameter, gradient, *buffers = map(
                torch.view_as_real, (parameter.detach(), gradient.resolve_conj(), *buffers)
            )
        values: RowTensor | np.ndarray
        if gradient.is_sparse:
            values = as_rows(gradient, f"the gradient of {name}")
        elif gradient.layout is torch.strided:
            if not (parameter.is_contiguous() or self._row_wise):
                # Visit the elements in the order of memory, as for a channels-last convolution.
                order = parameter.dim_order()
                parameter, gradient, *buffers = (
                    t.detach().permute(order) for t in (parameter, gradient, *buffers)
                )
            values = as_array(gradient)
        else:
            raise TypeError(f"the gradient of {name} must be dense or sparse COO, got {gradient.layout}")
        state = [as_array(buffer) for buffer in buffers]
        return prepare_update(rule, as_array(parameter), values, state, lazy=lazy, name=name)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Copy in a state saved by this optimizer or by its namesake in `torch.optim`.

        The state of half-precision parameters stays float32. An option that wasn't saved, such as `lazy` by
        a stock optimizer, keeps its present value.
        """
        # As the last hook it sees the state as the user's hooks have left it.
        with self.register_load_state_dict_pre_hook(lambda _, saved: self._adopt(saved)):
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
            for number, key in enumerate(saved_group["params"]):
                if key in states:
                    name = _name(group, group_number, number)
                    states[key] = _Sealed(self._copy_state(states[key], group["params"][number], name))
        return {**saved, "state": states, "param_groups": groups}

    def _copy_state(self, saved: State, parameter: Tensor, name: str) -> State:
        state = dict(saved)
        if not self._can_update(parameter):
            return state
        shape = self._buffer_shape(parameter)
        present = [key for key in self._buffers if saved.get(key) is not None]
        if not present and any(value is not None for value in saved.values()):
            raise ValueError(f"state_dict holds {list(saved)} for {name}, not {type(self).__name__}'s state")
        for key in present:
            value = saved[key]
            found = tuple(value.shape) if isinstance(value, Tensor) else type(value).__name__
            if found != shape:
                raise ValueError(f"state_dict needs {key!r} of shape {shape} for {name}, got {found}")
            # Stock SGD keeps the momentum of a sparse gradient sparse.
            state[key] = self._new_buffer(parameter).copy_(value.detach().to_dense())
        if "step" in state:
            self._count_step(state, int(state.pop("step")))
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for parameter, value in self.state.items():
            if isinstance(value, _Sealed):
                self.state[parameter] = value.state


def _check_options(group: Group) -> None:
    for option in ("differentiable", "capturable"):
        if group.get(option):
            raise ValueError(f"{option}=True is not supported by sparse_grad.torch.optim")


def _name(group: Group, group_number: int, number: int) -> str:
    if "param_names" in group:
        return f"parameter {group['param_names'][number]!r}"
    return f"parameter {number} of group {group_number}"
