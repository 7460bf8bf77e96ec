"""A row store whose rows are found by key. The NumPy, PyTorch and sharded layers are shells around it."""

from __future__ import annotations

import functools
import math
import numbers
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from statistics import NormalDist
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike
from xxhash import xxh3_64_hexdigest

from .. import _kernels
from .._base.checks import as_int, as_values
from .._base.disk import mapping_of
from .._base.dtypes import as_dtype, cast, has_kernel, native
from .._base.memory import empty, zeros
from .._base.spare_rows import MOST_ROWS
from .._kernels import locked, uninterrupted
from .._lookups.lookup import LookupPlan
from .._table.store import PLAIN, Layout
from .._table.stored_array import stored_view
from .allocator import ENTRIES, WHOLE_ENTRIES, Policy, RowAllocator, checked_entries
from .growing_store import GrowingStore
from .key_index import distinct
from .keys import as_keys, owners_of
from .recent_keys import UNUSED
from .tenancy import Claim

_ALONE = nullcontext()


class _DefaultCount(int):
    """A default that can be told from the same number given by the user."""


class _DefaultDeviation(float):
    """The same for a float."""


def _as_size(value: Any, name: str) -> int:
    return min(as_int(value, name, minimum=1), MOST_ROWS)


class KeyedStore(GrowingStore):
    """Rows, and the allocator that says whose they are."""

    # The layers' defaults. Each can be told from the same number given by the user.
    MIN_COUNT: int = _DefaultCount(1)
    MAX_CANDIDATES: int = _DefaultCount(1_000_000)
    MAX_ROWS: int = _DefaultCount(2**31)
    INIT: float = _DefaultDeviation(0.01)

    MOST_ROWS = MOST_ROWS  # that any keyed table can have
    NO_ROW = -1  # stands for the row of a key that has none

    # What a layer does to keys on their way here.
    as_keys = staticmethod(as_keys)
    distinct = staticmethod(distinct)
    owners_of = staticmethod(owners_of)

    def __init__(self, rows: np.ndarray, allocator: RowAllocator, layout: Layout = PLAIN) -> None:
        super().__init__(
            rows, MOST_ROWS if "max_rows" in allocator.unset else allocator.admitted.most, layout
        )
        self.allocator = allocator
        self._saved_ages: list[weakref.ref[np.ndarray]] = []  # of the state dicts that show these very rows

    @staticmethod
    def no_rows(dim: int, dtype: DTypeLike) -> np.ndarray:
        """The rows of a keyed table that has no keys yet."""
        dtype = as_dtype(dtype)
        if not has_kernel(dtype):
            raise TypeError(f"dtype must be float16, bfloat16, float32 or float64, got {dtype}")
        return zeros((0, as_int(dim, "dim", minimum=1)), native(dtype))

    @staticmethod
    def new_allocator(
        min_count: int, max_rows: int | None, max_candidates: int, init: Any, seed: Any
    ) -> RowAllocator:
        """An allocator for a layer's arguments, which it checks."""
        if not callable(init):
            if not isinstance(init, numbers.Real):
                raise TypeError(f"init must be a standard deviation or a function (rng, shape), got {init!r}")
            if not 0 <= float(init) < math.inf:
                raise ValueError(f"init must be a finite standard deviation, not negative, got {init!r}")
        policy = Policy(
            _as_size(min_count, "min_count"),
            None if max_rows is None or max_rows is KeyedStore.MAX_ROWS else _as_size(max_rows, "max_rows"),
            _as_size(max_candidates, "max_candidates"),
            init if callable(init) else float(init),
        )
        if not (seed is None or isinstance(seed, np.random.Generator)):
            seed = as_int(seed, "seed", minimum=0)
        arguments = zip(Policy._fields, (min_count, max_rows, max_candidates, init), strict=True)
        unset = tuple(name for name, x in arguments if isinstance(x, _DefaultCount | _DefaultDeviation))
        return RowAllocator(policy, int(np.random.default_rng(seed).bit_generator.random_raw()) >> 1, unset)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.read(), self.allocator, self.layout)

    def __copy__(self) -> KeyedStore:
        return self  # two stores could not share one allocator

    def replace(self, rows: np.ndarray) -> None:
        if (rows.shape, rows.dtype) != (self.shape, self.dtype):
            raise ValueError(
                f"a keyed table needs {self.dtype} rows of shape {self.shape}, one for each key, "
                f"got {rows.dtype} of shape {rows.shape}"
            )
        if mapping_of(rows) is not None:
            raise ValueError(
                "a keyed table can't be in a file or in shared memory: its keys would not be there, and its "
                "rows move as it grows; keep it with sg.save"
            )
        super().replace(rows)
        self._saved_ages = []

    def _switch_to(self, rows: np.ndarray) -> None:
        if self._saved_ages and not np.may_share_memory(rows, self.unsettled):
            self._saved_ages = []
        super()._switch_to(rows)

    def _is_shown(self, apart_from: np.ndarray | None = None) -> bool:
        """Whether a kept state dict shows these very rows beside their keys. If so, none may change hands."""
        shown = [ages for saved in self._saved_ages if (ages := saved()) is not None and len(ages)]
        return any(apart_from is None or not np.may_share_memory(ages, apart_from) for ages in shown)

    def fingerprint(self) -> str | None:
        """Tells which key has which row."""
        if self.layout.shard is not None:
            return None
        return xxh3_64_hexdigest(self.allocator.admitted.row_keys.astype("<i8", copy=False).data)

    def end_step(self, *, applied: bool) -> None:
        super().end_step(applied=applied)
        self.allocator.end_step(applied=applied)

    @contextmanager
    def finding(self, keys: np.ndarray) -> Iterator[np.ndarray]:
        """Give the row of each of these checked keys, or NO_ROW. Within the block none changes hands."""
        with self.allocator.lock:
            yield self.allocator.admitted.find(keys)

    def admit(
        self,
        keys: np.ndarray,
        occurrences: np.ndarray | None = None,
        consent: AbstractContextManager[Any] = _ALONE,
    ) -> tuple[np.ndarray, Claim]:
        """Count and admit these checked keys. Return the row of each, or NO_ROW, and a claim to those rows.

        Each stands for one occurrence, or for its `occurrences`. All that can fail is done within `consent`,
        which may refuse too, by raising on its way out.
        """
        flat, admit = keys.ravel(), None
        with locked((self,)), (allocator := self.allocator).lock:
            with consent:
                rows = allocator.admitted.find(flat)
                if rows.min(initial=0) < 0:
                    admit = self._prepare_admission(flat, rows, occurrences)
            with _ALONE if admit is None else uninterrupted:
                if admit is not None:
                    admit()
                allocator.note_use(rows)
            claim = allocator.claim()
            self.claim = weakref.ref(claim)
        return rows.reshape(keys.shape), claim

    def _prepare_admission(
        self, keys: np.ndarray, rows: np.ndarray, occurrences: np.ndarray | None
    ) -> Callable[[], None]:
        admission, before = self.allocator.prepare_admission(keys, rows, occurrences), len(self.unsettled)
        write = self._prepare_start(admission.keys)
        grow = self.prepare_resize(admission.n_rows, moves=admission.reuses_rows and self._is_shown())
        if admission.reuses_rows:
            self.recall()
            self.tenancy.reserve(before)

        def admit() -> None:
            given = admission.apply()
            grow()
            self.restart(given[given < before])
            write(self.unsettled, given)

        return admit

    def _prepare_start(self, keys: np.ndarray) -> Callable[[np.ndarray, np.ndarray], None]:
        """Return a function that writes the starting values of `keys` to some rows of a table."""
        init, seed = self.allocator.policy.init, self.allocator.seed
        dim, dtype = self.unsettled.shape[1], self.dtype
        if not callable(init):
            choices = _normal_quantiles(init, dtype)
            return lambda table, rows: _kernels.draw_rows(table, rows, keys, seed, choices)
        values = empty((len(keys), dim), dtype)
        for i, key in enumerate(keys.view(np.uint64).tolist()):
            row = as_values(init(np.random.default_rng([seed, key]), (1, dim)), "what init returns")
            if row.shape != (1, dim):
                raise ValueError(
                    f"init must return an array of the shape it is given, {1, dim}, got {row.shape}"
                )
            values[i : i + 1] = cast(row, dtype)
        return lambda table, rows: table.__setitem__(rows, values)

    def keys(self) -> np.ndarray:
        with self.allocator.lock:
            return self.allocator.admitted.keys()

    def vectors(self, keys: ArrayLike) -> np.ndarray:
        with self.finding(as_keys(keys)) as rows:
            return LookupPlan.run(self, rows, padding_idx=self.NO_ROW)[0]

    def remove(self, keys: ArrayLike) -> int:
        checked = as_keys(keys)
        with locked((self,)), self.allocator.lock, uninterrupted:
            return self.allocator.remove(checked)

    def evict(self, idle_steps: int) -> int:
        idle_steps = as_int(idle_steps, "idle_steps", minimum=0)
        with locked((self,)), self.allocator.lock, uninterrupted:
            return self.allocator.evict(idle_steps)

    def describe(self) -> str:
        policy, (_, dim) = self.allocator.policy, self.shape
        limits = f"min_count={policy.min_count}, max_rows={policy.max_rows}"
        return f"{len(self.allocator)} keys, dim={dim}, {limits}, dtype={self.dtype}"

    @property
    def _ranks(self) -> int:
        return 1 if self.layout.shard is None else self.layout.shard.size

    def entries(self) -> dict[str, np.ndarray]:
        """The allocator's own entries."""
        return self.allocator.entries(self._ranks)

    def saved_entries(self) -> dict[str, np.ndarray]:
        """Copies of them, to go with the present rows. The table moves before one of those changes hands."""
        with locked((self,)):
            entries = {name: array.copy() for name, array in self.entries().items()}
            alive = [saved for saved in self._saved_ages if saved() is not None]
            self._saved_ages = [*alive, weakref.ref(entries["last_used"])]
        return entries

    def state_dict(self, name: str) -> dict[str, np.ndarray]:
        """The rows themselves under `name`, and the allocator's entries under names that start with it."""
        with locked((self,)):
            state: dict[str, np.ndarray] = {name: stored_view(self.read(), self, False)}
            entries = self.saved_entries()
        for entry, array in entries.items():
            view = state[f"{name}.{entry}"] = stored_view(array, self, True)
            view.entry = entry
            if entry in WHOLE_ENTRIES and self.layout.shard is not None:
                view.layout = PLAIN
        return state

    def prepare_state(self, state: Mapping[str, Any], name: str) -> Callable[[], None]:
        """`prepare_load`, for what `state_dict` gave under `name`."""
        saved, shape = {entry: state[f"{name}.{entry}"] for entry in ENTRIES}, np.shape(state[name])
        if shape == self.shape and all(
            getattr(saved[entry], "store", None) is self and np.array_equal(saved[entry], array)
            for entry, array in self.entries().items()
        ):
            return lambda: None  # as in the passes of sg.load, which reads the allocator itself
        try:
            return self.prepare_load(saved, shape)
        except ValueError as error:
            raise ValueError(f"the state of the keyed table {name!r} is refused: {error}") from None

    def share_of(self, saved: Mapping[str, Any]) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """Return the rows of a saved table that belong in this store, and their saved entries."""
        entries, shard = checked_entries(saved), self.layout.shard
        # A free row goes where its last key did, so the same ranks get back the very rows that they saved.
        rows, waiting = (
            np.arange(len(keys))
            if shard is None
            else np.flatnonzero(owners_of(keys, shard.size) == shard.rank)
            for keys in (entries["keys"], entries["waiting_keys"])
        )
        if len(rows) > self._most_rows:
            rows = rows[entries["last_used"][rows] != UNUSED]
        for name in entries.keys() - set(WHOLE_ENTRIES):
            entries[name] = entries[name][waiting if name.startswith("waiting") else rows]
        return rows, entries

    def prepare_load(
        self, saved: Mapping[str, Any], shape: tuple[int, ...], own_ages: np.ndarray | None = None
    ) -> Callable[[], None]:
        """Return a function that takes over a saved allocator, after which the caller fills rows of `shape`.

        `own_ages` are from a state dict that the caller took just for this load, so the table needn't move.
        """
        entries = checked_entries(saved)
        allocator = self.allocator.restored(entries, self.allocator.policy_for(entries, self._ranks))
        before, after = self.allocator.admitted, allocator.admitted
        if shape != (wanted := (len(after.row_keys), self.shape[1])):
            raise ValueError(f"its rows must have shape {wanted}, one for each key, got {shape}")
        if (shard := self.layout.shard) and (owners_of(after.row_keys, shard.size) != shard.rank).any():
            raise ValueError(f"it has keys that do not belong on rank {shard.rank} of {shard.size}")
        both = slice(min(len(before.row_keys), len(after.row_keys)))
        changed = np.ones(len(before.row_keys), bool)
        changed[both] = (before.row_keys[both] != after.row_keys[both]) | (before.stamps[both] == UNUSED)
        loaded = [state for state in self._states if state.is_loaded]
        # State that was loaded for the present keys follows them. Any other may be waiting for this table.
        present = self.fingerprint() if loaded else None
        following = [state for state in loaded if present is not None and state.loaded_for == present]
        spared = [state for state in loaded if state not in following]
        self.read()
        self.tenancy.reserve(len(changed))
        resize = self.prepare_resize(
            shape[0], for_load=True, moves=self._is_shown(own_ages) and bool(changed.any())
        )

        def load() -> None:
            with uninterrupted:
                resize()
                self.restart(np.flatnonzero(changed), spared)
                self.allocator = allocator
                for state in following:
                    state.is_loaded = False

        return load


@functools.lru_cache(16)
def _normal_quantiles(deviation: float, dtype: np.dtype) -> np.ndarray:
    """65,536 equally likely values of a normal distribution. Picking one is far quicker than computing it."""
    upper = np.array(list(map(NormalDist().inv_cdf, ((np.arange(2**15) + 2**15 + 0.5) / 2**16).tolist())))
    return cast(np.concatenate([-upper[::-1], upper]).astype(np.float32) * np.float32(deviation) + 0, dtype)
