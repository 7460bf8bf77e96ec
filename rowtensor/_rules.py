"""One record for each optimizer: its state, the ranges of its hyperparameters, and the Rule for a step.

A Rule names a formula and gives it settings. A back end implements each formula once, from the equations in
its record, where `w` is the weights, `g` the gradient, and other names are state or settings. The algorithms
are those of torch.optim, and TensorFlow's for Ftrl and ProximalAdagrad. This is plain Python, so that every
back end can use it.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

Hyperparameters = Mapping[Any, Any]  # perhaps a PyTorch group: values may be tensors, among keys of any kind
RowFormula = Callable[[Any, Any, dict[str, Any]], None]  # a user's, on arrays: weights, gradient, state
Range = str | tuple[str, str] | type[bool]  # of a number in words, of a pair, or of a flag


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


# How a deferred row takes the steps that it has skipped: all at once, by the formula for each of them, or by
# the formula for the last alone, where the earlier ones leave no trace.
CatchUp = Drift | Literal["replay", "last_step"]


class Rule(NamedTuple):
    """One step of an optimizer."""

    formula: str | RowFormula
    settings: Any  # the `Settings` of its algorithm, a named tuple of numbers
    state: tuple[str, ...]  # the names of the state arrays that it uses, in order
    decay: float  # this much of the weights is added to the gradient, before the formula
    maximize: bool  # the gradient is negated before that
    moves_unlisted_rows: bool  # a zero gradient changes the weights or the state
    catch_up: CatchUp = "replay"

    @property
    def row_wise(self) -> bool:
        """Whether the state has one number for each row, not for each element."""
        return self.formula == "row_wise_adagrad"


_AT_LEAST_0, _FRACTION = "finite and at least 0", "in [0, 1]"
_LEAST_EPS = 1e-30  # a smaller one vanishes in float32, and then a zero gradient gives NaN
_STILL = Drift()


class Algorithm(ABC):
    """What is known of an optimizer before it has any parameters."""

    state: tuple[str, ...] = ()  # all the arrays that it may keep, in order
    starts_at: Mapping[str, str] = {}  # for state that need not start at zero, the hyperparameter that says
    row_wise = False  # the state has one number for each row
    ranges: Mapping[str, Range] = {"lr": _AT_LEAST_0, "weight_decay": _AT_LEAST_0, "maximize": bool}

    @abstractmethod
    def rule(self, given: Hyperparameters, step: int, /) -> Rule:
        """The Rule for `step`, which counts from 1. The caller has checked the ranges."""

    def initial(self, given: Hyperparameters, /) -> dict[str, float]:
        """The values of the state that does not start at zero."""
        return {name: value for name, key in self.starts_at.items() if (value := float(given.get(key, 0)))}

    def check(self, given: Hyperparameters, /) -> None:  # noqa: B027
        """Raise for hyperparameters that are each within their range, but that it can't work with."""


class _SGD(Algorithm):
    """Gradient descent, with or without momentum.

    sgd:            w -= lr * g
    sgd_momentum:   momentum_buffer = momentum * momentum_buffer + undamped * g
                    w -= lr * momentum_buffer
    sgd_nesterov:   the same, but w -= lr * (g + momentum * momentum_buffer)
    """

    state = ("momentum_buffer",)
    ranges = {**Algorithm.ranges, "momentum": _AT_LEAST_0, "dampening": _FRACTION, "nesterov": bool}

    class Settings(NamedTuple):
        lr: float
        momentum: float = 0
        undamped: float = 1

    def rule(self, given: Hyperparameters, step: int, /) -> Rule:
        lr, momentum = float(given["lr"]), float(given.get("momentum", 0))
        decay, maximize = float(given.get("weight_decay", 0)), bool(given.get("maximize"))
        if not momentum:
            drift = Drift(1 - lr * decay) if decay else _STILL
            # Products of factors beyond 1 overflow, and would then turn zeros into NaN.
            catch_up: CatchUp = drift if drift.weights >= -1 else "replay"
            return Rule("sgd", self.Settings(lr), (), decay, maximize, decay != 0, catch_up)
        nesterov = given.get("nesterov")
        # The buffer starts as the first gradient.
        undamped = 1 if step == 1 else 1 - float(given.get("dampening", 0))
        pull, applied = undamped * decay, lr * momentum if nesterov else lr
        kept = 1 - applied * pull - (lr * decay if nesterov else 0)
        drift = Drift(kept, (momentum,), -applied * momentum, pull)
        catch_up = drift if abs(kept) <= 1 and momentum <= 1 else "replay"
        formula = "sgd_nesterov" if nesterov else "sgd_momentum"
        settings = self.Settings(lr, momentum, undamped)
        return Rule(formula, settings, self.state, decay, maximize, True, catch_up)

    def check(self, given: Hyperparameters, /) -> None:
        if given["nesterov"] and (given["dampening"] or not given["momentum"]):
            raise ValueError(
                "nesterov needs a momentum above 0 and no dampening, "
                f"got momentum={given['momentum']} and dampening={given['dampening']}"
            )


