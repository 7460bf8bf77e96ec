"""Differentiable functions that NumPy lacks. Importing this package gives NumPy's own their rules."""

from rowtensor.lowlevel import publish as _publish

from . import (  # noqa: F401
    _arithmetic,
    _cumulative,
    _decompositions,
    _einsum,
    _elementwise,
    _fft,
    _indexing,
    _linalg,
    _matmul,
    _no_gradient,
    _products,
    _rearrange,
    _reductions,
    _selection,
    _shape,
    _signals,
    _stacking,
    _statistics,
    _sums,
    _ufunc_methods,
)
from ._activations import log_softmax, logcumsumexp, logsumexp, relu, sigmoid, softmax, softplus
from ._attention import attention
from ._complex import polar
from ._embedding import embedding_bag, embedding_lookup
from ._gather import gather, gather_nd, index_add, set_slice
from ._images import ps_roi_pool, resize_bilinear, resize_nearest
from ._norms import clip_by_norm, normalize
from ._segments import segment_max, segment_mean, segment_min, segment_prod, segment_sum
from ._solves import cholesky_solve, lstsq, solve_triangular, solve_tridiagonal
from ._sparse_products import sparse_matmul
from ._special import gelu, polygamma, zeta

__all__ = [
    "attention",
    "cholesky_solve",
    "clip_by_norm",
    "embedding_bag",
    "embedding_lookup",
    "gather",
    "gather_nd",
    "gelu",
    "index_add",
    "log_softmax",
    "logcumsumexp",
    "logsumexp",
    "lstsq",
    "normalize",
    "polar",
    "polygamma",
    "ps_roi_pool",
    "relu",
    "resize_bilinear",
    "resize_nearest",
    "segment_max",
    "segment_mean",
    "segment_min",
    "segment_prod",
    "segment_sum",
    "set_slice",
    "sigmoid",
    "softmax",
    "softplus",
    "solve_triangular",
    "solve_tridiagonal",
    "sparse_matmul",
    "zeta",
]

_publish(__name__)
