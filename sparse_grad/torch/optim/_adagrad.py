"""Adagrad, with a sum for each element or for each row."""

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from rowtensor import _rules

from ._base import Group, KernelOptimizer


class Adagrad(KernelOptimizer):
    """`torch.optim.Adagrad` for sparse and dense gradients, with weight decay on both.

        g = gradient + weight_decay * p
        sum += g ** 2
        p -= lr / (1 + (step - 1) * lr_decay) * g / (sqrt(sum) + eps)

    With `lazy=True`, decay acts only on the rows that a sparse gradient lists.
    """

    _buffers = ("sum",)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        lazy: bool = False,
    ) -> None:
        super().__init__(
            params,
            torch.optim.Adagrad,
            lazy,
            lr=lr,
            lr_decay=lr_decay,
            weight_decay=weight_decay,
            initial_accumulator_value=initial_accumulator_value,
            eps=eps,
            foreach=foreach,
            maximize=maximize,
            differentiable=differentiable,
            fused=fused,
        )
        # PyTorch's has its state before the first step, which `share_memory` relies on.
        for group in self.param_groups:
            for parameter in filter(self._can_update, group["params"]):
                self._count_step(self.state[parameter], 0)
                self.state[parameter]["sum"] = self._new_buffer(parameter)

    def share_memory(self) -> None:
        """Move the sums to shared memory, for training from several processes."""
        for state in self.state.values():
            if "sum" in state:
                state["sum"].share_memory_()

    def _new_buffer(self, parameter: Tensor) -> Tensor:
        buffer = super()._new_buffer(parameter)
        # PyTorch ignores a group's own value.
        if value := self.defaults["initial_accumulator_value"]:
            buffer.fill_(complex(value, value) if buffer.is_complex() else value)
        return buffer

    def _rule(self, group: Group, step: int) -> _rules.Rule:
        return (_rules.row_wise_adagrad if self._row_wise else _rules.adagrad)(
            lr=float(group["lr"]),
            step=step,
            lr_decay=float(group["lr_decay"]),
            eps=float(group["eps"]),
            weight_decay=float(group["weight_decay"]),
            maximize=group["maximize"],
        )


class RowWiseAdagrad(Adagrad):
    """Adagrad with one sum for each row, so that its state is a small fraction of the table.

        sum[row] += mean(g[row] ** 2)

    It takes the arguments of `Adagrad`. The rows of a 1-D parameter are its elements.
    """

    _row_wise = True

    def _can_update(self, parameter: Tensor) -> bool:
        return super()._can_update(parameter) and not parameter.is_complex()
