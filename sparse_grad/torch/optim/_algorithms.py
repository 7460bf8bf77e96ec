"""The optimizers' public signatures, and where PyTorch's departs from the algorithm that they name."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from rowtensor.lowlevel import arguments_of, rules

from .._sparse import sparse_tensor
from ._base import Group, KernelOptimizer, State

_LARGEST_RATE = torch.finfo(torch.float32).max  # `add_` raises on a factor that its dtype can't hold.


class SGD(KernelOptimizer):
    """`torch.optim.SGD` for sparse and dense gradients, with weight decay and momentum on both.

        g = gradient + weight_decay * p
        b = momentum * b + (1 - dampening) * g          (b = g at the first step)
        p -= lr * (g + momentum * b if nesterov else b)

    With `lazy=True`, decay and momentum act only on the rows that a sparse gradient lists.
    """

    _namesake, _algorithm = torch.optim.SGD, rules.SGD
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
        deferred: bool = False,
    ) -> None:
        super().__init__(**arguments_of(locals()))

    def _plain_factor(self, group: Group) -> float | None:
        rate = float(group["lr"])
        if group["momentum"] or group["weight_decay"] or abs(rate) > _LARGEST_RATE:
            return None
        return rate if group["maximize"] else -rate

    def _steps_taken(self, state: State) -> int:
        # Only the first step differs from the others, and PyTorch too knows it by the missing buffer.
        return 0 if state.get("momentum_buffer") is None else 1

    def _count_step(self, state: State, step: int) -> None:
        pass


class Adagrad(KernelOptimizer):
    """`torch.optim.Adagrad` for sparse and dense gradients, with weight decay on both.

        g = gradient + weight_decay * p
        sum += g ** 2
        p -= lr / (1 + (step - 1) * lr_decay) * g / (sqrt(sum) + eps)

    With `lazy=True`, decay acts only on the rows that a sparse gradient lists.
    """

    _namesake, _algorithm = torch.optim.Adagrad, rules.ADAGRAD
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
        deferred: bool = False,
    ) -> None:
        super().__init__(**arguments_of(locals()))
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


class RowWiseAdagrad(Adagrad):
    """Adagrad with one sum for each row, so that its state is a small fraction of the table.

        sum[row] += mean(g[row] ** 2)

    It takes the arguments of `Adagrad`. The rows of a 1-D parameter are its elements.
    """

    _algorithm = rules.ROW_WISE_ADAGRAD
    _row_wise = True

    def _can_update(self, parameter: Tensor) -> bool:
        return super()._can_update(parameter) and not parameter.is_complex()


class Adam(KernelOptimizer):
    """`torch.optim.Adam`, taking sparse gradients as well as dense ones.

        g = gradient + weight_decay * p
        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * g ** 2
        p -= lr * m / (1 - beta1 ** step) / (sqrt(v / (1 - beta2 ** step)) + eps)

    By default every row moves at every step, as with a dense gradient, in one pass over the table. With
    `lazy=True` only the rows that a sparse gradient lists do, and a step costs by the batch.
    """

    _namesake, _algorithm = torch.optim.Adam, rules.ADAM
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
        deferred: bool = False,
    ) -> None:
        super().__init__(**arguments_of(locals()))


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
        deferred: bool = False,
    ) -> None:
        super().__init__(**arguments_of(locals()), decoupled_weight_decay=True)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for group in self.param_groups:  # A state saved by Adam must not turn this optimizer into Adam.
            group["decoupled_weight_decay"] = True


class SparseAdam(KernelOptimizer):
    """`torch.optim.SparseAdam`: Adam on the listed rows only, with `eps` outside the bias correction.

        p -= lr * sqrt(1 - beta2 ** step) / (1 - beta1 ** step) * m / (sqrt(v) + eps)

    It takes dense gradients too, as if they listed every row, so one optimizer can serve a whole model.
    """

    _namesake, _algorithm = torch.optim.SparseAdam, rules.SPARSE_ADAM
    _buffers = ("exp_avg", "exp_avg_sq")

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        maximize: bool = False,
    ) -> None:
        super().__init__(**arguments_of(locals()))

    def _count_step(self, state: State, step: int) -> None:
        state["step"] = step

    def _operands(
        self, parameter: Tensor, gradient: Tensor, buffers: list[Tensor], name: str
    ) -> list[Tensor]:
        if gradient.is_sparse and (depth := gradient.sparse_dim()) > 1:
            # PyTorch moves just the listed elements, not their whole rows: make each of them a row.
            if not all(tensor.is_contiguous() for tensor in (parameter, *buffers)):
                raise ValueError(f"{name} must be contiguous, as its gradient has {depth} sparse dimensions")
            rows = np.ravel_multi_index(tuple(gradient._indices().numpy()), parameter.shape[:depth])
            parameter, *buffers = (tensor.detach().flatten(0, depth - 1) for tensor in (parameter, *buffers))
            gradient = sparse_tensor(np.asarray(rows), gradient._values(), parameter.shape, False)
        return super()._operands(parameter, gradient, buffers, name)

    def _is_lazy(self, group: Group) -> bool:
        return True


class RMSprop(KernelOptimizer):
    """`torch.optim.RMSprop`, taking sparse gradients as well as dense ones.

        v = alpha * v + (1 - alpha) * g ** 2
        a = alpha * a + (1 - alpha) * g                 (if centered, else 0)
        b = momentum * b + g / (sqrt(v - a ** 2) + eps)
        p -= lr * b

    With `lazy=True`, the averages decay and momentum acts only on the rows that a sparse gradient lists.
    """

    _namesake, _algorithm = torch.optim.RMSprop, rules.RMSPROP
    _buffers = ("square_avg", "momentum_buffer", "grad_avg")

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        *,
        lazy: bool = False,
        deferred: bool = False,
    ) -> None:
        super().__init__(**arguments_of(locals()))
