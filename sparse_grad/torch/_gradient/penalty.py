"""The gradient of a penalty on a table's norm. It is the table times a number, and is kept as those two."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._backend import Rows

_BLOCK = 2**20  # A float32 sum of more squares than this loses digits.


class Snapshot:
    """A table's values at one moment. It reads the table's own memory until that is about to change."""

    def __init__(self, values: Tensor, known: list[float]) -> None:
        self.values = values
        self._known = known  # its squared norm, once any snapshot of that moment has it

    def squared_norm(self) -> float:
        if not self._known:
            with torch.autocast(self.values.device.type, enabled=False):
                blocks = self.values.view(-1).split(_BLOCK)
                self._known.append(sum(float(block.dot(block)) for block in blocks))
        return self._known[0]


class Penalty(NamedTuple):
    """`factor * table.values`, as a term of a gradient."""

    table: Snapshot
    factor: float

    def is_moderate(self) -> bool:
        """Whether its squares are finite, so that no sum with a finite gradient can overflow."""
        largest = torch.finfo(self.table.values.dtype).max
        return self.factor * self.factor * max(self.table.squared_norm(), 1) < largest

    def times(self, number: float) -> "Penalty":
        return Penalty(self.table, self.factor * number)

    def dense_with(self, rows: Rows) -> Tensor:
        """Its sum with summed `rows`."""
        return (self.table.values * self.factor).index_add_(0, rows.indices, rows.values)

    def norm_with(self, rows: Rows) -> Tensor:
        """The Euclidean norm of that sum, from the listed rows alone."""
        listed = self.table.values[rows.indices].double()
        unlisted = (self.table.squared_norm() - listed.square().sum()).clamp_min(0)
        squares = (rows.values + self.factor * listed).square().sum() + self.factor**2 * unlisted
        return squares.sqrt().to(rows.values.dtype)
