"""Optimizers whose L1 penalty sets weights to exactly zero."""

from typing import Any

from rowtensor import _rules
from rowtensor._rules import Rule

from ._arguments import Params
from ._optimizer import Optimizer
from ._settings import LearningRate
from ._state import Directory


class Ftrl(Optimizer):
    """FTRL-Proximal (McMahan et al., 2013), with the formula and the defaults of TensorFlow's `Ftrl`.

        z += g + 2 * l2_shrinkage * w - ((n + g**2) ** -lr_power - n**-lr_power) / lr * w
        n += g**2
        w = (clip(z, -l1, l1) - z) / ((n**-lr_power + beta) / lr + 2 * l2)

    The weight is a function of the state, so a row's first update replaces most of its initial value.

    See `Optimizer` for the arguments that all optimizers share.
    """

    def __init__(
        self,
        params: Params,
        lr: LearningRate = 1e-3,
        lr_power: float = -0.5,
        initial_accumulator_value: float = 0.1,
        l1: float = 0.0,
        l2: float = 0.0,
        *,
        l2_shrinkage: float = 0.0,
        beta: float = 0.0,
        weight_decay: float = 0.0,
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
            lr_power=lr_power,
            initial_accumulator_value=initial_accumulator_value,
            l1=l1,
            l2=l2,
            l2_shrinkage=l2_shrinkage,
            beta=beta,
            weight_decay=weight_decay,
            maximize=maximize,
            lazy=lazy,
        )

    @staticmethod
    def _rule(lr: float, step: int, settings: dict[str, Any]) -> Rule:
        return _rules.ftrl(
            lr=lr,
            lr_power=settings["lr_power"],
            l1=settings["l1"],
            l2=settings["l2"],
            l2_shrinkage=settings["l2_shrinkage"],
            beta=settings["beta"],
            weight_decay=settings["weight_decay"],
            maximize=settings["maximize"],
        )


class ProximalAdagrad(Optimizer):
    """Adagrad and then a proximal step, with the formula of TensorFlow's `ProximalAdagradOptimizer`.

        n += g**2
        r = lr / sqrt(n)
        p = w - r * g
        w = sign(p) * max(abs(p) - r * l1, 0) / (1 + r * l2)

    See `Optimizer` for the arguments that all optimizers share.
    """

    def __init__(
        self,
        params: Params,
        lr: LearningRate = 1e-3,
        initial_accumulator_value: float = 0.1,
        l1: float = 0.0,
        l2: float = 0.0,
        *,
        weight_decay: float = 0.0,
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
            initial_accumulator_value=initial_accumulator_value,
            l1=l1,
            l2=l2,
            weight_decay=weight_decay,
            maximize=maximize,
            lazy=lazy,
        )

    @staticmethod
    def _rule(lr: float, step: int, settings: dict[str, Any]) -> Rule:
        if settings["initial_accumulator_value"] == 0:
            raise ValueError(
                "initial_accumulator_value must be above 0, since no eps is added to it, got 0.0"
            )
        return _rules.proximal_adagrad(
            lr=lr,
            l1=settings["l1"],
            l2=settings["l2"],
            weight_decay=settings["weight_decay"],
            maximize=settings["maximize"],
        )
