"""The books of a keyed table: which key has which row, who waits for one, and which rows may be taken."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from ._key_index import NO_ROWS, KeyIndex, distinct, present
from ._recent_keys import UNUSED, Candidates, RecentKeys
from ._room import MOST_ROWS

# One clock orders the lookups and counts the updates: a lookup adds 1, and an update rounds up to this.
_UPDATE = 2**28
WHOLE_ENTRIES = ("seed", "clock")  # of the table, and not of some key
ENTRIES = ("keys", "last_used", "waiting_keys", "waiting_last_used", "waiting_counts", *WHOLE_ENTRIES)


class Policy(NamedTuple):
    min_count: int
    max_rows: int | None
    max_candidates: int
    init: Any  # a deviation, or a function (rng, shape)


class Admission(NamedTuple):
    """What a lookup is about to change."""

    keys: np.ndarray  # those that get a row
    n_rows: int  # of the table afterwards
    apply: Callable[[], np.ndarray]  # can't fail; returns the rows of `keys`


class Roster:
    """It holds no values. Callers hold `lock`, and keep Ctrl-C out of the calls that change it."""

    def __init__(self, policy: Policy, seed: int) -> None:
        self.policy, self.seed, self.clock = policy, seed, 0
        self.admitted = RecentKeys(policy.max_rows or MOST_ROWS)
        self.waiting = Candidates(policy.max_candidates)
        self.lock = threading.RLock()
        # The rows that a gradient may list: as a set, and as lookups that have yet to be entered in it.
        self._pending: KeyIndex | None = None
        self._pending_lookups: list[np.ndarray] = []
        self._unentered = 0
        self._held = NO_ROWS  # pending rows whose keys were removed; a new key would get their gradient

    def __len__(self) -> int:
        return len(self.admitted) - len(self._held)

    def prepare_admission(
        self, keys: np.ndarray, rows: np.ndarray, occurrences: np.ndarray | None
    ) -> Admission:
        """Plan for the `keys` whose `rows` are -1. Applying the plan fills in those that it admits."""
        admitted, now = self.admitted, self.clock + 1
        unknown = np.flatnonzero(rows < 0)
        new, places = distinct(keys[unknown])
        enters: Any = slice(None)
        count = None
        if self.policy.min_count > 1 or len(self.waiting):
            totals = np.bincount(places, None if occurrences is None else occurrences[unknown])
            enters, count = self.waiting.prepare_count(new, totals, self.policy.min_count, now)
        entering = new[enters]
        evicted = self._least_recent(len(admitted) + len(entering) - admitted.most, rows, now)

        def apply() -> np.ndarray:
            if count is not None:
                count()
            admitted.drop(evicted)
            given = np.full(len(new), -1)
            given[enters] = admitted.insert(entering, now)
            rows[unknown] = given[places]
            return given[enters]

        return Admission(entering, admitted.reserve(len(entering) - len(evicted)), apply)

    def _least_recent(self, count: int, in_use: np.ndarray, now: int) -> np.ndarray:
        if count <= 0:
            return NO_ROWS
        batch = KeyIndex()
        batch.add(in_use[in_use >= 0])
        rows = self.admitted.oldest(
            count, now, lambda rows: (batch.find(rows) >= 0) | self._are_pending(rows)
        )
        if len(rows) < count:
            raise ValueError(
                f"max_rows is {self.admitted.most}, but {self.admitted.most + count - len(rows)} rows are "
                "needed at once: for the keys of this lookup, and those differentiated since the last step"
            )
        return rows

    def note_use(self, rows: np.ndarray) -> None:
        self.clock += 1
        self.admitted.touch(rows, self.clock)

    def note_pending(self, rows: np.ndarray) -> None:
        """Keep `rows`, an array that will not change, from other keys until `end_step`."""
        self._pending_lookups.append(rows)
        self._unentered += len(rows) + 16
        if self._unentered > max(2**20, len(self.admitted)):  # no step may ever come
            self._are_pending(NO_ROWS)

    def _are_pending(self, rows: np.ndarray) -> np.ndarray:
        if self._pending_lookups:
            if self._pending is None:
                self._pending = KeyIndex()
            self._pending.add(np.concatenate(self._pending_lookups))
            self._pending_lookups, self._unentered = [], 0
        return np.zeros(len(rows), bool) if self._pending is None else self._pending.find(rows) >= 0

    def end_step(self, *, applied: bool, still_pending: Iterable[np.ndarray] = ()) -> None:
        """Note that a step was applied or given up, so that no gradient is waiting for one."""
        with self.lock:
            if applied:
                self.clock += _UPDATE - self.clock % _UPDATE
            self._pending, self._pending_lookups, self._unentered = None, list(still_pending), 0
            if len(self._held):
                held, self._held = self._held, NO_ROWS
                self._hold_or_recycle(held)

    def _hold_or_recycle(self, rows: np.ndarray) -> None:
        is_pending = self._are_pending(rows)
        self._held = np.concatenate([self._held, rows[is_pending]])
        self.admitted._recycle(rows[~is_pending])

    def remove(self, keys: np.ndarray) -> int:
        rows = present(self.admitted.find(keys))
        self.waiting.drop(present(self.waiting.find(keys)))
        self.admitted.drop(rows, recycle=False)
        self._hold_or_recycle(rows)
        return len(rows)

    def evict(self, idle_steps: int) -> int:
        since = max(0, self.clock // _UPDATE - idle_steps) * _UPDATE
        rows = np.flatnonzero(self.admitted.stamps < since)
        rows = rows[~self._are_pending(rows)]
        self.admitted.drop(rows)
        return len(rows)

    def entries(self) -> dict[str, np.ndarray]:
        """All that a checkpoint holds, as int64 vectors. The first two have an element for each row."""
        admitted, waiting = self.admitted, self.waiting
        vectors = admitted.row_keys, admitted.stamps, waiting.row_keys, waiting.stamps, waiting.counts
        return dict(zip(ENTRIES, (*vectors, np.array([self.seed]), np.array([self.clock])), strict=True))

    def restored(self, saved: Mapping[str, np.ndarray]) -> Roster:
        """A roster with this one's policy, and what `entries` of another gave."""
        keys, stamps, *waiting, seed, clock = (saved[name] for name in ENTRIES)
        if len(keys) > self.admitted.most:
            raise ValueError(f"it has {len(keys)} rows, but max_rows is {self.admitted.most}")
        if len(waiting[0]) > self.waiting.most:
            newest = np.argsort(np.where(waiting[1] == UNUSED, -1, waiting[1]), kind="stable")
            waiting = [vector[newest[-self.waiting.most :]] for vector in waiting]
        roster = Roster(self.policy, int(seed[0]))
        roster.admitted.fill(keys, stamps)
        roster.waiting.fill(waiting[0], waiting[1])
        roster.waiting.counts[:] = waiting[2]
        roster.clock = max(int(t.max(initial=clock[0], where=t != UNUSED)) for t in (stamps, waiting[1]))
        return roster

    def __reduce__(self) -> tuple[Any, ...]:
        return Roster, (Policy(*self.policy), self.seed), {"entries": self.entries()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(vars(self.restored(state["entries"])))


def checked_entries(saved: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """`saved`, if it could be what `Roster.entries` gave."""
    entries = {name: np.asarray(saved[name]) for name in ENTRIES}
    for name, vector in entries.items():
        if vector.ndim != 1 or vector.dtype.kind != "i" or vector.itemsize != 8:
            raise ValueError(f"{name} must be a vector of int64, got {vector.dtype} of shape {vector.shape}")
        first = entries["waiting_keys" if name.startswith("waiting") else "keys"]
        if len(vector) != (length := 1 if name in WHOLE_ENTRIES else len(first)):
            raise ValueError(f"{name} must have length {length}, got {len(vector)}")
        if not name.endswith(("keys", "seed")):
            for number in vector[
                (vector < 0) | ((vector >= 2**62) & ((vector != UNUSED) | ("used" not in name)))
            ]:
                raise ValueError(f"{name} must be from 0 to 2**62, got {number}")
    return entries
