"""The values of features to the inputs of a network."""

from __future__ import annotations

import zlib
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from .._cache import Caching, cached
from .fields import (
    Amounts,
    Categories,
    Field,
    Named,
    Presence,
    Single,
    Values,
    Vectors,
    are_codes,
    as_ids,
    field_of,
    may_be_codes,
    state_of,
)
from .lists import Lists
from .plain import Texts
from .ranges import Ranges
from .vocabulary import Ids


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


def _checksum(inputs: np.ndarray) -> int:
    return zlib.crc32(np.ascontiguousarray(inputs, "<f4" if inputs.dtype.kind == "f" else "<i4").data)


class Encoder(Caching):
    """The fields of a model, each with its own rows of one table: single values, lists, then vectors."""

    # For models that were stored without them.
    _lists: Sequence[tuple[str, Values]] = ()
    _vectors: Sequence[tuple[str, Vectors]] = ()

    def __init__(
        self,
        fields: Sequence[tuple[str, Single]],
        lists: Sequence[tuple[str, Values]],
        vectors: Sequence[tuple[str, Vectors]],
    ) -> None:
        self._fields, self._lists, self._vectors = fields, lists, vectors
        self._offsets = np.cumsum(
            [0] + [field.size for part in (fields, lists, vectors) for _, field in part]
        )
        self.n_rows, self.n_fields = int(self._offsets[-1]), len(self._offsets) - 1
        self.n_amounts = sum(isinstance(field, Amounts) for _, field in fields)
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
        *,
        more_follow: bool = False,
    ) -> Encoder:
        """Learn the fields. Numeric columns not `certain` to be amounts may also become categories.

        If `more_follow`, these are only the first rows of a log.
        """
        fields: list[tuple[str, Single]] = []
        lists, vectors = [], []
        columns = {name: as_ids(each) if isinstance(each, Texts) else each for name, each in columns.items()}
        for name, values in columns.items():
            if isinstance(values, Lists):
                lists.append((name, Values.of(values, min_count)))
            elif isinstance(values, Ids):
                fields.append((name, Categories.of(values, min_count)))
            elif values.ndim == 2:
                fields.append((name, Presence()))
                vectors.append((name, Vectors.of(values)))
            else:
                amounts = Amounts.of(values, labels, bins)
                fields.append((name, amounts.widened() if more_follow else amounts))
                if name not in certain and (
                    are_codes(values, amounts.rows(values), labels) or (more_follow and may_be_codes(values))
                ):
                    fields.append((name, Categories.of(as_ids(values), min_count)))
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
        amounts = iter(range(self.n_amounts))
        for position, (name, field) in enumerate(self._fields):
            if isinstance(field, Amounts):
                amount = next(amounts)
                [rows], [ranks[:, amount]] = self.ranges()(columns[name][None], amount)
            else:
                rows = field.rows(columns[name])
            ids[:, position] = rows + self._offsets[position]
        places = zip(self._lists, self._offsets[len(self._fields) :], strict=False)
        bags = tuple(field.bags(columns[name], at, self.n_rows) for (name, field), at in places)
        return Inputs(
            ids, ranks, bags, tuple(field.weights(columns[name], name) for name, field in self._vectors)
        )

    @property
    def fields(self) -> list[tuple[str, Field]]:
        """Each field after the name of its column, in the order of the table."""
        return [*self._fields, *self._lists, *self._vectors]

    @cached
    def ranges(self) -> Ranges:
        """The fields of numbers, together."""
        return Ranges([field for _, field in self._fields if isinstance(field, Amounts)])

    def emptied(self) -> Encoder:
        """These fields without their vocabularies, for a keyed table."""
        return Encoder.of_fields(
            [(name, field.emptied() if isinstance(field, Named) else field) for name, field in self.fields]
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
        return np.array([end - 2 if isinstance(field, Categories) else -1 for (_, field), end in ends], int)

    def strange_columns(self, inputs: Inputs) -> dict[str, int]:
        """The columns that hold far more new or rare categories than in training, and in how many rows."""
        found, n_rows = {}, len(inputs.ids)
        for (name, field), ids, end in zip(self._fields, inputs.ids.T, self._offsets[1:], strict=False):
            if isinstance(field, Categories) and len(field.vocabulary):
                count, expected = np.count_nonzero(ids == end - 2), field.rare_share * n_rows
                if ids.min() == end - 2 or count > expected + 3 * expected**0.5 + 0.05 * n_rows + 3:
                    found[name] = int(count)
        return found

    def state(self) -> list[dict[str, Any]]:
        """The fields, for a checkpoint."""
        return [{"column": name, **state_of(field)} for name, field in self.fields]

    @classmethod
    def from_state(cls, state: list[dict[str, Any]]) -> Encoder:
        """The reverse of `state`."""
        return cls.of_fields([(entry["column"], field_of(entry)) for entry in state])

    @classmethod
    def of_fields(cls, fields: Sequence[tuple[str, Field]]) -> Encoder:
        """The reverse of `fields`."""
        return cls(
            [(name, field) for name, field in fields if isinstance(field, Single)],
            [(name, field) for name, field in fields if isinstance(field, Values)],
            [(name, field) for name, field in fields if isinstance(field, Vectors)],
        )
