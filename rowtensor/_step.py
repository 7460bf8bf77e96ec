"""One optimizer step over several stores, which is applied whole or not at all."""

import numpy as np

from ._backlog import Backlog
from ._disk import scattered_access
from ._kernels import Update, apply_updates, rounding_key
from ._row_formula import prepare_row_formula
from ._rules import Rule
from ._store import RowState, RowStore, as_pairs
from ._tensors import RowTensor
from ._updates import prepare_update


class Step:
    """`add` checks and allocates, and may raise. `apply` then writes, and can't fail.

    Apply it, and count it, inside `with uninterrupted:`, so that Ctrl-C comes before both or after both.
    """

    __slots__ = ("_deferrals", "_scattered", "_updates", "_written")

    def __init__(self) -> None:
        self._written: list[tuple[RowStore, RowState]] = []
        self._deferrals: list[tuple[RowStore, Backlog, Rule, np.ndarray, int | None]] = []
        self._updates: list[Update] = []
        self._scattered: list[np.ndarray] = []  # arrays in files, of which only some rows are updated

    def add(
        self,
        store: RowStore,
        rule: Rule,
        gradient: np.ndarray | RowTensor,
        state: RowState,
        *,
        lazy: bool = True,
        deferred: bool = False,
        rounding: tuple[int, int, int] | None = None,
        name: str = "table",
    ) -> None:
        """Prepare the update of one store. See `prepare_update` for the options.

        `deferred` gives the result of `lazy=False`, but leaves unlisted rows in the store's backlog.
        """
        gradient = store.fitted(gradient)
        if deferred:
            lazy = deferred = (
                type(gradient) is RowTensor and rule.moves_unlisted_rows and not callable(rule.formula)
            )
        if store.backlog is not None and not (deferred and store.backlog.can_take(rule, state)):
            store.settle()
        table, arrays = store.unsettled, state.select(rule.state)
        if table.dtype.kind == "c":
            table, gradient = _real_operands(table, gradient, name)
        if callable(rule.formula):
            self._updates += prepare_row_formula(rule, table, gradient, arrays, lazy, rounding, name)
        else:
            self._updates.append(
                prepare_update(rule, table, gradient, arrays, lazy=lazy, rounding=rounding, name=name)
            )
        on_disk = store.is_mapped or state.process is not None
        if on_disk and type(gradient) is RowTensor and (lazy or not rule.moves_unlisted_rows):
            self._scattered += table, *arrays
        if deferred:
            rows = gradient._entries.groups().rows  # type: ignore[union-attr]
            store.settle(rows)  # finds nothing to do if they have been looked up since the last step
            key = rounding_key(rounding, table)
            self._deferrals.append((store, store.backlog or Backlog(table, rule, state), rule, rows, key))
        self._written.append((store, state))

    def apply(self) -> None:
        if self._scattered:
            with scattered_access(*self._scattered):
                apply_updates(self._updates)
        else:
            apply_updates(self._updates)
        for store, backlog, rule, rows, key in self._deferrals:
            backlog.record(rule, rows, key)
            store.backlog = backlog
        for store, state in self._written:
            state.is_zero = state.is_loaded = False
            store.end_step(applied=True)


def _real_operands(
    table: np.ndarray, gradient: np.ndarray | RowTensor, name: str
) -> tuple[np.ndarray, np.ndarray | RowTensor]:
    """As in PyTorch, the real and the imaginary parts are updated as separate numbers."""
    if gradient.shape != table.shape:
        raise ValueError(f"the gradient of {name} has shape {gradient.shape}, expected {table.shape}")
    if gradient.dtype.kind != "c":
        gradient = gradient.astype(table.dtype)
    if isinstance(gradient, RowTensor):
        return as_pairs(table), RowTensor(gradient.indices, as_pairs(gradient.values), (*table.shape, 2))
    return as_pairs(table), as_pairs(gradient)
