"""The row store: a table's rows, their layout, and the state that optimizers keep for each row."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ._backlog import Backlog
from ._checks import as_table
from ._disk import IN_MEMORY, Directory, mapping_of, scattered_access, zeros_on_disk
from ._dtypes import accumulator
from ._memory import zeros
from ._rules import Rule


class Shard(NamedTuple):
    """Says that a store holds the rows that `partition` gives to process `rank` of `size`.

    A keyed store has None for that: its keys go by their hashes.
    """

    partition: Any
    rank: int
    size: int


class Layout(NamedTuple):
    """What the rows of a store are rows of. A checkpoint needs that to put each back in its place."""

    fields: tuple[int, ...] | None = None  # the row counts of several tables that are stacked in one
    placement: str = "replicated"  # over the processes; or "sharded", or "local"
    shard: Shard | None = None

    @property
    def is_partial(self) -> bool:
        """Whether other processes hold the other rows of a layer's table."""
        return self.shard is not None and self.shard.size > 1


PLAIN = Layout()
_read_log: ContextVar[list[RowStore] | None] = ContextVar("rowtensor_read_log", default=None)


class RowStore:
    """One trainable array, and the door through which it is read. `Step` is the door for updates."""

    version = 0  # counts the writes
    backlog: Backlog | None = None  # the deferred steps that some rows have yet to take

    def __init__(self, rows: np.ndarray, layout: Layout = PLAIN) -> None:
        self.unsettled = rows  # the memory as it is: valid only for the rows that `reading` was told of
        self.layout = layout
        self.is_mapped = mapping_of(rows) is not None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.unsettled.shape

    @property
    def dtype(self) -> np.dtype:
        return self.unsettled.dtype

    def read(self) -> np.ndarray:
        """The whole array, settled. It is not a copy, so the next deferred step leaves it stale."""
        if (log := _read_log.get()) is not None:
            log.append(self)
        if self.backlog is not None:
            self.settle()
        return self.unsettled

    @property
    def is_settled(self) -> bool:
        return self.backlog is None

    def settle(self, rows: np.ndarray | None = None) -> None:
        """Bring these checked `rows` (contiguous int64) up to date, or all of them."""
        if (backlog := self.backlog) is not None:
            steps = backlog.steps
            backlog.settle(as_pairs(self.unsettled), rows)
            # Another thread may have made a step meanwhile, which the rows still owe.
            if rows is None and backlog.steps == steps and self.backlog is backlog:
                self.backlog = None

    def reading(self, rows: np.ndarray) -> AbstractContextManager[None]:
        """Return a block in which these checked `rows` of `unsettled` may be read. It settles them."""
        if self.backlog is not None:
            self.settle(rows)
        return scattered_access(self.unsettled) if self.is_mapped else IN_MEMORY

    def replace(self, rows: np.ndarray) -> None:
        """Hold another array from now on."""
        self.settle()  # for the state's sake
        self.unsettled, self.is_mapped = rows, mapping_of(rows) is not None
        self.mark_written()

    def mark_written(self) -> None:
        self.version += 1

    def __getstate__(self) -> dict[str, Any]:
        return {"unsettled": self.read(), "layout": self.layout}

    def __setstate__(self, state: dict[str, Any]) -> None:
        RowStore.__init__(self, state["unsettled"], state["layout"])

    def attach(self, rule: Rule, directory: Directory = None) -> RowState:
        """Allocate the state that `rule` keeps for these rows, in memory or in files in `directory`."""
        table = as_pairs(self.unsettled)
        shape, dtype = table.shape[:1] if rule.row_wise else table.shape, accumulator(table.dtype)
        on_disk = directory is not None and table.size > 0
        arrays = {
            name: zeros_on_disk(shape, dtype, directory) if on_disk else zeros(shape, dtype)
            for name in rule.state
        }
        if rule.initial:
            arrays[rule.state[0]].fill(rule.initial)
        state = RowState(arrays, os.getpid() if on_disk and arrays else None)
        state.is_zero = not rule.initial
        return state

    def reattach(self, state: RowState) -> None:
        """Learn of state that was copied together with this store."""

    def arrays_to_load(self, state: RowState, saved: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """The arrays into which the `saved` ones of `state` are to be copied, if they fit."""
        return state.arrays

    def fitted(self, gradient: Any) -> Any:
        """`gradient` as it applies to the present rows."""
        return gradient

    def end_step(self, *, applied: bool) -> None:
        """Note that a step has been applied to the store, or has passed it by."""
        self.version += applied


class RowState:
    """One optimizer's arrays for the rows of one store, by name."""

    is_zero = False  # known to be, because the arrays are new and nobody has had them
    is_loaded = False  # since the last step
    process: int | None = None

    def __init__(self, arrays: dict[str, np.ndarray], process: int | None = None) -> None:
        self.arrays = arrays
        self.process = process  # if the arrays are files, the one process that may write to them

    def select(self, names: Iterable[str]) -> list[np.ndarray]:
        """The arrays, to be written to."""
        if self.process is not None:
            self.check_writable()
        return [*map(self.arrays.__getitem__, names)]

    def check_writable(self) -> None:
        if self.process is not None and self.process != os.getpid():
            raise RuntimeError(
                "this optimizer keeps its state in state_dir, in files that the parent of this forked "
                "process still uses; build an optimizer here, or train a copy.deepcopy of this one"
            )

    def __reduce__(self) -> tuple[Any, ...]:
        return RowState, (self.arrays,)  # a copy is in memory


@contextmanager
def logging_reads() -> Iterator[list[RowStore]]:
    """List the stores that the block reads whole, to learn which tables a user's `state_dict` holds."""
    log: list[RowStore] = []
    token = _read_log.set(log)
    try:
        yield log
    finally:
        _read_log.reset(token)


def as_pairs(array: np.ndarray) -> np.ndarray:
    """A complex array as a real view with a last axis of two. A real one as it is."""
    return array[..., None].view(array.real.dtype) if array.dtype.kind == "c" else array


def as_store(table: ArrayLike | RowStore) -> RowStore:
    """A store, or a store around an array. Either must have rows."""
    if not isinstance(table, RowStore):
        return RowStore(as_table(table))
    if not table.unsettled.ndim:
        as_table(table.unsettled)  # which raises
    return table
