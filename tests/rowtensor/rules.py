"""One of each update rule, with settings that use all of its state."""

import numpy as np

from rowtensor import _rules
from rowtensor._base.dtypes import accumulator
from rowtensor._kernels import apply_updates
from rowtensor._table.updates import prepare_update

_STEP = {"lr": 0.25, "step": 2}
_ADAGRAD = {**_STEP, "lr_decay": 0.1, "eps": 1e-3, "weight_decay": 0.1}
_ADAM = {**_STEP, "betas": (0.9, 0.99), "eps": 1e-3}
_NO_MOMENTUM = {"momentum": 0.0, "dampening": 0.0, "nesterov": False, "weight_decay": 0.0}

RULES = {
    "sgd": _rules.sgd(**_STEP, **_NO_MOMENTUM),
    "momentum": _rules.sgd(**_STEP, momentum=0.5, dampening=0.0, nesterov=True, weight_decay=0.1),
    "adagrad": _rules.adagrad(**_ADAGRAD),
    "row_wise_adagrad": _rules.row_wise_adagrad(**_ADAGRAD),
    "adam": _rules.adam(**_ADAM, weight_decay=0.0, decoupled_weight_decay=False, amsgrad=False),
    "amsgrad": _rules.adam(**_ADAM, weight_decay=0.1, decoupled_weight_decay=True, amsgrad=True),
    "sparse_adam": _rules.sparse_adam(**_ADAM),
    "rmsprop": _rules.rmsprop(lr=0.25, alpha=0.9, eps=1e-3, weight_decay=0.1, momentum=0.5, centered=True),
    "adadelta": _rules.adadelta(lr=0.25, rho=0.9, eps=1e-3, weight_decay=0.1),
    "ftrl": _rules.ftrl(
        lr=0.25, lr_power=-0.5, l1=0.01, l2=0.1, l2_shrinkage=0.1, beta=0.1, weight_decay=0.1
    ),
    "proximal_adagrad": _rules.proximal_adagrad(lr=0.25, l1=0.01, l2=0.1, weight_decay=0.1),
}


def new_state(rule, table):
    shape = table.shape[:1] if rule.row_wise else table.shape
    return [np.full(shape, 0.5, accumulator(table.dtype)) for _ in rule.state]


def updated(rule, table, gradient, arrange=np.copy, **options):
    """Copies of the table and of a new state, after one update."""
    table, *state = map(arrange, [table, *new_state(rule, table)])
    apply_updates([prepare_update(rule, table, gradient, state, **options)])
    return [table, *state]
