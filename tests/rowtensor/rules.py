"""One of each update rule, with settings that use all of its state."""

import numpy as np

from rowtensor import _rules
from rowtensor._base.dtypes import accumulator
from rowtensor._kernels import apply_updates
from rowtensor._table.updates import prepare_update

_ADAGRAD = {"lr_decay": 0.1, "eps": 1e-3, "weight_decay": 0.1}
_ADAM = {"betas": (0.9, 0.99), "eps": 1e-3}
_PROXIMAL = {"l1": 0.01, "l2": 0.1, "weight_decay": 0.1}


def _rule(algorithm, **hyperparameters):
    return algorithm.rule({"lr": 0.25, **hyperparameters}, 2)


RULES = {
    "sgd": _rule(_rules.SGD),
    "momentum": _rule(_rules.SGD, momentum=0.5, nesterov=True, weight_decay=0.1),
    "adagrad": _rule(_rules.ADAGRAD, **_ADAGRAD),
    "row_wise_adagrad": _rule(_rules.ROW_WISE_ADAGRAD, **_ADAGRAD),
    "adam": _rule(_rules.ADAM, **_ADAM),
    "amsgrad": _rule(_rules.ADAMW, **_ADAM, weight_decay=0.1, amsgrad=True),
    "sparse_adam": _rule(_rules.SPARSE_ADAM, **_ADAM),
    "rmsprop": _rule(_rules.RMSPROP, alpha=0.9, eps=1e-3, weight_decay=0.1, momentum=0.5, centered=True),
    "adadelta": _rule(_rules.ADADELTA, rho=0.9, eps=1e-3, weight_decay=0.1),
    "ftrl": _rule(_rules.FTRL, **_PROXIMAL, lr_power=-0.5, l2_shrinkage=0.1, beta=0.1),
    "proximal_adagrad": _rule(_rules.PROXIMAL_ADAGRAD, **_PROXIMAL),
}


def new_state(rule, table):
    shape = table.shape[:1] if rule.row_wise else table.shape
    return [np.full(shape, 0.5, accumulator(table.dtype)) for _ in rule.state]


def updated(rule, table, gradient, arrange=np.copy, **options):
    """Copies of the table and of a new state, after one update."""
    table, *state = map(arrange, [table, *new_state(rule, table)])
    apply_updates([prepare_update(rule, table, gradient, state, **options)])
    return [table, *state]
