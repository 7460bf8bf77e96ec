"""The books of a keyed table: which key has which row, who waits for one, and which rows may be taken."""

from __future__ import annotations

import gc
import math
import threading
import weakref
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from .._base.spare_rows import MOST_ROWS
from .key_index import NO_ROWS, KeyIndex, distinct, present
from .recent_keys import UNUSED, Candidates, RecentKeys
from .tenancy import Claim

# One clock orders the lookups and counts the updates: a lookup adds 1, and an update rounds up to this.
_UPDATE = 2**28
WHOLE_ENTRIES = {"seed": 1, "clock": 1, "policy": 4}  # of the table and not of some key, with their lengths
ENTRIES = ("keys", "last_used", "waiting_keys", "waiting_last_used", "waiting_counts", *WHOLE_ENTRIES)


class Policy(NamedTuple):
    min_count: int
    max_rows: int | None
    max_candidates: int
    init: Any  # a deviation, or a function (rng, shape)

    def packed(self, ranks: int) -> np.ndarray:
        """As int64: `max_rows` for all `ranks` together or 0, and the bits of `init`, NaN for a function."""
        init = np.float64(math.nan if callable(self.init) else self.init).view(np.int64)
        return np.array([self.min_count, (self.max_rows or 0) * ranks, self.max_candidates, init], np.int64)

    @classmethod
    def unpacked(cls, packed: np.ndarray, ranks: int) -> Policy:
        min_count, max_rows, max_candidates = packed[:3].tolist()
        init = float(packed[3:].astype(np.int64).view(np.float64)[0])
        if min(min_count, max_rows + 1, max_candidates) < 1 or init < 0 or init == math.inf:
            raise ValueError(f"policy holds impossible settings: {min_count, max_rows, max_candidates, init}")
        limits = min_count, -(-max_rows // ranks), max_candidates
        min_count, max_rows, max_candidates = (min(limit, MOST_ROWS) for limit in limits)
        return cls(min_count, max_rows or None, max_candidates, init)


class Admission(NamedTuple):
    """What a lookup is about to change."""

    keys: np.ndarray  # those that get a row
    n_rows: int  # of the table afterwards
    reuses_rows: bool
    apply: Callable[[], np.ndarray]  # can't fail; returns the rows of `keys`


class RowAllocator:
    """It holds no values. Callers hold `lock`, and keep Ctrl-C out of the calls that change it."""

    def __init__(self, policy: Policy, seed: int, unset: tuple[str, ...] = ()) -> None:
        self.policy, self.seed, self.clock = policy, seed, 0
        self.unset = unset  # the settings that the user has not chosen, which a load takes from the file
        self.admitted = RecentKeys(policy.max_rows or MOST_ROWS)
        self.waiting = Candidates(policy.max_candidates)
        self.lock = threading.RLock()
        self._claims: deque[weakref.ref[Claim]] = deque()  # since the last step, the earliest first

    def __len__(self) -> int:
        return len(self.admitted)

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

        reuses_rows = len(entering) > 0 and len(admitted) - len(evicted) < len(admitted.row_keys)
        return Admission(entering, admitted.reserve(len(entering) - len(evicted)), reuses_rows, apply)

    def _least_recent(self, count: int, in_use: np.ndarray, now: int) -> np.ndarray:
        if count <= 0:
            return NO_ROWS
        batch = KeyIndex()
        batch.add(in_use[in_use >= 0])

        def unclaimed() -> np.ndarray:
            stamps, since = self.admitted.stamps, self._claimed_since()
            return self.admitted.oldest(count, now, lambda r: (batch.find(r) >= 0) | (stamps[r] >= since))

        if len(rows := unclaimed()) < count and self._claims:
            gc.collect()  # a gradient that was given up may linger in a cycle
            rows = unclaimed()
        if len(rows) < count:
            raise ValueError(
                f"max_rows is {self.admitted.most}, but {self.admitted.most + count - len(rows)} rows are "
                "needed at once: for the keys of this lookup, and those of gradients that wait for a step"
            )
        return rows

    def note_use(self, rows: np.ndarray) -> None:
        self.clock += 1
        self.admitted.touch(rows, self.clock)

    def claim(self) -> Claim:
        """Keep the rows of the last lookup from other keys, until `end_step` or the claim's end."""
        self._claimed_since()
        claim = Claim(self.clock)
        self._claims.append(weakref.ref(claim))
        return claim

    def _claimed_since(self) -> float:
        while self._claims:
            if (claim := self._claims[0]()) is not None and claim.time < math.inf:
                return claim.time
            self._claims.popleft()
        return math.inf

    def end_step(self, *, applied: bool) -> None:
        """Note that a step was applied or given up, so that no gradient is waiting for one."""
        with self.lock:
            if applied:
                self.clock += _UPDATE - self.clock % _UPDATE
            while self._claims:
                if (claim := self._claims.pop()()) is not None:
                    claim.close()

    def remove(self, keys: np.ndarray) -> int:
        rows = present(self.admitted.find(keys))
        self.waiting.drop(present(self.waiting.find(keys)))
        self.admitted.drop(rows)
        return len(rows)

    def evict(self, idle_steps: int) -> int:
        since = min(max(0, self.clock // _UPDATE - idle_steps) * _UPDATE, self._claimed_since())
        rows = np.flatnonzero(self.admitted.stamps < since)
        self.admitted.drop(rows)
        return len(rows)

    def entries(self, ranks: int = 1) -> dict[str, np.ndarray]:
        """All that a checkpoint holds, as int64 vectors. The first two have an element for each row."""
        admitted, waiting = self.admitted, self.waiting
        vectors = admitted.row_keys, admitted.stamps, waiting.row_keys, waiting.stamps, waiting.counts
        whole = np.array([self.seed]), np.array([self.clock]), self.policy.packed(ranks)
        return dict(zip(ENTRIES, (*vectors, *whole), strict=True))

    def policy_for(self, saved: Mapping[str, np.ndarray], ranks: int) -> Policy:
        """This allocator's policy, with the `saved` settings for those that the user has not chosen."""
        found = Policy.unpacked(saved["policy"], ranks)
        if "init" in self.unset and math.isnan(found.init):
            raise ValueError("its init was a function, which is not saved; give this table the same init")
        if found.max_rows is not None:  # keys don't spread evenly over another number of ranks
            found = found._replace(max_rows=max(found.max_rows, len(saved["keys"])))
        return self.policy._replace(**{name: getattr(found, name) for name in self.unset})

    def restored(self, saved: Mapping[str, np.ndarray], policy: Policy) -> RowAllocator:
        """A allocator with `policy`, and what `entries` of another gave."""
        keys, stamps, *waiting, seed, clock = (saved[name] for name in ENTRIES if name != "policy")
        allocator = RowAllocator(policy, int(seed[0]), self.unset)
        if len(keys) > allocator.admitted.most:
            raise ValueError(f"it has {len(keys)} rows, but max_rows is {allocator.admitted.most}")
        if len(waiting[0]) > allocator.waiting.most:
            newest = np.argsort(np.where(waiting[1] == UNUSED, -1, waiting[1]), kind="stable")
            waiting = [vector[newest[-allocator.waiting.most :]] for vector in waiting]
        allocator.admitted.fill(keys, stamps)
        allocator.waiting.fill(waiting[0], waiting[1])
        allocator.waiting.counts[:] = waiting[2]
        allocator.clock = max(int(t.max(initial=clock[0], where=t != UNUSED)) for t in (stamps, waiting[1]))
        return allocator

    def __reduce__(self) -> tuple[Any, ...]:
        return RowAllocator, (self.policy, self.seed, self.unset), {"entries": self.entries()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(vars(self.restored(state["entries"], self.policy)))


def checked_entries(saved: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """`saved`, if it could be what `RowAllocator.entries` gave."""
    entries = {name: np.asarray(saved[name]) for name in ENTRIES}
    for name, vector in entries.items():
        if vector.ndim != 1 or vector.dtype.kind != "i" or vector.itemsize != 8:
            raise ValueError(f"{name} must be a vector of int64, got {vector.dtype} of shape {vector.shape}")
        first = entries["waiting_keys" if name.startswith("waiting") else "keys"]
        if len(vector) != (length := WHOLE_ENTRIES.get(name, len(first))):
            raise ValueError(f"{name} must have length {length}, got {len(vector)}")
        if not name.endswith(("keys", "seed", "policy")):
            for number in vector[
                (vector < 0) | ((vector >= 2**62) & ((vector != UNUSED) | ("used" not in name)))
            ]:
                raise ValueError(f"{name} must be from 0 to 2**62, got {number}")
    return entries
