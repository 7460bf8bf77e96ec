"""Optimizers with the arguments, results and state of `torch.optim`, for sparse and dense gradients."""

from ._adagrad import Adagrad, RowWiseAdagrad
from ._adam import Adam, AdamW, SparseAdam
from ._sgd import SGD

__all__ = ["SGD", "Adagrad", "Adam", "AdamW", "RowWiseAdagrad", "SparseAdam"]
