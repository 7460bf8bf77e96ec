"""The parts of complex numbers. The gradient of `z` is ``dL/dRe(z) + 1j * dL/dIm(z)``, as in PyTorch."""

from __future__ import annotations

from typing import Any

import numpy as np

from sparse_grad.autodiff._authoring import conj, implements, plain, rule_for

from ._arithmetic import unchanged
from ._support import as_floating, divide_or_zero


@rule_for(np.real)
def _real(out: Any, val: Any) -> Any:
    return unchanged


@rule_for(np.imag)
def _imag(out: Any, val: Any) -> Any:
    return (lambda g: 1j * g) if val.dtype.kind == "c" else (lambda g: None)


@rule_for(np.conjugate)
def _conjugate(out: Any, x: Any) -> Any:
    return conj if x.dtype.kind == "c" else unchanged


@rule_for(np.absolute)
def _absolute(out: Any, x: Any) -> Any:
    return lambda g: g * np.sign(x)


@implements(np.real_if_close)
def _real_if_close(a: Any, tol: float = 100) -> Any:
    return a if np.iscomplexobj(np.real_if_close(plain(a), tol)) else np.real(a)


@implements(np.sign)
def _sign(x: Any) -> Any:
    return divide_or_zero(x, np.abs(x)) if x.dtype.kind == "c" else np.sign(plain(x))


@rule_for(np.angle)
def _angle(out: Any, z: Any, deg: bool = False) -> Any:
    if z.dtype.kind != "c":
        return lambda g: None
    return lambda g: divide_or_zero(1j * (np.rad2deg(g) if deg else g), conj(z))


def polar(magnitude: Any, angle: Any) -> Any:
    """Return the complex array ``magnitude * exp(1j * angle)``, for real arguments and radians."""
    if type(magnitude) not in (int, float):
        magnitude = as_floating(magnitude, "magnitude")
    if type(angle) in (int, float):
        angle = np.result_type(plain(magnitude), 1.0).type(angle)
    return magnitude * np.exp(1j * as_floating(angle, "angle"))
