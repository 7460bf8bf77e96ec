"""One dense step of each update rule, as the papers write it, and settings to try it with.

A formula takes the gradient, the weights and the state, and returns the new weights and state.
"""

import numpy as np


def sgd(g, w, velocity=None, *, lr, step, momentum, dampening, nesterov):
    if not momentum:
        return (w - lr * g,)
    velocity = momentum * velocity + (g if step == 1 else (1 - dampening) * g)
    return w - lr * (g + momentum * velocity if nesterov else velocity), velocity


def adagrad(g, w, squares, *, lr, step, lr_decay, eps):
    squares = squares + g**2
    return w - lr / (1 + (step - 1) * lr_decay) * g / (np.sqrt(squares) + eps), squares


def row_wise_adagrad(g, w, squares, *, lr, step, lr_decay, eps):
    if g.size:
        squares = squares + np.mean(g**2, axis=tuple(range(1, g.ndim)))
    return w - lr / (1 + (step - 1) * lr_decay) * (g.T / (np.sqrt(squares) + eps)).T, squares


def _moments(g, m, v, betas):
    return betas[0] * m + (1 - betas[0]) * g, betas[1] * v + (1 - betas[1]) * g**2


def adam(g, w, m, v, peak=None, *, lr, step, betas, eps, amsgrad):
    m, v = _moments(g, m, v, betas)
    state = (m, v, np.maximum(peak, v)) if amsgrad else (m, v)
    return w - lr * m / (1 - betas[0] ** step) / (np.sqrt(state[-1] / (1 - betas[1] ** step)) + eps), *state


def sparse_adam(g, w, m, v, *, lr, step, betas, eps):
    m, v = _moments(g, m, v, betas)
    return w - lr * np.sqrt(1 - betas[1] ** step) / (1 - betas[0] ** step) * m / (np.sqrt(v) + eps), m, v


def rmsprop(g, w, squares, *others, lr, alpha, eps, momentum, centered):
    squares = alpha * squares + (1 - alpha) * g**2
    mean = alpha * others[-1] + (1 - alpha) * g if centered else 0
    change = g / (np.sqrt(squares - mean**2) + eps) + (momentum * others[0] if momentum else 0)
    return w - lr * change, squares, *[change] * bool(momentum), *[mean] * centered


def adadelta(g, w, squares, changes, *, lr, rho, eps):
    squares = rho * squares + (1 - rho) * g**2
    change = np.sqrt((changes + eps) / (squares + eps)) * g
    return w - lr * change, squares, rho * changes + (1 - rho) * change**2


def _shrunk(x, threshold):
    return np.sign(x) * np.maximum(abs(x) - threshold, 0)


def ftrl(g, w, n, z, *, lr, lr_power, l1, l2, l2_shrinkage, beta):
    grown = n + g**2
    z = z + g + 2 * l2_shrinkage * w - (grown**-lr_power - n**-lr_power) / lr * w
    return -_shrunk(z, l1) / ((beta + grown**-lr_power) / lr + 2 * l2), grown, z


def proximal_adagrad(g, w, squares, *, lr, l1, l2):
    squares = squares + g**2
    rate = lr / np.sqrt(squares)
    return _shrunk(w - rate * g, rate * l1) / (1 + rate * l2), squares


def step(name, settings, g, w, *state):
    """The formula `name`, after the settings that all of them share."""
    own = dict(settings)
    g = -g if own.pop("maximize") else g
    decay = own.pop("weight_decay", 0)
    g, w = (
        (g, w * (1 - own["lr"] * decay)) if own.pop("decoupled_weight_decay", False) else (g + decay * w, w)
    )
    return globals()[name](g, w, *state, **own)


_FLAG, _SOME = [False, True], [0.0, 0.25]
_UNDECAYED = {"lr": [0.25, 0.1], "maximize": _FLAG}
_COMMON = {**_UNDECAYED, "weight_decay": _SOME}
_ADAGRAD = {**_COMMON, "step": [1, 3], "lr_decay": _SOME, "eps": [1e-10, 0.1]}
_ADAM = {"step": [1, 3], "betas": [(0.9, 0.99), (0.0, 0.5)], "eps": [1e-8, 0.1]}

CHOICES = {
    "sgd": {**_COMMON, "step": [1, 3], "momentum": _SOME, "dampening": _SOME, "nesterov": _FLAG},
    "adagrad": _ADAGRAD,
    "row_wise_adagrad": _ADAGRAD,
    "adam": {**_COMMON, **_ADAM, "decoupled_weight_decay": _FLAG, "amsgrad": _FLAG},
    "sparse_adam": {**_UNDECAYED, **_ADAM},
    "rmsprop": {**_COMMON, "alpha": [0.9, 0.5], "eps": [1e-8, 0.1], "momentum": _SOME, "centered": _FLAG},
    "adadelta": {**_COMMON, "rho": [0.9, 0.0], "eps": [1e-6, 0.1]},
    "ftrl": {
        **_COMMON,
        "lr_power": [-0.5, -0.3, 0.0],
        **dict.fromkeys(["l1", "l2", "l2_shrinkage", "beta"], _SOME),
    },
    "proximal_adagrad": {**_COMMON, "l1": _SOME, "l2": _SOME},
}
