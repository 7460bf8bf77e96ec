"""Sparse rows for NumPy: the RowTensor and COOTensor types, embedding lookups and segment reductions."""

from ._bag import embedding_bag
from ._coo_tensor import COOTensor
from ._lookup import embedding_lookup
from ._row_tensor import RowTensor
from ._segments import segment_max, segment_mean, segment_min, segment_prod, segment_sum
from ._sparse import to_dense
from ._threads import get_num_threads, set_num_threads, show_config

__version__ = "0.1.0"

__all__ = [
    "COOTensor",
    "RowTensor",
    "embedding_bag",
    "embedding_lookup",
    "get_num_threads",
    "segment_max",
    "segment_mean",
    "segment_min",
    "segment_prod",
    "segment_sum",
    "set_num_threads",
    "show_config",
    "to_dense",
]
