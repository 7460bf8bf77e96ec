"""The update of a table whose unlisted rows may wait until they are read."""

from torch import Tensor, nn

from rowtensor.lowlevel import Rule, Step, from_entries

from .._arrays import KERNEL_DTYPES
from .._guarded import guard_state, guard_table
from .._ledger import ledger_of
from .._row_gradient import RowGradient
from .._sparse import row_entries

# With fewer rows, a parameter outside an embedding layer is more likely the weight of a hidden layer.
MANY_ROWS = 2**14


def guard_likely_tables(parameters: list[Tensor]) -> None:
    """The first sparse gradient would show a table too, but DistributedDataParallel may hold it by then."""
    for parameter in parameters:
        if type(parameter) is nn.Parameter and parameter.dim() == 2 and len(parameter) >= MANY_ROWS:
            guard_table(parameter)


def add_deferred(
    step: Step, rule: Rule, table: Tensor, gradient: Tensor, buffers: dict[str, Tensor], name: str
) -> bool:
    """Add the update to `step`, if the gradient lists rows and the table and its state can be guarded."""
    ledger = ledger_of(table)
    if isinstance(gradient, RowGradient):
        entries = gradient.entries()
    elif gradient.is_sparse and gradient.sparse_dim() == 1 and gradient.dtype in KERNEL_DTYPES:
        entries = row_entries(gradient, f"the gradient of {name}")
        if ledger is None and rule.moves_unlisted_rows:
            ledger = guard_table(table)
    else:
        return False
    if entries is None or ledger is None or (store := ledger.store(table)) is None:
        return False
    for buffer in buffers.values():
        guard_state(buffer, ledger)
    if (state := ledger.state(buffers)) is None:
        return False
    exposure = ledger.exposure(table) if rule.moves_unlisted_rows else None
    step.add(store, rule, from_entries(entries), state, lazy=False, deferred=not exposure, name=name)
    ledger.note_update(exposure)
    return True
