"""Sparse rows for NumPy: the RowTensor and COOTensor types, embedding lookups and segment reductions."""

from ._bag import embedding_bag
from ._key_index import KeyIndex
from ._keys import hash_keys
from ._lookup import embedding_lookup
from ._moved import publish as _publish
from ._segments import segment_max, segment_mean, segment_min, segment_prod, segment_sum
from ._sparse import to_dense
from ._tensors import COOTensor, RowTensor
from ._threads import get_num_threads, set_num_threads, show_config
from ._version import __version__ as __version__

__all__ = [
    "COOTensor",
    "KeyIndex",
    "RowTensor",
    "embedding_bag",
    "embedding_lookup",
    "get_num_threads",
    "hash_keys",
    "segment_max",
    "segment_mean",
    "segment_min",
    "segment_prod",
    "segment_sum",
    "set_num_threads",
    "show_config",
    "to_dense",
]

_publish(__name__)
