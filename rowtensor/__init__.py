"""Sparse rows for NumPy: the RowTensor and COOTensor types, embedding lookups and segment reductions."""

from ._base.threads import get_num_threads, set_num_threads, show_config
from ._keyed.key_index import KeyIndex
from ._keyed.keys import hash_keys
from ._lookups.bag import embedding_bag
from ._lookups.lookup import embedding_lookup
from ._lookups.segments import segment_max, segment_mean, segment_min, segment_prod, segment_sum
from ._moved import publish as _publish
from ._sparse.base import to_dense
from ._sparse.tensors import COOTensor, RowTensor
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
