"""One optimizer step over several stores, which is applied whole or not at all."""

import numpy as np

from .._base import dense_cost
from .._base.disk import scattered_access
from .._kernels import Update, apply_updates, rounding_key
from .._rules import Rule
from .._sparse.tensors import RowTensor
from .backlog import Backlog
from .row_formula import prepare_row_formula
from .store import LEAST_DEFERRED, RowState, RowStore, as_pairs
from .updates import prepare_update


class Step:
    """`add` checks and allocates, and may raise. `apply` then writes, and can't fail.

    Apply it, and count it, inside `with uninterrupted:`, so that Ctrl-C comes before both or after both.
    Where other threads may use the stores, do all of it within `locked`.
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
        deferred: bool | None = False,
        rounding: tuple[int, int, int] | None = None,
        name: str = "table",
    ) -> None:
        """Prepare the update of one store. See `prepare_update` for the options.

        `deferred` gives the result of `lazy=False`, but leaves unlisted rows in the store's backlog. None
        asks for that in place of a sweep, if nobody could see the rows lag.
        """
        if store.loan is not None:
            store.recall()
        if state.is_loaded:
            store.check_state(state)
        gradient = store.fitted(gradient)
        if store.early_reads is not None:
            may_defer = deferred is None and not lazy and rule.moves_unlisted_rows
            is_newly_held = may_defer and not store.is_held_elsewhere and store.is_kept_from_deferring()
            store.early_reads.begin_step(state, is_newly_held)
        if deferred or (deferred is None and not lazy):
            can_defer = (
                type(gradient) is RowTensor and rule.moves_unlisted_rows and not callable(rule.formula)
            )
            lazy = deferred = can_defer and _open_backlog(store, rule, state, deferred is None, name)
        if not deferred and store.backlog is not None:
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

    def add_flat(self, rule: Rule, table: np.ndarray, gradient: np.ndarray, *state: np.ndarray) -> None:
        """Prepare a dense update without a store. The caller has checked that the vectors are all alike."""
        self._updates.append(Update(rule, table, state, None, gradient, 1, False, None))

    def record_last(self, before: np.ndarray) -> np.ndarray:
        """Have the last update, a sweep, copy its table into `before`.

        Once it is applied, the numbers in the result add up to the table's squared norm.
        """
        return self._updates[-1].record(before)

    def apply(self) -> None:
        if self._scattered:
            with scattered_access(*self._scattered):
                apply_updates(self._updates)
        elif self._updates:
            apply_updates(self._updates)
        for store, backlog, rule, rows, key in self._deferrals:
            backlog.record(rule, rows, key)
            store.backlog = backlog
        for store, state in self._written:
            state.is_zero = state.is_loaded = False
            store.end_step(applied=True)


def _open_backlog(store: RowStore, rule: Rule, state: RowState, only_unseen: bool, name: str) -> bool:
    """Give `store` a backlog that can take this step. Return False if the table is to be swept instead."""
    if store.backlog is not None and not store.backlog.can_take(rule, state):
        store.settle()
    if only_unseen and (store.unsettled.size < LEAST_DEFERRED or _is_seen(store, state, name)):
        return False
    if store.backlog is not None:
        return True
    store.start_backlog(rule, state)
    # From now on a read of another thread waits for the step. One may have come just before.
    return not (only_unseen and _is_seen(store, state, name))


def _is_seen(store: RowStore, state: RowState, name: str) -> bool:
    if store.is_held():
        why = "it is in a file" if store.is_mapped else "an array of yours shares its memory"
    elif state.is_held():
        why = "an array of yours shares the memory of its optimizer state"
    elif store.is_held_elsewhere:
        why = "an array on another rank shares the memory of its replica"
    else:
        return False
    if store.unsettled.nbytes >= dense_cost.WARNED_BYTES and not state.has_warned:
        dense_cost.warn(
            f"this step passes over the whole of {name} ({store.unsettled.nbytes >> 20} MiB), because {why}, "
            "which must not lag. Drop such arrays (a kept .data or state_dict(), or the one that the "
            "Parameter was made from). Or pass lazy=True, which moves only the listed rows, or "
            "deferred=True, with which your arrays lag until optimizer.flush()"
        )
        state.has_warned = True
    return True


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
