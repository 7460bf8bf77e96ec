"""Optimizers that divide by the root of a moving average of squared gradients."""

from typing import Any

from rowtensor import _rules
from rowtensor._rules import Rule

from ._arguments import Params
from ._optimizer import Optimizer
from ._settings import LearningRate
from ._state import Directory


class RMSprop(Optimizer):
    """RMSprop, as `torch.optim.RMSprop`.

        v = alpha * v + (1 - alpha) * g**2
        a = alpha * a + (1 - alpha) * g             (if centered, else 0)
        b = momentum * b + g / (sqrt(v - a**2) + eps)
        w -= lr * b

    See `Optimizer` for the arguments that all optimizers share.
    """

    def __init__(
        self,
        params: Params,
        lr: LearningRate = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        momentum: float = 0.0,
        centered: bool = False,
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
            alpha=alpha,
            eps=eps,
            weight_decay=weight_decay,
            momentum=momentum,
            centered=centered,
            maximize=maximize,
            lazy=lazy,
        )

    @staticmethod
    def _rule(lr: float, step: int, settings: dict[str, Any]) -> Rule:
        return _rules.rmsprop(
            lr=lr,
            alpha=settings["alpha"],
            eps=settings["eps"],
            weight_decay=settings["weight_decay"],
            momentum=settings["momentum"],
            centered=settings["centered"],
            maximize=settings["maximize"],
        )


class Adadelta(Optimizer):
    """Adadelta, as `torch.optim.Adadelta`.

        v = rho * v + (1 - rho) * g**2
        d = g * sqrt(u + eps) / sqrt(v + eps)
        u = rho * u + (1 - rho) * d**2
        w -= lr * d

    See `Optimizer` for the arguments that all optimizers share.
    """

    def __init__(
        self,
        params: Params,
        lr: LearningRate = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0.0,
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
            rho=rho,
            eps=eps,
            weight_decay=weight_decay,
            maximize=maximize,
            lazy=lazy,
        )

    @staticmethod
    def _rule(lr: float, step: int, settings: dict[str, Any]) -> Rule:
        return _rules.adadelta(
            lr=lr,
            rho=settings["rho"],
            eps=settings["eps"],
            weight_decay=settings["weight_decay"],
            maximize=settings["maximize"],
        )
