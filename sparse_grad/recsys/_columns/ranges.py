"""Numbers to their table rows and ranks, for any number of fields in one call."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from .._numbers import find_places
from .fields import Amounts


class Ranges:
    """What some fields give for a number changes only at their edges and quantiles, so it is tabulated."""

    def __init__(self, fields: Sequence[Amounts]) -> None:
        knots = [np.append(np.union1d(field.edges, field.quantiles), np.inf) for field in fields]
        self._knots = np.concatenate([np.zeros(0), *knots])
        self._starts = np.cumsum([0, *map(len, knots)], dtype=np.int64)
        self._rows = np.empty(2 * len(self._knots), np.int64)
        self._ranks = np.empty(2 * len(self._knots), np.float32)
        for field, own, start in zip(fields, knots, 2 * self._starts, strict=False):
            examples = np.column_stack([np.nextafter(own, -np.inf), np.append(own[:-1], np.nan)]).ravel()
            self._rows[start : start + len(examples)] = field.rows(examples)
            self._ranks[start : start + len(examples)] = field.ranks(examples)

    def __call__(self, numbers: np.ndarray, first: int = 0) -> tuple[np.ndarray, np.ndarray]:
        """The rows and the ranks of `numbers`, which has a row for each field from the `first` on."""
        places = np.empty(numbers.shape, np.int64)
        find_places(np.ascontiguousarray(numbers, np.float64), self._knots, self._starts[first:], places)
        return self._rows.take(places), self._ranks.take(places)
