"""What a reduction does to see that replicas are equal, and to keep them so."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from rowtensor import RowTensor
from rowtensor.lowlevel import Entries, RowStore, locked
from sparse_grad.autodiff import Parameter
from sparse_grad.train._format import checksum_of

from ._agreement import agreement
from ._group import Group
from ._moves import move_rows
from ._replicas import overwrite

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
        numbers, events, late = [], {}, {}
        self._extra_rows: dict[int, np.ndarray] = {}
        for i, store in enumerate(self._stores):
            number, loads = self._known.get(store, (None, None))
            numbers.append(number if loads == store.loads else None)
            if (event := self._event(i, gradients[i])) is not None:
                events[str(i)] = event
            if numbers[i] is not None and (mark := _late_mark(store)):
                late[str(i)] = mark
        self.note = [numbers, events, late]

    def _event(self, i: int, gradient: Any) -> str | int | None:
        """What this rank has done with a table that the others must do too, if they are to round alike."""
        store = self._stores[i]
        if store.is_kept_from_deferring():
            return _HELD
        if (reads := store.early_reads) is None:
            return None
        if reads.is_whole:
            return _READ_WHOLE
        listed = Entries.of(gradient).indices if type(gradient) is RowTensor else np.empty(0, np.int64)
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
            self._stores[i].track_early_reads()
            for note in notes:
                note[2].pop(str(i), None)  # they are equal after all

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
            _rejoin(self._group, store, [note[2].get(str(i)) for note in notes])
            events = [note[1].get(str(i), 0) for note in notes]
            store.is_held_elsewhere = _HELD in events
            if _HELD in events or _READ_WHOLE in events or isinstance(reduced[i], np.ndarray):
                store.settle()
            else:
                if any(events):
                    store.settle(_gathered(self._group, self._extra_rows.get(i), events))
                if reduced[i] is not None and not store.is_settled:  # the step may yet be skipped
                    store.settle(Entries.of(reduced[i].to_row_tensor()).indices)
            if store.early_reads is not None:
                store.early_reads.clear()
                store.early_reads.is_reduced = True


def rejoin_replicas(group: Group, call: str) -> None:
    """Do now what the next reduction would, for the replicas that a late read has parted."""
    if group.size == 1:
        return
    known = {n: store for store, (n, loads) in _compared.get(group, {}).items() if loads == store.loads}
    with agreement(group, call) as terms:
        terms.own = {str(number): _late_mark(store) for number, store in known.items()}
    for number in sorted(known):
        if all(str(number) in marks for marks in terms.each):
            _rejoin(group, known[number], [marks[str(number)] for marks in terms.each])


def _late_mark(store: RowStore) -> str | list[Any] | None:
    """What this rank read between the last reduction and its step. Ranks with equal marks round alike."""
    late = None if store.early_reads is None else store.early_reads.late
    return [len(late), checksum_of(late)] if isinstance(late, np.ndarray) else late


def _rejoin(group: Group, store: RowStore, marks: list[Any]) -> None:
    """Give the rows that may have rounded differently, and their state, the bits of rank 0."""
    if (reads := store.early_reads) is None:
        return
    late, reads.late = reads.late, None
    if all(mark == marks[0] for mark in marks):
        return
    state = None if reads.state is None else reads.state()
    with agreement(group, "GradReducer") as terms:
        terms.own = state is not None  # the optimizer may be gone
    rows = None
    if not any(isinstance(mark, str) for mark in marks):
        own = late if isinstance(late, np.ndarray) else None
        rows = _gathered(group, own, [mark[0] if mark else 0 for mark in marks])
    with locked((store,)):
        store.recall()
        store.settle(rows)
        for array in (store.unsettled, *(state.arrays.values() if state and all(terms.each) else ())):
            values = array if rows is None else array[rows]
            overwrite(group, values, 0)
            if rows is not None:
                array[rows] = values


def _gathered(group: Group, rows: np.ndarray | None, counts: list[int]) -> np.ndarray:
    rows = np.empty(0, np.int64) if rows is None else rows
    return move_rows(group, np.tile(rows, group.size), np.full(group.size, len(rows)), np.array(counts))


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
