"""The settings of one optimizer step, in the form that the kernels' formulas take.

The formulas are those of torch.optim, and TensorFlow's for Ftrl and ProximalAdagrad. `step` counts from 1.
Callers have checked the hyperparameters.
"""

import math
from typing import NamedTuple

from ._kernels import Formula


class Rule(NamedTuple):
    formula: Formula
    settings: tuple[float, ...]  # in the order in which pyx/formulas.pxi unpacks them
    state: tuple[str, ...]  # the names of the state arrays, in order
    decay: float  # this much of the weights is added to the gradient
    maximize: bool
    moves_unlisted_rows: bool  # a zero gradient changes the weights or the state

    @property
    def row_wise(self) -> bool:
        """Whether the state has one number for each row, not for each element."""
        return self.formula == Formula.ROW_WISE_ADAGRAD


def sgd(
    *,
    lr: float,
    step: int,
    momentum: float = 0,
    dampening: float = 0,
    nesterov: bool = False,
    weight_decay: float = 0,
    maximize: bool = False,
) -> Rule:
    if not momentum:
        return Rule(Formula.SGD, (lr,), (), weight_decay, maximize, weight_decay != 0)
    formula = Formula.NESTEROV if nesterov else Formula.MOMENTUM
    undamped = 1 if step == 1 else 1 - dampening  # The buffer starts as the first gradient.
    return Rule(formula, (lr, momentum, undamped), ("momentum_buffer",), weight_decay, maximize, True)


def adagrad(
    *, lr: float, step: int, lr_decay: float = 0, eps: float, weight_decay: float = 0, maximize: bool = False
) -> Rule:
    settings = (lr / (1 + (step - 1) * lr_decay), eps)
    return Rule(Formula.ADAGRAD, settings, ("sum",), weight_decay, maximize, weight_decay != 0)


def row_wise_adagrad(
    *, lr: float, step: int, lr_decay: float = 0, eps: float, weight_decay: float = 0, maximize: bool = False
) -> Rule:
    rule = adagrad(lr=lr, step=step, lr_decay=lr_decay, eps=eps, weight_decay=weight_decay, maximize=maximize)
    return Rule(Formula.ROW_WISE_ADAGRAD, *rule[1:])


def adam(
    *,
    lr: float,
    step: int,
    betas: tuple[float, float],
    eps: float,
    weight_decay: float = 0,
    decoupled: bool = False,
    amsgrad: bool = False,
    maximize: bool = False,
) -> Rule:
    beta1, beta2 = betas
    # The second moment's bias correction moves out of the square root, into the step size and eps.
    correction = math.sqrt(1 - beta2**step)
    kept = 1 - lr * weight_decay if decoupled else 1
    settings = (lr * correction / (1 - beta1**step), eps * correction, kept, 1 - beta1, beta2, 1 - beta2)
    state = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq") if amsgrad else ("exp_avg", "exp_avg_sq")
    formula = Formula.AMSGRAD if amsgrad else Formula.ADAM
    return Rule(formula, settings, state, 0 if decoupled else weight_decay, maximize, True)


def sparse_adam(
    *, lr: float, step: int, betas: tuple[float, float], eps: float, maximize: bool = False
) -> Rule:
    """Adam with eps added before the bias correction, as in PyTorch's SparseAdam."""
    return adam(lr=lr, step=step, betas=betas, eps=eps / math.sqrt(1 - betas[1] ** step), maximize=maximize)


def rmsprop(
    *,
    lr: float,
    alpha: float,
    eps: float,
    weight_decay: float = 0,
    momentum: float = 0,
    centered: bool = False,
    maximize: bool = False,
) -> Rule:
    if centered:
        formula = Formula.CENTERED_RMSPROP_MOMENTUM if momentum else Formula.CENTERED_RMSPROP
    else:
        formula = Formula.RMSPROP_MOMENTUM if momentum else Formula.RMSPROP
    state = ("square_avg",) + ("momentum_buffer",) * bool(momentum) + ("grad_avg",) * bool(centered)
    return Rule(formula, (lr, eps, alpha, 1 - alpha, momentum), state, weight_decay, maximize, True)


def adadelta(*, lr: float, rho: float, eps: float, weight_decay: float = 0, maximize: bool = False) -> Rule:
    return Rule(
        Formula.ADADELTA, (lr, eps, rho, 1 - rho), ("square_avg", "acc_delta"), weight_decay, maximize, True
    )


def ftrl(
    *,
    lr: float,
    lr_power: float = -0.5,
    l1: float = 0,
    l2: float = 0,
    l2_shrinkage: float = 0,
    beta: float = 0,
    weight_decay: float = 0,
    maximize: bool = False,
) -> Rule:
    if not lr > 0:
        raise ValueError(f"Ftrl divides by lr, which must be positive, got {lr}")
    formula = Formula.FTRL if lr_power == -0.5 else Formula.FTRL_ANY_POWER
    settings = (lr, l1, 2 * l2 + beta / lr, 2 * l2_shrinkage, -lr_power)
    return Rule(formula, settings, ("accumulator", "linear"), weight_decay, maximize, True)


def proximal_adagrad(
    *, lr: float, l1: float = 0, l2: float = 0, weight_decay: float = 0, maximize: bool = False
) -> Rule:
    moves = bool(l1 or l2 or weight_decay)
    return Rule(Formula.PROXIMAL_ADAGRAD, (lr, l1, l2), ("accumulator",), weight_decay, maximize, moves)
