"""Optimizers for dense and sparse gradients. A sparse step costs by the rows that it lists."""

from ._adagrad import Adagrad, RowWiseAdagrad
from ._adam import Adam, AdamW
from ._optimizer import Optimizer
from ._proximal import Ftrl, ProximalAdagrad
from ._rmsprop import Adadelta, RMSprop
from ._sgd import SGD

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
