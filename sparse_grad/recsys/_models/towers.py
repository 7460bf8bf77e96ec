"""The network of `TwoTower`."""

from __future__ import annotations

import numpy as np
import scipy.sparse

import sparse_grad as sg

_PRIOR_IDS = 3  # a feature of few ids starts near zero


def unit(vectors: np.ndarray) -> np.ndarray:
    """The vectors at length 1. Zeros stay zeros, with a moderate gradient."""
    return vectors * ((vectors * vectors).sum(axis=-1, keepdims=True) + 1e-6) ** -0.5


class Tower(sg.nn.Module):
    """The direction of an id's own vector plus those of its features. `bags` has a row of features per id."""

    def __init__(self, n_ids: int, bags: scipy.sparse.csr_array | None, dim: int) -> None:
        self.own, self.bags = sg.nn.Embedding(n_ids + 1, dim, padding_idx=n_ids, init=0), bags
        if bags is not None:
            self.features = sg.nn.EmbeddingBag(bags.shape[1] + 1, dim, init=0)

    def forward(self, rows: np.ndarray, own: np.ndarray | None = None) -> np.ndarray:
        """The vectors of `rows`. Where `own` has the last row instead, they come from the features alone."""
        vectors = self.own(rows if own is None else own)
        if self.bags is not None:
            bags = self.bags[rows.ravel()]
            vectors = vectors + self.features(bags.indices, bags.indptr, bags.data).reshape(vectors.shape)
        return unit(vectors)

    def hiding(self, rows: np.ndarray, share: float, rng: np.random.Generator) -> np.ndarray:
        """An `own` for `forward` that hides a random share of the ids, as new ones will be hidden."""
        if self.bags is None:
            return rows
        has_features = self.bags.indptr[rows + 1] > self.bags.indptr[rows]
        return np.where(has_features & (rng.random(rows.shape) < share), len(self.own.weight) - 1, rows)

    def point_at(self, vectors: np.ndarray, has_pairs: np.ndarray) -> None:
        """Start each feature at the mean direction of its ids, and let the ids' own vectors add the rest."""
        own = self.own.weight.data[:-1]
        own[:] = unit(vectors / max(np.abs(vectors).max(), 1e-30) * 1e3) * has_pairs[:, None]
        if self.bags is not None:
            bags = self.bags[:-1]
            means = bags.T @ own / (bags.T @ has_pairs + _PRIOR_IDS * bags.data.mean())[:, None]
            self.features.weight.data[:-1] = means
            own -= bags @ means * has_pairs[:, None]


class Towers(sg.nn.Module):
    """A tower for the users, one for the items, and each item's bias."""

    def __init__(self, users: Tower, items: Tower) -> None:
        self.users, self.items = users, items
        self.item_bias = sg.Parameter(np.zeros(len(items.own.weight), np.float32))
