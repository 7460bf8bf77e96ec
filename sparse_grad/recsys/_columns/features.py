"""The values of features to the inputs of a network."""

from __future__ import annotations

import zlib
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import scipy.sparse
from scipy.special import xlogy

from .._notices import shown
from .cells import Column
from .lists import Lists, split_lists
from .vocabulary import Ids, Vocabulary

_QUANTILES = 64
_LEAST_TAIL = 30  # rows
_LEAST_EVIDENCE = 8  # a log of a likelihood ratio: four standard deviations
_MOST_DEVIATIONS = 6
_BLOCK_ROWS = 4096


class Inputs(NamedTuple):
    """`ids` is (rows, fields), rows of one table; `ranks` is (rows, numeric fields), from -1 to 1.

    `bags` has a matrix for each field of lists, with each row's weights for the rows of that table. `dense`
    has an array for each field of vectors, with the weights for its `Encoder.vector_rows`.
    """

    ids: np.ndarray
    ranks: np.ndarray
    bags: tuple[scipy.sparse.csr_array, ...] = ()
    dense: tuple[np.ndarray, ...] = ()

    def part(self, rows: slice | np.ndarray) -> Inputs:
        """The inputs of some rows."""
        bags, dense = (tuple(each[rows] for each in field) for field in (self.bags, self.dense))
        return Inputs(self.ids[rows], self.ranks[rows], bags, dense)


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


class _Vectors:
    """One table row per element, which the element weighs once it is standardized."""

    def __init__(self, means: np.ndarray, scales: np.ndarray) -> None:
        self.means, self.scales, self.size = means, scales, len(means)

    @classmethod
    def of(cls, vectors: np.ndarray) -> _Vectors:
        is_present = _are_present(vectors)[:, None]
        if not is_present.any():
            return cls(*np.zeros((2, vectors.shape[1])))
        means = vectors.mean(axis=0, dtype=np.float64, where=is_present)
        deviations = vectors.std(axis=0, dtype=np.float64, where=is_present)
        return cls(means, 1 / np.where(deviations > 1e-6 * np.abs(means), deviations, np.inf))

    def weights(self, vectors: np.ndarray, name: str) -> np.ndarray:
        """Rows of a length near 1, so that a field weighs the same at any width. Missing ones are zeros."""
        if vectors.shape[1] not in (0, self.size):
            raise ValueError(
                f"column {shown(name)} holds vectors of {vectors.shape[1]:,} numbers, but the model was "
                f"trained on vectors of {self.size:,}"
            )
        weights, rows = np.zeros((len(vectors), self.size), np.float32), np.flatnonzero(_are_present(vectors))
        for start in range(0, len(rows), _BLOCK_ROWS):
            block = rows[start : start + _BLOCK_ROWS]
            scores = np.clip((vectors[block] - self.means) * self.scales, -_MOST_DEVIATIONS, _MOST_DEVIATIONS)
            weights[block] = scores / self.size**0.5
        return weights


class _Presence:
    """For a field of vectors: one table row for those that are there, and one for a missing one."""

    size = 2

    def rows(self, vectors: np.ndarray) -> np.ndarray:
        return (~_are_present(vectors)).astype(np.int64)


def _are_present(vectors: np.ndarray) -> np.ndarray:
    return ~np.isnan(vectors[:, :1]).all(axis=1)


