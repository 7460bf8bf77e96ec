"""A row store that gains rows and restarts them, together with the state that optimizers keep for them."""

from __future__ import annotations

import os
from collections.abc import Callable, Container, Mapping
from typing import Any
from weakref import ref

import numpy as np

from .._base.disk import Directory, mapping_of
from .._base.spare_rows import SpareRows
from .._kernels import is_held
from .._rules import Rule
from .._sparse.moments import Moment
from .._sparse.tensors import RowTensor
from .._table.store import PLAIN, Layout, RowState, RowStore
from .tenancy import Claim, Tenancy


class GrowingState(RowState):
    """`initial` has the value at which an array starts, if that is not zero."""

    def __init__(
        self, arrays: dict[str, np.ndarray], initial: dict[str, float], directory: Directory = None
    ) -> None:
        super().__init__(arrays, None if directory is None else os.getpid())
        self.initial, self._directory = initial, directory
        self._spares: dict[str, SpareRows] = {}

    def current(self) -> dict[str, np.ndarray]:
        """All the arrays, to be written to."""
        self.check_writable()
        return self.arrays

    def resized(self, n_rows: int, most_rows: int, moves: bool = False) -> dict[str, np.ndarray]:
        """The arrays cut to `n_rows`, or with fresh rows after them. The state itself is not changed."""
        arrays = {}
        for name, array in self.current().items():
            if name not in self._spares:
                self._spares[name] = SpareRows(most_rows, self._directory)
            arrays[name] = self._spares[name].resized(array, n_rows, moves)
            if self.initial.get(name):
                arrays[name][len(array) :] = self.initial[name]
        return arrays

    def switch_to(self, arrays: dict[str, np.ndarray]) -> None:
        self.arrays.update(arrays)

    def _spare_of(self, name: str) -> object:
        return self._spares.get(name)

    def __reduce__(self) -> tuple[Any, ...]:
        return GrowingState, (self.arrays, self.initial)


class GrowingStore(RowStore):
    """A matrix that will have `most_rows` at most."""

    claim: ref[Claim] | None = None  # that of the latest lookup

    def __init__(self, rows: np.ndarray, most_rows: int, layout: Layout = PLAIN) -> None:
        super().__init__(rows, layout)
        self._most_rows, self._spare = most_rows, SpareRows(most_rows)
        self.tenancy = Tenancy()

    @property
    def shape(self) -> tuple[int, ...]:
        return self.moment().shape(self.unsettled.shape[1:])

    def moment(self, *, claimed: bool = True) -> Moment:
        """The table as it is now. If `claimed`, that keeps the claim of the latest lookup alive."""
        claim = self.claim() if claimed and self.claim is not None else None
        return Moment(len(self.unsettled), self.tenancy, self.tenancy.changes, claim)

    def is_held(self) -> bool:
        return is_held(self, "unsettled", self._spare)

    def _outlasts_store(self) -> bool:
        return False  # an array that was taken from it is cut off whenever it moves

    def attach(self, rule: Rule, initial: dict[str, float], directory: Directory = None) -> RowState:
        fixed = super().attach(rule, initial, directory)
        state = GrowingState(fixed.arrays, initial, directory)
        state.is_zero = fixed.is_zero
        self.reattach(state)
        return state

    def fitted(self, gradient: np.ndarray | RowTensor) -> np.ndarray | RowTensor:
        """An earlier gradient gets zeros for the rows that are new, or that have changed hands."""
        rows, dim = self.unsettled.shape
        if (shape := gradient.shape)[1:] != (dim,):
            return gradient
        then, moment = shape[0], Moment.of(shape)
        if moment and moment.tenancy is self.tenancy:
            if (then, moment.changes) == (rows, self.tenancy.changes):
                return gradient
            return RowTensor._wrap(gradient._entries.as_of(self.moment()))  # type: ignore[union-attr]
        if then >= rows:
            return gradient
        if isinstance(gradient, RowTensor):
            return RowTensor._wrap(gradient._entries.lengthened(rows))
        return np.pad(gradient, [(0, rows - then), (0, 0)])

    def fingerprint_for(self, state: RowState) -> str | None:
        return state.loaded_for if state.is_loaded and state.loaded_for else self.fingerprint()

    def check_state(self, state: RowState) -> None:
        """This waits for the first use, since the table may be loaded after its optimizer."""
        if state.is_loaded and state.loaded_for is not None:
            if self.fingerprint() not in (None, state.loaded_for):
                raise ValueError(
                    "an optimizer has loaded state that was saved when the rows of its keyed table "
                    "belonged to other keys; load the table too, as it was saved with that state"
                )
            state.is_loaded = False

    def accept_states(self) -> None:
        """Note that the table and its state have come from one file."""
        for state in self._states:
            state.is_loaded = False

    def arrays_to_load(self, state: RowState, saved: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """A store that is still empty is yet to be loaded too, so its state may have any length."""
        assert isinstance(state, GrowingState)
        if len(self.unsettled) or not saved:
            return state.arrays
        return state.resized(len(np.atleast_1d(next(iter(saved.values())))), self._most_rows)

    def prepare_resize(
        self, n_rows: int, *, for_load: bool = False, moves: bool = False
    ) -> Callable[[], None]:
        """Allocate for `n_rows`, and return a function that can't fail to switch to them.

        State starts afresh in new rows, and the caller fills in their values. With `moves`, the rows and
        the state leave their present memory to whoever holds it.
        """
        states, before = list(self._states), len(self.unsettled)
        for state in () if for_load else states:
            self.check_state(state)
        for array in (array for state in states for array in state.current().values()):
            if len(array) != before and not for_load:
                raise ValueError(
                    f"an optimizer has loaded state for {len(array)} rows, but its keyed table has {before}; "
                    "load the table too"
                )
        rows = self._spare.resized(self.read() if moves else self.unsettled, n_rows, moves)
        arrays = [state.resized(n_rows, self._most_rows, moves) for state in states]
        stamps = None if self.backlog is None else self.backlog.resized_stamps(n_rows)

        def switch() -> None:
            self._switch_to(rows)
            for state, resized in zip(states, arrays, strict=True):
                state.switch_to(resized)
            if self.backlog is not None and stamps is not None:
                self.backlog.stamps = stamps

        return switch

    def _switch_to(self, rows: np.ndarray) -> None:
        self.unsettled, self.is_mapped = rows, mapping_of(rows) is not None

    def restart(self, rows: np.ndarray, spared: Container[GrowingState] = ()) -> None:
        """Start `rows` afresh for other keys, in all state but the `spared`. Reserve `tenancy` first."""
        if not len(rows):
            return
        self.tenancy.note_change(rows)
        for state in self._states:
            if state not in spared:
                for name, array in state.current().items():
                    array[rows[rows < len(array)]] = state.initial.get(name, 0)
        if self.backlog is not None:
            self.backlog.excuse(rows)
