"""Reading rows of a table by id."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .. import _kernels
from .._base.checks import as_ids, as_int64, as_values, first_refused, out_of_range
from .._kernels import Outside, gather
from .._sparse.entries import Entries
from .._sparse.tensors import RowTensor
from .._table.store import RowStore

_REFUSE, _WRAP_NEGATIVE = Outside.REFUSE, Outside.WRAP_NEGATIVE  # an enum's attributes are slow to look up


def embedding_lookup(
    table: ArrayLike, ids: ArrayLike, *, row_offset: int | None = None, padding_idx: int | None = None
) -> np.ndarray:
    """Return the rows of `table` at `ids`, with shape `ids.shape + table.shape[1:]`.

    An id outside the table is an IndexError. With `row_offset` the table is a shard that starts at that
    row, and ids outside it give zero rows. An id equal to `padding_idx` gives a zero row; it is compared
    first, so -1 can serve.

    >>> embedding_lookup(np.array([2.0, 4.0, 10.0]), [2, -1, 0], padding_idx=-1)
    array([10.,  0.,  2.])
    """
    return LookupPlan.run(table, ids, row_offset=row_offset, padding_idx=padding_idx)[0]


class LookupPlan:
    """Which rows a lookup read. It owns its arrays, so the caller may refill the ids."""

    __slots__ = ("indices", "out_shape", "positions", "rows", "table_shape")

    def __init__(
        self,
        rows: np.ndarray,
        indices: np.ndarray,
        positions: np.ndarray | None,
        table_shape: tuple[int, ...],
        out_shape: tuple[int, ...],
    ) -> None:
        self.rows = rows  # the table row of each id, flat; -1 if it does not count
        self.indices = indices  # the table row of each id that counts
        self.positions = positions  # their flat places among the ids; None if all count
        self.table_shape = table_shape
        self.out_shape = out_shape

    @staticmethod
    def of(
        store: RowStore,
        ids: ArrayLike,
        row_offset: int | None = None,
        padding_idx: int | None = None,
        wrap: bool = False,
        fields: np.ndarray | None = None,
    ) -> LookupPlan:
        """Check the ids of a lookup and find their rows, without reading any.

        With `wrap`, negative ids count from the end. With `fields`, the table is several tables stacked,
        starting at those rows, and the last axis of `ids` has one id for each.
        """
        shape, ids = store.unsettled.shape, as_ids(ids)
        if fields is not None and ids.shape[-1:] != (len(fields) - 1,):
            raise ValueError(
                f"ids must have one column for each of the {len(fields) - 1} fields, got shape {ids.shape}"
            )
        if row_offset is None:
            outside, first_row = _WRAP_NEGATIVE if wrap else _REFUSE, 0
        else:
            outside, first_row = Outside.DROP, as_int64(row_offset, "row_offset", minimum=0)
            if first_row + shape[0] > 2**63:
                raise ValueError(f"row_offset is {first_row}, so the ids of {shape[0]} rows do not fit int64")
        rows, indices, positions = LookupPlan.resolve(
            ids, shape[0], padding_idx, fields, None, outside, first_row
        )
        return LookupPlan(rows, indices, positions, shape, ids.shape + shape[1:])

    @staticmethod
    def run(table: ArrayLike | RowStore, ids: ArrayLike, **options: Any) -> tuple[np.ndarray, LookupPlan]:
        """`embedding_lookup`, and the plan for its gradient. The options are those of `LookupPlan.of`."""
        store = RowStore.of(table)
        plan = LookupPlan.of(store, ids, **options)
        return plan.read(store), plan

    @staticmethod
    def gather(store: RowStore, ids: np.ndarray, wrap: bool) -> tuple[np.ndarray, np.ndarray] | None:
        """The result of `run`, and its rows, for flat ids that `as_ids` would pass and no other options.

        It spares a small batch the plan. None leaves a bad id, or a table in a file, to `run`.
        """
        table, outside = store.unsettled, _WRAP_NEGATIVE if wrap else _REFUSE
        _, rows, _ = _kernels.resolve_ids(ids, len(table), outside, 0, None, None, None)
        if rows is None or store.is_mapped:
            return None
        if store.backlog is not None:
            store.settle(rows)
        return gather(table, rows), rows

    @staticmethod
    def resolve(
        ids: np.ndarray,
        n_rows: int,
        padding_idx: Any,
        fields: np.ndarray | None = None,
        bags: np.ndarray | None = None,
        outside: Outside = Outside.REFUSE,
        first_row: int = 0,
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
        """The row of every id (-1 if it does not count), the rows that count, and their places."""
        padding = None if padding_idx is None else as_int64(padding_idx, "padding_idx")
        if fields is not None:
            fields = _checked_fields(fields, n_rows)
        rows, indices, positions = _kernels.resolve_ids(
            ids, n_rows, outside, first_row, padding, fields, bags
        )
        if indices is not None:
            return rows, indices, positions
        position = first_refused(rows)
        if fields is None:
            raise out_of_range(ids, position, "ids", f"a table of {n_rows} rows")
        field = (position if bags is None else bags[position]) % (len(fields) - 1)
        raise out_of_range(
            ids, position, "ids", f"field {field}, which has {fields[field + 1] - fields[field]} rows"
        )

    def read(self, store: RowStore) -> np.ndarray:
        """The result of the lookup."""
        if store.backlog is None and not store.is_mapped:  # `reading` would do nothing, and lookups are many
            out = gather(store.unsettled, self.rows)
        else:
            with store.reading(self.indices):
                out = gather(store.unsettled, self.rows)
        return out if out.ndim == len(self.out_shape) else out.reshape(self.out_shape)

    def gradient(self, dout: ArrayLike) -> RowTensor:
        """The table's gradient, which borrows `dout`."""
        shape = self.table_shape
        if type(dout) is not np.ndarray or dout.dtype.kind != "f" or dout.shape != self.out_shape:
            dout = checked_dout(dout, self.out_shape)
        source = dout.view() if dout.ndim == len(shape) else dout.reshape(len(self.rows), *shape[1:])
        return RowTensor._wrap(Entries(self.indices, shape[0], source, self.positions))


def checked_dout(dout: ArrayLike, shape: tuple[int, ...]) -> np.ndarray:
    array = as_values(dout, "dout")
    if array.shape != shape:
        raise ValueError(f"dout must have the output's shape {shape}, got {array.shape}")
    return array


def _checked_fields(fields: np.ndarray, n_rows: int) -> np.ndarray:
    starts = np.array(fields, np.int64)
    if len(starts) < 2 or not _kernels.spans(starts, n_rows):
        raise ValueError(
            f"the fields start at rows {starts.tolist()}, which do not divide a table of {n_rows} rows"
        )
    return starts
