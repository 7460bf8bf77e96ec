"""The optimizers' public signatures."""

from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from rowtensor.lowlevel import arguments_of

from .. import _namesakes
from ._base import KernelOptimizer


class SGD(KernelOptimizer):
    """`torch.optim.SGD` for sparse and dense gradients, with weight decay and momentum on both.

        g = gradient + weight_decay * p
        b = momentum * b + (1 - dampening) * g          (b = g at the first step)
        p -= lr * (g + momentum * b if nesterov else b)

    With `lazy=True`, decay and momentum act only on the rows that a sparse gradient lists.
    """

    _namesake = _namesakes.SGD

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


class Adagrad(KernelOptimizer):
    """`torch.optim.Adagrad` for sparse and dense gradients, with weight decay on both.

        g = gradient + weight_decay * p
        sum += g ** 2
        p -= lr / (1 + (step - 1) * lr_decay) * g / (sqrt(sum) + eps)

    With `lazy=True`, decay acts only on the rows that a sparse gradient lists.
    """

    _namesake = _namesakes.ADAGRAD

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
            for parameter in filter(self._namesake.can_update, group["params"]):
                self._namesake.count_step(self.state[parameter], 0, parameter, group)
                self.state[parameter]["sum"] = self._namesake.new_state("sum", parameter, self.defaults)

    def share_memory(self) -> None:
        """Move the sums to shared memory, for training from several processes."""
        for state in self.state.values():
            if "sum" in state:
                state["sum"].share_memory_()


class RowWiseAdagrad(Adagrad):
    """Adagrad with one sum for each row, so that its state is a small fraction of the table.

        sum[row] += mean(g[row] ** 2)

    It takes the arguments of `Adagrad`. The rows of a 1-D parameter are its elements.
    """

    _namesake = _namesakes.ROW_WISE_ADAGRAD


class Adam(KernelOptimizer):
    """`torch.optim.Adam`, taking sparse gradients as well as dense ones.

        g = gradient + weight_decay * p
        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * g ** 2
        p -= lr * m / (1 - beta1 ** step) / (sqrt(v / (1 - beta2 ** step)) + eps)

    By default every row moves at every step, as with a dense gradient, in one pass over the table. With
    `lazy=True` only the rows that a sparse gradient lists do, and a step costs by the batch.
    """

    _namesake = _namesakes.ADAM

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

    _namesake = _namesakes.SPARSE_ADAM

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        maximize: bool = False,
    ) -> None:
        super().__init__(**arguments_of(locals()))


class RMSprop(KernelOptimizer):
    """`torch.optim.RMSprop`, taking sparse gradients as well as dense ones.

        v = alpha * v + (1 - alpha) * g ** 2
        a = alpha * a + (1 - alpha) * g                 (if centered, else 0)
        b = momentum * b + g / (sqrt(v - a ** 2) + eps)
        p -= lr * b

    With `lazy=True`, the averages decay and momentum acts only on the rows that a sparse gradient lists.
    """

    _namesake = _namesakes.RMSPROP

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
