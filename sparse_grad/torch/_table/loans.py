"""The aliases of a table's memory that we have made ourselves, and keep right without a pass in each step."""

import weakref
from dataclasses import dataclass

from torch import Tensor
from torch.utils.weak import TensorWeakRef

from .._backend import Backend, Record
from .._gradient.penalty import Snapshot


@dataclass(slots=True, kw_only=True)
class _Recording(Record):
    snapshot: Snapshot


class Loans:
    """A *window* is a view of a few rows, which must not lag. A `Snapshot` of all rows must not change."""

    def __init__(self) -> None:
        self._squared_norm: list[float] = []  # of the table as it is, if that is known
        self._windows: list[tuple[TensorWeakRef, int, Tensor]] = []  # with the address and the rows of each
        self._snapshot: weakref.ref[Snapshot] | None = None
        self._spare: tuple[Tensor, weakref.ref[Snapshot]] | None = None  # the last copy, and who has it

    def add_window(self, window: Tensor, rows: Tensor) -> None:
        self.window_rows()
        self._windows.append((TensorWeakRef(window), window.data_ptr(), rows))

    def window_rows(self) -> list[Tensor]:
        """The rows of each window that is still open."""
        if not self._windows:
            return []
        self._windows = [
            (reference, address, rows)
            for reference, address, rows in self._windows
            if (window := reference()) is not None and window.data_ptr() == address
        ]
        return [rows for _, _, rows in self._windows]

    def live_snapshot(self) -> Snapshot | None:
        return None if self._snapshot is None else self._snapshot()

    def new_snapshot(self, values: Tensor) -> Snapshot:
        snapshot = Snapshot(values, self._squared_norm)
        self._snapshot = weakref.ref(snapshot)
        return snapshot

    def recall(self) -> None:
        """Announce that the table may change."""
        if self._snapshot is not None or self._squared_norm:
            self._squared_norm = []
            if snapshot := self.live_snapshot():
                snapshot.values = snapshot.values.clone()
            self._snapshot = None

    def drop_spare(self) -> None:
        self._spare = None

    def start_record(self, snapshot: Snapshot, backend: Backend) -> Record:
        """For a sweep that copies the live snapshot as it goes. New memory would cost more than the copy."""
        if self._spare is not None and self._spare[1]() is None:
            return _Recording(self._spare[0], snapshot=snapshot)
        values = snapshot.values
        return _Recording(backend.empty(values.shape, values.dtype, values.device), snapshot=snapshot)

    def end_record(self, record: Record) -> None:
        assert isinstance(record, _Recording)
        record.snapshot.values = record.before
        self._snapshot, self._spare = None, (record.before, weakref.ref(record.snapshot))
        self._squared_norm = [record.squared_norm]
