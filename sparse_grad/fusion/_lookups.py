"""Rows that go from the table straight into a pass, and their gradient."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from rowtensor import RowTensor
from rowtensor.lowlevel import Entries, LookupPlan, Opcode, RowStore, from_entries, locked

from ._graph import FLOAT32, FLOAT64, compact, copied, holding, is_readable, node, require, reshaped
from ._lazy import Lazy

_SHORTEST_ROW = 32  # bytes; a shorter one is found more slowly than a copy of it is read


def looked_up(fuser: Any, store: RowStore, plan: LookupPlan) -> Lazy:
    with locked((store,)):  # so that a writer in another thread comes before the loan, or recalls it
        store.settle(plan.indices)
        loan = store.lend()
        require(loan, "an array of yours shares the table's memory, or it is in a file")
        rows = _rows(fuser, store.unsettled, plan, loan)
        loan.add_borrower(rows._plain)  # type: ignore[union-attr]
    return reshaped(rows, plan.out_shape)


def _rows(fuser: Any, table: np.ndarray, plan: LookupPlan, loan: Any) -> Lazy:
    shape, width = plan.out_shape, math.prod(table.shape[1:])
    require(len(shape) >= table.ndim, "it has no batch")
    require(is_readable(table) and table[:1].flags.c_contiguous, "the table's rows are not packed floats")
    require(width * table.itemsize >= _SHORTEST_ROW, "its rows are short, so it has a kernel of its own")
    rows = plan.rows.reshape(shape[0], -1)
    memory = Lazy(fuser, None, (), (1, *table.shape[1:]), table.dtype)  # its length is no part of the program
    memory.value, memory.loan = table, loan
    operands = holding(fuser, rows), memory
    return node(Opcode.ROWS, operands, (*rows.shape, width), table.dtype, table.strides[0])


def table_gradient(plan: LookupPlan, g: Lazy) -> RowTensor:
    """Return the gradient of the table. Where it is rows times a number for each, it stays in that form."""
    id_axes = len(g.shape) - len(plan.table_shape) + 1
    source, factors = compact(g), None
    if source.value is None and source.op == Opcode.MULTIPLY:
        factors, source = sorted(source.operands, key=lambda x: math.prod(x.shape[id_axes:]))
    are_numbers = factors is None or math.prod(factors.shape[id_axes:]) == 1
    spare = _spare_of(source)
    is_worth_it = spare is not None or 2 * source.size <= g.size
    is_factored = are_numbers and source.shape[id_axes:] == g.shape[id_axes:] and is_worth_it
    if not is_factored or g.dtype not in (FLOAT32, FLOAT64):
        return plan.gradient((copied(g) if compact(g) is not g else g)._plain())

    def for_each_id(x: np.ndarray) -> np.ndarray:
        if x.shape != g.shape[:id_axes]:
            x = np.broadcast_to(x, g.shape[:id_axes])
        return x.reshape(-1) if plan.positions is None else x.reshape(-1)[plan.positions]

    # A value may be the user's array, or be handed to them.
    rows = (copied(source)._plain() if spare is None else spare).reshape(-1, *plan.table_shape[1:])
    numbers, weights = plan.positions, None
    if source.size < g.size:
        numbers = for_each_id(np.arange(len(rows)).reshape(source.shape[:id_axes]))
    if factors is not None:
        weights = for_each_id(factors._plain().reshape(factors.shape[:id_axes]).astype(np.float64))
    return from_entries(
        Entries(plan.indices, plan.table_shape[0], rows, source_rows=numbers, weights=weights)
    )


def _spare_of(x: Lazy) -> np.ndarray | None:
    while x.value is None and x.op == "reshape":
        x = x.operands[0]
    return x.spare
