"""The step of a stock optimizer, with its tables' updates taken over by the engine."""

import weakref
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from ._backend import backends
from ._gradient.dense_face import RowGradient, listed_rows
from ._internals import run_first, step_hooks, uncompiled, without_torch_function
from ._namesakes import Namesake, namesake_of
from ._table.guard import GuardedParameter, owner_of
from ._table.owner import Table, guard_table, table_of, unguard
from ._update import update_parameters

_PATIENCE, _RESTING_STEPS = 16, 64
_LISTED_TWICE = "an optimizer that lists it more than once"
_NOT_ORDINARY = "a differentiable or capturable step"


def take_over(optimizer: Optimizer) -> "StockStep | None":
    """The optimizer's hooks, which are installed if need be. None if the engine has nothing to do for it."""
    for hook in step_hooks(optimizer):
        if isinstance(step := getattr(hook, "__self__", None), StockStep):
            return step
    devices = {parameter.device for group in optimizer.param_groups for parameter in group["params"]}
    namesake = namesake_of(optimizer)
    return StockStep(optimizer, namesake) if namesake and any(map(backends.__getitem__, devices)) else None


class StockStep:
    """Update the tables whose gradients list rows, and hide those gradients from the stock step.

    Hooks run however `step` was wrapped or captured. The update is part of the step's
    closure, so it comes after the user's closure and all pre-hooks.
    """

    def __init__(self, optimizer: Optimizer, namesake: Namesake) -> None:
        self.is_permanent = False  # `accelerate` has asked for it, so it outlasts `enable`
        self._optimizer, self._namesake = weakref.ref(optimizer), namesake
        self._hidden: list[tuple[GuardedParameter, RowGradient]] = []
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
        with without_torch_function():
            for table, gradient in self._hidden:
                table.grad = gradient
        self._hidden = []

    def _update(self, optimizer: Optimizer) -> None:
        groups, taken, dense = [], [], []
        listings = Counter(id(table) for group in optimizer.param_groups for table in group["params"])
        for group in optimizer.param_groups:
            is_ordinary = not (group.get("differentiable") or group.get("capturable"))
            tables = []
            for table in group["params"]:
                if type(table) is GuardedParameter and (gradient := table.grad) is not None:
                    if type(gradient) is not RowGradient or not listed_rows(gradient):
                        dense.append(table)
                    elif is_ordinary and listings[id(table)] == 1:
                        tables.append(table)
                        taken.append((table, gradient))
                    else:
                        gradient.content.dense(_LISTED_TWICE if is_ordinary else _NOT_ORDINARY)
                        dense.append(table)
            if tables:
                options = {key: value for key, value in group.items() if key != "param_names"}
                groups.append(options | {"params": tables})

        # GradScaler leaves it to a fused optimizer to unscale the gradients, or to skip the step.
        scale, found_inf = getattr(optimizer, "grad_scale", None), getattr(optimizer, "found_inf", None)
        if taken and not found_inf:
            if scale is not None:
                for _, gradient in taken:
                    gradient.div_(scale)
            update_parameters(optimizer, self._namesake, groups)
        for table in (*dense, *(table for table, _ in taken)):
            table_of(table).log.note_step(table)
        self._rest(dense)
        self._hidden = taken
        for table, _ in taken:
            table.grad = None

    def _rest(self, dense: list[GuardedParameter]) -> None:
        """A table that is always used whole only pays for its guard. Drop that, and look again later."""
        self._steps += 1
        while self._resting and self._resting[0][1] <= self._steps:
            table, _ = self._resting.pop(0)
            if not guard_table(table):
                self._resting.append((table, self._steps + _RESTING_STEPS))
        for table in dense:
            if table_of(table).log.whole_steps >= _PATIENCE and unguard(table):
                table_of(table).log.is_resting = True
                self._resting.append((table, self._steps + _RESTING_STEPS))
