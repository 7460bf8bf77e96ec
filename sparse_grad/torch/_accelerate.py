"""Sparse-cost training for a model and a stock optimizer that were written for dense gradients."""

import inspect
import weakref
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from . import optim
from ._guarded import Table, guard_table, release_table
from ._internals import can_guard, run_first, uncompiled, without_torch_function
from ._layers import Embedding, EmbeddingBag
from ._report import EMBEDDINGS, note_obstacle, note_step
from ._row_gradient import RowGradient
from ._scripting import settle_when_scripted
from .optim._base import KernelOptimizer
from .optim._deferral import MANY_ROWS

AnyOptimizer = TypeVar("AnyOptimizer", bound=Optimizer)

# Below this many numbers, a dense gradient and update cost less than our calls from Python. The limit is
# four times as high for an update that is one pass over the table.
_LEAST_SIZE = 2**18
_PATIENCE, _RESTING_STEPS = 16, 64
# AdamW inherits Adam's step, and differs by an option of its groups.
_STAND_INS = (optim.SGD, optim.Adagrad, optim.Adam, optim.RMSprop)
_LISTED_TWICE = "an optimizer that lists it more than once"
_NOT_ORDINARY = "a differentiable or capturable step"
_hooked: "weakref.WeakSet[Optimizer]" = weakref.WeakSet()


