"""Stochastic gradient descent."""

from functools import partial

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from rowtensor import _rules
from rowtensor._updates import Update, apply_updates

from .._arrays import as_array
from .._sparse import row_entries
from ._base import Group, KernelOptimizer, Shortcut, State

# Up to this many numbers in a dense gradient, preparing a call of our kernels costs more than they save.
_SMALL_GRADIENT = 2**14
_LARGEST_RATE = torch.finfo(torch.float32).max  # `add_` raises on a factor that its dtype can't hold.


class SGD(KernelOptimizer):
    """`torch.optim.SGD` for sparse and dense gradients, with weight decay and momentum on both.

        g = gradient + weight_decay * p
        b = momentum * b + (1 - dampening) * g          (b = g at the first step)
        p -= lr * (g + momentum * b if nesterov else b)

    With `lazy=True`, decay and momentum act only on the rows that a sparse gradient lists.
    """

    _buffers = ("momentum_buffer",)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float | Tensor = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
        lazy: bool = False,
    ) -> None:
        super().__init__(
            params,
            torch.optim.SGD,
            lazy,
            lr=lr,
            momentum=momentum,
            dampening=dampening,
            weight_decay=weight_decay,
            nesterov=nesterov,
            maximize=maximize,
            foreach=foreach,
            differentiable=differentiable,
            fused=fused,
        )

    def _rule(self, group: Group, step: int) -> _rules.Rule:
        return _rules.sgd(
            lr=float(group["lr"]),
            step=step,
            momentum=float(group["momentum"]),
            dampening=float(group["dampening"]),
            nesterov=group["nesterov"],
            weight_decay=float(group["weight_decay"]),
            maximize=group["maximize"],
        )

    def _shortcut(self, group: Group, parameter: Tensor, gradient: Tensor, name: str) -> Shortcut | None:
        dtype, rate = parameter.dtype, float(group["lr"])
        if group["momentum"] or group["weight_decay"] or abs(rate) > _LARGEST_RATE:
            return None
        if dtype not in (torch.float32, torch.float64) or gradient.dtype is not dtype:
            return None
        if not parameter.is_contiguous() or parameter.is_inference() or gradient.requires_grad:
            return None
        if gradient.shape != parameter.shape:
            return None
        factor = rate if group["maximize"] else -rate
        if gradient.is_sparse and gradient.sparse_dim() == 1:
            update = row_entries(gradient, f"the gradient of {name}").addition(as_array(parameter), factor)
            return partial(_apply, update, parameter)
        if gradient.layout is torch.strided and gradient.numel() <= _SMALL_GRADIENT:
            return partial(parameter.detach().add_, gradient, alpha=factor)
        return None

    def _steps_taken(self, state: State) -> int:
        # Only the first step differs from the others, and PyTorch too knows it by the missing buffer.
        return 0 if state.get("momentum_buffer") is None else 1

    def _count_step(self, state: State, step: int) -> None:
        pass


def _apply(update: Update, parameter: Tensor) -> None:
    apply_updates([update])
    torch.autograd.graph.increment_version(parameter)
