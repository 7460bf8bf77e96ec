"""Sparse-cost training for a model and a stock optimizer that were written for dense gradients."""

from typing import TypeVar

from torch import nn
from torch.optim import Optimizer

from . import _ddp
from ._adoption import adopt_tables, likely_tables
from ._places import places_in
from ._stock_step import take_over

AnyOptimizer = TypeVar("AnyOptimizer", bound=Optimizer)


def accelerate(model: nn.Module, optimizer: AnyOptimizer) -> AnyOptimizer:
    """Make the tables of `model` cost by the rows that are looked up, and return `optimizer`.

    Training gives the same weights as without this call, within rounding. The model, its Parameters and the
    optimizer remain the same objects. Whatever can't be sparse stays dense, and `report(model)` says why.
    Under DistributedDataParallel, call it on every rank, before or after wrapping the model.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"optimizer must be a torch.optim.Optimizer, got {type(optimizer).__name__}")
    inner = _unwrapped(optimizer)
    if wrappers := _ddp.wrappers_of(model):
        _ddp.review(wrappers, likely_tables(model))
    adopt_tables(inner, places_in(model), warns=True)
    if step := take_over(inner):
        step.is_permanent = True
    return optimizer


def _unwrapped(optimizer: Optimizer) -> Optimizer:
    """Accelerate and Lightning hand out wrappers, whose step calls that of `.optimizer`."""
    inner = getattr(optimizer, "optimizer", None)
    return _unwrapped(inner) if isinstance(inner, Optimizer) else optimizer
