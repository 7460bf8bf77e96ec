"""How far the steps of online training go, so that large ones do as well as one row at a time.

Adagrad alone would swing: in a large step all fields make up for the same error at once.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import expit

_FIRST_STEP_ROWS = 24
_STEP_DIVISOR = 40
_ALIKE_FIELDS = 20  # that may tell the same; with fewer, frequent values would also be noisier
_INERTIA = 64  # rows that a running mean counts for, beside a step's
_MOST_BOOST = 4


def step_rows(learned: int) -> int:
    """A small share of the rows so far, which changes the model little."""
    return max(learned // _STEP_DIVISOR, _FIRST_STEP_ROWS)


@dataclass
class Pace:
    """What a model has learned from. `fitted_rows` are those among `rows` that `fit` had.

    `clicks` and `views` count rows by their relative weights. `variance` is that of the latest logits,
    and `curvature` the loss's at those.
    """

    rows: int = 0
    clicks: float = 0.0
    views: float = 0.0
    fitted_rows: int = 0
    weighted_rows: int = 0
    weight: float = 0.0
    variance: float = 0.0
    curvature: float = 0.0

    @property
    def log_odds(self) -> float:
        """Those of a click, which are 0 before the first row."""
        return math.log((self.clicks + 1) / (self.views - self.clicks + 1))

    @property
    def boost(self) -> float:
        """The weights' rates suit logits of deviation 1. Larger effects need a longer way."""
        return min(max(self.variance**0.5, 1), _MOST_BOOST)

    def count(self, labels: np.ndarray, logits: np.ndarray, weights: np.ndarray) -> None:
        """Note the rows of a step, with the logits that they had before it."""
        n_rows, chances = len(labels), expit(logits)
        self.rows += n_rows
        self.clicks += float((weights * labels).sum(dtype=np.float64))
        self.views += float(weights.sum(dtype=np.float64))
        self.variance += (n_rows * float(logits.var()) - (n_rows - 1) * self.variance) / (n_rows + _INERTIA)
        curvature = float((weights * (chances - chances**2)).sum())
        self.curvature += (curvature - n_rows * self.curvature) / (n_rows + _INERTIA)

    def relative(self, weights: np.ndarray) -> np.ndarray:
        """Count `weights`, and return them over the mean of all so far, so that their unit doesn't matter."""
        self.weighted_rows += len(weights)
        self.weight += float(weights.sum(dtype=np.float64))
        return weights * np.float32(self.weighted_rows / (self.weight or 1))

    def damped(self, sums: np.ndarray, lr: float, uses: np.ndarray | float, n_fields: int) -> np.ndarray:
        """Adagrad's `sums`, raised so that a weight with these `uses` takes its share of a Newton step.

        They get there over some steps, in which a new value can move faster.
        """
        least = np.square(lr * max(_ALIKE_FIELDS, n_fields / 3) * self.curvature * uses)
        return np.maximum(sums, np.minimum(least, sums + 2 * least / _STEP_DIVISOR))


def common_error(logits: np.ndarray, labels: np.ndarray, weights: np.ndarray, n_fields: int) -> np.ndarray:
    """The part of each row's gradient that moves all logits alike, beyond two fields' share of it."""
    chances = expit(logits)
    curvatures = weights * (chances - chances**2)
    # The added curvature leaves a step of few rows its whole gradient.
    shift = np.sum(weights * (chances - labels)) / (curvatures.sum() + _INERTIA / 16)
    return max(1 - 2 / n_fields, 0) * shift * curvatures
