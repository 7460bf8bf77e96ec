"""The fused ops of dense layers, which make fewer passes over memory than their NumPy spellings."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from rowtensor import _memory
from sparse_grad.autodiff._authoring import cast, conj, plain, primitive, record

from ._activations import rectified, relu_rule
from ._matmul import packed
from ._support import narrow, widen

_RECYCLE_FROM = 4096  # elements


def _product(a: Any, b: Any) -> Any:
    """Return the product of two matrices, in recycled memory if it is large: page faults cost a pass."""
    shape = len(a), b.shape[1]
    if type(a) is not np.ndarray or type(b) is not np.ndarray or math.prod(shape) < _RECYCLE_FROM:
        return a @ b
    out = _memory.empty(shape, np.result_type(a, b))
    # BLAS is slow at an outer product.
    return np.multiply(a, b, out=out) if len(b) == 1 else np.matmul(a, b, out=out)


def _product_plus_bias(x: np.ndarray, weight: np.ndarray, bias: np.ndarray | None) -> np.ndarray:
    out = _product(x, weight)
    if bias is not None:
        out += bias
    return out


@primitive(_product_plus_bias, "linear")
def _affine(out: Any, x: Any, weight: Any, bias: Any) -> Any:
    return (
        lambda g: _product(packed(g), conj(weight).T),
        lambda g: _product(conj(x).T, packed(g)),
        lambda g: np.ones(len(g), g.dtype) @ packed(g),
    )


def affine(x: Any, weight: Any, bias: Any, rectify: bool = False) -> Any:
    """Return ``x @ weight + bias`` for any leading axes of `x`, followed by `relu` if `rectify`.

    `bias` may be None. Half precision is multiplied in float32, for which there is BLAS.
    """
    dtype = weight.dtype if x.dtype == weight.dtype or x.dtype.kind in "biu" else None
    matrix = widen(x if dtype is None else cast(x, dtype))
    if x.ndim != 2:
        matrix = matrix.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    out = _affine(matrix, widen(weight), None if bias is None else widen(bias))
    if rectify:
        # The product is ours alone, and its rule does not read it.
        values = plain(out)
        out = record("relu", rectified(values, out=values), (out,), relu_rule)
    if x.ndim != 2:
        out = out.reshape(*x.shape[:-1], weight.shape[1])
    return out if dtype is None else narrow(out, dtype)
