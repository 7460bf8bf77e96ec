"""The tie between a tensor and the row store that defers its updates."""

import functools
import sys

import torch
from torch import Tensor

from rowtensor.lowlevel import RowState, RowStore

from ._arrays import KERNEL_DTYPES, as_array
from ._internals import is_borrowed, is_distributed, is_held, storage_users, unguarded, without_torch_function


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
        self._memory: Memory | None = None
        self._store: RowStore | None = None
        self._state: tuple[dict[str, Memory], RowState] | None = None

    def settle(self) -> None:
        if self._store is not None:
            self._store.settle()

    def store(self, table: Tensor) -> RowStore | None:
        """The store over the table's present memory, if the kernels can work on that."""
        memory = _memory_of(table)
        if memory is not self._memory:
            self._memory, self._store = memory, RowStore(memory.array) if memory else None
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

    def exposure(self, table: Tensor) -> str | None:
        """Say who would see stale values if the next update were deferred."""
        assert self._memory
        assert self._state
        if self._memory.is_exposed():
            return "something holds its memory, such as a kept `.data`, view or `state_dict()`"
        if is_held(table) and not is_distributed():  # DistributedDataParallel reads only through operators.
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
