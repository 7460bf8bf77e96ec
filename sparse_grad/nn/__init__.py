"""Modules and layers."""

from ._collection import EmbeddingBagCollection, EmbeddingCollection
from ._dense import MLP, Dropout, LayerNorm, Linear
from ._embedding import Embedding, EmbeddingBag
from ._module import Module

__all__ = [
    "MLP",
    "Dropout",
    "Embedding",
    "EmbeddingBag",
    "EmbeddingBagCollection",
    "EmbeddingCollection",
    "LayerNorm",
    "Linear",
    "Module",
]
