"""How good the predictions for a stream of rows were, in memory that doesn't grow with it."""

from __future__ import annotations

import numpy as np
import pandas as pd
from scipy.special import entr, expit

from .scores import Assessment, Scorer, assessed

_PER_UNIT = 256  # cells of the histogram in one unit of the logit
_WIDEST = 16  # logits beyond share the outer cells
_CURVE_GROWTH = 1.1


class RunningScores:
    """The predictions that a model made for rows just before it learned them, so on rows it had not seen.

    `rows` counts those rows, and `skipped_rows` those that `skip_bad_rows` dropped for a bad value.
    """

    def __init__(self) -> None:
        self.rows = self.skipped_rows = 0
        self._loss = self._predicted = self._clicks = 0.0
        self._counts = np.zeros((2 * _WIDEST * _PER_UNIT, 2), np.int64)  # by logit and label
        self._marks = [(0, 0.0, 0.0)]

    def add(self, labels: np.ndarray, logits: np.ndarray) -> None:
        """Count some rows, given their labels of 0 and 1 and the logits that were predicted."""
        cells = np.clip((logits + _WIDEST) * _PER_UNIT, 0, len(self._counts) - 1).astype(np.intp)
        np.add.at(self._counts.ravel(), 2 * cells + (labels == 1), 1)
        if self.rows > _CURVE_GROWTH * self._marks[-1][0]:
            self._marks.append((self.rows, self._loss, self._clicks))
        self.rows += len(labels)
        self._clicks += float(labels.sum(dtype=np.float64))
        self._predicted += float(expit(logits).sum(dtype=np.float64))
        losses = np.log1p(np.exp(-np.abs(logits))) + np.maximum(logits, 0) - labels * logits
        self._loss += float(losses.sum(dtype=np.float64))

    @property
    def log_loss(self) -> float:
        """The mean over all rows so far."""
        return self._loss / self.rows if self.rows else np.nan

    @property
    def click_rate(self) -> float:
        """The share of the rows that were clicks."""
        return self._clicks / self.rows if self.rows else np.nan

    @property
    def mean_prediction(self) -> float:
        """The share that the model expected."""
        return self._predicted / self.rows if self.rows else np.nan

    def assessment(self) -> Assessment:
        """`auc` and `logloss`, as `Model.assess` gives them. The baseline knows these rows' click rate."""
        misses, clicks = self._counts.T.astype(np.float64)
        metrics, baseline = {"logloss": self.log_loss}, {"logloss": float(_entropy(self.click_rate))}
        if pairs := misses.sum() * clicks.sum():
            metrics["auc"], baseline["auc"] = float(clicks @ (misses.cumsum() - misses / 2) / pairs), 0.5
        scorer = Scorer(lambda: metrics, lambda: baseline) if self.rows else None
        return assessed(scorer, ("auc", "logloss"), "the click rate")

    def curve(self) -> pd.DataFrame:
        """After ever more `rows`: the `logloss` so far, that of the `recent` rows, and the `baseline`."""
        rows, loss, clicks = np.array(
            [*self._marks, (self.rows, self._loss, self._clicks)][: self.rows + 1]
        ).T
        columns = {"rows": rows[1:].astype(np.int64), "logloss": loss[1:] / rows[1:]}
        return pd.DataFrame(
            columns | {"recent": np.diff(loss) / np.diff(rows), "baseline": _entropy(clicks[1:] / rows[1:])}
        )

    def calibration(self, groups: int = 10) -> pd.DataFrame:
        """For `groups` of about equal size, by prediction: the `rows`, `mean_prediction` and `click_rate`."""
        if groups < 1:
            raise ValueError(f"groups must be at least 1, got {groups!r}")
        counts = self._counts.sum(axis=1)
        centres = expit((np.arange(len(counts)) + 0.5) / _PER_UNIT - _WIDEST)
        group = (counts.cumsum() - counts) * groups // max(self.rows, 1)
        sums = np.array([np.bincount(group, each) for each in (counts, counts * centres, self._counts[:, 1])])
        rows, predicted, clicks = sums[:, sums[0] > 0]
        return pd.DataFrame(
            {"rows": rows.astype(np.int64), "mean_prediction": predicted / rows, "click_rate": clicks / rows}
        )


def _entropy(rate: float | np.ndarray) -> np.ndarray:
    return entr(rate) + entr(1 - rate)
