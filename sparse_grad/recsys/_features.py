"""Columns of a click log to the inputs of a network."""

from __future__ import annotations

import zlib
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from ._cells import Column, matches
from ._names import names_id
from ._vocabulary import Ids, Vocabulary

_QUANTILES = 64


def holds_amounts(column: Column) -> bool:
    """Whether a column is meant to hold numbers, even if a few of its cells are something else."""
    present = ~column.is_missing
    if names_id(column.name) or not present.any():
        return False
    is_number = column.looks_numeric
    if column.values.dtype.kind not in "biuf":
        text = column.text.filter(pa.array(present))
        is_hash = not is_number[present].all() and matches(text, "[0-9a-fA-F]{6,}").all()
        if is_hash or matches(text, r"0\d+").any():
            return False
    numbers = column.parsed[np.isfinite(column.parsed)]
    if column.values.dtype.kind != "f" and (np.abs(numbers) >= 2**53).any():
        return False
    return bool(column.counts[is_number].sum() >= 0.9 * column.counts[present].sum())


class Inputs(NamedTuple):
    """`ids` is (rows, fields), rows of one table; `ranks` is (rows, numeric fields), from -1 to 1."""

    ids: np.ndarray
    ranks: np.ndarray


class _Categories:
    """One table row per frequent value, one for all others and one for a missing value."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary, self.size = vocabulary, len(vocabulary) + 2

    def rows(self, values: Ids | np.ndarray) -> np.ndarray:
        return self.vocabulary.rows(_as_ids(values))


class _Amounts:
    """One table row per range of equal frequency, and one for a missing value.

    Only the order of the numbers matters, so neither their unit nor a long tail needs care.
    """

    def __init__(self, edges: np.ndarray, quantiles: np.ndarray) -> None:
        self.edges, self.quantiles, self.size = edges, quantiles, len(edges) + 2

    @classmethod
    def of(cls, values: np.ndarray, bins: int) -> _Amounts:
        present = np.sort(values[~np.isnan(values)]) if not np.isnan(values).all() else np.zeros(1)
        edges = present[(len(present) - 1) * np.arange(1, bins) // bins]
        # A value that fills a range has it alone, or a rare flag would share a row with its opposite.
        below = present[np.maximum(np.searchsorted(present, edges[edges == present[-1]]) - 1, 0)]
        return cls(
            np.union1d(edges, below), present[(len(present) - 1) * np.arange(_QUANTILES + 1) // _QUANTILES]
        )

    def snapped(self, values: np.ndarray) -> np.ndarray:
        """Undo a trip through float32, in training or since, which would put an edge on its wrong side."""
        knots = np.union1d(self.edges, self.quantiles)
        knots = knots[np.abs(knots) < 2**24]  # beyond that, float32 merges whole numbers
        if not len(knots):
            return values
        with np.errstate(over="ignore"):
            rounded = values.astype(np.float32)
        near = knots[np.searchsorted(knots.astype(np.float32), rounded).clip(max=len(knots) - 1)]
        moved = np.flatnonzero(((near == rounded) | (near.astype(np.float32) == values)) & (near != values))
        moved = moved[~np.isin(values[moved], knots)]
        values = values.copy()
        values[moved] = near[moved]
        return values

    def rows(self, values: np.ndarray) -> np.ndarray:
        return np.where(np.isnan(values), self.size - 1, np.searchsorted(self.edges, values))

    def ranks(self, values: np.ndarray) -> np.ndarray:
        twice = np.searchsorted(self.quantiles, values, "left") + np.searchsorted(
            self.quantiles, values, "right"
        )
        return np.where(np.isnan(values), 0, twice / len(self.quantiles) - 1)


def _as_ids(values: Ids | np.ndarray) -> Ids:
    return values if isinstance(values, Ids) else Column(pd.Series(values)).categories()


def _are_codes(values: np.ndarray, ranges: np.ndarray, labels: np.ndarray) -> bool:
    """Whether whole numbers are categories: if so, equal values agree more than their range explains."""
    if (values % 1 > 0).any():
        return False
    codes = pd.factorize(values, use_na_sentinel=False)[0]
    in_range = np.bincount(ranges)[ranges]
    residuals = labels - np.bincount(ranges, labels)[ranges] / in_range
    residuals[np.bincount(codes)[codes] == in_range] = 0
    # The sum of products over pairs of rows with one value, in standard deviations of what chance gives.
    sums, squares, fourths = (np.bincount(codes, residuals**power) for power in (1, 2, 4))
    return bool((sums**2 - squares).sum() > 3 * np.sqrt(max(2 * (squares**2 - fourths).sum(), 1e-9)))


class Encoder:
    """The fields of a click model, each with its own rows of one table."""

    def __init__(self, fields: list[tuple[str, _Categories | _Amounts]]) -> None:
        self._fields = fields
        self._offsets = np.cumsum([0] + [field.size for _, field in fields])
        self.n_rows, self.n_fields = int(self._offsets[-1]), len(fields)
        self.n_amounts = sum(isinstance(field, _Amounts) for _, field in fields)
        uses = Counter(name for name, _ in fields)
        self.numeric_categories = sorted(name for name, count in uses.items() if count > 1)

    @classmethod
    def of(
        cls,
        columns: Mapping[str, Any],
        labels: np.ndarray,
        certain: set[str],
        bins: int,
        min_count: int,
    ) -> Encoder:
        """Learn the fields. Numeric columns not `certain` to be amounts may also become categories."""
        fields: list[tuple[int, str, _Categories | _Amounts]] = []
        for name, values in columns.items():
            kinds: list[_Categories | _Amounts] = []
            if not isinstance(values, Ids):
                kinds.append(_Amounts.of(values, bins))
            if isinstance(values, Ids) or (
                name not in certain and _are_codes(values, kinds[0].rows(values), labels)
            ):
                kinds.append(_Categories(Vocabulary.of(_as_ids(values), min_count)))
            fields += [(zlib.crc32(field.rows(values).astype("<i4").data), name, field) for field in kinds]
        # Ordered by content, so that neither the order nor the names of the columns affect the model.
        return cls([(name, field) for _, name, field in sorted(fields, key=lambda entry: entry[0])])

    def __call__(self, columns: Mapping[str, Any]) -> Inputs:
        n_rows = len(columns[self._fields[0][0]])
        ids = np.empty((n_rows, self.n_fields), np.int32 if self.n_rows < 2**31 else np.int64)
        ranks = np.empty((n_rows, self.n_amounts), np.float32)
        unfilled = iter(ranks.T)
        for position, (name, field) in enumerate(self._fields):
            values = columns[name]
            if isinstance(field, _Amounts):
                values = field.snapped(values)
                next(unfilled)[:] = field.ranks(values)
            ids[:, position] = field.rows(values) + self._offsets[position]
        return Inputs(ids, ranks)

    def strange_columns(self, inputs: Inputs) -> list[str]:
        """The columns of categories that hold values, but none that has a row of its own."""
        return [
            name
            for (name, field), ids, end in zip(self._fields, inputs.ids.T, self._offsets[1:], strict=True)
            if isinstance(field, _Categories) and len(field.vocabulary) and ids.min(initial=end) == end - 2
        ]

    def state(self) -> list[dict[str, Any]]:
        """The fields, for a checkpoint."""
        return [
            {"column": name, "categories": field.vocabulary.state()}
            if isinstance(field, _Categories)
            else {"column": name, "edges": field.edges, "quantiles": field.quantiles}
            for name, field in self._fields
        ]

    @classmethod
    def from_state(cls, state: list[dict[str, Any]]) -> Encoder:
        """The reverse of `state`."""
        return cls(
            [
                (entry["column"], _Categories(Vocabulary.from_state(entry["categories"])))
                if "categories" in entry
                else (entry["column"], _Amounts(entry["edges"], entry["quantiles"]))
                for entry in state
            ]
        )
