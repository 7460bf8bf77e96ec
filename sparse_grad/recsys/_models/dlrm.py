"""The deep learning recommendation model, for clicks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np

import sparse_grad as sg

from .._columns.features import Encoder
from .click_network import ClickNetwork
from .online import OnlineModel
from .tuning import UsualFloat


class DeepNetwork(ClickNetwork):
    """One MLP makes a vector of the numbers; another reads it and the dot products of all vectors."""

    init = 0.1  # from smaller vectors the products vanish in the MLP

    def __init__(self, encoder: Encoder, dim: int, hidden: Sequence[int], rng: np.random.Generator) -> None:
        super().__init__(encoder, dim, rng)
        n_vectors = encoder.n_fields + 1
        self.pairs = np.flatnonzero(np.tri(n_vectors, k=-1))
        self.bottom = sg.nn.MLP([encoder.n_amounts + 1, *hidden, dim], seed=rng)
        self.top = sg.nn.MLP([dim + len(self.pairs), *hidden, 1], seed=rng)

    def interactions(self, vectors: np.ndarray, ranks: np.ndarray) -> np.ndarray:
        """The column of ones gives the bottom MLP an input when no column is numeric."""
        dense = self.bottom(np.column_stack([ranks, np.ones(len(ranks), np.float32)]))
        vectors = np.concatenate([dense[:, None, :], vectors], axis=1)
        products = (vectors @ vectors.swapaxes(1, 2)).reshape(len(ranks), vectors.shape[1] ** 2)
        return self.top(np.concatenate([dense, np.take(products, self.pairs, axis=1)], axis=1))[:, 0]


@dataclass(kw_only=True, eq=False)
class DLRM(OnlineModel):
    """Predicts the probability of a click with MLPs over the numbers and the fields' pairwise dot products.

    It takes the data and the settings of `FactorizationMachine`, and keeps that model's linear part, without
    which the MLPs need far more rows. `hidden` gives the hidden widths of both MLPs, and `mlp_lr` their rate.
    """

    lr: float = UsualFloat(0.3)
    prior: float = UsualFloat(1.0)
    hidden: Sequence[int] = (32,)
    mlp_lr: float = 0.01

    _kind = "dlrm"

    def _new_network(self, rng: np.random.Generator) -> DeepNetwork:
        return DeepNetwork(self._encoder, self._chosen("dim"), self.hidden, rng)

    def _more_groups(self) -> list[dict[str, Any]]:
        return [
            {"params": self.network_.bottom.parameters() + self.network_.top.parameters(), "lr": self.mlp_lr}
        ]

    def _check_settings(self) -> None:
        if np.ndim(self.hidden) != 1 or not all(isinstance(n, Integral) and n > 0 for n in self.hidden):
            raise ValueError(f"hidden must be a sequence of positive widths, got {self.hidden!r}")
        super()._check_settings()