def accelerate(model: nn.Module, optimizer: AnyOptimizer) -> AnyOptimizer:
    """Make the tables of `model` cost by the rows that are looked up, and return `optimizer`.

    Training gives the same weights as without this call, within rounding. The model, its Parameters and the
    optimizer remain the same objects. Whatever can't be sparse stays dense, and `report(model)` says why.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"optimizer must be a torch.optim.Optimizer, got {type(optimizer).__name__}")
    inner = _unwrapped(optimizer)
    stand_in = _stand_in(inner)
    groups = {parameter: group for group in inner.param_groups for parameter in group["params"]}
    sparse = {layer.weight for layer in model.modules() if isinstance(layer, EMBEDDINGS) and layer.sparse}

    for prefix, module in model.named_modules():
        for key, parameter in module.named_parameters(recurse=False):
            name = f"{prefix}.{key}" if prefix else key
            is_table = isinstance(module, EMBEDDINGS) and key == "weight"
            if parameter in sparse or not (is_table or _may_be_table(module, parameter)):
                continue
            if parameter not in groups:
                obstacle = None
            elif stand_in is None:
                obstacle = f"the step of {type(inner).__name__} needs dense gradients"
            else:
                is_one_pass = stand_in is optim.SGD or groups[parameter].get("fused")
                obstacle = _obstacle(parameter, _LEAST_SIZE * (4 if is_one_pass else 1))
                obstacle = obstacle or _adopt(parameter, name, module, is_table)
            if obstacle and is_table:
                note_obstacle(module, name, obstacle)

    if stand_in and inner not in _hooked and any(type(parameter) is Table for parameter in groups):
        _TableStep(stand_in).attach(inner)
        _hooked.add(inner)
    return optimizer


def _unwrapped(optimizer: Optimizer) -> Optimizer:
    """Accelerate and Lightning hand out wrappers, whose step calls that of `.optimizer`."""
    inner = getattr(optimizer, "optimizer", None)
    return _unwrapped(inner) if isinstance(inner, Optimizer) else optimizer


def _stand_in(optimizer: Optimizer) -> type[KernelOptimizer] | None:
    """Our optimizer that computes what this one does."""

    def methods(kind: type[Optimizer]) -> list[object]:
        return [inspect.unwrap(getattr(kind, name, object)) for name in ("step", "_init_group")]

    return next((ours for ours in _STAND_INS if methods(ours._namesake) == methods(type(optimizer))), None)


def _may_be_table(module: nn.Module, parameter: Tensor) -> bool:
    if nn.parameter.is_lazy(parameter) or parameter.numel() < _LEAST_SIZE:
        return False
    is_container = type(module) in (nn.Module, nn.ParameterList, nn.ParameterDict)
    is_stock_layer = type(module).__module__.startswith("torch.nn.") and not is_container
    return not is_stock_layer or len(parameter) >= MANY_ROWS  # as the output layer of a sampled softmax has


def _obstacle(parameter: Tensor, least_size: int) -> str | None:
    if not can_guard:
        return "this release of PyTorch lacks what accelerate needs"
    if type(parameter) not in (nn.Parameter, Table):
        return f"it is a {type(parameter).__name__}"
    if not parameter.is_cpu:
        return f"it is on device '{parameter.device}'"
    if parameter.dtype not in (torch.float32, torch.float64):
        return f"it is of dtype {parameter.dtype}, which the optimizer rounds at every step"
    if parameter.numel() < least_size:
        return "it is too small to gain"
    return None


def _adopt(parameter: Tensor, name: str, module: nn.Module, is_table: bool) -> str | None:
    ledger = guard_table(parameter)
    if ledger is None:
        return "PyTorch was holding it; call accelerate before DistributedDataParallel or a forward pass"
    if ledger.name is None:
        ledger.name, ledger.checks_borrowing = name, not isinstance(module, Embedding | EmbeddingBag)
    ledger.is_table |= is_table
    settle_when_scripted(module)
    return None


class _TableStep:
    """Updates the tables whose gradients list rows, and hides those gradients from the stock step.

    It works through hooks, which run however `step` was wrapped or captured. The update is part of the step's
    closure, so it comes after the user's closure and all pre-hooks.
    """

    def __init__(self, stand_in: type[KernelOptimizer]) -> None:
        self._stand_in = stand_in
        self._hidden: list[tuple[Table, RowGradient]] = []
        self._resting: list[tuple[Tensor, int]] = []  # with the number of the step after which each wakes
        self._steps = 0

    def attach(self, optimizer: Optimizer) -> None:
        optimizer.register_step_pre_hook(self._before)
        run_first(optimizer.register_step_post_hook(self._after))

    @uncompiled
    def _before(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        original: Callable[[], Any] | None = args[1] if len(args) > 1 else kwargs.get("closure")
        return args[:1], {**kwargs, "closure": partial(self._closure, optimizer, original)}

    @uncompiled
    def _closure(self, optimizer: Optimizer, original: Callable[[], Any] | None) -> Any:
        loss = None if original is None else original()
        with without_torch_function():
            self._update(optimizer)
        return loss

    @uncompiled
    def _after(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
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
                if type(table) is Table and (gradient := table.grad) is not None:
                    if type(gradient) is not RowGradient or not gradient.lists_rows:
                        dense.append(table)
                    elif is_ordinary and listings[id(table)] == 1:
                        tables.append(table)
                        taken.append((table, gradient))
                    else:
                        gradient.content.dense(_LISTED_TWICE if is_ordinary else _NOT_ORDINARY)
                        dense.append(table)
            if tables:
                options = {key: value for key, value in group.items() if key != "param_names"}
                groups.append(options | {"params": tables, "deferred": True})

        # GradScaler leaves it to a fused optimizer to unscale the gradients, or to skip the step.
        scale, found_inf = getattr(optimizer, "grad_scale", None), getattr(optimizer, "found_inf", None)
        if taken and not found_inf:
            if scale is not None:
                for _, gradient in taken:
                    gradient.div_(scale)
            self._stand_in._update_for(optimizer, groups)
        for table in (*dense, *(table for table, _ in taken)):
            note_step(table)
        self._rest(dense)
        self._hidden = taken
        for table, _ in taken:
            table.grad = None

    def _rest(self, dense: list[Table]) -> None:
        """A table that is always used whole only pays for its guard. Drop that, and look again later."""
        self._steps += 1
        while self._resting and self._resting[0][1] <= self._steps:
            table, _ = self._resting.pop(0)
            if not guard_table(table):
                self._resting.append((table, self._steps + _RESTING_STEPS))
        for table in dense:
            if table._ledger.whole_steps >= _PATIENCE and release_table(table):
                self._resting.append((table, self._steps + _RESTING_STEPS))
