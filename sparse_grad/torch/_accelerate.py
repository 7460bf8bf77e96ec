"""Sparse-cost training for a model and a stock optimizer that were written for dense gradients."""

import inspect
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from . import _namesakes
from ._backend import backends
from ._internals import can_guard
from ._layers import Embedding, EmbeddingBag
from ._report import EMBEDDINGS
from ._stock_step import take_over_tables
from ._table.guard import GuardedParameter
from ._table.owner import MANY_ROWS, guard_table, table_of
from ._table.scripting import settle_when_scripted

AnyOptimizer = TypeVar("AnyOptimizer", bound=Optimizer)

_NAMESAKES = (_namesakes.SGD, _namesakes.ADAGRAD, _namesakes.ADAM, _namesakes.RMSPROP)
_ONE_PASS_FACTOR = 4  # a table must be this much larger to gain on an update that is one pass over it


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
    namesake = _namesake(inner)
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
            elif namesake is None:
                obstacle = f"the step of {type(inner).__name__} needs dense gradients"
            else:
                is_one_pass = namesake is _namesakes.SGD or groups[parameter].get("fused")
                obstacle = _obstacle(parameter, _ONE_PASS_FACTOR if is_one_pass else 1)
                obstacle = obstacle or _adopt(parameter, name, module, is_table)
            if obstacle and is_table:
                could_gain = parameter.requires_grad and backends[parameter.device] is not None
                table_of(parameter).log.note_refusal(parameter, name, obstacle, warns=could_gain)

    if namesake and GuardedParameter in map(type, groups):
        take_over_tables(inner, namesake)
    return optimizer


def _unwrapped(optimizer: Optimizer) -> Optimizer:
    """Accelerate and Lightning hand out wrappers, whose step calls that of `.optimizer`."""
    inner = getattr(optimizer, "optimizer", None)
    return _unwrapped(inner) if isinstance(inner, Optimizer) else optimizer


def _namesake(optimizer: Optimizer) -> _namesakes.Namesake | None:
    """The stock optimizer whose step this one has."""

    def methods(kind: type[Optimizer]) -> list[object]:
        return [inspect.unwrap(getattr(kind, name, object)) for name in ("step", "_init_group")]

    return next((known for known in _NAMESAKES if methods(known.stock) == methods(type(optimizer))), None)


def _may_be_table(module: nn.Module, parameter: Tensor) -> bool:
    if nn.parameter.is_lazy(parameter) or (backend := backends[parameter.device]) is None:
        return False
    if parameter.numel() < backend.least_size(parameter.device):
        return False
    is_container = type(module) in (nn.Module, nn.ParameterList, nn.ParameterDict)
    is_stock_layer = type(module).__module__.startswith("torch.nn.") and not is_container
    return not is_stock_layer or len(parameter) >= MANY_ROWS  # as the output layer of a sampled softmax has


def _obstacle(parameter: Tensor, size_factor: int) -> str | None:
    if not can_guard:
        return "this release of PyTorch lacks what accelerate needs"
    if type(parameter) not in (nn.Parameter, GuardedParameter):
        return f"it is a {type(parameter).__name__}"
    if (backend := backends[parameter.device]) is None:
        return f"it is on device '{parameter.device}'"
    if parameter.dtype not in (torch.float32, torch.float64):
        return f"it is of dtype {parameter.dtype}, which the optimizer rounds at every step"
    if parameter.numel() < size_factor * backend.least_size(parameter.device):
        return "it is too small to gain"
    return None


def _adopt(parameter: Tensor, name: str, module: nn.Module, is_table: bool) -> str | None:
    if not guard_table(parameter):
        return "PyTorch was holding it; call accelerate before DistributedDataParallel or a forward pass"
    table = table_of(parameter)
    if table.log.name is None:
        table.log.name, table.may_lag_if_borrowed = name, isinstance(module, Embedding | EmbeddingBag)
    table.log.is_table |= is_table
    settle_when_scripted(module)
    return None
