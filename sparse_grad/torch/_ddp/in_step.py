"""Keeping the replicas of a table equal to the bit, though ranks read different rows of it."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._backend import Rows, runs_ahead
from .._internals import unguarded
from .._table.memory import Memory
from .._table.owner import table_of
from .._table.replica import Extent
from .ranks import Ranks

_BLOCK = 2**22  # numbers in one message of a repair


class Reading(NamedTuple):
    """What a rank tells the others of its replica. The late reads came between an exchange and its step."""

    extent: int = Extent.ROWS
    n_rows: int = 0
    late_extent: int = Extent.ROWS
    n_late_rows: int = 0
    n_tensors: int = 0  # the table and its optimizer state


class InStep:
    """One table's part in one exchange. The ranks gather `reading`, and then call both methods."""

    def __init__(self, weight: Tensor, listed: Rows, has_joined: bool) -> None:
        self._weight, self._table = weight, table_of(weight)
        assert self._table.replica
        table, replica = self._table, self._table.replica
        self._replica, self.reading = replica, Reading()
        # On the CPU a lookup writes the rows that it reads, and the others learn of most from the gradient.
        self._lookups_write = not runs_ahead(weight.device)
        if has_joined:  # Nobody need follow it.
            self._rows = self._late_rows = listed.indices[:0]
            return
        rows = replica.reads.rows(weight)
        self._rows = _distinct(_other_than(listed, rows) if self._lookups_write else rows)
        self._late_rows = _distinct(replica.late_reads.rows(weight))
        self.reading = Reading(
            Extent.SWEEP if replica.wants_sweep or table.would_sweep(weight) else replica.reads.extent,
            len(self._rows),
            replica.late_reads.extent,
            len(self._late_rows),
            1 + len(table.state_memory),
        )

    def repair(self, ranks: Ranks, readings: Sequence[Reading]) -> None:
        """Give what may have rounded differently in the last step the bits of the first rank."""
        extents = {reading.late_extent for reading in readings}
        if extents == {Extent.ROWS}:
            rows = _gathered(ranks, self._late_rows, [reading.n_late_rows for reading in readings])
            if rows is None:
                return
        elif len(extents) == 1 and extents != {Extent.MANY_ROWS}:
            return  # All have done the same.
        else:
            rows = None
        self._table.catch_up(rows)
        with unguarded():
            tensors = [self._weight.detach(), *map(Memory.tensor, self._table.state_memory.values())]
        if rows is None:
            rows = torch.arange(len(self._weight), device=self._weight.device)
        for block in rows.split(1 + _BLOCK // self._weight.shape[1:].numel()):
            _take_if_alike(ranks, tensors[: min(reading.n_tensors for reading in readings)], block)

    def catch_up(self, ranks: Ranks, readings: Sequence[Reading], mean: Rows | Tensor | None) -> None:
        """Bring the same rows up to date on all ranks, and have all defer the coming step or none."""
        extent = Extent(max(reading.extent for reading in readings))
        if isinstance(mean, Tensor):
            extent = Extent.DENSE_STEP
        if extent > Extent.ROWS:
            self._table.catch_up()
        else:
            if (rows := _gathered(ranks, self._rows, [reading.n_rows for reading in readings])) is not None:
                self._table.catch_up(rows)
            if isinstance(mean, Rows) and self._lookups_write:  # The step would, but it may be skipped.
                self._table.catch_up(mean.indices)
        self._replica.agree(extent, Extent(self.reading.extent))


def _take_if_alike(ranks: Ranks, tensors: Sequence[Tensor], rows: Tensor) -> None:
    """Rows whose weights differ by more than rounding do so in stock PyTorch too, as under `max_norm`."""
    own, first = tensors[0][rows], [ranks.first(tensor[rows]) for tensor in tensors]
    rounding = max(4 * torch.finfo(own.dtype).eps, 2e-6) * own.nan_to_num(0, 0, 0).abs().max()
    is_alike = ((own - first[0]).abs() <= rounding).view(len(rows), -1).all(1)
    for tensor, values in zip(tensors, first, strict=True):
        tensor[rows[is_alike]] = values[is_alike]


def _other_than(listed: Rows, rows: Tensor) -> Tensor:
    """The mask is read only where it has been written, so the table's length costs nothing."""
    is_other = torch.empty(listed.length, dtype=torch.bool, device=rows.device)
    is_other.index_fill_(0, rows, True).index_fill_(0, listed.indices, False)
    return rows[is_other.index_select(0, rows)]


def _distinct(rows: Tensor) -> Tensor:
    return rows.unique() if len(rows) else rows


def _gathered(ranks: Ranks, rows: Tensor, counts: Sequence[int]) -> Tensor | None:
    return torch.unique(ranks.gather([rows], [counts])[0]) if any(counts) else None
