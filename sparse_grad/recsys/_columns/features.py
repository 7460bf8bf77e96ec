"""The values of features to the inputs of a network."""

from __future__ import annotations

import zlib
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import scipy.sparse

from .cells import Column
from .lists import Lists, split_lists
from .vocabulary import Ids, Vocabulary

_QUANTILES = 64


class Inputs(NamedTuple):
    """`ids` is (rows, fields), rows of one table; `ranks` is (rows, numeric fields), from -1 to 1.

    `bags` has a matrix for each field of lists, with each row's weights for the rows of that table.
    """

    ids: np.ndarray
    ranks: np.ndarray
    bags: tuple[scipy.sparse.csr_array, ...] = ()

    def part(self, rows: slice | np.ndarray) -> Inputs:
        """The inputs of some rows."""
        return Inputs(self.ids[rows], self.ranks[rows], tuple(each[rows] for each in self.bags))


class _Categories:
    """One table row per frequent value, one for all others and one for a missing value.

    `rare_share` is the share of new rows that can be expected to hold one of those others.
    """

    rare_share = 1.0  # for models that were stored without it

    def __init__(self, vocabulary: Vocabulary, rare_share: float) -> None:
        self.vocabulary, self.size, self.rare_share = vocabulary, len(vocabulary) + 2, rare_share

    @classmethod
    def of(cls, ids: Ids, min_count: int) -> _Categories:
        # Without itself, each of these rows would have had a value that is too rare.
        counts = np.bincount(ids.codes + 1)[1:]
        return cls(Vocabulary.of(ids, min_count), float(counts[counts <= min_count].sum() / len(ids)))

    def rows(self, values: Ids | np.ndarray) -> np.ndarray:
        return self.vocabulary.rows(_as_ids(values))