class _Adagrad(Algorithm):
    """Each element's steps shrink with the sum of its squared gradients.

    adagrad:   sum += g**2
               w -= lr * g / (sqrt(sum) + eps)
    """

    state = ("sum",)
    starts_at = {"sum": "initial_accumulator_value"}
    ranges = {
        **Algorithm.ranges,
        **dict.fromkeys(("lr_decay", "initial_accumulator_value", "eps"), _AT_LEAST_0),
    }

    class Settings(NamedTuple):
        lr: float  # after its decay
        eps: float

    def rule(self, given: Hyperparameters, step: int, /) -> Rule:
        lr = float(given["lr"]) / (1 + (step - 1) * float(given.get("lr_decay", 0)))
        decay, maximize = float(given.get("weight_decay", 0)), bool(given.get("maximize"))
        formula = "row_wise_adagrad" if self.row_wise else "adagrad"
        return Rule(formula, self.Settings(lr, float(given["eps"])), self.state, decay, maximize, decay != 0)


class _RowWiseAdagrad(_Adagrad):
    """Adagrad with one sum for each row.

    row_wise_adagrad:   sum += mean(g**2 over the row)
                        w -= lr / (sqrt(sum) + eps) * g
    """

    row_wise = True


class _Adam(Algorithm):
    """Steps by the average gradient, over the root of the average square.

    adam:      exp_avg += rate1 * (g - exp_avg)
               exp_avg_sq = beta2 * exp_avg_sq + rate2 * g**2
               w = kept * w - lr * exp_avg / (sqrt(exp_avg_sq) + eps)
    amsgrad:   the same, but the root is of max_exp_avg_sq = max(max_exp_avg_sq, exp_avg_sq)
    """

    state: tuple[str, ...] = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")
    ranges = {
        **Algorithm.ranges,
        "betas": ("in [0, 1)", "in [0, 1)"),
        "eps": _AT_LEAST_0,
        "amsgrad": bool,
        "decoupled_weight_decay": bool,
    }
    decouples_by_default = False

    class Settings(NamedTuple):
        lr: float  # with both bias corrections
        eps: float  # with that of the squares, which thereby moves out of the root
        kept: float  # what decoupled weight decay leaves
        rate1: float  # 1 - beta1
        beta2: float
        rate2: float  # 1 - beta2

    def rule(self, given: Hyperparameters, step: int, /) -> Rule:
        beta1, beta2 = given["betas"]
        lr, beta1, beta2, kept = float(given["lr"]), float(beta1), float(beta2), 1.0
        decay, maximize = float(given.get("weight_decay", 0)), bool(given.get("maximize"))
        if given.get("decoupled_weight_decay", self.decouples_by_default):
            kept, decay = 1 - lr * decay, 0
        correction = math.sqrt(1 - beta2**step)
        size, eps = lr * correction / (1 - beta1**step), float(given["eps"]) * correction
        formula, state = ("amsgrad", self.state) if given.get("amsgrad") else ("adam", self.state[:2])
        drift = Drift(kept, (beta1, beta2), 0, 0, size, eps, 0, len(state) - 1)
        catch_up: CatchUp = drift if not decay and _sums_in_few_terms(drift) else "replay"
        settings = self.Settings(size, eps, kept, 1 - beta1, beta2, 1 - beta2)
        return Rule(formula, settings, state, decay, maximize, True, catch_up)


