"""Stochastic gradient descent."""

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from rowtensor import _rules

from ._base import Group, KernelOptimizer, State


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

    def _steps_taken(self, state: State) -> int:
        # Only the first step differs from the others, and PyTorch too knows it by the missing buffer.
        return 0 if state.get("momentum_buffer") is None else 1

    def _count_step(self, state: State, step: int) -> None:
        pass
