"""Products that reduce to `matmul`, `einsum` or an elementwise product."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from rowtensor.lowlevel import dtypes
from sparse_grad.autodiff._authoring import conj, implements

from ._matmul import inner_product
from ._shape import as_operand
from ._support import widen


@implements(np.outer)
def _outer(a: Any, b: Any) -> Any:
    return as_operand(a).reshape(-1, 1) * as_operand(b).reshape(1, -1)


@implements(np.linalg.outer)
def _outer_of_vectors(x1: Any, x2: Any) -> Any:
    if np.ndim(x1) != 1 or np.ndim(x2) != 1:
        raise ValueError(f"x1 and x2 must be vectors, got shapes {np.shape(x1)} and {np.shape(x2)}")
    return _outer(x1, x2)


@implements(np.tensordot, np.linalg.tensordot)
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
    x1, x2 = (widen(x) if dtypes.is_bfloat16(x.dtype) else x for x in (x1, x2))  # NumPy has no bfloat16 loop
    return np.einsum("...i,...i->...", conj(x1), x2)


@implements("numpy.matvec")  # from NumPy 2.2, as is vecmat
def _matvec(x1: Any, x2: Any) -> Any:
    x1, x2 = as_operand(x1), as_operand(x2)
    if x1.ndim < 2 or x2.ndim < 1 or x1.shape[-1] != x2.shape[-1]:
        raise ValueError(
            f"x1 and x2 must have shapes (..., m, n) and (..., n), got {x1.shape} and {x2.shape}"
        )
    return np.squeeze(x1 @ np.expand_dims(x2, -1), -1)


@implements("numpy.vecmat")
def _vecmat(x1: Any, x2: Any) -> Any:
    x1, x2 = as_operand(x1), as_operand(x2)
    if x1.ndim < 1 or x2.ndim < 2 or x1.shape[-1] != x2.shape[-2]:
        raise ValueError(
            f"x1 and x2 must have shapes (..., n) and (..., n, m), got {x1.shape} and {x2.shape}"
        )
    return np.squeeze(np.expand_dims(conj(x1), -2) @ x2, -2)


@implements(np.kron)
def _kron(a: Any, b: Any) -> Any:
    a, b = as_operand(a), as_operand(b)
    ndim = max(a.ndim, b.ndim)
    blocks, block = ((1,) * (ndim - x.ndim) + x.shape for x in (a, b))
    product = a.reshape([m for n in blocks for m in (n, 1)]) * b.reshape([m for n in block for m in (1, n)])
    return product.reshape([m * n for m, n in zip(blocks, block, strict=True)])


@implements(np.cross, np.linalg.cross)
def _cross(a: Any, b: Any, axisa: int = -1, axisb: int = -1, axisc: int = -1, axis: int | None = None) -> Any:
    if axis is not None:
        axisa = axisb = axisc = axis
    a, b = np.moveaxis(as_operand(a), axisa, -1), np.moveaxis(as_operand(b), axisb, -1)
    if a.shape[-1] != 3 or b.shape[-1] != 3:
        raise ValueError(f"traced vectors must have length 3, got {a.shape[-1]} and {b.shape[-1]}")
    return np.moveaxis(np.roll(a * np.roll(b, -1, -1) - np.roll(a, -1, -1) * b, -1, -1), -1, axisc)


@implements(np.linalg.multi_dot)
def _multi_dot(arrays: Any) -> Any:
    arrays = [as_operand(a) for a in arrays]
    if len(arrays) == 2:
        return np.dot(*arrays)
    ends, middle = arrays[:1] + arrays[-1:], arrays[1:-1]
    if not middle or any(a.ndim not in (1, 2) for a in ends) or any(a.ndim != 2 for a in middle):
        shapes = [a.shape for a in arrays]
        raise ValueError(f"arrays must be two or more matrices, or vectors at the ends; got shapes {shapes}")
    first, last = ends
    sizes = [len(first) if first.ndim == 2 else 1, *map(len, arrays[1:]), math.prod(last.shape[1:])]
    # For each run arrays[i:j], the fewest multiplications and the place to cut it that achieves them.
    best = {(i, i + 1): (0, i) for i in range(len(arrays))}
    for length in range(2, len(sizes)):
        for i, j in enumerate(range(length, len(sizes))):
            best[i, j] = min(
                (best[i, k][0] + best[k, j][0] + sizes[i] * sizes[k] * sizes[j], k) for k in range(i + 1, j)
            )

    def product(i: int, j: int) -> Any:
        cut = best[i, j][1]
        return arrays[i] if j == i + 1 else np.dot(product(i, cut), product(cut, j))

    return product(0, len(arrays))
