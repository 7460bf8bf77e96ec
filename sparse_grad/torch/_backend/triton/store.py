"""A table with its state and history: reading rows as they should be, and writing them back."""

import functools
import threading
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from rowtensor.lowlevel import uninterrupted

from .formulas import HAS_M, HAS_V, HAS_X, ROLES, ROW_WISE
from .history import History, OwedStep, replayed, stamps_of
from .jobs import (
    HORIZON,
    INDICES,
    LOGS,
    NOW,
    SETTINGS,
    STAMPS,
    WEIGHTS,
    Job,
    Jobs,
    M,
    V,
    X,
    array_at,
    own_tile,
)
from .launching import TYPES, kernel, load_wide, store_rounded, tile, wide

#: Held from reading a history's length until the kernel that relies on it is queued.
lock = threading.RLock()


class Store:
    def __init__(self, weight: Tensor, state: dict[str, Tensor], is_borrowed: bool = False) -> None:
        self.weight, self.device, self.shape = weight, weight.device, weight.shape
        self.length, self.width = weight.shape[:1].numel(), weight.shape[1:].numel()
        self.state: list[Tensor | None] = [None] * 3  # by role
        for name, tensor in state.items():
            self.state[ROLES[name]] = tensor
        self.history: History | None = None  # from the first deferred step on
        self._streams: set[Any] = set()

    @property
    def now(self) -> int:
        """The most steps that a row may be owed."""
        return 0 if self.history is None else self.history.now

    @property
    def is_behind(self) -> bool:
        return self.now > 0

    def can_take(self, step: OwedStep | None) -> bool:
        """Whether it need not be settled before a step that is deferred, or before one that isn't."""
        history = self.history
        return history is None or not history.now or (step is not None and history.can_take(step))

    def note_stream(self) -> None:
        self._streams.add(self._current_stream())

    def join_streams(self) -> None:
        """Have the streams that use it wait for each other, on the device.

        Users order their streams for a read, such as a checkpoint's, and don't know that it may write.
        """
        current = self._current_stream()
        for other in self._streams - {current}:
            current.wait_stream(other)
            other.wait_stream(current)

    def _current_stream(self) -> Any:
        return torch.get_device_module(self.device).current_stream(self.device)

    def job(self) -> Job:
        """Its items are all the rows."""
        job = Job(self.device, self.length, self.length, weights=self.weight)
        job.m, job.v, job.x = self.state
        if (history := self.history) is not None:
            job.now, job.horizon = history.now, history.horizon
            job.stamps, job.settings, job.logs = history.stamps, history.settings, history.logs
        return job


open_store = Store


@functools.cache
def constants_for(dtype: torch.dtype, width: int, traits: int, is_pass: bool = False) -> Mapping[str, Any]:
    """Those of a kernel that works on a table's rows."""
    shape = tile(width, is_pass, bool(traits & ROW_WISE.value))
    return {"TYPE": TYPES[dtype], "WIDE": TYPES[wide(dtype)], "TRAITS": traits, **shape}


def catch_up(stores: Sequence[Any], rows: Sequence[Tensor | None]) -> None:
    if stores:
        with lock, uninterrupted:
            _catch_up([(store, listed) for store, listed in zip(stores, rows, strict=True) if store.now])


def _catch_up(behind: list[tuple[Any, Tensor | None]]) -> None:
    launches = defaultdict(list)
    for store, listed in behind:
        job = store.job()
        if listed is not None:
            job.n_items, job.indices = len(listed), listed.sort().values
        kind = store.weight.dtype, store.width, store.history.traits | job.alignment(), listed is None
        launches[store.device, kind].append(job)
    queued = [prepared_settling(jobs, *kind) for (_, kind), jobs in launches.items()]
    for store, _ in behind:
        store.join_streams()
    for settle in queued:
        settle()
    for store, listed in behind:
        store.join_streams()
        if listed is None:
            store.history.clear()


def prepared_settling(listed: list[Job], dtype: torch.dtype, width: int, traits: int, is_pass: bool) -> Any:
    constants = constants_for(dtype, width, traits, is_pass)
    return Jobs(listed, constants["ROWS"]).prepared(_settle, IS_PASS=is_pass, **constants)


