"""Sparse gradients for models written in NumPy."""

from . import nn, ops
from .autodiff import (
    DensifyWarning,
    Gradients,
    Parameter,
    check_grads,
    custom_op,
    dout_cast,
    grad,
    grad_hook,
    jvp,
    stop_gradient,
    value_and_grad,
    vjp,
)
from .ops import (
    embedding_bag,
    embedding_lookup,
    segment_max,
    segment_mean,
    segment_min,
    segment_prod,
    segment_sum,
    sparse_matmul,
)

__all__ = [
    "DensifyWarning",
    "Gradients",
    "Parameter",
    "check_grads",
    "custom_op",
    "dout_cast",
    "embedding_bag",
    "embedding_lookup",
    "grad",
    "grad_hook",
    "jvp",
    "nn",
    "ops",
    "segment_max",
    "segment_mean",
    "segment_min",
    "segment_prod",
    "segment_sum",
    "sparse_matmul",
    "stop_gradient",
    "value_and_grad",
    "vjp",
]
