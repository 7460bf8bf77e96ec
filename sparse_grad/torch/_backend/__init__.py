"""What the table engine asks of a device. Everything that crosses this seam is a tensor, or a handle.

A back end is a module with the names of `Backend`. Its functions that do work take a list, so that one launch
can serve many tables.
`tests/torch/backend` holds each back end to PyTorch's results.
"""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from importlib import import_module
from typing import Any, Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from rowtensor.lowlevel import rules

FULL_DTYPES, HALF_DTYPES = (torch.float32, torch.float64), (torch.float16, torch.bfloat16)
TABLE_DTYPES = (*FULL_DTYPES, *HALF_DTYPES)


@dataclass(slots=True, eq=False)
class Rows:
    """A sparse gradient: entry i adds `weights[i] * values[sources[i]]` to row `indices[i]` of `length` rows.

    Nobody writes to its tensors. A bag's gradient has one row of `values` for each bag, not for each id.
    """

    length: int
    indices: Tensor  # int64
    values: Tensor
    sources: Tensor | None = None  # int64; without them, entry i has row i of `values`
    weights: Tensor | None = None  # float64; without them, all are 1
    is_summed: bool = False  # the indices increase, and there are no sources or weights
    # In place of that, where counting the distinct rows would wait for a device: the sums may be followed by
    # *spares*, which are zeros for the first row.
    has_spares: bool = False
    unchecked: str | None = None  # for indices that came from a user: what an IndexError is to call them
    buffers: Any = None  # of a running sum, which has space for more entries after these

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.length, *self.values.shape[1:])

    @property
    def is_merged(self) -> bool:
        """Whether each row's sum is in one entry."""
        return self.is_summed or self.has_spares

    def record_stream(self) -> None:
        """Keep its memory until this stream has read it. Autograd does that only for a tensor's own."""
        if self.values.is_cuda:
            stream = torch.cuda.current_stream(self.values.device)
            for tensor in self.indices, self.values, self.sources, self.weights:
                if tensor is not None:
                    tensor.record_stream(stream)

    def with_values(self, values: Tensor) -> "Rows":
        """Merged Rows with other sums. Spares must still be zeros."""
        return Rows(self.length, self.indices, values, is_summed=self.is_summed, has_spares=self.has_spares)


class Store(Protocol):
    """A table and its optimizer state, with the steps that its rows are owed."""

    @property
    def is_behind(self) -> bool:
        """Whether some row may be owed a step."""


class Lookup(NamedTuple):
    """`weight[ids]`. As in PyTorch, the padding row is read like any other, and only lacks a gradient."""

    weight: Tensor
    store: Store | None  # if there is one, rows are read from it, and `weight` gives only the shape
    ids: Tensor  # int32 or int64, of any shape; one out of range is an IndexError, or asserts on a GPU
    padding_idx: int | None = None
    by_frequency: bool = False  # a row's gradient is divided by the number of its ids
    wraps: bool = False  # negative ids count from the end


class Bags(NamedTuple):
    """The sum, mean or max of each bag of rows, with the arguments of `F.embedding_bag`."""

    weight: Tensor
    store: Store | None
    ids: Tensor
    offsets: Tensor | None = None
    include_last_offset: bool = False
    mode: str = "sum"
    sample_weights: Tensor | None = None
    padding_idx: int | None = None


class Pullback(Protocol):
    """The way back from a lookup or from bags. It has its own copy of the ids, and keeps no table."""

    def table_gradient(self, dout: Tensor, summed_as: torch.dtype | None) -> Rows:
        """Rows that share no memory with `dout`.

        If a dtype is given, they have it and no sources or weights. Sums come before any rounding to it.
        """


class LookupPullback(Pullback, Protocol):
    def ids(self) -> Tensor:
        """The row of each id, in a new flat int64 tensor."""


class BagsPullback(Pullback, Protocol):
    def sample_weights_gradient(self, weight: Tensor, dout: Tensor) -> Tensor:
        """The rows that the bags read have not been written to since."""


@dataclass(slots=True)
class Record:
    """What a sweep notes on its way through a contiguous float32 or float64 table."""

    before: Tensor  # like the table; it gets the weights as they were
    squared_norm: float = 0  # of the weights as they become


