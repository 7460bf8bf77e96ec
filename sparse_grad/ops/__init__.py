"""Differentiable functions that NumPy lacks. Importing this package gives NumPy's own their rules."""

from . import _arithmetic, _indexing, _matmul, _shape, _sums  # noqa: F401
from ._embedding import embedding_bag, embedding_lookup, sparse_matmul
from ._gather import gather, gather_nd, index_add, set_slice
from ._segments import segment_max, segment_mean, segment_min, segment_prod, segment_sum

__all__ = [
    "embedding_bag",
    "embedding_lookup",
    "gather",
    "gather_nd",
    "index_add",
    "segment_max",
    "segment_mean",
    "segment_min",
    "segment_prod",
    "segment_sum",
    "set_slice",
    "sparse_matmul",
]
