"""The optimizers' public signatures. Each names its algorithm, which `rowtensor` describes once."""

from rowtensor.lowlevel import arguments_of, rules

from ._arguments import Directory, Params
from ._optimizer import Optimizer
from ._settings import LearningRate


class SGD(Optimizer):
    """Gradient descent with momentum, as `torch.optim.SGD`.

        b = momentum * b + (1 - dampening) * g      (b = g in the first step)
        w -= lr * (g + momentum * b if nesterov else b)

    See `Optimizer` for the arguments that all optimizers share.
    """

    _algorithm = rules.SGD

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
        lazy: bool = False,
        stochastic_rounding: bool = True,
        seed: int = 0,
        state_dir: Directory = None,
        deferred: bool | None = None,
    ) -> None:
        super().__init__(**arguments_of(locals()))


class Adagrad(Optimizer):
    """Adagrad, as `torch.optim.Adagrad`. In step t, counted from 1:

        s += g**2
        w -= lr / (1 + (t - 1) * lr_decay) * g / (sqrt(s) + eps)

    See `Optimizer` for the arguments that all optimizers share.
    """

    _algorithm = rules.ADAGRAD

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
        lazy: bool = False,
        stochastic_rounding: bool = True,
        seed: int = 0,
        state_dir: Directory = None,
        deferred: bool | None = None,
    ) -> None:
        super().__init__(**arguments_of(locals()))


class RowWiseAdagrad(Optimizer):
    """Adagrad with one sum for each row, so that its state is tiny. In step t, counted from 1:

        s += mean(g**2 over the row)
        w -= lr / (1 + (t - 1) * lr_decay) * g / (sqrt(s) + eps)

    See `Optimizer` for the arguments that all optimizers share.
    """

    _algorithm = rules.ROW_WISE_ADAGRAD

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
        deferred: bool | None = None,
    ) -> None:
        super().__init__(**arguments_of(locals()))


class Adam(Optimizer):
    """Adam, as `torch.optim.Adam`. In step t of a Parameter, counted from 1, whichever rows it touched:

        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * g**2          (amsgrad divides by the largest v so far)
        w -= lr * m / (1 - beta1**t) / (sqrt(v / (1 - beta2**t)) + eps)

    See `Optimizer` for the arguments that all optimizers share.
    """

    _algorithm = rules.ADAM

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
        lazy: bool = False,
        stochastic_rounding: bool = True,
        seed: int = 0,
        state_dir: Directory = None,
        deferred: bool | None = None,
    ) -> None:
        super().__init__(**arguments_of(locals()))


class AdamW(Optimizer):
    """Adam with decoupled weight decay, as `torch.optim.AdamW`.

    Each step is `w *= 1 - lr * weight_decay`, and then that of Adam without decay.

    See `Optimizer` for the arguments that all optimizers share.
    """

    _algorithm = rules.ADAMW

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
        lazy: bool = False,
        stochastic_rounding: bool = True,
        seed: int = 0,
        state_dir: Directory = None,
        deferred: bool | None = None,
    ) -> None:
        super().__init__(**arguments_of(locals()))


class RMSprop(Optimizer):
    """RMSprop, as `torch.optim.RMSprop`.

        v = alpha * v + (1 - alpha) * g**2
        a = alpha * a + (1 - alpha) * g             (if centered, else 0)
        b = momentum * b + g / (sqrt(v - a**2) + eps)
        w -= lr * b

    See `Optimizer` for the arguments that all optimizers share.
    """

    _algorithm = rules.RMSPROP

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
        lazy: bool = False,
        stochastic_rounding: bool = True,
        seed: int = 0,
        state_dir: Directory = None,
        deferred: bool | None = None,
    ) -> None:
        super().__init__(**arguments_of(locals()))


class Adadelta(Optimizer):
    """Adadelta, as `torch.optim.Adadelta`.

        v = rho * v + (1 - rho) * g**2
        d = g * sqrt(u + eps) / sqrt(v + eps)
        u = rho * u + (1 - rho) * d**2
        w -= lr * d

    See `Optimizer` for the arguments that all optimizers share.
    """

    _algorithm = rules.ADADELTA

    def __init__(
        self,
        params: Params,
        lr: LearningRate = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0.0,
        *,
        maximize: bool = False,
        lazy: bool = False,
        stochastic_rounding: bool = True,
        seed: int = 0,
        state_dir: Directory = None,
        deferred: bool | None = None,
    ) -> None:
        super().__init__(**arguments_of(locals()))


class Ftrl(Optimizer):
    """FTRL-Proximal (McMahan et al., 2013), with the formula and the defaults of TensorFlow's `Ftrl`.

        z += g + 2 * l2_shrinkage * w - ((n + g**2) ** -lr_power - n**-lr_power) / lr * w
        n += g**2
        w = (clip(z, -l1, l1) - z) / ((n**-lr_power + beta) / lr + 2 * l2)

    The weight is a function of the state, so a row's first update replaces most of its initial value.

    See `Optimizer` for the arguments that all optimizers share.
    """

    _algorithm = rules.FTRL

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
        deferred: bool | None = None,
    ) -> None:
        super().__init__(**arguments_of(locals()))


class ProximalAdagrad(Optimizer):
    """Adagrad and then a proximal step, with the formula of TensorFlow's `ProximalAdagradOptimizer`.

        n += g**2
        r = lr / sqrt(n)
        p = w - r * g
        w = sign(p) * max(abs(p) - r * l1, 0) / (1 + r * l2)

    See `Optimizer` for the arguments that all optimizers share.
    """

    _algorithm = rules.PROXIMAL_ADAGRAD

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
        deferred: bool | None = None,
    ) -> None:
        super().__init__(**arguments_of(locals()))
