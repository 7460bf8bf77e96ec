"""The tie between a tensor and the row store that defers its updates."""

import functools
import sys
import weakref

import numpy as np
import torch
from torch import Tensor

from rowtensor.lowlevel import RowState, RowStore

from ._arrays import KERNEL_DTYPES, as_array
from ._internals import is_borrowed, is_distributed, is_held, storage_users, unguarded, without_torch_function

SPARSE = "sparse"
# The arrays under the tables that our layers allocated, by address. Other borrowed memory may be a file's.
own_tables: "weakref.WeakValueDictionary[int, np.ndarray]" = weakref.WeakValueDictionary()


class Memory:
    """A guarded tensor's memory as an array, and whether anything can reach it round the guard."""

    def __init__(self, tensor: Tensor) -> None:
        self.place = _place(tensor)
        self._storage = tensor.untyped_storage()
        self.is_borrowed = is_borrowed(tensor)
        self.array = as_array(tensor.detach())

    def is_exposed(self) -> bool:
        users, references = self._holders()
        lone_users, lone_references = _holders_of_lone_memory()
        return users > lone_users or references > lone_references or self._storage.is_shared()

    def _holders(self) -> tuple[int, int]:
        return storage_users(self._storage), sys.getrefcount(self._storage)


@functools.cache
def _holders_of_lone_memory() -> tuple[int, int]:
    tensor = torch.empty(1, device="cpu")
    return Memory(tensor)._holders()


class TensorRows(RowStore):
    """A store over a tensor's memory, of whose holders only `Memory` knows."""

    def __init__(self, memory: Memory) -> None:
        super().__init__(memory.array)
        self._is_lent = memory.is_borrowed and memory.place[0] not in own_tables

    def may_be_file(self) -> bool:
        return self._is_lent

    def _outlasts_store(self) -> bool:
        return self._is_lent


class Ledger:
    """What belongs to one table: its store, the optimizer's state, and what `report` says of it."""

    def __init__(self) -> None:
        self.name: str | None = None  # set by `accelerate`
        self.is_table = False  # it is in an embedding layer, or has been looked up
        self.checks_borrowing = False  # nobody has agreed that an array under the tensor may lag
        self.whole_use: str | None = None  # the last function that was differentiated over all of it
        self.obstacle: str | None = None  # why the last step swept it
        self.status = "it has had no gradient yet"
        self.whole_steps = 0  # how many in a row have used it whole
        self.has_warned = False
        self._passes_seen = 0  # of the store, at the last step
        self._recent_passes = 0  # a bit for each of the last steps: whether a pass came before it
        self._memory: Memory | None = None
        self._store: RowStore | None = None
        self._state: tuple[dict[str, Memory], RowState] | None = None

    def twin(self) -> "Ledger":
        """One for another Parameter over the same memory, which may come to take this one's place."""
        twin = Ledger()
        twin.name, twin.is_table, twin.checks_borrowing = self.name, self.is_table, self.checks_borrowing
        return twin

    def settle(self) -> None:
        if self._store is not None:
            self._store.settle()

    def store(self, table: Tensor) -> RowStore | None:
        """The store over the table's present memory, if the kernels can work on that."""
        memory = _memory_of(table)
        if memory is not self._memory:
            self._passes_seen = 0 if self._memory is None else -1  # new values for all rows took a pass
            self._memory, self._store = memory, TensorRows(memory) if memory else None
        return self._store

    def state(self, buffers: dict[str, Tensor]) -> RowState | None:
        """The state over these guarded tensors. It is the same object for as long as they stay in place."""
        memories = {}
        for key, buffer in buffers.items():
            if (owner := ledger_of(buffer)) is None or (memory := _memory_of(buffer)) is None:
                return None
            if owner is not self:
                owner.settle()
                vars(buffer)["_ledger"] = self
            memories[key] = memory
        if self._state is None or self._state[0] != memories:
            self.settle()
            self._state = memories, RowState({key: memory.array for key, memory in memories.items()})
        return self._state[1]

    def note_update(self, obstacle: str | None) -> None:
        """Note a step whose gradient listed rows, and what made it a sweep all the same."""
        passes = 0 if self._store is None else self._store.passes
        self._recent_passes = (self._recent_passes << 1 | (passes != self._passes_seen)) & 0xFF
        self._passes_seen = passes
        if obstacle is None and (self._recent_passes & 3 == 3 or self._recent_passes.bit_count() >= 4):
            obstacle = "all of it is read or replaced between steps, as by `.data` or `state_dict()`"
        self.obstacle, self.status = obstacle, obstacle or SPARSE

    def exposure(self, table: Tensor) -> str | None:
        """Say who would see stale values if the next update were deferred."""
        assert self._memory
        assert self._state
        if self._memory.is_exposed():
            return "something holds its memory, such as a kept `.data`, view or `state_dict()`"
        if not is_distributed() and is_held(table):  # DistributedDataParallel reads only through operators.
            return "PyTorch holds it, for a TorchScript module or a retained graph"
        if self.checks_borrowing and self._memory.is_borrowed:
            return "its memory is a NumPy array's or a file's; make the Parameter from a `.clone()`"
        if any(memory.is_exposed() for memory in self._state[0].values()):
            return "something holds the memory of its optimizer state"
        return None


def ledger_of(tensor: Tensor) -> Ledger | None:
    """The ledger of a guarded table, or of guarded optimizer state."""
    return vars(tensor).get("_ledger")


def _memory_of(tensor: Tensor) -> Memory | None:
    """Whatever moved the tensor went through its guard, so nothing is owed to the memory that it left."""
    with without_torch_function():
        memory = vars(tensor).get("_memory")
        if memory is None or memory.place != _place(tensor):
            vars(tensor)["_memory"] = None
            fits = tensor.is_cpu and tensor.dtype in KERNEL_DTYPES and tensor.is_contiguous()
            with unguarded():
                memory = vars(tensor)["_memory"] = Memory(tensor) if fits else None
        return memory


def _place(tensor: Tensor) -> tuple[int, torch.Size, tuple[int, ...], torch.dtype]:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
