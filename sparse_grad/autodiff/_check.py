"""Checking gradients against finite differences."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rowtensor.lowlevel import as_int, dtypes

from ._operand import plain
from ._run import is_differentiable
from ._traced_sparse import is_sparse
from ._transforms import vjp
from ._tree import is_record, leaves, map_tree, with_leaves


def check_grads(
    f: Callable[..., Any],
    args: Sequence[Any],
    order: int = 1,
    *,
    step: float | None = None,
    rtol: float | None = None,
    seed: int = 0,
) -> None:
    """Raise AssertionError unless the derivatives of `f` at `args`, up to `order`, match finite differences.

    Each floating or complex argument is copied to double precision and moved along a random direction, by
    `step` each way. `step` and the tolerance `rtol` default to what the precision of the results allows.
    """
    if not isinstance(args, list | tuple):
        raise TypeError(f"args must be a tuple or list of the arguments of f, got {type(args).__name__}")
    order = as_int(order, "order", minimum=1)
    rng = np.random.default_rng(seed)
    args = map_tree(lambda x: _double(x) if is_differentiable(x) else x, tuple(args), is_record)
    if not any(map(is_differentiable, leaves(args, is_record))):
        raise TypeError("args must hold at least one floating or complex value")

    function = _with_dense_results(f)
    eps = max((float(dtypes.finfo(np.asarray(out).dtype).eps) for out in function(*args)), default=0.0)
    eps = max(eps, float(np.finfo(np.float64).eps))
    step = eps ** (1 / 3) / 4 if step is None else step
    rtol = 2 * eps ** (1 / 3) if rtol is None else rtol
    for level in range(1, order + 1):
        douts = _check(function, args, level, rng, eps, step, rtol)
        function, args = _gradient_function(function), (*args, douts)


def _double(x: Any) -> np.ndarray:
    x = np.asarray(plain(x))
    return x.astype(np.complex128 if x.dtype.kind == "c" else np.float64)


def _with_dense_results(f: Callable[..., Any]) -> Callable[..., list[Any]]:
    def dense(*args: Any) -> list[Any]:
        results = [x.to_dense() if is_sparse(x) else x for x in leaves(f(*args))]
        return [x for x in results if is_differentiable(x)]

    return dense


def _gradient_function(f: Callable[..., Any]) -> Callable[..., list[Any]]:
    """Return the pullback of `f` as a function of its arguments and, last, the gradients of its results."""
    return _with_dense_results(lambda *args: vjp(f, *args[:-1])[1](args[-1]))


def _random_like(x: Any, rng: np.random.Generator) -> np.ndarray:
    x = np.asarray(plain(x))
    direction = rng.standard_normal(x.shape)
    return np.asarray(direction + 1j * rng.standard_normal(x.shape) if x.dtype.kind == "c" else direction)


def _check(
    f: Callable[..., list[Any]],
    args: Sequence[Any],
    order: int,
    rng: np.random.Generator,
    eps: float,
    step: float,
    rtol: float,
) -> list[np.ndarray]:
    """Compare ``<dout, J d>`` by differences with ``<pullback(dout), d>``; return the `douts` used."""
    outs, pullback = vjp(f, *args)
    douts = [_random_like(out, rng) for out in outs]
    inputs = leaves(args, is_record)
    positions = [position for position, arg in enumerate(args) for _ in leaves(arg, is_record)]

    def moved(i: int, shift: np.ndarray) -> list[np.ndarray]:
        shifted = [np.asarray(x + shift) if j == i else x for j, x in enumerate(inputs)]
        return [_double(out) for out in f(*with_leaves(args, shifted, is_record))]

    for i, gradient in enumerate(leaves(pullback(douts))):
        if gradient is None:
            continue
        direction = _random_like(inputs[i], rng)
        terms = (np.conj(gradient.to_dense() if is_sparse(gradient) else gradient) * direction).real
        numeric = rounding = 0.0
        ends = moved(i, step * direction), moved(i, -step * direction)
        for dout, above, below in zip(douts, *ends, strict=True):
            changed = above != below  # this leaves out results that are constant at infinity
            numeric += np.vdot(dout[changed], above[changed] - below[changed]).real / (2 * step)
            rounding += 16 * eps * np.linalg.norm(dout[changed] * above[changed]) / step
        analytic = float(np.sum(terms))
        if not abs(analytic - numeric) <= rtol * np.linalg.norm(np.ravel(terms)) + rounding + 100 * step**2:
            raise AssertionError(
                f"the derivative of order {order} in argument {positions[i]} is {analytic:.9g} along a "
                f"random direction, but finite differences give {numeric:.9g}"
            )
    return douts
