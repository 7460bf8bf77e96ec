"""A table that is used whole, or is too small for its device or its batches, only pays for its guard."""

from collections.abc import Iterable

from torch import Tensor
from torch.optim import Optimizer

from ._gradient.dense_face import listed_rows
from ._table.guard import Guarded, owner_of
from ._table.owner import guard_table, misfit, unguard

_PATIENCE, _RESTING_STEPS, _CHECK_EVERY = 16, 64, 4


class Resting:
    """The tables of one optimizer that are plain Parameters for a while, and are then tried again."""

    def __init__(self) -> None:
        self._tables: list[tuple[Tensor, int]] = []  # with the number of the step after which each wakes
        self._steps = 0

    def __bool__(self) -> bool:
        return bool(self._tables)

    def end_step(self, optimizer: Optimizer, tables: Iterable[Tensor]) -> None:
        """`tables` are the guarded ones that have a gradient."""
        self._steps += 1
        while self._tables and self._tables[0][1] <= self._steps:
            table, _ = self._tables.pop(0)
            if misfit(table) or not guard_table(table):
                self._tables.append((table, self._steps + _RESTING_STEPS))
        is_checked = self._steps == 1 or self._steps % _CHECK_EVERY == 0
        for table in tables:
            log, reason = owner_of(table).log, None
            if is_checked:
                reason = misfit(table, listed_rows(table.grad) if self._steps >= _PATIENCE else None)
            if (reason or log.whole_steps >= _PATIENCE) and unguard(table):
                log.note_rest(reason)
                self._tables.append((table, self._steps + _RESTING_STEPS - 1))
                for tensor in optimizer.state.get(table, {}).values():
                    if isinstance(tensor, Guarded):
                        unguard(tensor)
