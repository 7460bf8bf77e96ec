"""Updates whose formula is written in NumPy."""

from collections.abc import Sequence

import numpy as np

from .._base.dtypes import accumulator
from .._kernels import Update, check_update
from .._rules import Rule
from .._sparse.tensors import RowTensor
from .updates import prepare_update

_ASSIGN = Rule("assign", (), (), 0, False, False)


def prepare_row_formula(
    rule: Rule,
    table: np.ndarray,
    gradient: np.ndarray | RowTensor,
    state: Sequence[np.ndarray],
    lazy: bool,
    rounding: tuple[int, int, int] | None,
    name: str,
) -> list[Update]:
    """Run the formula on copies of the rows, and return the updates that store its results."""
    assert callable(rule.formula)
    check_update(rule, table, gradient, state, name)
    computed, rows = accumulator(table.dtype), None
    if isinstance(gradient, RowTensor):
        sums = gradient.astype(computed).coalesce()
        rows, gradient = (sums.indices, sums.values) if lazy else (None, sums.to_dense())
    weights, *state_rows = (np.array(a if rows is None else a[rows], computed) for a in (table, *state))
    gradient = np.array(gradient, computed)
    if rule.maximize:
        gradient *= -1
    if rule.decay:
        gradient += rule.decay * weights
    results = dict(zip(rule.state, state_rows, strict=True))
    rule.formula(weights, gradient, results)

    updates = []
    for key, target in [(None, table), *zip(rule.state, state, strict=True)]:
        values = weights if key is None else np.asarray(results[key], computed)
        if values.shape != weights.shape:
            raise ValueError(
                f"the state {key!r} of {name} must keep shape {weights.shape}, got {values.shape}"
            )
        source = values if rows is None else RowTensor(rows, values, target.shape)
        updates.append(prepare_update(_ASSIGN, target, source, (), rounding=rounding, name=name))
    return updates
