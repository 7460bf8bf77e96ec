"""The step of a stock optimizer, with its updates taken over by the engine."""

import weakref
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ._backend import FULL_DTYPES, backends
from ._gradient.dense_face import RowGradient, sparse_content
from ._internals import is_capturing, run_first, step_hooks, uncompiled, without_torch_function
from ._namesakes import Namesake, namesake_of
from ._table.guard import Guarded, owner_of
from ._table.owner import Table, guard_table, table_of, unguard
from ._table.parameter import GuardedParameter
from ._update import Updates

_PATIENCE, _RESTING_STEPS = 16, 64
_LISTED_TWICE = "an optimizer that lists it more than once"
_SPECIAL_STEP = "a differentiable or capturable step"


def take_over(optimizer: Optimizer) -> "StockStep | None":
    """The optimizer's hooks, which are installed if need be. None if the engine has nothing to do for it."""
    for hook in step_hooks(optimizer):
        if isinstance(step := getattr(hook, "__self__", None), StockStep):
            return step
    devices = {parameter.device for group in optimizer.param_groups for parameter in group["params"]}
    namesake = namesake_of(optimizer)
    return StockStep(optimizer, namesake) if namesake and any(map(backends.__getitem__, devices)) else None


class StockStep:
    """Update what the engine is quicker at, and hide those gradients from the stock step.

    That is the tables whose gradients list rows, and, unless the stock step is fused, all ordinary dense
    parameters. Hooks run however `step` was wrapped or captured. The update is part of the step's closure, so
    it comes after the user's closure and all pre-hooks.
    """

    def __init__(self, optimizer: Optimizer, namesake: Namesake) -> None:
        self.is_permanent = False  # `accelerate` has asked for it, so it outlasts `enable`
        self._optimizer, self._namesake = weakref.ref(optimizer), namesake
        self._hidden: list[tuple[Tensor, Tensor]] = []
        self._resting: list[tuple[Tensor, int]] = []  # with the number of the step after which each wakes
        self._steps = 0
        self._handles = [
            optimizer.register_step_pre_hook(self.before),
            optimizer.register_step_post_hook(self.after),
        ]
        run_first(self._handles[1])

    def remove(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def tables(self) -> set[Table]:
        groups = optimizer.param_groups if (optimizer := self._optimizer()) else ()
        return {table for group in groups for table in map(owner_of, group["params"]) if table}

    @uncompiled
    def before(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        original: Callable[[], Any] | None = args[1] if len(args) > 1 else kwargs.get("closure")
        return args[:1], {**kwargs, "closure": partial(self._closure, optimizer, original)}

    @uncompiled
    def _closure(self, optimizer: Optimizer, original: Callable[[], Any] | None) -> Any:
        loss = None if original is None else original()
        if self._handles:  # The user's closure may have ended `enable`.
            with without_torch_function():
                self._update(optimizer)
        return loss

    @uncompiled
    def after(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        for parameter, gradient in self._hidden:
            parameter.grad = gradient
        self._hidden = []

    def _update(self, optimizer: Optimizer) -> None:
        # GradScaler leaves it to a fused optimizer to unscale the gradients, or to skip the step.
        scale, found_inf = getattr(optimizer, "grad_scale", None), getattr(optimizer, "found_inf", None)
        is_skipped, may_take_dense = bool(found_inf), found_inf is None and not is_capturing()
        updates, taken, dense_tables = Updates(optimizer, self._namesake), [], []
        repeated = _repeated(optimizer)
        for group in optimizer.param_groups:
            is_special = group.get("differentiable") or group.get("capturable")
            takes_dense = may_take_dense and not group.get("fused")
            for parameter in group["params"]:
                is_table = type(parameter) is GuardedParameter
                if not (is_table or takes_dense) or (gradient := parameter.grad) is None:
                    continue
                kept = optimizer.state.get(parameter, {})
                obstacle = _obstacle(parameter, gradient, kept)
                if is_special or id(parameter) in repeated:
                    obstacle = _SPECIAL_STEP if is_special else _LISTED_TWICE
                content = sparse_content(gradient) if is_table else None
                if content and obstacle:
                    content.dense(obstacle)
                if is_table and (obstacle or not content):
                    owner_of(parameter).log.note_dense_step(parameter)
                    dense_tables.append(parameter)
                if not obstacle and (content or takes_dense):
                    taken.append((parameter, gradient))
                    if not is_skipped:
                        gradient = gradient if scale is None else gradient.div_(scale)
                        updates.add(parameter, gradient, kept, group, "a parameter")
        updates.apply()
        self._steps += 1
        if dense_tables or self._resting:
            self._rest(dense_tables)
        self._hidden = taken
        for parameter, _ in taken:
            parameter.grad = None

    def _rest(self, dense_tables: list[Tensor]) -> None:
        """A table that is always used whole only pays for its guard. Drop that, and look again later."""
        while self._resting and self._resting[0][1] <= self._steps:
            table, _ = self._resting.pop(0)
            if not guard_table(table):
                self._resting.append((table, self._steps + _RESTING_STEPS))
        for table in dense_tables:
            if (log := table_of(table).log).whole_steps >= _PATIENCE and unguard(table):
                log.is_resting = True
                self._resting.append((table, self._steps + _RESTING_STEPS))


def _repeated(optimizer: Optimizer) -> set[int]:
    listed = [id(parameter) for group in optimizer.param_groups for parameter in group["params"]]
    if len(set(listed)) == len(listed):
        return set()
    return {parameter for parameter, count in Counter(listed).items() if count > 1}


def _obstacle(parameter: Tensor, gradient: Tensor, state: dict[str, Any]) -> str | None:
    """Why the stock step must have it. That step has its own rules for mixed types, and its own errors."""
    dtype, shape = parameter.dtype, parameter.shape
    if type(parameter) not in (nn.Parameter, GuardedParameter) or backends[parameter.device] is None:
        return "an optimizer on another device"
    if dtype not in FULL_DTYPES or parameter.layout is not torch.strided:
        return "an optimizer that rounds at every step"
    if type(gradient) not in (Tensor, RowGradient) or gradient.dtype is not dtype:
        return "an optimizer that casts it"
    if not (gradient.layout is torch.strided and parameter.is_contiguous() and gradient.shape == shape):
        return "an optimizer, as the table's rows are not contiguous"
    for key, tensor in state.items():
        if key != "step" and tensor is not None:
            is_plain = type(tensor) in (Tensor, Guarded) and tensor.layout is torch.strided
            if not (is_plain and tensor.dtype is dtype and tensor.shape == shape and tensor.is_contiguous()):
                return "an optimizer whose state is unlike the table"
    return None
