"""Applying a gradient to a table in place. All of a step's updates are prepared before any is applied."""

from collections.abc import Sequence

import numpy as np

from .._base.dtypes import accumulator, cast, share_kernel
from .._base.memory import packed
from .._kernels import Update, check_update, rounding_key
from .._rules import Rule
from .._sparse.entries import Entries
from .._sparse.tensors import RowTensor


def prepare_update(
    rule: Rule,
    table: np.ndarray,
    gradient: np.ndarray | RowTensor,
    state: Sequence[np.ndarray],
    *,
    lazy: bool = True,
    rounding: tuple[int, int, int] | None = None,
    name: str = "table",
) -> Update:
    """Check one update and allocate what it needs, without writing anything.

    With `lazy=False` the rows that a sparse gradient does not list get a zero gradient. `rounding` is
    (seed, parameter number, step) to round a half-precision table stochastically, or None for to nearest.
    """
    operand = gradient._entries if isinstance(gradient, RowTensor) else gradient
    check_update(rule, table, operand, state, name)
    computed = accumulator(table.dtype)
    converts = not share_kernel(table.dtype, operand.dtype)
    groups, scale = None, 1.0
    if isinstance(operand, Entries):
        if converts:
            widens = operand.dtype.itemsize < computed.itemsize
            operand = operand.widened(computed) if widens else operand.summed(computed)
        groups, source, scale = operand.groups(), packed(operand.source), operand.scale
    else:
        source = cast(np.asarray(operand), computed) if converts else np.asarray(operand)
        table, source, *state = _as_long_rows(rule, [table, source, *state])
    sweeps = not lazy and rule.moves_unlisted_rows
    return Update(rule, table, tuple(state), groups, source, scale, sweeps, rounding_key(rounding, table))


def _as_long_rows(rule: Rule, operands: list[np.ndarray]) -> list[np.ndarray]:
    """Views of a table, its dense gradient and its state on which the kernel makes long contiguous runs."""
    table, gradient = operands[:2]
    if table.ndim == 0:
        return [array.reshape(1) for array in operands]
    if not rule.row_wise and all(array.flags.c_contiguous for array in operands):
        return [array.reshape(-1) for array in operands]
    return [table, packed(gradient), *operands[2:]]
