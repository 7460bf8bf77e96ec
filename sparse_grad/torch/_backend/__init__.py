"""What the table engine asks of a device. Everything that crosses this seam is a tensor, or a handle.

A back end is a module in this folder that is named after a type of device, and has the functions of
`Backend`. Those that do work take a list, so that one launch can serve many tables.
`tests/torch/backend` holds each back end to PyTorch's results.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from pkgutil import iter_modules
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
    unchecked: str | None = None  # for indices that came from a user: what an IndexError is to call them
    buffers: Any = None  # of a running sum, which has space for more entries after these

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.length, *self.values.shape[1:])


class Store(Protocol):
    """A table and its optimizer state, with the steps that its rows are owed."""

    @property
    def is_behind(self) -> bool:
        """Whether some row may be owed a step."""


class Lookup(NamedTuple):
    """`weight[ids]`. As in PyTorch, the padding row is read like any other, and only lacks a gradient."""

    weight: Tensor
    store: Store | None  # if there is one, rows are read from it, and `weight` gives only the shape
    ids: Tensor  # int32 or int64, of any shape; one that is out of range is an IndexError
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
        """Rows that share no memory with `dout`. If a dtype is given, they are summed and have it."""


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
    def least_size(self, device: torch.device, lookups: int = 0) -> int:
        """How many numbers a table needs to gain on a fused dense step, if a step looks up that many ids."""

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
        """Sum each in float32 at least, and round it once. Summed Rows need no copy."""

    def prepare_updates(self, updates: Sequence[Update]) -> Callable[[], None]:
        """Check and allocate, and return a function that applies all the updates and can't fail."""

    def catch_up(self, stores: Sequence[Store], rows: Sequence[Tensor | None]) -> None:
        """Write the steps that are owed: for each store, to these distinct rows in range, or to all."""


class _Backends(dict[torch.device, Any]):
    """Imports a back end when the first tensor on its device appears. None is for a device without one."""

    def __missing__(self, device: torch.device) -> Any:
        name = f"{__name__}.{device.type}"
        return self.setdefault(device, import_module(name) if find_spec(name) else None)


backends: dict[torch.device, Any] = _Backends()


def backend_for(tensor: Tensor, name: str = "the tensor") -> Backend:
    """The back end for an argument, which must be a tensor on a device that has one."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a Tensor, got {type(tensor).__name__}")
    if (backend := backends[tensor.device]) is None:
        known = " and ".join(module.name.upper() for module in iter_modules(__path__))
        raise ValueError(
            f"{name} is on device '{tensor.device}', but sparse_grad.torch runs on the {known} only"
        )
    return backend
