"""Dating the gradients of a keyed table, whose rows may multiply and change hands between two uses."""

from __future__ import annotations

from typing import Any

import numpy as np

from rowtensor import RowTensor
from rowtensor.lowlevel import Entries, Moment, RunningSum, from_entries

from ._accumulate import Accumulator, Sum
from ._tape import Node
from ._traced_sparse import is_sparse, make_sparse


class KeyedSum(Accumulator):
    """A Sum for each moment of the table. The total lists rows, since an array can't tell its moment."""

    __slots__ = ("sums",)

    def __init__(self) -> None:
        self.sums: list[Sum] = []

    def add(self, gradient: Any, node: Node, op: str) -> None:
        last: Any = self.sums[-1] if self.sums else None
        then: Any = node[1]
        if last and last.shape == then and last.shape.moment.changes == then.moment.changes:
            last.shape = Moment.of_sum([last.shape, then]).shape(then[1:])  # type: ignore[union-attr]
        else:
            self.sums.append(Sum(node))
        self.sums[-1].add(gradient, node, op)

    def total(self, is_input: bool = False) -> Any:
        """Return the sum, or None if nothing was added."""
        if not self.sums:
            return None
        total = RunningSum()
        for part in self.sums:
            total.add(_dated(part.total(is_input), part.shape))
        return total.total()


def _dated(gradient: Any, shape: Any) -> Any:
    if not is_sparse(gradient):
        return make_sparse(np.arange(shape[0]), gradient, shape)
    rows = gradient.to_row_tensor()
    if type(rows) is RowTensor:
        return from_entries(Entries.of(rows).dated(shape.moment))
    return make_sparse(rows.indices, rows.values, shape)
