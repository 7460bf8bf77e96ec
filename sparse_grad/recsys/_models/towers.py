"""The network of `TwoTower`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import cast

import numpy as np
import scipy

import sparse_grad as sg

from .._top_k import rows_in
from .least_squares import gram

_PRIOR_IDS = 3  # a feature of few ids starts near zero
_REGRESSION_STEPS = 15
_SAMPLE = 1024
_RIDGE = 10  # in ids, as `_PRIOR_IDS`


def unit(vectors: np.ndarray) -> np.ndarray:
    """The vectors at length 1. Zeros stay zeros, with a moderate gradient."""
    return vectors * ((vectors * vectors).sum(axis=-1, keepdims=True) + 1e-6) ** -0.5


class Tower(sg.nn.Module):
    """The direction of an id's own vector plus those of its features.

    `bags` has a row for each id, of weights for the features' vectors. Its `dense_rows` are the features that
    nearly all ids have, which are far cheaper as one product of matrices.
    """

    dense = cast(np.ndarray | None, None)

    def __init__(
        self, n_ids: int, bags: scipy.sparse.csr_array | None, dim: int, dense_rows: Sequence[np.ndarray] = ()
    ) -> None:
        self.own, self.bags = sg.nn.Embedding(n_ids + 1, dim, padding_idx=n_ids, init=0), bags
        if bags is None:
            return
        self.features = sg.nn.EmbeddingBag(bags.shape[1] + 1, dim, init=0)
        if dense_rows:
            self.dense_rows = np.concatenate(dense_rows)
            self.dense, self.bags = bags[:, self.dense_rows].toarray(), bags[:, : self.dense_rows[0]]

    def forward(self, rows: np.ndarray, own: np.ndarray | None = None) -> np.ndarray:
        """The vectors of `rows`. Where `own` has the last row instead, they come from the features alone."""
        vectors = self.own(rows if own is None else own)
        if self.bags is not None:
            offsets, places = rows_in(self.bags, rows.ravel())
            sums = self.features(self.bags.indices[places], offsets, self.bags.data[places])
            vectors = vectors + sums.reshape(vectors.shape)
        if self.dense is not None:
            projected = self.dense[rows.ravel()] @ self.features.weight[self.dense_rows]
            vectors = vectors + projected.reshape(vectors.shape)
        return unit(vectors)

    def described(self) -> np.ndarray:
        """For each row, whether it has features."""
        return np.zeros(len(self.own.weight), bool) if self.bags is None else np.diff(self.bags.indptr) > 0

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
            self.features.weight.data[: len(means)] = means
            own -= bags @ means * has_pairs[:, None]
        if self.dense is not None:
            dense = self.dense[:-1][has_pairs]
            projection = _regression(dense, own[has_pairs])
            self.features.weight.data[self.dense_rows] = projection
            own[has_pairs] -= dense @ projection

    def unplaced(self) -> np.ndarray:
        """The rows of the ids that have no vector of their own yet."""
        return np.flatnonzero(~self.own.weight.data[:-1].any(axis=1))

    def place(self, rows: np.ndarray, lists: scipy.sparse.csr_array, other: Tower) -> None:
        """Point `rows` at what sets the ids in their `lists` apart from all ids of the `other` tower."""
        vectors = other(np.arange(lists.shape[1]))
        spread = gram(vectors) / len(vectors)
        spread += np.eye(len(spread)) / len(spread)  # a ridge of the mean eigenvalue
        sums = lists[rows] @ vectors / lists.data.mean()
        self.own.weight.data[rows] = unit(sums @ np.linalg.inv(spread))


def _regression(inputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """The coefficients of a ridge regression, by conjugate gradients, whose cost is linear in the width."""
    from scipy.sparse.linalg import LinearOperator, cg  # slow to import, and no other model needs it

    ridge = _RIDGE * np.einsum("ij,ij->", inputs, inputs, dtype=np.float64) / len(inputs) + 1e-12
    width, n_targets = inputs.shape[1], targets.shape[1]

    def times(flat: np.ndarray) -> np.ndarray:
        guess = flat.reshape(width, n_targets).astype(np.float32)
        return (inputs.T @ (inputs @ guess) + ridge * guess).ravel()

    products = LinearOperator((width * n_targets,) * 2, times, dtype=np.float64)
    return cg(products, (inputs.T @ targets).ravel(), maxiter=_REGRESSION_STEPS)[0].reshape(width, n_targets)


class Towers(sg.nn.Module):
    """A tower for the users, one for the items, and each item's bias."""

    def __init__(self, users: Tower, items: Tower) -> None:
        self.users, self.items = users, items
        self.item_bias = sg.Parameter(np.zeros(len(items.own.weight), np.float32))

    def start_at_popularity(self, counts: np.ndarray) -> None:
        """Set the biases to the logs of the items' numbers of users, around 0."""
        logs = np.log(np.maximum(counts, 1))
        self.item_bias.data[:-1] = np.where(counts, logs - logs[counts > 0].mean(), 0)

    def follow_popularity(
        self, earlier: scipy.sparse.csr_array, pairs: scipy.sparse.csr_array, temperature: float, seed: int
    ) -> None:
        """Move the biases as the items' numbers of users have moved since the `earlier` pairs.

        A new item gets the bias at which the softmax picks it as often, for its users, as it does the others.
        """
        old_items = earlier.indices[earlier.data > 0]
        before, now = (np.bincount(items, minlength=pairs.shape[1]) for items in (old_items, pairs.indices))
        bias, logs = self.item_bias.data[:-1], np.log(np.maximum(now, 1), dtype=np.float32)
        bias += logs - np.log(np.maximum(before, 1))
        rng = np.random.default_rng(seed)
        queries = self.users(rng.choice(pairs.tocoo().row, _SAMPLE)) / np.float32(temperature)

        def logits(items: np.ndarray) -> np.ndarray:
            return queries @ self.items(items).T + (bias - logs)[items]

        usual = logits(rng.choice(old_items, _SAMPLE))
        totals = scipy.special.logsumexp(usual, axis=1, keepdims=True)
        level = scipy.special.logsumexp(usual - totals, axis=0).mean()
        new = np.flatnonzero((before == 0) & (now > 0))
        for items in np.split(new, range(_SAMPLE, len(new), _SAMPLE)):
            bias[items] += level - scipy.special.logsumexp(logits(items) - totals, axis=0)
