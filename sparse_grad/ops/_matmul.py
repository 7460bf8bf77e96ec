"""matmul and dot."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from rowtensor import lowlevel
from sparse_grad.autodiff._authoring import cast, conj, implements, primitive

from ._shape import as_operand, worth_recycling


def packed(g: Any) -> Any:
    """Expand a broadcast view, such as the gradient of a sum, for which NumPy would not call BLAS."""
    return g.copy() if type(g) is np.ndarray and 0 in g.strides else g


def product(a: Any, b: Any) -> Any:
    """Return ``a @ b``, in recycled memory for large matrices: page faults cost as much as a pass."""
    are_plain = type(a) is np.ndarray and type(b) is np.ndarray
    if not (are_plain and a.ndim == b.ndim >= 2 and a.shape[:-2] == b.shape[:-2]):
        return np.matmul(a, b)
    shape = (*a.shape[:-1], b.shape[-1])
    if not worth_recycling(shape, a, b) or a.shape[-1] != b.shape[-2]:
        return a @ b
    out = lowlevel.empty(shape, a.dtype)
    # BLAS is slow at an outer product.
    return np.multiply(a, b, out=out) if a.shape[-1] == 1 else np.matmul(a, b, out=out)


def _as_matrix(x: Any) -> Any:
    return x if x.ndim == 2 else x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def _to_left(g: Any, b: Any, a_ndim: int) -> Any:
    if b.ndim == 1:
        return g[..., None] * b
    if a_ndim == 1:
        g = g[..., None, :]
    transposed = b.swapaxes(-1, -2)
    return g * transposed if b.shape[-1] == 1 else product(packed(g), transposed)


def _to_right(g: Any, a: Any, b_ndim: int) -> Any:
    if a.ndim == 1:
        return a * g if b_ndim == 1 else a[:, None] * g[..., None, :]
    g = packed(g)
    # Against a single matrix or vector, the sum over the batch is part of one product.
    if b_ndim == 1:
        return g.reshape(-1) @ _as_matrix(a)
    if b_ndim == 2:
        return product(_as_matrix(a).T, _as_matrix(g))
    return product(a.swapaxes(-1, -2), g)


@implements(np.matmul, np.linalg.matmul)
@primitive(product, "matmul")
def _matmul(out: Any, a: Any, b: Any) -> Any:
    a, b = as_operand(a), as_operand(b)
    a_ndim, b_ndim = a.ndim, b.ndim
    return lambda g: _to_left(g, conj(b), a_ndim), lambda g: _to_right(g, conj(a), b_ndim)


def inner_product(a: Any, b: Any) -> Any:
    """Return ``a @ b`` in the dtype of `np.dot`, which unlike `np.matmul` keeps bfloat16."""
    return cast(_matmul(a, b), a.dtype) if a.dtype == b.dtype else _matmul(a, b)


@implements(np.dot)
def _dot(a: Any, b: Any) -> Any:
    a, b = as_operand(a), as_operand(b)
    if a.ndim == 0 or b.ndim == 0:
        return a * b
    if a.ndim == 1 or b.ndim <= 2:
        return inner_product(a, b)
    columns = (*b.shape[:-2], b.shape[-1])
    matrix = np.moveaxis(b, -2, 0).reshape(b.shape[-2], math.prod(columns))
    return inner_product(a, matrix).reshape(*a.shape[:-1], *columns)
