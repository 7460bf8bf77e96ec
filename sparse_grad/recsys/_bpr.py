"""Bayesian personalised ranking, for implicit feedback."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd
import scipy.sparse
from numpy.typing import ArrayLike

import sparse_grad as sg

from ._metrics import ndcg_at_k, recall_at_k
from ._model import Dataset, NothingToScoreError, Scorer
from ._notices import notify, shown
from ._roles import column, usual
from ._top_k import pairs_matrix, top_k
from ._training import Task
from ._user_item import UserItemModel
from ._vectors import dot, squared_norm

_VALIDATION_USERS = 5000


class Factors(sg.nn.Module):
    """A vector for each user and item, and a last row of zeros for unknown ones."""

    def __init__(self, n_users: int, n_items: int, dim: int, rng: np.random.Generator) -> None:
        self.users = sg.nn.Embedding(n_users + 1, dim, padding_idx=n_users, seed=rng)
        self.items = sg.nn.Embedding(n_items + 1, dim, padding_idx=n_items, seed=rng)


class HardNegatives:
    """Draws for each user the best-scoring of some random items that they have not met."""

    def __init__(self, network: Factors, seen: scipy.sparse.csr_array, candidates: int) -> None:
        self._network, self._candidates, self._n_items = network, candidates, seen.shape[1]
        users, items = seen.nonzero()
        self._seen = users.astype(np.int64) * self._n_items + items  # sorted, for binary search

    def __call__(self, users: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """The items, and whether each is a negative: the user may have met all the candidates."""
        candidates = rng.integers(self._n_items, size=(len(users), self._candidates))
        scores = (self._network.items(candidates) @ self._network.users(users)[:, :, None])[:, :, 0]
        negatives, found = np.zeros(len(users), np.int64), np.zeros(len(users), bool)
        # Checking only the winners, and again where one was met, is cheaper than checking all.
        for _ in range(self._candidates):
            if not len(pending := np.flatnonzero(~found)):
                break
            winners = scores[pending].argmax(axis=1)
            negatives[pending], scores[pending, winners] = candidates[pending, winners], -np.inf
            pairs = users[pending].astype(np.int64) * self._n_items + negatives[pending]
            found[pending] = self._seen.take(np.searchsorted(self._seen, pairs), mode="clip") != pairs
        return negatives, found


@dataclass(kw_only=True, eq=False)
class BPR(UserItemModel):
    """Learns to score the items that a user has met above those that they have not.

    `fit` takes a data frame in which every row is a positive, or a SciPy sparse matrix of users by items in
    which every nonzero is. `user` and `item` name the columns if their names are unusual. `evaluate` gives
    `ndcg@10` and `recall@10`, ranking all items that the user has not met in training.

    Each positive is set against the highest-scoring of `candidates` random items, and the three vectors'
    squared norms are penalised with the weight `l2`. By default there are up to 16 candidates, and fewer if
    users have met much of the catalogue, since the best of many is then often an item that they would like.
    `Model` describes the other settings.
    """

    dim: int = 64
    lr: float = 0.1
    l2: float = 0.06
    candidates: int | None = None
    batch_size: int = 4096
    patience: int = 10
    validation_fraction: float = 0.2

    _kind = "bpr"
    _roles = ("user", "item")
    _watched = ("ndcg@10", -1)
    _metrics = ("ndcg@10", "recall@10")
    _fallback = "popularity"

    def _new_network(self, rng: np.random.Generator) -> Factors:
        return Factors(len(self._users), len(self._items), self.dim, rng)

    def _start(self, data: Dataset, rng: np.random.Generator) -> Task:
        users, items = self._learn_ids(data)
        net = self.network_ = self._new_network(rng)
        density = self._seen.nnz / (len(self._users) * len(self._items))
        draw = HardNegatives(net, self._seen, self.candidates or min(math.ceil(0.2 / density), 16))

        def batch(rows: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
            negatives, found = draw(users[rows], rng)
            return users[rows], items[rows], negatives, found.astype(np.float32)

        def loss(
            user: np.ndarray, positive: np.ndarray, negative: np.ndarray, weight: np.ndarray
        ) -> np.ndarray:
            p, q, r = net.users(user), net.items(positive), net.items(negative)
            penalty = self.l2 / 2 * (squared_norm(p) + squared_norm(q) + squared_norm(r))
            return (
                weight @ (sg.losses.bpr(dot(p, q), dot(p, r), reduction="none") + penalty) / max(len(user), 1)
            )

        return Task(loss, sg.optim.RowWiseAdagrad(net.parameters(), lr=self.lr), batch, len(users))

    def _scores(self, users: np.ndarray, items: np.ndarray) -> np.ndarray:
        scores = dot(self.network_.users(users), self.network_.items(items))
        if (unknown := (users == len(self._users)) | (items == len(self._items))).any():
            scores[unknown] = self._log_popularity()[items[unknown]]
        return scores

    def _best(self, users: np.ndarray, n: int) -> tuple[np.ndarray, np.ndarray]:
        net = self.network_
        found, scores = top_k(net.users(users), net.items.weight.data[:-1], n, self._seen[users])
        if (unknown := users == len(self._users)).any():
            found[unknown], scores[unknown] = top_k([[1]], self._log_popularity()[:-1, None], n)
        return found, scores

    def _log_popularity(self) -> np.ndarray:
        """The log of the share of users who have met each item, smoothed for the unknown one."""
        return np.log((self._popularity() + 0.5) / (len(self._users) + 1))

    def _scorer(self, data: Dataset, validating: bool) -> Scorer:
        users, items = self._users.rows(data["user"]), self._items.rows(data["item"])
        usable = (users < len(self._users)) & (items < len(self._items))
        relevant = pairs_matrix(users[usable], items[usable], self._seen.shape) > self._seen
        if not relevant.nnz:
            raise NothingToScoreError(
                "no row can be ranked: each has an unknown user or item, or was trained on"
            )
        if not validating and relevant.nnz < len(users):
            notify(
                f"the ranking metrics leave out {len(users) - relevant.nnz:,} of {len(users):,} rows: "
                f"{(~usable).sum():,} whose user or item was not seen in training, "
                f"and {usable.sum() - relevant.nnz:,} that repeat a pair"
            )
        users = np.flatnonzero(np.diff(relevant.indptr))
        if validating:
            users = users[:: -(-len(users) // _VALIDATION_USERS)]
        relevant = relevant[users]

        def score() -> dict[str, float]:
            ranked, _ = self._best(users, 10)
            return {"ndcg@10": ndcg_at_k(relevant, ranked), "recall@10": recall_at_k(relevant, ranked)}

        return score

    def _choose_columns(self, frame: pd.DataFrame, y: ArrayLike | None) -> dict[str, str]:
        found = super()._choose_columns(frame, y)
        for name in usual(frame, "label") + usual(frame, "rating"):
            if name not in found.values() and column(frame, name).is_binary:
                notify(f"every row counts as a positive, also those with a 0 in column {shown(name)}")
        return found
