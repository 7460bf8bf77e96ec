"""Adam and its variants."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from rowtensor import _rules
from rowtensor._updates import Update

from .._sparse import sparse_tensor
from ._base import Group, KernelOptimizer, State


class Adam(KernelOptimizer):
    """`torch.optim.Adam`, taking sparse gradients as well as dense ones.

        g = gradient + weight_decay * p
        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * g ** 2
        p -= lr * m / (1 - beta1 ** step) / (sqrt(v / (1 - beta2 ** step)) + eps)

    By default every row moves at every step, as with a dense gradient, in one pass over the table. With
    `lazy=True` only the rows that a sparse gradient lists do, and a step costs by the batch.
    """

    _buffers = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        lazy: bool = False,
    ) -> None:
        super().__init__(
            params,
            torch.optim.Adam,
            lazy,
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            amsgrad=amsgrad,
            foreach=foreach,
            maximize=maximize,
            capturable=capturable,
            differentiable=differentiable,
            fused=fused,
            decoupled_weight_decay=decoupled_weight_decay,
        )

    def _rule(self, group: Group, step: int) -> _rules.Rule:
        beta1, beta2 = group["betas"]
        return _rules.adam(
            lr=float(group["lr"]),
            step=step,
            betas=(float(beta1), float(beta2)),
            eps=float(group["eps"]),
            weight_decay=float(group["weight_decay"]),
            decoupled=group["decoupled_weight_decay"],
            amsgrad=group["amsgrad"],
            maximize=group["maximize"],
        )


class AdamW(Adam):
    """`torch.optim.AdamW`: `Adam` whose weight decay is `p *= 1 - lr * weight_decay`, outside the moments."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        lazy: bool = False,
    ) -> None:
        super().__init__(
            params,
            lr,
            betas,
            eps,
            weight_decay,
            amsgrad,
            foreach=foreach,
            maximize=maximize,
            capturable=capturable,
            differentiable=differentiable,
            fused=fused,
            decoupled_weight_decay=True,
            lazy=lazy,
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for group in self.param_groups:  # A state saved by Adam must not turn this optimizer into Adam.
            group["decoupled_weight_decay"] = True


class SparseAdam(KernelOptimizer):
    """`torch.optim.SparseAdam`: Adam on the listed rows only, with `eps` outside the bias correction.

        p -= lr * sqrt(1 - beta2 ** step) / (1 - beta1 ** step) * m / (sqrt(v) + eps)

    It takes dense gradients too, as if they listed every row, so one optimizer can serve a whole model.
    """

    _buffers = ("exp_avg", "exp_avg_sq")

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        maximize: bool = False,
    ) -> None:
        super().__init__(params, torch.optim.SparseAdam, None, lr=lr, betas=betas, eps=eps, maximize=maximize)

    def _rule(self, group: Group, step: int) -> _rules.Rule:
        beta1, beta2 = group["betas"]
        return _rules.sparse_adam(
            lr=float(group["lr"]),
            step=step,
            betas=(float(beta1), float(beta2)),
            eps=float(group["eps"]),
            maximize=group["maximize"],
        )

    def _count_step(self, state: State, step: int) -> None:
        state["step"] = step

    def _prepare(
        self,
        rule: _rules.Rule,
        parameter: Tensor,
        gradient: Tensor,
        buffers: list[Tensor],
        lazy: bool,
        name: str,
    ) -> Update:
        if gradient.is_sparse and (depth := gradient.sparse_dim()) > 1:
            # PyTorch moves just the listed elements, not their whole rows: make each of them a row.
            if not all(tensor.is_contiguous() for tensor in (parameter, *buffers)):
                raise ValueError(f"{name} must be contiguous, as its gradient has {depth} sparse dimensions")
            rows = np.ravel_multi_index(tuple(gradient._indices().numpy()), parameter.shape[:depth])
            parameter, *buffers = (tensor.detach().flatten(0, depth - 1) for tensor in (parameter, *buffers))
            gradient = sparse_tensor(np.asarray(rows), gradient._values(), parameter.shape, False)
        return super()._prepare(rule, parameter, gradient, buffers, True, name)
