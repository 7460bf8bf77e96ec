"""Every optimizer, in several settings, each with an oracle that shares no code with it."""

from typing import NamedTuple

import numpy as np
import pytest

import sparse_grad as sg


class Case(NamedTuple):
    name: str
    settings: dict

    def build(self, params, **overrides):
        return getattr(sg.optim, self.name)(params, **{"lr": 0.05, **self.settings, **overrides})

    def oracle(self, weights):
        settings = {"lr": 0.05, **self.settings}
        if self.name in FORMULAS:
            return FormulaOracle(FORMULAS[self.name], weights, settings)
        return TorchOracle(self.name, weights, settings)

    def __str__(self):
        return "-".join([self.name, *self.settings])


class TorchOracle:
    def __init__(self, name, weights, settings):
        self.torch = pytest.importorskip("torch")
        self.weights = weights.copy()
        self.tensor = self.torch.from_numpy(self.weights)
        self.optimizer = getattr(self.torch.optim, name)([self.tensor], **settings)

    def step(self, grad):
        self.tensor.grad = self.torch.from_numpy(grad.copy())
        self.optimizer.step()

    def arrays(self):
        state = self.optimizer.state[self.tensor]
        return [self.weights, *(value.numpy() for key, value in state.items() if key != "step")]


class FormulaOracle:
    def __init__(self, formula, weights, settings):
        self.formula, self.weights, self.settings, self.state, self.t = (
            formula,
            weights.copy(),
            settings,
            {},
            0,
        )

    def step(self, grad):
        settings = dict(self.settings)
        grad = -grad if settings.pop("maximize", False) else grad
        grad = grad + settings.pop("weight_decay", 0) * self.weights
        self.t += 1
        self.weights[...] = self.formula(self.weights, grad, self.state, self.t, **settings)

    def arrays(self):
        return [self.weights, *self.state.values()]


def step_rows(oracle, grad, rows):
    """A lazy step: the dense one, undone on all other rows. New state starts at zero on those."""
    before = [array.copy() for array in oracle.arrays()]
    oracle.step(grad)
    others = np.setdiff1d(np.arange(len(grad)), rows)
    for array, old in zip(oracle.arrays(), before, strict=True):
        array[others] = old[others]


def row_wise_adagrad(w, g, state, t, lr, lr_decay=0, initial_accumulator_value=0.0, eps=1e-10):
    s = state.setdefault("s", np.full(len(w), initial_accumulator_value))
    s += (g**2).reshape(len(w), -1).mean(axis=1)
    return w - lr / (1 + (t - 1) * lr_decay) * (g.T / (np.sqrt(s) + eps)).T


def ftrl(
    w, g, state, t, lr, lr_power=-0.5, initial_accumulator_value=0.1, l1=0, l2=0, l2_shrinkage=0, beta=0
):
    n = state.setdefault("n", np.full_like(w, initial_accumulator_value))
    z = state.setdefault("z", np.zeros_like(w))
    sigma = ((n + g**2) ** -lr_power - n**-lr_power) / lr
    z += g + 2 * l2_shrinkage * w - sigma * w
    n += g**2
    return np.where(abs(z) <= l1, 0, (np.sign(z) * l1 - z) / ((beta + n**-lr_power) / lr + 2 * l2))


def proximal_adagrad(w, g, state, t, lr, initial_accumulator_value=0.1, l1=0, l2=0):
    n = state.setdefault("n", np.full_like(w, initial_accumulator_value))
    n += g**2
    rate = lr / np.sqrt(n)
    moved = w - rate * g
    return np.sign(moved) * np.maximum(abs(moved) - rate * l1, 0) / (1 + rate * l2)


FORMULAS = {"RowWiseAdagrad": row_wise_adagrad, "Ftrl": ftrl, "ProximalAdagrad": proximal_adagrad}

PLAIN = [Case(name, {}) for name in sg.optim.__all__ if name != "Optimizer"]
STATEFUL = [
    Case("SGD", {"momentum": 0.9, "nesterov": True, "weight_decay": 0.01}),
    Case("Adagrad", {"lr_decay": 0.1, "weight_decay": 0.1, "initial_accumulator_value": 0.5, "eps": 1e-3}),
    Case("RowWiseAdagrad", {"lr_decay": 0.1, "weight_decay": 0.1, "initial_accumulator_value": 0.5}),
    Case("Adam", {"betas": (0.8, 0.9), "eps": 1e-3, "weight_decay": 0.1, "amsgrad": True}),
    Case("AdamW", {"weight_decay": 0.2, "amsgrad": True, "maximize": True}),
    Case("RMSprop", {"alpha": 0.9, "momentum": 0.5, "centered": True, "weight_decay": 0.1, "eps": 1e-3}),
    Case("Adadelta", {"rho": 0.8, "eps": 1e-2, "weight_decay": 0.1, "maximize": True}),
    Case("Ftrl", {"l1": 0.5, "l2": 0.2, "l2_shrinkage": 0.1, "beta": 1.0}),
    Case("ProximalAdagrad", {"l1": 0.5, "l2": 0.2, "weight_decay": 0.1}),
]
CASES = [
    *PLAIN,
    *STATEFUL,
    Case("SGD", {"weight_decay": 0.1, "maximize": True}),
    Case("SGD", {"momentum": 0.5, "dampening": 0.3}),
    Case("Adam", {"weight_decay": 0.1, "decoupled_weight_decay": True}),
    Case("RMSprop", {"momentum": 0.5, "maximize": True}),
    Case("RMSprop", {"centered": True}),
    Case("Ftrl", {"lr_power": -0.3, "weight_decay": 0.1, "maximize": True}),
]