def _sums_in_few_terms(drift: Drift) -> bool:
    """Whether Adam's moves on zero gradients die out soon, and before the share of eps grows much."""
    beta1, beta2 = drift.state[0], drift.state[1] if drift.divisor == 1 else 1  # a maximum doesn't decay
    if not (drift.eps > _LEAST_EPS and drift.size >= 0 and drift.weights > 0 and beta1 >= 0 and beta2 > 0):
        return False
    fading = 1 - beta1 / math.sqrt(beta2)
    return fading > 0.002 and -math.log(beta2) / 2 < 0.4 * fading


class _AdamW(_Adam):
    """Adam whose weight decay scales the weights, and stays out of the averages."""

    decouples_by_default = True


class _SparseAdam(_Adam):
    """Adam with eps added before the bias correction, as in PyTorch's SparseAdam, and no options."""

    state = _Adam.state[:2]
    ranges = {name: _Adam.ranges[name] for name in ("lr", "betas", "eps", "maximize")}

    def rule(self, given: Hyperparameters, step: int, /) -> Rule:
        eps = float(given["eps"]) / math.sqrt(1 - float(given["betas"][1]) ** step)
        own = {"lr": given["lr"], "betas": given["betas"], "eps": eps, "maximize": given.get("maximize")}
        return super().rule(own, step)


class _RMSprop(Algorithm):
    """Steps by the gradient, over the root of its average square or of its variance.

    rmsprop:        square_avg = alpha * square_avg + rate * g**2
                    w -= lr * change, where change = g / (sqrt(square_avg) + eps)
    centered_...:   grad_avg += rate * (g - grad_avg), and the root is of square_avg - grad_avg**2
    ..._momentum:   momentum_buffer = momentum * momentum_buffer + change
                    w -= lr * momentum_buffer
    """

    state: tuple[str, ...] = ("square_avg", "momentum_buffer", "grad_avg")
    ranges = {
        **Algorithm.ranges,
        "alpha": _FRACTION,
        "eps": _AT_LEAST_0,
        "momentum": _AT_LEAST_0,
        "centered": bool,
    }

    class Settings(NamedTuple):
        lr: float
        eps: float
        alpha: float
        rate: float  # 1 - alpha
        momentum: float

    def rule(self, given: Hyperparameters, step: int, /) -> Rule:
        lr, alpha, eps = float(given["lr"]), float(given["alpha"]), float(given["eps"])
        decay, maximize = float(given.get("weight_decay", 0)), bool(given.get("maximize"))
        if momentum := float(given.get("momentum", 0)):
            formula, state = "rmsprop_momentum", self.state[:2]
            drift = Drift(1, (alpha, momentum, alpha), -lr * momentum, momentum=1)
        else:
            formula, state, drift = "rmsprop", self.state[:1], Drift(1, (alpha, alpha), -lr * momentum)
        if given.get("centered"):
            formula, state = f"centered_{formula}", state + self.state[2:]
        catch_up: CatchUp = drift if not decay and eps > _LEAST_EPS and momentum <= 1 else "replay"
        settings = self.Settings(lr, eps, alpha, 1 - alpha, momentum)
        return Rule(formula, settings, state, decay, maximize, True, catch_up)


class _Adadelta(Algorithm):
    """RMSprop whose steps are scaled by the size of the earlier ones.

    adadelta:   square_avg = rho * square_avg + rate * g**2
                change = sqrt(acc_delta + eps) / sqrt(square_avg + eps) * g
                acc_delta = rho * acc_delta + rate * change**2
                w -= lr * change
    """

    state = ("square_avg", "acc_delta")
    ranges = {**Algorithm.ranges, "rho": _FRACTION, "eps": _AT_LEAST_0}

    class Settings(NamedTuple):
        lr: float
        eps: float
        rho: float
        rate: float  # 1 - rho

    def rule(self, given: Hyperparameters, step: int, /) -> Rule:
        lr, rho, eps = float(given["lr"]), float(given["rho"]), float(given["eps"])
        decay, maximize = float(given.get("weight_decay", 0)), bool(given.get("maximize"))
        catch_up: CatchUp = Drift(1, (rho, rho)) if not decay and eps > _LEAST_EPS else "replay"
        settings = self.Settings(lr, eps, rho, 1 - rho)
        return Rule("adadelta", settings, self.state, decay, maximize, True, catch_up)


