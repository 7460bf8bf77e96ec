"""How the ranks agree on a wrapper's tables, though some may never have heard of us.

A collective would hang those, so votes go to the group's key-value store. The first rank to count them
decides for all.
"""

import hashlib
import time
import weakref
from collections.abc import Collection
from typing import Any

from torch import Tensor, distributed, nn

PATIENCE = 60.0  # seconds
_INCOMPLETE = "incomplete"
#: The groups in which some rank has not voted, and so trains as stock PyTorch does.
with_stock_ranks: weakref.WeakSet[Any] = weakref.WeakSet()


def store_of(group: Any) -> Any:
    """None if the group has been destroyed, was not made by `torch.distributed`, or has no real store."""
    backend, store = distributed.distributed_c10d._world.pg_map.get(group, (None, None))
    return None if backend in ("mpi", "fake") else store


class Vote:
    def __init__(self, group: Any, model: nn.Module, tables: Collection[Tensor]) -> None:
        """Ask for these `tables`. Ranks may differ on what is large, if their devices do."""
        self.tables, self._parameters, self._group = tables, [*model.parameters()], group
        self._store = store_of(group)
        names = [name for name, _ in model.named_parameters()]
        subject = f"sparse_grad/{hashlib.sha256(repr(names).encode()).hexdigest()}"
        turn = self._store.add(f"{subject}/votes of rank {group.rank()}", 1)
        self._key = f"{subject}/{turn}"
        numbers = [str(number) for number, parameter in enumerate(self._parameters) if parameter in tables]
        self._store.append(f"{self._key}/tables", " ".join([" ", *numbers]))
        self._store.add(f"{self._key}/voters", 1)

    def outcome(self, patience: float | None) -> set[Tensor] | None:
        """The tables that any rank asks for, or None if one is late. `patience` defaults to the store's."""
        store, key = self._store, self._key
        deadline = time.monotonic() + (store.timeout.total_seconds() if patience is None else patience)
        while not (is_complete := store.add(f"{key}/voters", 0) >= self._group.size()):
            if time.monotonic() >= deadline or store.check([f"{key}/outcome"]):
                break
            time.sleep(0.01)
        count = store.get(f"{key}/tables").decode() if is_complete else _INCOMPLETE
        if (outcome := store.compare_set(f"{key}/outcome", "", count).decode()) == _INCOMPLETE:
            with_stock_ranks.add(self._group)
            return None
        return {self._parameters[int(number)] for number in outcome.split()}
