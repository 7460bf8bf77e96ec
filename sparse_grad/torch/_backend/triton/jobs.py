"""How one launch serves many tables. It gets a record for each, with the addresses of that table's tensors.

A launch works through *items*: the rows of its tables, or the entries of their gradients. Each table's are
padded to whole tiles, so a program serves one table, which it finds by its first item.
"""

import struct
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, fields
from functools import partial, reduce
from operator import attrgetter, or_
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..._internals import is_capturing_cuda_graph
from .formulas import ALIGNED, N_SETTINGS
from .history import N_LOGS
from .launching import blocks, prepared

_N_FLOATS = N_SETTINGS.value + N_LOGS.value


@dataclass(slots=True)
class Job:
    """One table's part in a launch. What a kernel doesn't need is left out."""

    device: torch.device
    length: int  # the table's rows
    n_items: int
    now: int = 0
    horizon: int = 0
    skipped_row: int = -1  # its entries are dropped
    first_item: int = 0  # `Jobs` fills in these three
    end_item: int = 0
    first_key: int = 0  # Keys number the rows of all the tables, with one more for each that stands for none.
    weights: Tensor | None = None
    m: Tensor | None = None
    v: Tensor | None = None
    x: Tensor | None = None
    stamps: Tensor | None = None  # these three are its History's
    settings: Tensor | None = None
    logs: Tensor | None = None
    indices: Tensor | None = None  # these four are its gradient's Rows
    values: Tensor | None = None
    sources: Tensor | None = None
    factors: Tensor | None = None
    out_indices: Tensor | None = None
    out_values: Tensor | None = None
    step: Sequence[float] = (0.0,) * _N_FLOATS  # the settings, and the history's logarithms after it

    def alignment(self) -> int:
        return alignment_of(addresses_of((self.weights, self.m, self.v, self.x, self.values)))


def addresses_of(tensors: Iterable[Tensor | None]) -> list[int]:
    return [0 if tensor is None else tensor.data_ptr() for tensor in tensors]


def alignment_of(addresses: list[int]) -> int:
    """The trait, if it holds. Without it, a thread can't read several numbers at once."""
    return 0 if reduce(or_, addresses) % 16 else ALIGNED.value


# The places in a record, in the order of the fields.
LENGTH, N_ITEMS, NOW, HORIZON, SKIPPED_ROW, FIRST_ITEM, END_ITEM, FIRST_KEY = map(tl.constexpr, range(8))
WEIGHTS, M, V, X, STAMPS, SETTINGS, LOGS = map(tl.constexpr, range(8, 15))
INDICES, VALUES, SOURCES, FACTORS, OUT_INDICES, OUT_VALUES, STEP = map(tl.constexpr, range(15, 22))
RECORD_SIZE = tl.constexpr(STEP.value + _N_FLOATS)

_NAMES = [field.name for field in fields(Job)][1:-1]
_integers_of, _tensors_of = attrgetter(*_NAMES[: WEIGHTS.value]), attrgetter(*_NAMES[WEIGHTS.value :])
_RECORD = struct.Struct(f"{STEP.value}q{_N_FLOATS}d")


class Jobs:
    """The records of a launch, on the device. It keeps their tensors alive."""

    def __init__(self, jobs: Sequence[Job], multiple: int) -> None:
        """Each job's items are padded, by one at least, to a `multiple`."""
        if is_capturing_cuda_graph():  # It would repeat the step counts and the addresses of this moment.
            raise RuntimeError(
                "a CUDA graph can't capture the optimizers of sparse_grad, or a table that is owed steps: "
                "use a stock optimizer, and call `model.state_dict()` just before the capture"
            )
        self.jobs, self.n_items, self.n_keys = jobs, 0, 0
        packed = bytearray()
        for job in jobs:
            job.first_item, job.first_key = self.n_items, self.n_keys
            self.n_items = job.end_item = self.n_items + blocks(job.n_items + 1, multiple) * multiple
            self.n_keys += job.length + 1
            packed += _RECORD.pack(*_integers_of(job), *addresses_of(_tensors_of(job)), *job.step)
        self.records = torch.frombuffer(packed, dtype=torch.int64)
        if (device := jobs[0].device).type != "cpu":
            # A copy from any other memory may wait for the work that is queued.
            self.records = self.records.pin_memory().to(device, non_blocking=True)

    def prepared(self, function: Any, *arguments: Any, **constants: Any) -> Callable[[], None]:
        """A launch over all the items, of a kernel whose first arguments are the records and their number."""
        grid = self.n_items // constants["ROWS"], 1
        launch = prepared(function, grid, self.records, len(self.jobs), *arguments, **constants)
        return partial(self._queue, launch)

    def _queue(self, launch: Callable[[], None]) -> None:
        """As a method, it keeps the tensors alive whose addresses the kernel gets."""
        launch()


@triton.jit
def locate(records: tl.tensor, n_jobs: tl.tensor, item: tl.tensor) -> tl.tensor:
    """The record of the job that has `item`."""
    low, high = 0, n_jobs
    while high - low > 1:
        middle = (low + high) // 2
        is_before = tl.load(records + middle * RECORD_SIZE + FIRST_ITEM) <= item
        low, high = tl.where(is_before, middle, low), tl.where(is_before, high, middle)
    return records + low * RECORD_SIZE


@triton.jit
def own_tile(records: tl.tensor, n_jobs: tl.tensor, ROWS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """This program's job, the numbers of its items within that job, and which of them aren't padding."""
    start = tl.program_id(0).to(tl.int64) * ROWS
    job = locate(records, n_jobs, start)
    item = start - tl.load(job + FIRST_ITEM) + tl.arange(0, ROWS)[:, None]
    return job, item, item < tl.load(job + N_ITEMS)


@triton.jit
def array_at(address: tl.tensor, TYPE: tl.constexpr, TRAITS: tl.constexpr) -> tl.tensor:
    array = address.to(tl.int64).to(tl.pointer_type(TYPE))
    if ALIGNED & TRAITS:
        array = tl.multiple_of(array, 16)
    return array
