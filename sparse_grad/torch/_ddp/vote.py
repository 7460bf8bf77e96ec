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

WAITED_SECONDS = 60.0
_INCOMPLETE = "incomplete"
#: For each group that has voted, whether all of its ranks ever have.
has_all_ranks: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()


def store_of(group: Any) -> Any:
    """None if the group has been destroyed, was not made by `torch.distributed`, or has no real store."""
    backend, store = distributed.distributed_c10d._world.pg_map.get(group, (None, None))
    return None if backend in ("mpi", "fake") else store


class Vote:
    def __init__(self, group: Any, model: nn.Module, tables: Collection[Tensor]) -> None:
        """Ask for these `tables`. Ranks may differ on what is large, if their devices do."""
        self.tables, self._parameters = tables, [*model.parameters()]
        self._group, self._store, self._key = group, store_of(group), _occasion(group, model)
        numbers = [str(number) for number, parameter in enumerate(self._parameters) if parameter in tables]
        self._store.set(f"{self._key}/{group.rank()}", " ".join([" ", *numbers]))

    def outcome(self, seconds: float | None) -> set[Tensor] | None:
        """The tables that any rank asks for, or None if one is late. `seconds` default to the store's."""
        store, group, key = self._store, self._group, f"{self._key}/outcome"
        votes = [f"{self._key}/{rank}" for rank in range(group.size())]
        deadline = time.monotonic() + (store.timeout.total_seconds() if seconds is None else seconds)
        while not (store.check([key]) or store.check(votes) or time.monotonic() >= deadline):
            time.sleep(0.01)
        if not store.check([key]):
            store.compare_set(
                key, "", b" ".join(store.multi_get(votes)) if store.check(votes) else _INCOMPLETE
            )
        outcome = store.get(key).decode()
        has_all_ranks[group] = has_all_ranks.get(group, False) or outcome != _INCOMPLETE
        return None if outcome == _INCOMPLETE else {self._parameters[int(n)] for n in outcome.split()}


def _occasion(group: Any, model: nn.Module) -> str:
    """A name for this model at this point of the job. Counting votes would fail once a rank votes alone."""
    try:
        collectives = group._get_sequence_number_for_group()
    except RuntimeError:  # Its back end doesn't count them.
        collectives = 0
    names = [name for name, _ in model.named_parameters()]
    sparse = [name for name, module in model.named_modules() if vars(module).get("sparse") is True]
    return f"sparse_grad/{collectives}/{hashlib.sha256(repr((names, sparse)).encode()).hexdigest()}"
