"""A table that is used whole, or is too small for its device or its batches, only pays for its guard."""

from collections import defaultdict
from collections.abc import Container, Iterable

import torch
from torch import Tensor
from torch.optim import Optimizer

from ._backend import backends
from ._gradient.dense_face import listed_rows
from ._namesakes import Namesake
from ._table.guard import Guarded, owner_of
from ._table.log import TOO_SMALL_FOR_OPTIMIZER
from ._table.owner import guard_table, misfit, unguard

_PATIENCE, _RESTING_STEPS, _CHECK_EVERY = 16, 64, 4


def devices_without_gain(
    optimizer: Optimizer, namesake: Namesake, newcomers: Container[Tensor] = frozenset()
) -> set[torch.device]:
    """Where its adopted tables and these are together too small to repay the fixed cost of a sparse step."""
    traffic = defaultdict(list)
    for group in optimizer.param_groups:
        for table in group["params"]:
            owner = owner_of(table)
            if owner and (owner.is_adopted or table in newcomers) and not misfit(table):
                traffic[table.device].append(table.numel() * namesake.dense_passes(group))
    return {
        device
        for device, each in traffic.items()
        if sum(each) < backends[device].least_traffic(device, len(each))
    }


class Resting:
    """The tables of one optimizer that are plain Parameters for a while, and are then tried again."""

    def __init__(self, namesake: Namesake) -> None:
        self._namesake = namesake
        self._tables: list[tuple[Tensor, int]] = []  # with the number of the step after which each wakes
        self._steps = 0

    def __bool__(self) -> bool:
        return bool(self._tables)

    def _is_due(self) -> bool:
        return bool(self._tables) and self._tables[0][1] <= self._steps

    def end_step(self, optimizer: Optimizer, tables: Iterable[Tensor]) -> None:
        """`tables` are the guarded ones that have a gradient."""
        self._steps += 1
        is_checked = self._steps == 1 or self._steps % _CHECK_EVERY == 0
        without_gain = devices_without_gain(optimizer, self._namesake) if is_checked or self._is_due() else ()
        while self._is_due():
            table, _ = self._tables.pop(0)
            if misfit(table) or table.device in without_gain or not guard_table(table):
                self._tables.append((table, self._steps + _RESTING_STEPS))
        for table in tables:
            log, reason = owner_of(table).log, None
            if is_checked:
                reason = misfit(table, listed_rows(table.grad) if self._steps >= _PATIENCE else None)
                if not reason and table.device in without_gain:
                    reason = TOO_SMALL_FOR_OPTIMIZER
            if (reason or log.whole_steps >= _PATIENCE) and unguard(table):
                log.note_rest(reason)
                self._tables.append((table, self._steps + _RESTING_STEPS - 1))
                for tensor in optimizer.state.get(table, {}).values():
                    if isinstance(tensor, Guarded):
                        unguard(tensor)
