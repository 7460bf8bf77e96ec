"""Each optimizer, described once for NumPy and PyTorch: a function from its hyperparameters to a Rule.

The formulas are those of torch.optim, and TensorFlow's for Ftrl and ProximalAdagrad. The arguments have the
names of the public ones, and `step` counts from 1. Each passes over those that it doesn't need. Callers
have checked their ranges.
"""

import functools
import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from ._kernels import Formula, Method

_ROW_WISE = Formula.ROW_WISE_ADAGRAD  # an enum's attributes are slow to look up
RowFormula = Callable[[np.ndarray, np.ndarray, dict[str, np.ndarray]], None]  # weights, gradient, state


class Drift(NamedTuple):
    """What a step does to a row whose gradient is zero, in a form in which many steps can be taken at once.

    With m the state array at place `momentum`, and v the one at `divisor`, if there is one:

        w, m = weights * w + push * m, state[momentum] * m + pull * w
        every other state array is multiplied by its factor in `state`
        w -= size * m / (sqrt(v) + eps)
    """

    weights: float = 1
    state: tuple[float, ...] = ()
    push: float = 0
    pull: float = 0
    size: float = 0
    eps: float = 0
    momentum: int = 0
    divisor: int = -1


class Rule(NamedTuple):
    """One step of an optimizer."""

    formula: Formula | RowFormula
    settings: tuple[float, ...]  # in the order in which the kernel's formula unpacks them
    state: tuple[str, ...]  # the names of the state arrays, in order
    decay: float  # this much of the weights is added to the gradient
    maximize: bool
    moves_unlisted_rows: bool  # a zero gradient changes the weights or the state
    initial: float = 0  # the value at which the first state array starts
    catch_up: Drift | Method = Method.REPLAY  # how a deferred row takes this step

    @property
    def row_wise(self) -> bool:
        """Whether the state has one number for each row, not for each element."""
        return self.formula is _ROW_WISE


Algorithm = Callable[..., Rule]

_STILL = Drift()
_LEAST_EPS = 1e-30  # a smaller one vanishes in float32, and then a zero gradient gives NaN


def rule_for(algorithm: Algorithm, settings: Mapping[str, Any], step: int) -> Rule:
    """Call `algorithm` with a PyTorch group's `settings`, which may be tensors, among keys of any kind."""
    return algorithm(
        step=step, **{key: _plain(settings[key]) for key in _names(algorithm) if key in settings}
    )


def arguments_of(scope: Mapping[str, Any]) -> dict[str, Any]:
    """A constructor's arguments, from its `locals()`, so that its signature alone has to list them."""
    return {name: value for name, value in scope.items() if name not in ("self", "__class__")}


def _plain(value: Any) -> Any:
    """A hyperparameter in Python's types."""
    if type(value) is float or type(value) is bool or value is None:
        return value
    return (
        tuple(map(float, value))
        if isinstance(value, tuple | list) or getattr(value, "shape", ()) == (2,)
        else float(value)
    )


@functools.cache
def _names(algorithm: Algorithm) -> tuple[str, ...]:
    parameters = inspect.signature(algorithm).parameters.values()
    return tuple(p.name for p in parameters if p.kind is p.KEYWORD_ONLY and p.name != "step")


def sgd(
    *,
    lr: float,
    step: int,
    momentum: float = 0,
    dampening: float = 0,
    nesterov: bool = False,
    weight_decay: float = 0,
    maximize: bool = False,
    **_: Any,
) -> Rule:
    if not momentum:
        drift = Drift(1 - lr * weight_decay) if weight_decay else _STILL
        # Products of factors beyond 1 overflow, and would then turn zeros into NaN.
        catch_up = drift if drift.weights >= -1 else Method.REPLAY
        return Rule(Formula.SGD, (lr,), (), weight_decay, maximize, weight_decay != 0, 0, catch_up)
    formula = Formula.NESTEROV if nesterov else Formula.MOMENTUM
    undamped = 1 if step == 1 else 1 - dampening  # The buffer starts as the first gradient.
    pull, applied = undamped * weight_decay, lr * momentum if nesterov else lr
    kept = 1 - applied * pull - (lr * weight_decay if nesterov else 0)
    drift = Drift(kept, (momentum,), -applied * momentum, pull)
    catch_up = drift if abs(kept) <= 1 and momentum <= 1 else Method.REPLAY
    return Rule(
        formula, (lr, momentum, undamped), ("momentum_buffer",), weight_decay, maximize, True, 0, catch_up
    )


def adagrad(
    formula: Formula = Formula.ADAGRAD,
    /,
    *,
    lr: float,
    step: int,
    lr_decay: float = 0,
    eps: float,
    initial_accumulator_value: float = 0,
    weight_decay: float = 0,
    maximize: bool = False,
    **_: Any,
) -> Rule:
    settings = (lr / (1 + (step - 1) * lr_decay), eps)
    return Rule(
        formula, settings, ("sum",), weight_decay, maximize, weight_decay != 0, initial_accumulator_value
    )


