"""Modules and layers."""

from rowtensor.lowlevel import publish as _publish

from ._collection import EmbeddingBagCollection, EmbeddingCollection
from ._dense import MLP, Dropout, LayerNorm, Linear
from ._embedding import Embedding, EmbeddingBag
from ._keyed import KeyedEmbedding, KeyedEmbeddingBag
from ._module import Module

__all__ = [
    "MLP",
    "Dropout",
    "Embedding",
    "EmbeddingBag",
    "EmbeddingBagCollection",
    "EmbeddingCollection",
    "KeyedEmbedding",
    "KeyedEmbeddingBag",
    "LayerNorm",
    "Linear",
    "Module",
]

_publish(__name__)