@kernel
def _settle(
    records: tl.tensor,
    n_jobs: tl.int32,
    IS_PASS: tl.constexpr,
    TYPE: tl.constexpr,
    WIDE: tl.constexpr,
    TRAITS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Write the steps that are owed to a job's sorted indices, or to all its rows, which then start anew."""
    job, row, is_row = own_tile(records, n_jobs, ROWS)
    if not IS_PASS:
        index = tl.load(job + INDICES).to(tl.pointer_type(tl.int64)) + row
        previous = tl.load(index - 1, is_row & (row > 0), -1)
        row = tl.load(index, is_row, -1)
        is_row &= row != previous
    weights, ms, vs, xs = arrays_of(job, TYPE, WIDE, TRAITS)
    stamps, settings, logs, now, horizon = history_of(job, WIDE)
    stamp = stamps_of(stamps, row, is_row, now)
    for first_column in range(0, WIDTH, COLUMNS):
        column = first_column + tl.arange(0, COLUMNS)[None, :]
        w, m, v, x = load_rows(weights, ms, vs, xs, row, stamp < now, column, WIDTH, TRAITS)
        w, m, v, x = replayed(w, m, v, x, stamp, settings, logs, now, horizon, WIDTH, TRAITS)
        store_rows(weights, ms, vs, xs, w, m, v, x, row, stamp < now, column, WIDTH, TRAITS)
    tl.store(stamps + row, 0 if IS_PASS else now, is_row)


@triton.jit
def arrays_of(
    job: tl.tensor, TYPE: tl.constexpr, WIDE: tl.constexpr, TRAITS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    weights, ms = array_at(tl.load(job + WEIGHTS), TYPE, TRAITS), array_at(tl.load(job + M), WIDE, TRAITS)
    return weights, ms, array_at(tl.load(job + V), WIDE, TRAITS), array_at(tl.load(job + X), WIDE, TRAITS)


@triton.jit
def history_of(job: tl.tensor, WIDE: tl.constexpr) -> tuple[tl.tensor, ...]:
    stamps = tl.load(job + STAMPS).to(tl.pointer_type(tl.int16))
    settings = tl.load(job + SETTINGS).to(tl.pointer_type(WIDE))
    logs = tl.load(job + LOGS).to(tl.pointer_type(tl.float64))
    return stamps, settings, logs, tl.load(job + NOW).to(tl.int32), tl.load(job + HORIZON).to(tl.int32)


@triton.jit
def load_rows(
    weights: tl.tensor,
    ms: tl.tensor,
    vs: tl.tensor,
    xs: tl.tensor,
    row: tl.tensor,
    is_row: tl.tensor,
    column: tl.tensor,
    WIDTH: tl.constexpr,
    TRAITS: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """The weights and the state, as they are. The weights also stand in for state that there isn't."""
    at, mask = row * WIDTH + column, is_row & (column < WIDTH)
    w = load_wide(weights + at, mask)
    m, v, x = w, w, w
    if HAS_M & TRAITS:
        m = tl.load(ms + at, mask, 0)
    if ROW_WISE & TRAITS:
        v = tl.load(vs + row, is_row, 0)
    elif HAS_V & TRAITS:
        v = tl.load(vs + at, mask, 0)
    if HAS_X & TRAITS:
        x = tl.load(xs + at, mask, 0)
    return w, m, v, x


@triton.jit
def store_rows(
    weights: tl.tensor,
    ms: tl.tensor,
    vs: tl.tensor,
    xs: tl.tensor,
    w: tl.tensor,
    m: tl.tensor,
    v: tl.tensor,
    x: tl.tensor,
    row: tl.tensor,
    is_row: tl.tensor,
    column: tl.tensor,
    WIDTH: tl.constexpr,
    TRAITS: tl.constexpr,
) -> None:
    tl.debug_barrier()  # Many threads read a row's stamp, or its one sum, and one of them writes it.
    at, mask = row * WIDTH + column, is_row & (column < WIDTH)
    store_rounded(weights + at, w, mask)
    if HAS_M & TRAITS:
        tl.store(ms + at, m, mask)
    if ROW_WISE & TRAITS:
        tl.store(vs + row, v, is_row)
    elif HAS_V & TRAITS:
        tl.store(vs + at, v, mask)
    if HAS_X & TRAITS:
        tl.store(xs + at, x, mask)
