"""Teaching a click model what to say of categories that it has not seen."""

from __future__ import annotations

import numpy as np

_PATTERNS = 4093
_SHARE_OF_ROWS = 0.06
_ENOUGH_RARE = 0.02


class CategoryDropout:
    """Passes off some values of each batch as rare ones, in the fields that have few of those.

    A new category takes its field's row for rare values. If training never used that row, the prediction
    would be arbitrary. This way it learns the click rate of rows whose value is not known.
    """

    def __init__(self, rare_rows: np.ndarray, counts: np.ndarray, n_rows: int, seed: int) -> None:
        rng = np.random.default_rng(seed)
        # Most of the chosen rows lose a field or two, and a few lose all.
        rates = (rng.random(_PATTERNS) < _SHARE_OF_ROWS) * rng.random(_PATTERNS) ** 2
        lacks_rare = (rare_rows >= 0) & (counts[rare_rows] < _ENOUGH_RARE * n_rows)
        self._patterns = (rng.random((_PATTERNS, len(rare_rows))) < rates[:, None]) & lacks_rare
        self._rare_rows, self._step = rare_rows, 0
        self.counts = np.zeros(len(counts))
        """How often an epoch is expected to use each table row in this way."""
        self.counts[rare_rows[lacks_rare]] = n_rows * self._patterns.mean(axis=0)[lacks_rare]

    def __call__(self, ids: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """The `ids` of these `rows` for the next step. Distributed ranks agree, since nothing is drawn."""
        self._step += 1
        return np.where(self._patterns[(rows + self._step) % _PATTERNS], self._rare_rows, ids)