@dataclass(slots=True)
class Update:
    """One optimizer step for one parameter.

    The rows that a sparse gradient does not list either "stay" as they are, or take the step with a zero
    gradient: now in a "sweep", or, with "defer" and a store, when they are next needed.
    """

    weight: Tensor
    store: Store | None  # if there is one, it was opened on `weight` and `state`, and stands for them
    state: dict[str, Tensor]  # under the names of `rule.state`
    gradient: Rows | Tensor
    rule: rules.Rule
    unlisted: Literal["stay", "sweep", "defer"]
    name: str  # of the parameter, for errors
    record: Record | None = None  # to be filled in, by a sweep with `Rows` and a rule that moves all rows


class Backend(Protocol):
    #: Whether the host only queues the work, so that reading a value makes it wait. It then gets no `Record`.
    runs_ahead: bool

    def least_size(self, device: torch.device, gradient: Rows | None = None) -> int:
        """How many numbers a table needs to gain on a fused dense step, with gradients like this one."""

    def least_traffic(self, device: torch.device, n_tables: int) -> int:
        """How many numbers a dense step must read and write in an optimizer's tables for those to gain."""

    def zeros(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
        """Memory for a table or its state."""

    def empty(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
        """Memory for a gradient."""

    def is_shared(self, storage: torch.UntypedStorage) -> bool:
        """Whether another process may have this memory."""

    def open_store(self, weight: Tensor, state: dict[str, Tensor], is_borrowed: bool) -> Store:
        """A store over contiguous tensors. With `is_borrowed`, PyTorch doesn't own the table's memory.

        It keeps exactly one alias of each tensor, since the engine counts aliases to find other readers.
        """

    def look_up(self, lookups: Sequence[Lookup]) -> list[tuple[Tensor, LookupPullback]]:
        """Read rows as if they had taken every step."""

    def pool(self, bags: Sequence[Bags]) -> list[tuple[Tensor, BagsPullback]]:
        """The same for bags. Half precision is summed in float32."""

    def sum_duplicates(self, gradients: Sequence[Rows], summed_as: Sequence[torch.dtype]) -> list[Rows]:
        """Merged Rows: each is summed in float32 at least, and rounded once."""

    def prepare_updates(self, updates: Sequence[Update]) -> Callable[[], None]:
        """Check and allocate, and return a function that applies all the updates and can't fail."""

    def catch_up(self, stores: Sequence[Store], rows: Sequence[Tensor | None]) -> None:
        """Write the steps that are owed: for each store, to all rows or to these, which may repeat."""


def is_triton_forced() -> bool:
    """Whether Triton gets tables of any size: those on a GPU or, under its interpreter, the CPU's."""
    if (choice := os.environ.get("ROWTENSOR_TORCH_BACKEND", "")) not in ("", "triton"):
        raise ValueError(f"ROWTENSOR_TORCH_BACKEND must be 'triton' or unset, got {choice!r}")
    return choice == "triton"


class _Backends(dict[torch.device, Any]):
    """Imports a back end when the first table on its device appears. None is for a device without one."""

    def __init__(self) -> None:
        self._failures: dict[torch.device, str] = {}

    def __missing__(self, device: torch.device) -> Any:
        backend, is_forced = None, is_triton_forced()
        if device.type == "cpu":
            is_interpreted = is_forced and os.environ.get("TRITON_INTERPRET") == "1"
            backend = import_module(".triton" if is_interpreted else ".cpu", __name__)
        elif device.type == "cuda":
            try:
                triton = import_module(".triton", __name__)
                with ThreadPoolExecutor(1) as thread:  # which is free of the caller's modes and transforms
                    thread.submit(triton.check_device, device).result()
                backend = triton
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # whatever keeps Triton from running, as a missing C compiler does
                self._failures[device] = f"Triton can't run: {error}"
        return self.setdefault(device, backend)

    def lack(self, device: torch.device) -> str:
        """Say why a device has none."""
        cause = self._failures.get(device, "sparse_grad.torch has no kernels")
        return f"on device '{device}', where {cause}"


backends = _Backends()


def backend_for(tensor: Tensor, name: str = "the tensor") -> Backend:
    """The back end for an argument, which must be a tensor on a device that has one."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a Tensor, got {type(tensor).__name__}")
    if (backend := backends[tensor.device]) is None:
        raise ValueError(f"{name} is {backends.lack(tensor.device)}")
    return backend


def runs_ahead(device: torch.device) -> bool:
    """Whether a step must do without reading values there."""
    return (backend := backends[device]) is not None and backend.runs_ahead
