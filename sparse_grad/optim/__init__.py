"""Optimizers for dense and sparse gradients. A sparse step costs by the rows that it lists."""

from rowtensor.lowlevel import publish as _publish

from ._algorithms import SGD, Adadelta, Adagrad, Adam, AdamW, Ftrl, ProximalAdagrad, RMSprop, RowWiseAdagrad
from ._optimizer import Optimizer

__all__ = [
    "SGD",
    "Adadelta",
    "Adagrad",
    "Adam",
    "AdamW",
    "Ftrl",
    "Optimizer",
    "ProximalAdagrad",
    "RMSprop",
    "RowWiseAdagrad",
]

_publish(__name__)
