"""Modules and layers."""

from ._collection import EmbeddingBagCollection, EmbeddingCollection
from ._embedding import Embedding, EmbeddingBag
from ._module import Module

__all__ = [
    "Embedding",
    "EmbeddingBag",
    "EmbeddingBagCollection",
    "EmbeddingCollection",
    "Module",
]
