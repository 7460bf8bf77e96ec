"""The gradient of a keyed table, whose rows may multiply and change hands between one use and the next."""

from __future__ import annotations

from typing import Any

import numpy as np

from rowtensor import RowTensor
from rowtensor.lowlevel import Entries, entries_of, from_entries, latest

from ._accumulate import Sum
from ._dense import select
from ._tape import Node
from ._traced_sparse import SPARSE_TYPES, add_traced_sparse, make_sparse


class GrowingSum:
    """A Sum for each moment of the table. The total lists rows, since an array can't tell its moment."""

    __slots__ = ("moments",)

    def __init__(self) -> None:
        self.moments: list[Sum] = []

    def add(self, gradient: Any, node: Node, op: str) -> None:
        """Add what the rule of `op` returned for the table as it was at `node`."""
        then: Any = node[1][0]
        last: Any = self.moments[-1].shape[0] if self.moments else None
        if last is not None and (last, last.changes) == (then, then.changes):
            self.moments[-1].shape = (latest([last, then]), *node[1][1:])
        else:
            self.moments.append(Sum(node))
        self.moments[-1].add(gradient, op)

    def total(self, is_input: bool = False) -> Any:
        parts = [_as_rows(moment.total(is_input), moment.shape) for moment in self.moments]
        if len(parts) == 1:
            return parts[0]
        if all(type(part) is RowTensor for part in parts):
            return from_entries(Entries.concatenate(list(map(entries_of, parts))))
        shape = (latest([part.shape[0] for part in parts]), *parts[0].shape[1:])
        return add_traced_sparse([_without_lost_rows(part, shape) for part in parts])


def _as_rows(gradient: Any, shape: tuple[int, ...]) -> Any:
    if type(gradient) not in SPARSE_TYPES:
        return make_sparse(np.arange(shape[0]), gradient, shape)
    rows = gradient.to_row_tensor()
    if type(rows) is RowTensor:
        return from_entries(entries_of(rows).lengthened(shape[0]))
    return make_sparse(rows.indices, rows.values, shape)


def _without_lost_rows(part: Any, shape: tuple[int, ...]) -> Any:
    lost = part.shape[0].lost(part.indices)
    kept = np.arange(len(part.indices)) if lost is None else np.flatnonzero(~lost)
    return make_sparse(part.indices[kept], select(part.values, kept, False), shape)
