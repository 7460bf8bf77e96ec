"""Products that reduce to `matmul`, `einsum` or an elementwise product."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from rowtensor._dtypes import bfloat16
from sparse_grad.autodiff._authoring import conj, implements

from ._matmul import inner_product
from ._shape import as_operand
from ._support import widen


@implements(np.outer)
def _outer(a: Any, b: Any) -> Any:
    return as_operand(a).reshape(-1, 1) * as_operand(b).reshape(1, -1)


@implements(np.tensordot)
def _tensordot(a: Any, b: Any, axes: Any = 2) -> Any:
    a, b = as_operand(a), as_operand(b)
    of_a, of_b = axes if np.iterable(axes) else (range(-axes, 0), range(axes))
    of_a, of_b = normalize_axis_tuple(of_a, a.ndim), normalize_axis_tuple(of_b, b.ndim)
    summed = [a.shape[i] for i in of_a]
    if summed != [b.shape[i] for i in of_b]:
        raise ValueError(f"axes {of_a} of shape {a.shape} don't match axes {of_b} of shape {b.shape}")
    a = np.moveaxis(a, of_a, tuple(range(-len(summed), 0)))
    b = np.moveaxis(b, of_b, tuple(range(len(summed))))
    rows, columns, inner = a.shape[: a.ndim - len(summed)], b.shape[len(summed) :], math.prod(summed)
    product = inner_product(a.reshape(math.prod(rows), inner), b.reshape(inner, math.prod(columns)))
    return product.reshape(rows + columns)


@implements(np.inner)
def _inner(a: Any, b: Any) -> Any:
    a, b = as_operand(a), as_operand(b)
    return _tensordot(a, b, (-1, -1)) if a.ndim and b.ndim else a * b


@implements(np.vdot)
def _vdot(a: Any, b: Any) -> Any:
    return inner_product(conj(as_operand(a).reshape(-1)), as_operand(b).reshape(-1))


@implements(np.vecdot, np.linalg.vecdot)
def _vecdot(x1: Any, x2: Any, *, axis: int = -1) -> Any:
    x1, x2 = np.moveaxis(as_operand(x1), axis, -1), np.moveaxis(as_operand(x2), axis, -1)
    if x1.shape[-1] != x2.shape[-1]:
        raise ValueError(f"vectors must have one length, got {x1.shape[-1]} and {x2.shape[-1]}")
    x1, x2 = (widen(x) if x.dtype == bfloat16 else x for x in (x1, x2))  # NumPy has no bfloat16 loop
    return np.einsum("...i,...i->...", conj(x1), x2)


@implements(np.kron)
def _kron(a: Any, b: Any) -> Any:
    a, b = as_operand(a), as_operand(b)
    ndim = max(a.ndim, b.ndim)
    blocks, block = ((1,) * (ndim - x.ndim) + x.shape for x in (a, b))
    product = a.reshape([m for n in blocks for m in (n, 1)]) * b.reshape([m for n in block for m in (1, n)])
    return product.reshape([m * n for m, n in zip(blocks, block, strict=True)])


@implements(np.cross)
def _cross(a: Any, b: Any, *, axis: int = -1) -> Any:
    a, b = np.moveaxis(as_operand(a), axis, -1), np.moveaxis(as_operand(b), axis, -1)
    if a.shape[-1] != 3 or b.shape[-1] != 3:
        raise ValueError(f"traced vectors must have length 3, got {a.shape[-1]} and {b.shape[-1]}")
    return np.moveaxis(np.roll(a * np.roll(b, -1, -1) - np.roll(a, -1, -1) * b, -1, -1), -1, axis)
