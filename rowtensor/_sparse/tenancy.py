"""How a gradient of a keyed table knows whose rows it lists, though rows pass from one key to another.

The table's row count, as a gradient has it in its shape, also says when the rows were looked up. Wherever the
gradient meets a later one, or the table, it first loses the rows that have changed hands since.
"""

from __future__ import annotations

import math
from typing import Any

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


class RowsSoFar(int):
    """The row count of a keyed table at one moment. Whatever holds it keeps its `claim` alive."""

    tenancy: Tenancy
    changes: int
    claim: Claim | None

    def __new__(cls, count: int, tenancy: Tenancy, changes: int, claim: Claim | None) -> RowsSoFar:
        self = int.__new__(cls, count)
        self.tenancy, self.changes, self.claim = tenancy, changes, claim
        return self

    def lost(self, rows: np.ndarray) -> np.ndarray | None:
        """Which of `rows` belong to other keys by now, or None if none does."""
        if self.changes == self.tenancy.changes:
            return None
        is_lost = self.tenancy.changed_since(self.changes, rows)
        return is_lost if is_lost.any() else None

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)

    def __copy__(self) -> RowsSoFar:
        return self

    def __deepcopy__(self, memo: Any) -> RowsSoFar:
        return self


def latest(counts: list[int]) -> int:
    """The row count of a sum of gradients: at the last of their moments, with the first of their claims."""
    dated = [count for count in counts if type(count) is RowsSoFar]
    if not dated:
        return counts[0]
    last = max(dated, key=lambda count: (count.changes, count))
    claims = [count.claim for count in dated if count.claim is not None]
    claim = min(claims, key=lambda claim: claim.time, default=None)
    return RowsSoFar(max(counts), last.tenancy, last.changes, claim)
