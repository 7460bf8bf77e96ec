"""The fused ops of dense layers, which make fewer passes over memory than their NumPy spellings."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from sparse_grad.autodiff._authoring import cast, conj, plain, primitive, record

from ._activations import relu_rule
from ._support import narrow, widen


def _product_plus_bias(x: np.ndarray, weight: np.ndarray, bias: np.ndarray | None) -> np.ndarray:
    out = x @ weight
    if bias is not None:
        out += bias
    return out


def _contiguous(g: Any) -> Any:
    """Expand a broadcast view, such as the gradient of a sum, for which NumPy would not call BLAS."""
    return g.copy() if type(g) is np.ndarray and 0 in g.strides else g


@primitive(_product_plus_bias, "linear")
def _affine(out: Any, x: Any, weight: Any, bias: Any) -> Any:
    return (
        # With one column the product is an outer one, at which BLAS is slow.
        lambda g: g * conj(weight).T if g.shape[1] == 1 else _contiguous(g) @ conj(weight).T,
        lambda g: conj(x).T @ _contiguous(g),
        lambda g: np.ones(len(g), g.dtype) @ _contiguous(g),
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
        out = record("relu", np.maximum(values, 0, out=values), (out,), relu_rule)
    if x.ndim != 2:
        out = out.reshape(*x.shape[:-1], weight.shape[1])
    return out if dtype is None else narrow(out, dtype)
