"""A row store that gains rows and restarts them, together with the state that optimizers keep for them."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from typing import Any
from weakref import WeakSet

import numpy as np

from ._disk import Directory, mapping_of
from ._entries import RowsSoFar
from ._room import Room
from ._rules import Rule
from ._store import PLAIN, Layout, RowState, RowStore
from ._tensors import RowTensor


class GrowingState(RowState):
    """`initial` has the value at which an array starts, if that is not zero."""

    def __init__(
        self, arrays: dict[str, np.ndarray], initial: dict[str, float], directory: Directory = None
    ) -> None:
        super().__init__(arrays, None if directory is None else os.getpid())
        self.initial, self._directory = initial, directory
        self._rooms: dict[str, Room] = {}

    def current(self) -> dict[str, np.ndarray]:
        """All the arrays, to be written to."""
        self.check_writable()
        return self.arrays

    def resized(self, n_rows: int, most_rows: int) -> dict[str, np.ndarray]:
        """The arrays cut to `n_rows`, or with fresh rows after them. The state itself is not changed."""
        arrays = {}
        for name, array in self.current().items():
            if name not in self._rooms:
                self._rooms[name] = Room(most_rows, self._directory)
            arrays[name] = self._rooms[name].resized(array, n_rows)
            if self.initial.get(name):
                arrays[name][len(array) :] = self.initial[name]
        return arrays

    def switch_to(self, arrays: dict[str, np.ndarray]) -> None:
        self.arrays.update(arrays)

    def __reduce__(self) -> tuple[Any, ...]:
        return GrowingState, (self.arrays, self.initial)


class GrowingStore(RowStore):
    """A matrix that will have `most_rows` at most."""

    def __init__(self, rows: np.ndarray, most_rows: int, layout: Layout = PLAIN) -> None:
        super().__init__(rows, layout)
        self._most_rows, self._room = most_rows, Room(most_rows)
        self._states: WeakSet[GrowingState] = WeakSet()

    @property
    def shape(self) -> tuple[int, ...]:
        rows, dim = self.unsettled.shape
        return RowsSoFar(rows), dim

    def attach(self, rule: Rule, directory: Directory = None) -> RowState:
        fixed = super().attach(rule, directory)
        state = GrowingState(fixed.arrays, dict.fromkeys(rule.state[:1], rule.initial), directory)
        state.is_zero = fixed.is_zero
        self.reattach(state)
        return state

    def reattach(self, state: RowState) -> None:
        assert isinstance(state, GrowingState)
        self._states.add(state)

    def fitted(self, gradient: np.ndarray | RowTensor) -> np.ndarray | RowTensor:
        """A gradient from before the store grew gets zeros for the new rows."""
        rows, dim = self.shape
        if gradient.shape[1:] != (dim,) or gradient.shape[0] >= rows:
            return gradient
        if isinstance(gradient, RowTensor):
            return RowTensor._wrap(gradient._entries.lengthened(rows))
        return np.pad(gradient, [(0, rows - len(gradient)), (0, 0)])

    def arrays_to_load(self, state: RowState, saved: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """A store that is still empty is yet to be loaded too, so its state may have any length."""
        assert isinstance(state, GrowingState)
        if len(self.unsettled) or not saved:
            return state.arrays
        return state.resized(len(np.atleast_1d(next(iter(saved.values())))), self._most_rows)

    def prepare_resize(self, n_rows: int, *, for_load: bool = False) -> Callable[[], None]:
        """Allocate for `n_rows`, and return a function that can't fail to switch to them.

        State starts afresh in new rows, and the caller fills in their values.
        """
        states, before = list(self._states), len(self.unsettled)
        for array in (array for state in states for array in state.current().values()):
            if len(array) != before and not for_load:
                raise ValueError(
                    f"an optimizer has loaded state for {len(array)} rows, but its keyed table has {before}; "
                    "load the table too"
                )
        rows = self._room.resized(self.unsettled, n_rows)
        arrays = [state.resized(n_rows, self._most_rows) for state in states]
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

    def restart(self, rows: np.ndarray, *, for_load: bool = False) -> None:
        """Start the state of `rows` afresh. A load spares state that has itself just been loaded."""
        for state in self._states:
            if not (for_load and state.is_loaded):
                for name, array in state.current().items():
                    array[rows] = state.initial.get(name, 0)
        if self.backlog is not None:
            self.backlog.excuse(rows)
