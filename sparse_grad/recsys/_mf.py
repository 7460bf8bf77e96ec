"""Biased matrix factorisation, for ratings."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

import sparse_grad as sg

from ._metrics import rmse
from ._model import Dataset, Scorer
from ._roles import ColumnName
from ._top_k import top_k
from ._training import Task
from ._user_item import UserItemModel
from ._vectors import dot, squared_norm


class BiasedFactors(sg.nn.Module):
    """A vector and a bias for each user and item, and a last row of zeros for unknown ones."""

    def __init__(self, n_users: int, n_items: int, dim: int, rng: np.random.Generator) -> None:
        self.users = sg.nn.Embedding(n_users + 1, dim, padding_idx=n_users, init=0.03, seed=rng)
        self.items = sg.nn.Embedding(n_items + 1, dim, padding_idx=n_items, init=0.03, seed=rng)
        self.user_bias = sg.Parameter(np.zeros(n_users + 1, np.float32))
        self.item_bias = sg.Parameter(np.zeros(n_items + 1, np.float32))


@dataclass(kw_only=True, eq=False)
class MatrixFactorization(UserItemModel):
    """Predicts a rating as mean + user bias + item bias + user vector · item vector.

    `fit` takes a data frame, or a SciPy sparse matrix of users by items whose stored entries are the
    ratings. `user`, `item` and `rating` name the columns if their names are unusual. `evaluate` gives `rmse`.

    Ratings are standardised, so the settings suit any scale. A vector's squared norm is penalised with the
    weight `prior + l2 * n`, where n is its number of ratings, and a squared bias with `bias_prior`: what has
    few ratings stays near the mean. `Model` describes the other settings.
    """

    dim: int = 32
    lr: float = 0.15
    bias_lr: float = 0.4
    l2: float = 0.03
    prior: float = 5.0
    bias_prior: float = 2.5
    batch_size: int = 8192
    patience: int = 2
    rating: ColumnName | None = None

    _kind = "mf"
    _roles = ("user", "item", "rating")
    _watched = ("rmse", 1)
    _metrics = ("rmse",)
    _fallback = "the biases"

    def _new_network(self, rng: np.random.Generator) -> BiasedFactors:
        return BiasedFactors(len(self._users), len(self._items), self.dim, rng)

    def _start(self, data: Dataset, rng: np.random.Generator) -> Task:
        users, items = self._learn_ids(data)
        ratings = data["rating"]
        self._mean, self._deviation = float(ratings.mean()), float(ratings.std()) or 1.0
        self._range = float(ratings.min()), float(ratings.max())
        targets = ((ratings - self._mean) / self._deviation).astype(np.float32)
        # Each of an id's n rows carries 1/n of its prior, so a step only touches the rows of its batch.
        user_share, item_share = (1 / np.bincount(rows).astype(np.float32) for rows in (users, items))
        net = self.network_ = self._new_network(rng)

        def penalty(vectors: np.ndarray, biases: np.ndarray, share: np.ndarray) -> np.ndarray:
            return (self.l2 + self.prior * share) @ squared_norm(vectors) + (
                self.bias_prior * share
            ) @ biases**2

        def loss(user: np.ndarray, item: np.ndarray, target: np.ndarray) -> np.ndarray:
            p, q, b, c = net.users(user), net.items(item), net.user_bias[user], net.item_bias[item]
            error = dot(p, q) + b + c - target
            total = error @ error + penalty(p, b, user_share[user]) + penalty(q, c, item_share[item])
            return total / max(len(target), 1)

        groups = [
            {"params": [net.users.weight, net.items.weight]},
            {"params": [net.user_bias, net.item_bias], "lr": self.bias_lr},
        ]
        optimizer = sg.optim.RowWiseAdagrad(groups, lr=self.lr)
        return Task(loss, optimizer, lambda rows, _: (users[rows], items[rows], targets[rows]), len(targets))

    def _scores(self, users: np.ndarray, items: np.ndarray) -> np.ndarray:
        net = self.network_
        return self._as_ratings(
            dot(net.users(users), net.items(items)) + net.user_bias[users] + net.item_bias[items]
        )

    def _best(self, users: np.ndarray, n: int) -> tuple[np.ndarray, np.ndarray]:
        net = self.network_
        queries = np.column_stack([net.users(users), np.ones(len(users), np.float32)])
        items = np.column_stack([net.items.weight.data, net.item_bias.data])[:-1]
        found, scores = top_k(queries, items, n, self._seen[users])
        return found, self._as_ratings(scores + net.user_bias[users][:, None])

    def _as_ratings(self, standardised: np.ndarray) -> np.ndarray:
        return np.clip(self._mean + self._deviation * standardised.astype(np.float64), *self._range)

    def _scorer(self, data: Dataset, validating: bool) -> Scorer:
        users, items = (self._rows(role, data[role], quiet=validating) for role in ("user", "item"))
        return lambda: {"rmse": rmse(data["rating"], self._predict(users, items))}

    def _state(self) -> dict[str, Any]:
        return {
            **super()._state(),
            "mean": self._mean,
            "deviation": self._deviation,
            "range": list(self._range),
        }

    def _restore(self, state: dict[str, Any]) -> None:
        super()._restore(state)
        self._mean, self._deviation = float(state["mean"]), float(state["deviation"])
        self._range = float(state["range"][0]), float(state["range"][1])
