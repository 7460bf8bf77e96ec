"""The step and the state handling that all our PyTorch optimizers share."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT

from rowtensor.lowlevel import RowState, RowStore, Rule, Step, rules, uninterrupted, zeros

from .._arrays import as_array, check_cpu
from .._internals import may_be_compiling, uncompiled
from .._keyed_weight import KeyedWeight
from .._ledger import ledger_of
from .._sparse import as_rows
from ._additions import Additions
from ._deferral import add_deferred, guard_likely_tables
from ._keyed import add_keyed, follow, follow_all, release_rows, saved_state
from ._overhead import LeanOptimizer

Group = dict[str, Any]
State = dict[str, Any]

_STATE_DTYPES: dict[torch.dtype, type[np.generic]] = {
    torch.float16: np.float32,
    torch.bfloat16: np.float32,
    torch.float32: np.float32,
    torch.float64: np.float64,
    torch.complex64: np.complex64,
    torch.complex128: np.complex128,
}
_sweepers: "weakref.WeakSet[KernelOptimizer]" = weakref.WeakSet()


@dataclass(frozen=True)
class _Sealed:
    """Carries a parameter's state past `Optimizer.load_state_dict`, which casts tensors to half precision."""

    state: State


class KernelOptimizer(LeanOptimizer):
    """An optimizer that runs one of rowtensor's algorithms in the place of its namesake in `torch.optim`."""

    _namesake: ClassVar[type[Optimizer]]
    _algorithm: ClassVar[rules.Algorithm]
    #: The keys of the tensors that the state of a parameter may hold, besides its step count.
    _buffers: ClassVar[tuple[str, ...]]
    _row_wise: ClassVar[bool] = False

    @classmethod
    def __subclasses__(cls) -> list[Any]:
        """PyKEEN indexes the descendants of `Optimizer` by name, and can't be imported if two share one."""
        return []

    def __init__(self, params: ParamsT, **options: Any) -> None:
        own = {key: options.pop(key) for key in ("lazy",) if key in options}
        if options.pop("deferred", False):
            own["deferred"] = True
        # The namesake checks the options and lays out the groups, so both always agree with PyTorch's.
        super().__init__(params, self._namesake([torch.empty(0, device="cpu")], **options).defaults | own)

    def _is_lazy(self, group: Group) -> bool:
        return group.get("lazy", False) and not group.get("deferred")

    def _plain_factor(self, group: Group) -> float | None:
        """Return the factor, if the whole update is `parameter += factor * gradient`."""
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
        buffer = torch.from_numpy(zeros(self._buffer_shape(parameter), _STATE_DTYPES[parameter.dtype]))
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
            if param_group.get("deferred"):
                param_group["lazy"] = False  # A saved state is to resume with the dense algorithm.
            parameters = param_group["params"]
            for number, parameter in enumerate(parameters):
                check_cpu(parameter, _name(param_group, len(self.param_groups) - 1, number))
            if len(set(parameters)) < len(parameters):
                raise ValueError("params holds a parameter twice; list a tied weight once")
        except ValueError:
            self.param_groups.pop()
            raise
        if param_group.get("deferred"):
            guard_likely_tables(parameters)
        follow_all(self)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:  # type: ignore[override]
        """Update every parameter that has a gradient, and return the result of `closure`, if there is one.

        Everything is checked before the first write, so a step that raises an error has changed nothing.
        """
        loss = None
        try:
            if closure is not None:
                with torch.enable_grad():
                    loss = closure()
            (self._update_uncompiled if may_be_compiling() else self._update)(self.param_groups)
        finally:
            release_rows(self)
        return loss

    def flush(self) -> None:
        """Bring every row up to date. With `deferred=True`, any read of a table or its state does so too."""
        for group in self.param_groups:
            for ledger in filter(None, map(ledger_of, group["params"])):
                ledger.settle()

    @classmethod
    def _update_for(cls, namesake: Optimizer, groups: list[Group]) -> None:
        """Take a step over `groups` on the state of a stock optimizer, as that would have."""
        stand_in = object.__new__(cls)
        stand_in.state, stand_in.defaults = namesake.state, namesake.defaults
        stand_in._update(groups)

    @uncompiled
    def _update_uncompiled(self, groups: list[Group]) -> None:
        self._update(groups)

    def _update(self, groups: list[Group]) -> None:
        step, outcomes, additions = Step(), [], []
        self._swept: set[int] = set()  # the ids of parameters that a sparse gradient moved whole
        for group_number, group in enumerate(groups):
            _check_options(group)
            may_defer = group.get("deferred", False)
            plain = None
            if (factor := self._plain_factor(group)) is not None:
                additions.append(plain := Additions(factor))
            rule_of_count: dict[int, Rule] = {}
            for number, parameter in enumerate(group["params"]):
                if (gradient := parameter.grad) is None or (plain and plain.take(parameter, gradient)):
                    continue
                name = _name(group, group_number, number)
                if not (parameter.is_cpu and self._can_update(parameter)):
                    check_cpu(parameter, name)
                    raise TypeError(
                        f"{type(self).__name__} can't update {name}, "
                        f"of dtype {parameter.dtype} and layout {parameter.layout}"
                    )
                state = self.state.get(parameter, {})
                count = self._steps_taken(state) + 1
                if (rule := rule_of_count.get(count)) is None:
                    rule = rule_of_count[count] = self._algorithm.rule(group, count)
                buffers = {
                    key: self._new_buffer(parameter) if state.get(key) is None else state[key]
                    for key in rule.state
                }
                if type(parameter) is KeyedWeight:
                    options = {"lazy": self._is_lazy(group), "deferred": may_defer, "name": name}
                    add_keyed(step, rule, parameter, follow(self, parameter), buffers, **options)
                elif not (may_defer and add_deferred(step, rule, parameter, gradient, buffers, name)):
                    self._add(step, rule, group, parameter, gradient, buffers, name)
                outcomes.append((parameter, buffers, count))

        with uninterrupted:
            if outcomes:
                step.apply()
            for addition in additions:
                addition.apply()
            for parameter, buffers, count in outcomes:
                torch.autograd.graph.increment_version((parameter, *buffers.values()))
                if buffers:
                    state = self.state[parameter]
                    self._count_step(state, count)
                    state.update(buffers)

    def _add(
        self,
        step: Step,
        rule: Rule,
        group: Group,
        parameter: Tensor,
        gradient: Tensor,
        buffers: State,
        name: str,
    ) -> None:
        table, gradient, *tensors = self._operands(parameter, gradient, [*buffers.values()], name)
        values = as_rows(gradient, f"the gradient of {name}") if gradient.is_sparse else as_array(gradient)
        arrays = RowState(dict(zip(buffers, map(as_array, tensors), strict=True)))
        step.add(RowStore(as_array(table)), rule, values, arrays, lazy=self._is_lazy(group), name=name)
        if gradient.is_sparse and rule.moves_unlisted_rows and not self._is_lazy(group):
            self._swept.add(id(parameter))
            _sweepers.add(self)

    def _operands(
        self, parameter: Tensor, gradient: Tensor, buffers: list[Tensor], name: str
    ) -> list[Tensor]:
        """Real views of a parameter, its gradient and its state, in the order of their memory."""
        operands = [parameter, gradient, *buffers]
        if not gradient.is_sparse and gradient.layout is not torch.strided:
            raise TypeError(f"the gradient of {name} must be dense or sparse COO, got {gradient.layout}")
        if parameter.is_complex():
            if gradient.is_sparse:
                raise TypeError(f"{name} is complex, so its gradient must be dense, got a sparse one")
            operands = [
                torch.view_as_real(t) for t in (parameter.detach(), gradient.resolve_conj(), *buffers)
            ]
        if gradient.is_sparse or parameter.is_contiguous() or self._row_wise:
            return operands
        order = operands[0].dim_order()  # as for a channels-last convolution
        return [tensor.detach().permute(order) for tensor in operands]

    def state_dict(self) -> dict[str, Any]:
        """As `torch.optim.Optimizer.state_dict`. A keyed table's state says which keys it is for."""
        saved = super().state_dict()
        for group, saved_group in zip(self.param_groups, saved["param_groups"], strict=False):
            for parameter, key in zip(group["params"], saved_group["params"], strict=False):
                if type(parameter) is KeyedWeight and saved["state"].get(key):
                    saved["state"][key] = saved_state(self, parameter, saved["state"][key])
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
                    name = _name(group, group_number, number)
                    states[key] = _Sealed(self._copy_state(states[key], group["params"][number], name))
        return {**saved, "state": states, "param_groups": groups}

    def _copy_state(self, saved: State, parameter: Tensor, name: str) -> State:
        state = dict(saved)
        if not self._can_update(parameter):
            return state
        present = [key for key in self._buffers if saved.get(key) is not None]
        if type(parameter) is KeyedWeight and not len(parameter) and present:  # It is yet to be loaded too.
            parameter = parameter.new_empty((len(saved[present[0]]), parameter.shape[1]), device="meta")
        shape = self._buffer_shape(parameter)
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
        follow_all(self)


def is_swept(parameter: Tensor) -> bool:
    """Whether the last step of one of our optimizers passed over all of it, for a sparse gradient."""
    return any(id(parameter) in optimizer._swept for optimizer in _sweepers)


def _check_options(group: Group) -> None:
    for option in ("differentiable", "capturable"):
        if group.get(option):
            raise ValueError(f"{option}=True is not supported by sparse_grad.torch.optim")


def _name(group: Group, group_number: int, number: int) -> str:
    if "param_names" in group:
        return f"parameter {group['param_names'][number]!r}"
    return f"parameter {number} of group {group_number}"
