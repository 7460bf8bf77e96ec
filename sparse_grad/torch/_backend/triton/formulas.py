"""The optimizers, on a tile of rows. rowtensor/_rules.py has their equations, with the same settings.

An optimizer's state arrays go by their roles: `m` is a momentum, `v` a sum of squares, and `x` a third.
"""

import triton
import triton.language as tl

from rowtensor.lowlevel import rules

# A kernel is compiled for a set of these traits.
HAS_M, HAS_V, HAS_X, NESTEROV, ADAGRAD, ROW_WISE, ADAM, RMSPROP = (tl.constexpr(1 << bit) for bit in range(8))
DECAYS = tl.constexpr(1 << 8)  # some of the weights is added to the gradient
LAGS = tl.constexpr(1 << 9)  # rows may be owed steps
FADES = tl.constexpr(1 << 10)  # once a row's momentum is spent, those steps only scale it and its state
ALIGNED = tl.constexpr(1 << 11)  # all arrays of rows start at multiples of 16 bytes
TINY_EPS = tl.constexpr(1 << 12)  # eps is too small to hide the root of a subnormal float32

ROLES = {
    **dict.fromkeys(("exp_avg", "momentum_buffer"), 0),
    **dict.fromkeys(("exp_avg_sq", "square_avg", "sum"), 1),
    **dict.fromkeys(("max_exp_avg_sq", "grad_avg"), 2),
}
_FAMILIES = {
    **dict.fromkeys(("sgd", "sgd_momentum"), 0),
    "sgd_nesterov": NESTEROV.value,
    "adagrad": ADAGRAD.value,
    "row_wise_adagrad": ADAGRAD.value | ROW_WISE.value,
    **dict.fromkeys(("adam", "amsgrad"), ADAM.value),
    **dict.fromkeys(("rmsprop", "rmsprop_momentum"), RMSPROP.value),
    **dict.fromkeys(("centered_rmsprop", "centered_rmsprop_momentum"), RMSPROP.value),
}

_SETTINGS = ("lr", "eps", "kept", "rate1", "beta2", "rate2", "momentum", "undamped", "alpha", "rate")
LR, EPS, KEPT, RATE1, BETA2, RATE2, MOMENTUM, UNDAMPED, ALPHA, RATE, DECAY, SIGN = map(
    tl.constexpr, range(12)
)
N_SETTINGS = tl.constexpr(12)


def traits_of(rule: rules.Rule) -> int:
    state = sum(HAS_M.value << ROLES[name] for name in rule.state)
    tiny_eps = TINY_EPS.value if getattr(rule.settings, "eps", 1) < 1e-12 else 0
    return _FAMILIES[str(rule.formula)] | state | (DECAYS.value if rule.decay else 0) | tiny_eps


def settings_of(rule: rules.Rule) -> list[float]:
    own = [getattr(rule.settings, name, 0) for name in _SETTINGS]
    return [*own, rule.decay, -1 if rule.maximize else 1]


@triton.jit
def stepped(
    w: tl.tensor,
    g: tl.tensor,
    m: tl.tensor,
    v: tl.tensor,
    x: tl.tensor,
    settings: tl.tensor,
    WIDTH: tl.constexpr,
    TRAITS: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """One step, new or replayed. `settings` points to those of all the rows, or of each."""
    lr, eps = tl.load(settings + LR).to(w.dtype), tl.load(settings + EPS).to(w.dtype)
    momentum = tl.load(settings + MOMENTUM).to(w.dtype)
    if DECAYS & TRAITS:
        g += tl.load(settings + DECAY).to(w.dtype) * w

    if ADAM & TRAITS:
        m += tl.load(settings + RATE1).to(w.dtype) * (g - m)
        v = tl.load(settings + BETA2).to(w.dtype) * v + tl.load(settings + RATE2).to(w.dtype) * g * g
        squares = v
        if HAS_X & TRAITS:
            x = tl.where(v < x, x, v)
            squares = x
        w *= tl.load(settings + KEPT).to(w.dtype)
        change = m / (_root(squares, TRAITS) + eps)
    elif RMSPROP & TRAITS:
        rate = tl.load(settings + RATE).to(w.dtype)
        v = tl.load(settings + ALPHA).to(w.dtype) * v + rate * g * g
        variance = v
        if HAS_X & TRAITS:
            x += rate * (g - x)
            variance = v - x * x
        change = g / (_root(variance, TRAITS) + eps)
        if HAS_M & TRAITS:
            m = momentum * m + change
            change = m
    elif ADAGRAD & TRAITS:
        if ROW_WISE & TRAITS:
            v += tl.sum(g * g, axis=1, keep_dims=True) / WIDTH
        else:
            v += g * g
        change = g / (_root(v, TRAITS) + eps)
    elif HAS_M & TRAITS:
        m = momentum * m + tl.load(settings + UNDAMPED).to(w.dtype) * g
        change = g + momentum * m if NESTEROV & TRAITS else m
    else:
        change = g
    return w - lr * change, m, v, x


@triton.jit
def _root(squares: tl.tensor, TRAITS: tl.constexpr) -> tl.tensor:
    """The quick root of a GPU takes a subnormal number for zero."""
    if TINY_EPS & TRAITS:
        scale = tl.where(squares < 1, 2.0**24, 1.0)
        root = tl.sqrt(squares * scale * scale) / scale
    else:
        root = tl.sqrt(squares)
    return root