class _Amounts:
    """One table row per range of equal frequency, more in a tail that matters, and one for a missing value.

    Only the order of the numbers matters, so neither their unit nor a long tail needs care.
    """

    def __init__(self, edges: np.ndarray, quantiles: np.ndarray) -> None:
        self.edges, self.quantiles, self.size = edges, quantiles, len(edges) + 2

    @classmethod
    def of(cls, values: np.ndarray, labels: np.ndarray, bins: int) -> _Amounts:
        present = np.sort(values[~np.isnan(values)]) if not np.isnan(values).all() else np.zeros(1)
        edges = present[(len(present) - 1) * np.arange(1, bins) // bins]
        # A value that fills a range has it alone, or a rare flag would share a row with its opposite.
        below = present[np.maximum(np.searchsorted(present, edges[edges == present[-1]]) - 1, 0)]
        if len(edges := np.union1d(edges, below)):
            low, high = values <= edges[0], values > edges[-1]
            tails = _tail_edges(values[low], labels[low], -1) + _tail_edges(values[high], labels[high], 1)
            edges = np.union1d(edges, tails)
        return cls(edges, present[(len(present) - 1) * np.arange(_QUANTILES + 1) // _QUANTILES])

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


def _tail_edges(values: np.ndarray, labels: np.ndarray, outwards: int) -> list[float]:
    """Edges at a half, a quarter and so on of an outer range, wherever the click rate beyond is another."""
    ordered, edges = np.sort(values)[::-outwards], []
    count = len(values)
    while (count := count // 2) >= _LEAST_TAIL:
        is_beyond = (values > ordered[count]) == (outwards > 0)
        gain = (
            _log_likelihood(labels[is_beyond]) + _log_likelihood(labels[~is_beyond]) - _log_likelihood(labels)
        )
        if gain > _LEAST_EVIDENCE:
            edges.append(ordered[count])
            values, labels = values[is_beyond], labels[is_beyond]
    return edges


def _log_likelihood(labels: np.ndarray) -> float:
    """That of the labels under their own click rate."""
    counts = np.bincount(labels > 0)
    return float(xlogy(counts, counts / max(len(labels), 1)).sum())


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


_Single = _Categories | _Amounts | _Presence  # the fields in which a row has one table row


def _checksum(inputs: np.ndarray) -> int:
    return zlib.crc32(np.ascontiguousarray(inputs, "<f4" if inputs.dtype.kind == "f" else "<i4").data)


class Encoder:
    """The fields of a model, each with its own rows of one table: single values, lists, then vectors."""

    # For models that were stored without them.
    _lists: Sequence[tuple[str, _Values]] = ()
    _vectors: Sequence[tuple[str, _Vectors]] = ()

    def __init__(
        self,
        fields: Sequence[tuple[str, _Single]],
        lists: Sequence[tuple[str, _Values]],
        vectors: Sequence[tuple[str, _Vectors]],
    ) -> None:
        self._fields, self._lists, self._vectors = fields, lists, vectors
        self._offsets = np.cumsum(
            [0] + [field.size for part in (fields, lists, vectors) for _, field in part]
        )
        self.n_rows, self.n_fields = int(self._offsets[-1]), len(self._offsets) - 1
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
        fields: list[tuple[str, _Single]] = []
        lists, vectors = [], []
        for name, values in columns.items():
            if isinstance(values, Lists):
                lists.append((name, _Values.of(values, min_count)))
            elif isinstance(values, Ids):
                fields.append((name, _Categories.of(values, min_count)))
            elif values.ndim == 2:
                fields.append((name, _Presence()))
                vectors.append((name, _Vectors.of(values)))
            else:
                fields.append((name, amounts := _Amounts.of(values, labels, bins)))
                if name not in certain and _are_codes(values, amounts.rows(values), labels):
                    fields.append((name, _Categories.of(_as_ids(values), min_count)))
        # Ordered by content, so that neither the order nor the names of the columns affect the model.
        vectors.sort(key=lambda entry: _checksum(entry[1].means))
        return cls(
            sorted(fields, key=lambda entry: _checksum(entry[1].rows(columns[entry[0]]))),
            sorted(lists, key=lambda entry: entry[1].size),
            vectors,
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
        bags = tuple(field.bags(columns[name], at, self.n_rows) for (name, field), at in places)
        return Inputs(
            ids, ranks, bags, tuple(field.weights(columns[name], name) for name, field in self._vectors)
        )

    def as_bags(self, columns: Mapping[str, Any]) -> scipy.sparse.csr_array:
        """All fields as one matrix of weights for the table's rows. Each field has an equal share of 1."""
        ids, _, bags, dense = self(columns)
        starts = np.arange(len(ids) + 1, dtype=np.int32 if ids.size < 2**31 else np.int64) * ids.shape[1]
        parts = np.ones(ids.size, np.float32), ids.ravel(), starts
        matrix = sum(bags, scipy.sparse.csr_array(parts, shape=(len(ids), self.n_rows)))
        if dense:
            blocks = [matrix[:, : self.vector_rows()[0][0]], *map(scipy.sparse.csr_array, dense)]
            matrix = scipy.sparse.hstack(blocks, format="csr")
        return (matrix / self.n_fields).astype(np.float32)

    def vector_rows(self) -> list[np.ndarray]:
        """For each field of vectors, the table rows of its elements. They are the table's last rows."""
        return [np.arange(*ends) for ends in pairwise(self._offsets[self.n_fields - len(self._vectors) :])]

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
        parts = self._fields, self._lists, self._vectors
        return [{"column": name, **_state_of(field)} for part in parts for name, field in part]

    @classmethod
    def from_state(cls, state: list[dict[str, Any]]) -> Encoder:
        """The reverse of `state`."""
        fields = [(entry["column"], _field_of(entry)) for entry in state]
        return cls(
            [(name, field) for name, field in fields if isinstance(field, _Single)],
            [(name, field) for name, field in fields if isinstance(field, _Values)],
            [(name, field) for name, field in fields if isinstance(field, _Vectors)],
        )


def _state_of(field: _Single | _Values | _Vectors) -> dict[str, Any]:
    match field:
        case _Categories():
            return {"categories": field.vocabulary.state(), "rare_share": field.rare_share}
        case _Amounts():
            return {"edges": field.edges, "quantiles": field.quantiles}
        case _Presence():
            return {"presence": True}
        case _Values():
            return {"values": field.vocabulary.state()}
        case _Vectors():
            return {"means": field.means, "scales": field.scales}


def _field_of(state: dict[str, Any]) -> _Single | _Values | _Vectors:
    if "categories" in state:
        return _Categories(Vocabulary.from_state(state["categories"]), state.get("rare_share", 1.0))
    if "values" in state:
        return _Values(Vocabulary.from_state(state["values"]))
    if "means" in state:
        return _Vectors(state["means"], state["scales"])
    return _Presence() if "presence" in state else _Amounts(state["edges"], state["quantiles"])
