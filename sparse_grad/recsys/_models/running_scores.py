"""How good the predictions for a stream of rows were, in memory that doesn't grow with it."""

from __future__ import annotations

import numpy as np
import pandas as pd
from scipy.special import entr, expit

from .scores import Assessment, Scorer, assessed

_PER_UNIT = 256  # cells of the histogram in one unit of the logit
_WIDEST = 16  # logits beyond share the outer cells
_CURVE_GROWTH = 1.1
_SORTED = 30  # times fewer changes of the label than by chance


class RunningScores:
    """The predictions that a model made for rows just before it learned them, so on rows it had not seen.

    `rows` counts those rows, and `skipped_rows` those that `skip_bad_rows` dropped for a bad value.
    If the model has a `weight` column, all else counts each row by its weight.
    """

    def __init__(self) -> None:
        self.rows = self.skipped_rows = 0
        self._weight = self._loss = self._predicted = self._clicks = 0.0
        self._counts = np.zeros((2 * _WIDEST * _PER_UNIT, 2))  # by logit and label
        self._marks = [(0, 0.0, 0.0, 0.0)]
        self._ones = self._label_changes = self._last_label = 0

    def add(self, labels: np.ndarray, logits: np.ndarray, weights: np.ndarray | None = None) -> None:
        """Count some rows, given their labels of 0 and 1 and the logits that were predicted."""
        weights = np.ones(len(labels)) if weights is None else weights.astype(np.float64)
        cells = np.clip((logits + _WIDEST) * _PER_UNIT, 0, len(self._counts) - 1).astype(np.intp)
        np.add.at(self._counts.ravel(), 2 * cells + (labels == 1), weights)
        if self.rows > _CURVE_GROWTH * self._marks[-1][0] and self._weight > self._marks[-1][1]:
            self._marks.append((self.rows, self._weight, self._loss, self._clicks))
        losses = np.log1p(np.exp(-np.abs(logits))) + np.maximum(logits, 0) - labels * logits
        self.rows += len(labels)
        self._weight += float(weights.sum())
        self._clicks += float((weights * labels).sum())
        self._predicted += float((weights * expit(logits)).sum())
        self._loss += float((weights * losses).sum())
        self._ones += int(np.count_nonzero(labels))
        self._label_changes += int(np.count_nonzero(np.diff(labels, prepend=self._last_label)))
        self._last_label = labels[-1]

    @property
    def log_loss(self) -> float:
        """The mean over all rows so far."""
        return self._mean(self._loss)

    @property
    def click_rate(self) -> float:
        """The share of the rows that were clicks."""
        return self._mean(self._clicks)

    @property
    def mean_prediction(self) -> float:
        """The share that the model expected."""
        return self._mean(self._predicted)

    @property
    def is_sorted_by_label(self) -> bool:
        """Whether the label changed from row to row far less often than in any natural order."""
        by_chance = 2 * self._ones * (self.rows - self._ones) / max(self.rows, 1)
        return by_chance > _SORTED * (self._label_changes + 1)

    def _mean(self, total: float) -> float:
        return total / self._weight if self._weight else np.nan

    def assessment(self) -> Assessment:
        """`auc` and `logloss`, as `Model.assess` gives them. The baseline knows these rows' click rate."""
        misses, clicks = self._counts.T
        metrics, baseline = {"logloss": self.log_loss}, {"logloss": float(_entropy(self.click_rate))}
        if pairs := misses.sum() * clicks.sum():
            metrics["auc"], baseline["auc"] = float(clicks @ (misses.cumsum() - misses / 2) / pairs), 0.5
        scorer = Scorer(lambda: metrics, lambda: baseline) if self._weight else None
        return assessed(scorer, ("auc", "logloss"), "the click rate")

    def curve(self) -> pd.DataFrame:
        """After ever more `rows`: the `logloss` so far, that of the `recent` rows, and the `baseline`."""
        last = [(self.rows, self._weight, self._loss, self._clicks)] * (self._weight > self._marks[-1][1])
        rows, weight, loss, clicks = np.array([*self._marks, *last]).T
        columns = {"rows": rows[1:].astype(np.int64), "logloss": loss[1:] / weight[1:]}
        return pd.DataFrame(
            columns
            | {"recent": np.diff(loss) / np.diff(weight), "baseline": _entropy(clicks[1:] / weight[1:])}
        )

    def calibration(self, groups: int = 10) -> pd.DataFrame:
        """For `groups` of about equal size, by prediction: the `rows`, `mean_prediction` and `click_rate`."""
        if groups < 1:
            raise ValueError(f"groups must be at least 1, got {groups!r}")
        counts = self._counts.sum(axis=1)
        centres = expit((np.arange(len(counts)) + 0.5) / _PER_UNIT - _WIDEST)
        group = (counts.cumsum() - counts) * groups / (self._weight or 1)
        sums = np.array(
            [np.bincount(group.astype(int), each) for each in (counts, counts * centres, self._counts[:, 1])]
        )
        rows, predicted, clicks = sums[:, sums[0] > 0]
        return pd.DataFrame({"rows": rows, "mean_prediction": predicted / rows, "click_rate": clicks / rows})


def _entropy(rate: float | np.ndarray) -> np.ndarray:
    return entr(rate) + entr(1 - rate)