class _Values:
    """For lists: one table row per frequent value, one for all others and one for an empty list."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary, self.size = vocabulary, len(vocabulary) + 2

    @classmethod
    def of(cls, lists: Lists, min_count: int) -> _Values:
        values, owners = split_lists(lists)
        uses = np.bincount(lists.codes + 1, minlength=len(lists.text) + 1)[1:][owners]
        return cls(
            Vocabulary.of(values[np.repeat(np.arange(len(values)), np.minimum(uses, min_count))], min_count)
        )

    def bags(self, lists: Lists, offset: int, n_columns: int) -> scipy.sparse.csr_array:
        """Each row's weights, which add up to 1, for the table rows from `offset` on."""
        values, owners = split_lists(lists)
        lengths = np.bincount(owners, minlength=len(lists.text) + 1)  # the last is that of the code -1
        empty = np.flatnonzero(lengths == 0)
        rows = np.append(self.vocabulary.rows(values), np.full(len(empty), self.size - 1)) + offset
        owners = np.append(owners, empty)
        weights = 1 / np.maximum(lengths, 1).astype(np.float32)[owners]
        return scipy.sparse.csr_array((weights, (owners, rows)), shape=(len(lengths), n_columns))[lists.codes]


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

    _lists: Sequence[tuple[str, _Values]] = ()  # for models that were stored without them

    def __init__(
        self, fields: list[tuple[str, _Categories | _Amounts]], lists: list[tuple[str, _Values]]
    ) -> None:
        self._fields, self._lists = fields, lists
        self._offsets = np.cumsum([0] + [field.size for _, field in [*fields, *lists]])
        self.n_rows, self.n_fields = int(self._offsets[-1]), len(fields) + len(lists)
        self.n_amounts = sum(isinstance(field, _Amounts) for _, field in fields)
        uses = Counter(name for name, _ in fields)
        self.numeric_categories = sorted(name for name, count in uses.items() if count > 1)

    @classmethod
    def of(
        cls,
        columns: Mapping[str, Any],
        labels: np.ndarray,
        certain: Collection[str],
        bins: int,
        min_count: int,
    ) -> Encoder:
        """Learn the fields. Numeric columns not `certain` to be amounts may also become categories."""
        fields: list[tuple[int, str, _Categories | _Amounts]] = []
        lists = [
            (name, _Values.of(values, min_count))
            for name, values in columns.items()
            if isinstance(values, Lists)
        ]
        for name, values in columns.items():
            if isinstance(values, Lists):
                continue
            kinds: list[_Categories | _Amounts] = []
            if not isinstance(values, Ids):
                kinds.append(_Amounts.of(values, bins))
            if isinstance(values, Ids) or (
                name not in certain and _are_codes(values, kinds[0].rows(values), labels)
            ):
                kinds.append(_Categories.of(_as_ids(values), min_count))
            fields += [(zlib.crc32(field.rows(values).astype("<i4").data), name, field) for field in kinds]
        # Ordered by content, so that neither the order nor the names of the columns affect the model.
        return cls(
            [(name, field) for _, name, field in sorted(fields, key=lambda entry: entry[0])],
            sorted(lists, key=lambda entry: entry[1].size),
        )

    def __call__(self, columns: Mapping[str, Any]) -> Inputs:
        n_rows = len(columns[(self._fields or self._lists)[0][0]])
        ids = np.empty((n_rows, len(self._fields)), np.int32 if self.n_rows < 2**31 else np.int64)
        ranks = np.empty((n_rows, self.n_amounts), np.float32)
        unfilled = iter(ranks.T)
        for position, (name, field) in enumerate(self._fields):
            values = columns[name]
            if isinstance(field, _Amounts):
                values = field.snapped(values)
                next(unfilled)[:] = field.ranks(values)
            ids[:, position] = field.rows(values) + self._offsets[position]
        places = zip(self._lists, self._offsets[len(self._fields) :], strict=False)
        return Inputs(
            ids, ranks, tuple(field.bags(columns[name], at, self.n_rows) for (name, field), at in places)
        )

    def as_bags(self, columns: Mapping[str, Any]) -> scipy.sparse.csr_array:
        """All fields as one matrix of weights for the table's rows. Each field has an equal share of 1."""
        ids, _, bags = self(columns)
        parts = np.ones(ids.size, np.float32), ids.ravel(), np.arange(len(ids) + 1) * ids.shape[1]
        return (
            sum(bags, scipy.sparse.csr_array(parts, shape=(len(ids), self.n_rows))) / self.n_fields
        ).astype(np.float32)

    def rare_rows(self) -> np.ndarray:
        """For each field with single values, the table row of its rare and new ones; -1 for numbers."""
        ends = zip(self._fields, self._offsets[1:], strict=False)
        return np.array([end - 2 if isinstance(field, _Categories) else -1 for (_, field), end in ends], int)

    def strange_columns(self, inputs: Inputs) -> dict[str, int]:
        """The columns that hold far more new or rare categories than in training, and in how many rows."""
        found, n_rows = {}, len(inputs.ids)
        for (name, field), ids, end in zip(self._fields, inputs.ids.T, self._offsets[1:], strict=False):
            if isinstance(field, _Categories) and len(field.vocabulary):
                count, expected = np.count_nonzero(ids == end - 2), field.rare_share * n_rows
                if ids.min() == end - 2 or count > expected + 3 * expected**0.5 + 0.05 * n_rows + 3:
                    found[name] = int(count)
        return found

    def state(self) -> list[dict[str, Any]]:
        """The fields, for a checkpoint."""
        return [
            {"column": name, "categories": field.vocabulary.state(), "rare_share": field.rare_share}
            if isinstance(field, _Categories)
            else {"column": name, "edges": field.edges, "quantiles": field.quantiles}
            for name, field in self._fields
        ] + [{"column": name, "values": field.vocabulary.state()} for name, field in self._lists]

    @classmethod
    def from_state(cls, state: list[dict[str, Any]]) -> Encoder:
        """The reverse of `state`."""
        return cls(
            [
                (
                    entry["column"],
                    _Categories(Vocabulary.from_state(entry["categories"]), entry.get("rare_share", 1.0)),
                )
                if "categories" in entry
                else (entry["column"], _Amounts(entry["edges"], entry["quantiles"]))
                for entry in state
                if "values" not in entry
            ],
            [
                (entry["column"], _Values(Vocabulary.from_state(entry["values"])))
                for entry in state
                if "values" in entry
            ],
        )
