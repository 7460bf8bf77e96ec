"""What a reduction does to see that replicas are equal, and to keep them so."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from rowtensor import RowTensor
from rowtensor.lowlevel import EarlyReads, RowStore, entries_of
from sparse_grad.autodiff import Parameter
from sparse_grad.train._format import checksum_of

from ._agreement import agreement
from ._group import Group
from ._moves import move_rows

# For each group, the number by which its ranks know a replica, and the store's `loads` when they compared it.
_compared: WeakKeyDictionary[Group, WeakKeyDictionary[RowStore, tuple[int, int]]] = WeakKeyDictionary()
_numbers_given: WeakKeyDictionary[Group, int] = WeakKeyDictionary()
_HELD, _READ_WHOLE = "held", "read whole"


class Replicas:
    """The replicated Parameters of one reduction. The ranks exchange `note`, then call both methods."""

    def __init__(self, group: Group, params: Sequence[Parameter], gradients: Sequence[Any]) -> None:
        self._group, self._params = group, params if group.size > 1 else ()
        self._known = _compared.setdefault(group, WeakKeyDictionary())
        self._stores = [param._store for param in self._params]
        numbers, events = [], {}
        self._extra_rows: dict[int, np.ndarray] = {}
        for i, store in enumerate(self._stores):
            number, loads = self._known.get(store, (None, None))
            numbers.append(number if loads == store.loads else None)
            if (event := self._event(i, gradients[i])) is not None:
                events[str(i)] = event
        self.note = [numbers, events]

    def _event(self, i: int, gradient: Any) -> str | int | None:
        """What this rank has done with a table that the others must do too, if they are to round alike."""
        store = self._stores[i]
        if store.is_kept_from_deferring():
            return _HELD
        if (reads := store.early_reads) is None:
            return None
        if reads.is_whole:
            return _READ_WHOLE
        listed = entries_of(gradient).indices if type(gradient) is RowTensor else np.empty(0, np.int64)
        self._extra_rows[i] = reads.other_than(listed)
        return len(self._extra_rows[i]) or None

    def check(self, notes: Sequence[Any]) -> None:
        """Raise on all ranks unless they list equal Parameters in one order. Each is compared only once."""
        numbers = [note[0] for note in notes]
        unsure = [
            i for i, each in enumerate(zip(*numbers, strict=True)) if None in each or len(set(each)) > 1
        ]
        if not unsure:
            return
        with agreement(self._group, "GradReducer") as terms:
            terms.own = self._descriptions(unsure)
        for rank, descriptions in enumerate(terms.each):
            for i, first, own in zip(unsure, terms.each[0], descriptions, strict=True):
                is_known = None not in (numbers[0][i], numbers[rank][i])
                if own != first or (is_known and numbers[0][i] != numbers[rank][i]):
                    is_order = is_known or own[0] == first[0] or own in terms.each[0]
                    raise ValueError(_complaint(self._params[i], i, rank, is_order))
        for i in unsure:
            number = _numbers_given[self._group] = _numbers_given.get(self._group, 0) + 1
            self._known[self._stores[i]] = number, self._stores[i].loads
            self._stores[i].early_reads = EarlyReads()

    def _descriptions(self, positions: list[int]) -> list[list[Any]]:
        """Parameters with one name and equal values, such as zeros, differ only in when they were made."""
        described = {i: (checksum_of(self._params[i].data), self._params[i].name) for i in positions}
        alike: dict[Any, list[int]] = defaultdict(list)
        for i in sorted(positions, key=lambda i: self._stores[i].serial_number):
            alike[(*described[i], self._stores[i].shape)].append(i)
        ages = {i: age for group in alike.values() for age, i in enumerate(group)}
        return [[described[i][0], str(described[i][1]), ages[i]] for i in positions]

    def catch_up_alike(self, notes: Sequence[Any], reduced: Sequence[Any]) -> None:
        """Bring the same rows up to date on all ranks, and have all defer the next step or none."""
        for i, store in enumerate(self._stores):
            events = [note[1].get(str(i), 0) for note in notes]
            store.is_held_elsewhere = _HELD in events
            if _HELD in events or _READ_WHOLE in events or isinstance(reduced[i], np.ndarray):
                store.settle()
            else:
                if any(events):
                    store.settle(self._gathered(self._extra_rows.get(i, np.empty(0, np.int64)), events))
                if reduced[i] is not None and not store.is_settled:  # the step may yet be skipped
                    store.settle(entries_of(reduced[i].to_row_tensor()).indices)
            if store.early_reads is not None:
                store.early_reads.clear()

    def _gathered(self, rows: np.ndarray, counts: list[int]) -> np.ndarray:
        size = self._group.size
        return move_rows(self._group, np.tile(rows, size), np.full(size, len(rows)), np.array(counts))


def _complaint(param: Parameter, position: int, rank: int, is_order: bool) -> str:
    where = f"GradReducer: replicated Parameter {position}, {param!r}, "
    if is_order:
        return (
            f"{where}is another Parameter on rank {rank} than on rank 0; list them in one order on all "
            "ranks, and name those that start out equal if the ranks make them in different orders"
        )
    return (
        f"{where}has other values on rank {rank} than on rank 0; give all ranks one seed, or call "
        "dist.broadcast_parameters(model). If it is meant to differ, give it placement='local'"
    )
