"""Adam, with coupled and with decoupled weight decay."""

from typing import Any

from rowtensor import _rules
from rowtensor._rules import Rule

from ._arguments import Params
from ._optimizer import Optimizer
from ._settings import LearningRate
from ._state import Directory


class Adam(Optimizer):
    """Adam, as `torch.optim.Adam`. In step t of a Parameter, counted from 1, whichever rows it touched:

        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * g**2          (amsgrad divides by the largest v so far)
        w -= lr * m / (1 - beta1**t) / (sqrt(v / (1 - beta2**t)) + eps)

    See `Optimizer` for the arguments that all optimizers share.
    """

    def __init__(
        self,
        params: Params,
        lr: LearningRate = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        *,
        decoupled_weight_decay: bool = False,
        maximize: bool = False,
        lazy: bool = True,
        stochastic_rounding: bool = True,
        seed: int = 0,
        state_dir: Directory = None,
    ) -> None:
        super().__init__(
            params,
            stochastic_rounding,
            seed,
            state_dir,
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            amsgrad=amsgrad,
            decoupled_weight_decay=decoupled_weight_decay,
            maximize=maximize,
            lazy=lazy,
        )

    @staticmethod
    def _rule(lr: float, step: int, settings: dict[str, Any]) -> Rule:
        return _rules.adam(
            lr=lr,
            step=step,
            betas=settings["betas"],
            eps=settings["eps"],
            weight_decay=settings["weight_decay"],
            amsgrad=settings["amsgrad"],
            maximize=settings["maximize"],
            decoupled=settings["decoupled_weight_decay"],
        )


class AdamW(Optimizer):
    """Adam with decoupled weight decay, as `torch.optim.AdamW`.

    Each step is `w *= 1 - lr * weight_decay`, and then that of Adam without decay.

    See `Optimizer` for the arguments that all optimizers share.
    """

    def __init__(
        self,
        params: Params,
        lr: LearningRate = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        lazy: bool = True,
        stochastic_rounding: bool = True,
        seed: int = 0,
        state_dir: Directory = None,
    ) -> None:
        super().__init__(
            params,
            stochastic_rounding,
            seed,
            state_dir,
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            amsgrad=amsgrad,
            maximize=maximize,
            lazy=lazy,
        )

    @staticmethod
    def _rule(lr: float, step: int, settings: dict[str, Any]) -> Rule:
        return _rules.adam(
            lr=lr,
            step=step,
            betas=settings["betas"],
            eps=settings["eps"],
            weight_decay=settings["weight_decay"],
            amsgrad=settings["amsgrad"],
            maximize=settings["maximize"],
            decoupled=True,
        )