row_wise_adagrad = functools.partial(adagrad, _ROW_WISE)


def adam(
    *,
    lr: float,
    step: int,
    betas: tuple[float, float],
    eps: float,
    weight_decay: float = 0,
    decoupled_weight_decay: bool = False,
    amsgrad: bool = False,
    maximize: bool = False,
    **_: Any,
) -> Rule:
    beta1, beta2 = betas
    # The second moment's bias correction moves out of the square root, into the step size and eps.
    correction = math.sqrt(1 - beta2**step)
    kept = 1 - lr * weight_decay if decoupled_weight_decay else 1
    settings = (lr * correction / (1 - beta1**step), eps * correction, kept, 1 - beta1, beta2, 1 - beta2)
    state = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq") if amsgrad else ("exp_avg", "exp_avg_sq")
    formula = Formula.AMSGRAD if amsgrad else Formula.ADAM
    decay = 0 if decoupled_weight_decay else weight_decay
    drift = Drift(kept, (beta1, beta2), 0, 0, settings[0], settings[1], 0, len(state) - 1)
    leaps = not decay and _sums_in_few_terms(drift)
    return Rule(formula, settings, state, decay, maximize, True, 0, drift if leaps else Method.REPLAY)


def _sums_in_few_terms(drift: Drift) -> bool:
    """Whether Adam's moves on zero gradients die out soon, and before the share of eps grows much."""
    beta1, beta2 = drift.state[0], drift.state[1] if drift.divisor == 1 else 1  # a maximum doesn't decay
    if not (drift.eps > _LEAST_EPS and drift.size >= 0 and drift.weights > 0 and beta1 >= 0 and beta2 > 0):
        return False
    fading = 1 - beta1 / math.sqrt(beta2)
    return fading > 0.002 and -math.log(beta2) / 2 < 0.4 * fading


adamw = functools.partial(adam, decoupled_weight_decay=True)


def sparse_adam(
    *, lr: float, step: int, betas: tuple[float, float], eps: float, maximize: bool = False, **_: Any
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
    **_: Any,
) -> Rule:
    if centered:
        formula = Formula.CENTERED_RMSPROP_MOMENTUM if momentum else Formula.CENTERED_RMSPROP
    else:
        formula = Formula.RMSPROP_MOMENTUM if momentum else Formula.RMSPROP
    state = ("square_avg",) + ("momentum_buffer",) * bool(momentum) + ("grad_avg",) * bool(centered)
    factors = (alpha, momentum, alpha) if momentum else (alpha, alpha)
    drift = Drift(1, factors, -lr * momentum, momentum=1 if momentum else 0)
    catch_up = drift if not weight_decay and eps > _LEAST_EPS and momentum <= 1 else Method.REPLAY
    return Rule(
        formula, (lr, eps, alpha, 1 - alpha, momentum), state, weight_decay, maximize, True, 0, catch_up
    )


def adadelta(
    *, lr: float, rho: float, eps: float, weight_decay: float = 0, maximize: bool = False, **_: Any
) -> Rule:
    state = ("square_avg", "acc_delta")
    catch_up = Drift(1, (rho, rho)) if not weight_decay and eps > _LEAST_EPS else Method.REPLAY
    return Rule(Formula.ADADELTA, (lr, eps, rho, 1 - rho), state, weight_decay, maximize, True, 0, catch_up)


def ftrl(
    *,
    lr: float,
    lr_power: float = -0.5,
    initial_accumulator_value: float = 0.1,
    l1: float = 0,
    l2: float = 0,
    l2_shrinkage: float = 0,
    beta: float = 0,
    weight_decay: float = 0,
    maximize: bool = False,
    **_: Any,
) -> Rule:
    if not lr > 0:
        raise ValueError(f"Ftrl divides by lr, which must be positive, got {lr}")
    formula = Formula.FTRL if lr_power == -0.5 else Formula.FTRL_ANY_POWER
    settings = (lr, l1, 2 * l2 + beta / lr, 2 * l2_shrinkage, -lr_power)
    # Without these two, a zero gradient leaves the state alone, and the weight is a function of the state.
    catch_up = Method.REPLAY if l2_shrinkage or weight_decay else Method.LAST_STEP
    state = ("accumulator", "linear")
    return Rule(formula, settings, state, weight_decay, maximize, True, initial_accumulator_value, catch_up)


def proximal_adagrad(
    *,
    lr: float,
    initial_accumulator_value: float = 0.1,
    l1: float = 0,
    l2: float = 0,
    weight_decay: float = 0,
    maximize: bool = False,
    **_: Any,
) -> Rule:
    if initial_accumulator_value == 0:
        raise ValueError("initial_accumulator_value must be above 0, since no eps is added to it, got 0.0")
    moves = bool(l1 or l2 or weight_decay)
    return Rule(
        Formula.PROXIMAL_ADAGRAD,
        (lr, l1, l2),
        ("accumulator",),
        weight_decay,
        maximize,
        moves,
        initial_accumulator_value,
    )
