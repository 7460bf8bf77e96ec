"""The factorisation machine, for clicks."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from .clicks import ClickModel, ClickNetwork
from .vectors import squared_norm


class PairwiseNetwork(ClickNetwork):
    """Adds up the dot products of all pairs of fields."""

    def interactions(self, vectors: np.ndarray, ranks: np.ndarray) -> np.ndarray:
        """The square of a sum holds each pair twice, and each vector's own square."""
        total = np.einsum("bfd->bd", vectors)
        return (squared_norm(total) - squared_norm(vectors).sum(axis=1)) / 2


@dataclass(kw_only=True, eq=False)
class FactorizationMachine(ClickModel):
    """Predicts the probability of a click from a weight per value and the dot products of their vectors.

    `fit` takes a data frame with a label of 0 or 1, which `label` names if its name is unusual. The other
    columns are features, apart from row numbers, timestamps and those in `ignore`; `categorical` and
    `numeric` settle their kind, and `features_` tells it after `fit`. `evaluate` gives `auc` and `logloss`.

    Numbers are cut into `bins` ranges of equal frequency, and the two outer ones further where the click
    rate changes within them. Categories with fewer than `min_count` rows share one vector. A vector's squared
    norm is penalised with `prior` times the number of fields, and a squared weight with `linear_prior`. Their
    rates, `lr` and `linear_lr`, are divided by the root of the number of fields.

    Trials on the validation rows lower `prior`, widen `dim` and raise `lr` while that gains. Any of the three
    that is given stays as it is. `Model` describes the other settings.
    """

    _kind = "fm"

    def _new_network(self, rng: np.random.Generator) -> PairwiseNetwork:
        return PairwiseNetwork(self._encoder, self._chosen("dim"), rng)
