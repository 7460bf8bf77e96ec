"""`Table`, the one owner of a table's state, and how a Parameter comes by one."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from rowtensor.lowlevel import rules

from .. import _ddp
from .._backend import TABLE_DTYPES, Backend, Store, backend_for, backends
from .._gradient.coo_face import CooFace
from .._internals import give_class, is_borrowed, is_held, unguarded, without_torch_function
from .guard import Guarded, GuardedParameter, guard, owner_of, set_owner
from .log import StepLog
from .memory import Memory

# With fewer rows, a parameter outside an embedding layer is more likely the weight of a hidden layer.
MANY_ROWS = 2**14


class Table:
    """All that the engine keeps for one Parameter, which holds it. It does not hold the Parameter.

    Only a guarded Parameter has a store, since only there can rows be owed a step. Its optimizer state is
    guarded too, and has the same owner.
    """

    backend: Backend  # of its store

    def __init__(self, log: StepLog, coo: CooFace, may_lag_if_borrowed: bool = True) -> None:
        self.log, self.coo = log, coo
        self.may_lag_if_borrowed = may_lag_if_borrowed  # the user has agreed that an array under it may lag
        self.is_adopted = False  # for a stock optimizer
        self._store: Store | None = None
        self._memory: Memory | None = None
        self._state_memory: dict[str, Memory] = {}
        self._is_borrowed = False

    def twin(self) -> "Table":
        """One for another Parameter over the same memory, which may come to take this one's place."""
        twin = Table(StepLog(self.log.name, self.log.is_table), CooFace(), self.may_lag_if_borrowed)
        twin.is_adopted = self.is_adopted
        return twin

    def settle(self, rows: Tensor | None = None) -> None:
        """Bring these distinct rows up to date, or all."""
        if (store := self._store) is not None and store.is_behind:
            self.backend.catch_up([store], [rows])
            if rows is None:
                self.log.note_pass()

    def close(self) -> None:
        """Settle, and let go of the memory."""
        self.settle()
        self._store, self._memory, self._state_memory = None, None, {}

    def store(self, weight: Tensor) -> Store | None:
        """The store over the table's present memory, if a back end can work on that."""
        with without_torch_function():
            if self._memory is None or not self._memory.is_under(weight):
                if self._memory is not None:  # What moved it went through the guard, so nothing is owed.
                    self.log.note_pass()
                    self.close()
                if _fits_a_store(weight):
                    self._open(weight, {})
            return self._store

    def store_for_update(
        self, weight: Tensor, state: dict[str, Tensor], rule: rules.Rule, optimizer: Any, defers: bool
    ) -> tuple[Store | None, bool]:
        """The store that an update is to go through, if any, and whether unlisted rows may wait."""
        if not defers or self.store(weight) is None:
            return None, False
        if not all(self.guard_state(tensor) for tensor in state.values()):
            return None, False
        with without_torch_function():
            known = self._state_memory
            if known.keys() != state.keys() or not all(known[key].is_under(state[key]) for key in state):
                if not all(map(_fits_a_store, state.values())):
                    return None, False
                self.settle()
                self._open(weight, state)
            exposure = self._exposure(weight) if rule.moves_unlisted_rows else None
        self.log.note_update(exposure)
        return self._store, exposure is None

    def guard_state(self, tensor: Tensor) -> bool:
        """Have a tensor of optimizer state settle with this table, if it can be guarded."""
        if not isinstance(tensor, Guarded):
            return type(tensor) is Tensor and guard(tensor, Guarded, self)
        if (owner := owner_of(tensor)) is not self:
            owner._give_up(tensor)
            set_owner(tensor, self)
        return True

    def _give_up(self, state: Tensor) -> None:
        """A store that has moved on to other state stays open: this very step may be going through it."""
        self.settle()
        with without_torch_function():
            if any(memory.is_under(state) for memory in self._state_memory.values()):
                self.close()

    def _open(self, weight: Tensor, state: dict[str, Tensor]) -> None:
        with unguarded():
            if self._memory is None:
                self.backend, self._is_borrowed = backend_for(weight), is_borrowed(weight)
            plain_state = {key: tensor.detach() for key, tensor in state.items()}
            store = self.backend.open_store(weight.detach(), plain_state, self._is_borrowed)
            state_memory = {key: Memory(tensor) for key, tensor in state.items()}
            self._store, self._memory, self._state_memory = store, Memory(weight), state_memory

    def _exposure(self, weight: Tensor) -> str | None:
        """Say who would see stale values if the next update were deferred."""
        assert self._memory
        if self._is_exposed(self._memory):
            return "something holds its memory, such as a kept `.data`, view or `state_dict()`"
        if not _ddp.has_ranks() and is_held(weight):  # DistributedDataParallel reads only through operators.
            return "PyTorch holds it, for a TorchScript module or a retained graph"
        if self._is_borrowed and not self.may_lag_if_borrowed:
            return "its memory is a NumPy array's or a file's; make the Parameter from a `.clone()`"
        if any(map(self._is_exposed, self._state_memory.values())):
            return "something holds the memory of its optimizer state"
        return None

    def _is_exposed(self, memory: Memory) -> bool:
        return memory.has_other_holders() or self.backend.is_shared(memory.storage)


def _fits_a_store(tensor: Tensor) -> bool:
    return backends[tensor.device] is not None and tensor.dtype in TABLE_DTYPES and tensor.is_contiguous()


def table_of(weight: Tensor) -> Table:
    """The owner of a table's state, which is made when it is first needed."""
    if (table := owner_of(weight)) is None:
        set_owner(weight, table := Table(StepLog(), CooFace()))
    return table


def guard_table(parameter: Tensor) -> bool:
    """Guard a Parameter in place, unless something in PyTorch keeps hold of it. Say whether it is guarded."""
    if type(parameter) is nn.Parameter and guard(parameter, GuardedParameter, table := table_of(parameter)):
        table.log.note_guard()
    return isinstance(parameter, Guarded)


def unguard(tensor: Tensor) -> bool:
    """Make a table or its state a plain tensor again, if possible."""
    owner_of(tensor).close()
    with unguarded():
        return give_class(tensor, nn.Parameter if isinstance(tensor, nn.Parameter) else Tensor)


def settle(tensors: Iterable[Tensor]) -> None:
    """Bring the guarded ones among `tensors` up to date."""
    for tensor in tensors:
        if isinstance(tensor, Guarded):
            owner_of(tensor).settle()
