"""Reverse-mode differentiation of NumPy code, with sparse gradients."""

from rowtensor.lowlevel import DensifyWarning
from rowtensor.lowlevel import publish as _publish

from ._check import check_grads
from ._custom import custom_op, dout_cast, grad_hook, stop_gradient
from ._parameter import Gradients, Parameter
from ._transforms import grad, jvp, value_and_grad, vjp

__all__ = [
    "DensifyWarning",
    "Gradients",
    "Parameter",
    "check_grads",
    "custom_op",
    "dout_cast",
    "grad",
    "grad_hook",
    "jvp",
    "stop_gradient",
    "value_and_grad",
    "vjp",
]

_publish(__name__)
