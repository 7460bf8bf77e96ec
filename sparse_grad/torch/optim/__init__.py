"""Optimizers with the arguments, results and state of `torch.optim`, for sparse and dense gradients."""

from rowtensor.lowlevel import publish as _publish

from ._algorithms import SGD, Adagrad, Adam, AdamW, RMSprop, RowWiseAdagrad, SparseAdam

__all__ = ["SGD", "Adagrad", "Adam", "AdamW", "RMSprop", "RowWiseAdagrad", "SparseAdam"]

_publish(__name__)