class _Ftrl(Algorithm):
    """FTRL-Proximal.

    ftrl_any_power:   before = accumulator**exponent
                      accumulator += g**2
                      after = accumulator**exponent
                      linear += g + shrinkage * w - (after - before) / lr * w
                      w = (clip(linear, -l1, l1) - linear) / (after / lr + curvature)
    ftrl:             the same for an exponent of 1/2, by square roots
    """

    state = ("accumulator", "linear")
    starts_at = {"accumulator": "initial_accumulator_value"}
    ranges = {
        **Algorithm.ranges,
        "lr_power": "finite and at most 0",
        **dict.fromkeys(("initial_accumulator_value", "l1", "l2", "l2_shrinkage", "beta"), _AT_LEAST_0),
    }

    class Settings(NamedTuple):
        lr: float
        l1: float
        curvature: float
        shrinkage: float
        exponent: float

    def rule(self, given: Hyperparameters, step: int, /) -> Rule:
        lr, exponent = float(given["lr"]), -float(given["lr_power"])
        if not lr > 0:  # A schedule may come to this at any step.
            raise ValueError(f"Ftrl divides by lr, which must be positive, got {lr}")
        decay, maximize = float(given.get("weight_decay", 0)), bool(given.get("maximize"))
        curvature = 2 * float(given["l2"]) + float(given["beta"]) / lr
        shrinkage = 2 * float(given["l2_shrinkage"])
        # Without these two, a zero gradient leaves the state alone, and the weight is a function of that.
        catch_up: CatchUp = "replay" if shrinkage or decay else "last_step"
        formula = "ftrl" if exponent == 0.5 else "ftrl_any_power"
        settings = self.Settings(lr, float(given["l1"]), curvature, shrinkage, exponent)
        return Rule(formula, settings, self.state, decay, maximize, True, catch_up)


class _ProximalAdagrad(Algorithm):
    """Adagrad, and then a proximal step.

    proximal_adagrad:   accumulator += g**2
                        rate = lr / sqrt(accumulator)
                        w -= rate * g
                        w = sign(w) * max(abs(w) - rate * l1, 0) / (1 + rate * l2)
    """

    state = ("accumulator",)
    starts_at = {"accumulator": "initial_accumulator_value"}
    ranges = {**Algorithm.ranges, **dict.fromkeys(("initial_accumulator_value", "l1", "l2"), _AT_LEAST_0)}

    class Settings(NamedTuple):
        lr: float
        l1: float
        l2: float

    def rule(self, given: Hyperparameters, step: int, /) -> Rule:
        lr, l1, l2 = float(given["lr"]), float(given["l1"]), float(given["l2"])
        decay, maximize = float(given.get("weight_decay", 0)), bool(given.get("maximize"))
        moves = bool(l1 or l2 or decay)
        return Rule("proximal_adagrad", self.Settings(lr, l1, l2), self.state, decay, maximize, moves)

    def check(self, given: Hyperparameters, /) -> None:
        if not self.initial(given):
            raise ValueError(
                "initial_accumulator_value must be above 0, since no eps is added to it, got 0.0"
            )


SGD = _SGD()
ADAGRAD = _Adagrad()
ROW_WISE_ADAGRAD = _RowWiseAdagrad()
ADAM = _Adam()
ADAMW = _AdamW()
SPARSE_ADAM = _SparseAdam()
RMSPROP = _RMSprop()
ADADELTA = _Adadelta()
FTRL = _Ftrl()
PROXIMAL_ADAGRAD = _ProximalAdagrad()

ADDITION = SGD.rule({"lr": -1.0}, 1)  # w += g
