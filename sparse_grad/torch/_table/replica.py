"""What a table that has replicas on other ranks has done on its own.

A row rounds differently if it catches up in two leaps, and a sweep differs from a deferred step. So replicas
keep the same bits only if all do whatever one of them does. `_ddp/in_step.py` sees to that at each exchange.
"""

from enum import IntEnum

import torch
from torch import Tensor

_MOST_IDS = 2**21  # No exchange may ever come.


class Extent(IntEnum):
    """How much of a table was brought up to date. Each includes those before it."""

    ROWS = 0
    MANY_ROWS = 1  # too many to list
    ALL = 2
    SWEEP = 3  # and then the step was not deferred
    DENSE_STEP = 4


class Reads:
    def __init__(self) -> None:
        self.extent = Extent.ROWS
        self._batches: list[Tensor] = []
        self._count = 0

    def add(self, ids: Tensor) -> None:
        """Those of a lookup, or any others that are in range."""
        self._count += ids.numel() + 64
        if self._count > _MOST_IDS:
            self.widen(Extent.MANY_ROWS)
        elif self.extent is Extent.ROWS:
            self._batches.append(ids.flatten().to(torch.int64, copy=True))

    def widen(self, extent: Extent) -> None:
        if extent > self.extent:
            self.extent, self._batches = extent, []

    def rows(self, table: Tensor) -> Tensor:
        """Those that were read, with repeats."""
        if not self._batches:
            return torch.empty(0, dtype=torch.int64, device=table.device)
        return torch.cat(self._batches).to(table.device).remainder_(len(table))


class Replica:
    def __init__(self, is_dense: bool = False) -> None:
        self.reads = Reads()  # since the last exchange or step
        self.late_reads = Reads()  # between the last exchange and its step, so the others couldn't follow
        self.wants_sweep = False  # it had its own reason for one in the last step
        self.is_dense = is_dense  # the last gradient was averaged whole
        self.follows_sweep = False  # only another rank has a reason for the one that was agreed
        self._agreed: Extent | None = None  # for the coming step

    @property
    def must_sweep(self) -> bool:
        return self._agreed is not None and self._agreed >= Extent.SWEEP

    def agree(self, step: Extent, own_wish: Extent) -> None:
        """End an exchange, after which all replicas are alike."""
        self.reads, self.late_reads, self.wants_sweep = Reads(), Reads(), False
        self._agreed, self.follows_sweep = step, own_wish < Extent.SWEEP <= step
        self.is_dense = step is Extent.DENSE_STEP

    def note_step(self, step: Extent) -> None:
        if self._agreed is not None:  # A program that steps without an exchange wants its replicas to differ.
            if step > self._agreed:
                self.reads.widen(step)
            self.late_reads = self.reads
            self.wants_sweep |= step is Extent.DENSE_STEP and not self.is_dense
        self.reads, self._agreed, self.follows_sweep = Reads(), None, False
