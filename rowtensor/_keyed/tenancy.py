"""When the rows of a keyed table passed to other keys, and which rows must not do so yet."""

from __future__ import annotations

import math

import numpy as np

from .._base.spare_rows import SpareRows


class Tenancy:
    """When each row of a table last passed to another key."""

    def __init__(self) -> None:
        self.changes = 0
        self._changed_at, self._spare = np.empty(0, np.int64), SpareRows()  # empty until a row changes hands

    def reserve(self, n_rows: int) -> None:
        """Allocate for `note_change` of rows below `n_rows`."""
        if n_rows > len(self._changed_at):
            self._changed_at = self._spare.resized(self._changed_at, n_rows)

    def note_change(self, rows: np.ndarray) -> None:
        self.changes += 1
        self._changed_at[rows] = self.changes

    def changed_since(self, changes: int, rows: np.ndarray) -> np.ndarray:
        times = self._changed_at
        return (rows < len(times)) & (times.take(rows, mode="clip") > changes)


class Claim:
    """While it lives and is open, the rows used from `time` on keep their keys: a gradient is on its way."""

    def __init__(self, time: float) -> None:
        self.time = time

    def close(self) -> None:
        self.time = math.inf
