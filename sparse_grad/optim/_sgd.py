"""Stochastic gradient descent."""

from typing import Any

from rowtensor import _rules
from rowtensor._rules import Rule

from ._arguments import Params
from ._optimizer import Optimizer
from ._settings import LearningRate
from ._state import Directory


class SGD(Optimizer):
    """Gradient descent with momentum, as `torch.optim.SGD`.

        b = momentum * b + (1 - dampening) * g      (b = g in the first step)
        w -= lr * (g + momentum * b if nesterov else b)

    See `Optimizer` for the arguments that all optimizers share.
    """

    def __init__(
        self,
        params: Params,
        lr: LearningRate = 1e-3,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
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
            momentum=momentum,
            dampening=dampening,
            weight_decay=weight_decay,
            nesterov=nesterov,
            maximize=maximize,
            lazy=lazy,
        )

    @staticmethod
    def _rule(lr: float, step: int, settings: dict[str, Any]) -> Rule:
        if settings["nesterov"] and (settings["dampening"] or not settings["momentum"]):
            raise ValueError(
                "nesterov needs a momentum above 0 and no dampening, "
                f"got momentum={settings['momentum']} and dampening={settings['dampening']}"
            )
        return _rules.sgd(
            lr=lr,
            step=step,
            momentum=settings["momentum"],
            dampening=settings["dampening"],
            nesterov=settings["nesterov"],
            weight_decay=settings["weight_decay"],
            maximize=settings["maximize"],
        )
