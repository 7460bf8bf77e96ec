"""Optimizers that divide by the root of the sum of all squared gradients."""

from collections.abc import Callable
from typing import Any

from rowtensor import _rules
from rowtensor._rules import Rule

from ._arguments import Params
from ._optimizer import Optimizer
from ._settings import LearningRate
from ._state import Directory


class _AnyAdagrad(Optimizer):
    """The settings that both forms of Adagrad take."""

    _formula: Callable[..., Rule]

    def __init__(
        self,
        params: Params,
        lr: LearningRate = 1e-2,
        lr_decay: float = 0.0,
        weight_decay: float = 0.0,
        initial_accumulator_value: float = 0.0,
        eps: float = 1e-10,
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
            lr_decay=lr_decay,
            weight_decay=weight_decay,
            initial_accumulator_value=initial_accumulator_value,
            eps=eps,
            maximize=maximize,
            lazy=lazy,
        )

    @classmethod
    def _rule(cls, lr: float, step: int, settings: dict[str, Any]) -> Rule:
        return cls._formula(
            lr=lr,
            step=step,
            lr_decay=settings["lr_decay"],
            eps=settings["eps"],
            weight_decay=settings["weight_decay"],
            maximize=settings["maximize"],
        )


class Adagrad(_AnyAdagrad):
    """Adagrad, as `torch.optim.Adagrad`. In step t, counted from 1:

        s += g**2
        w -= lr / (1 + (t - 1) * lr_decay) * g / (sqrt(s) + eps)

    See `Optimizer` for the arguments that all optimizers share.
    """

    _formula = staticmethod(_rules.adagrad)


class RowWiseAdagrad(_AnyAdagrad):
    """Adagrad with one sum for each row, so that its state is tiny. In step t, counted from 1:

        s += mean(g**2 over the row)
        w -= lr / (1 + (t - 1) * lr_decay) * g / (sqrt(s) + eps)

    See `Optimizer` for the arguments that all optimizers share.
    """

    _formula = staticmethod(_rules.row_wise_adagrad)
