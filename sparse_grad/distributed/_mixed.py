"""Allreduce of a list of plain values, each dense, sparse or None, in a few messages."""

import math
from collections import defaultdict
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np

from rowtensor import COOTensor, RowTensor, lowlevel
from rowtensor.lowlevel import Entries, dtypes
from sparse_grad.autodiff._authoring import densify

from ._agreement import agreement, common
from ._dense import Reduction, allreduce_array
from ._group import PACK_BELOW_BYTES, Group
from ._rounds import Plan, run_together, split
from ._sparse import allreduce_entries

DENSE, ROWS, ELEMENTS = "dense", "rows", "coo"


class JointForm(NamedTuple):
    """The form in which a value is reduced, and comes back."""

    kind: str
    dtype: np.dtype
    shape: tuple[int, ...]
    densifies: bool


def note_on(value: np.ndarray | RowTensor | COOTensor | None) -> list[Any] | None:
    """Return what the other ranks need to know of a value."""
    if value is None:
        return None
    if isinstance(value, COOTensor):
        kind = ELEMENTS if math.prod(value.shape) < 2**63 else ROWS
    else:
        kind = ROWS if isinstance(value, RowTensor) else DENSE
    return [kind, value.dtype.name, value.shape]


def joint_form(call: str, name: str, notes: Sequence[Any]) -> JointForm | None:
    """Return the form that holds every rank's value, or None if none has one; raise if they don't fit."""
    shape = common(call, f"the shape of {name}", [note and note[2] for note in notes])
    dtype = common(call, f"the dtype of {name}", [note and note[1] for note in notes])
    kinds = {note[0] for note in notes if note}
    kind = next((kind for kind in (DENSE, ROWS, ELEMENTS) if kind in kinds), None)
    if kind is None:
        return None
    return JointForm(kind, dtypes.as_dtype(dtype), tuple(shape), densifies=kind == DENSE and len(kinds) > 1)


def allreduce_values(
    group: Group,
    values: Sequence[Any],
    forms: Sequence[JointForm | None],
    op: str,
    algorithm: str | None = None,
    wire: np.dtype | None = None,
) -> list[Any]:
    """Reduce each value over the ranks, which have agreed on the forms."""
    wire = wire if group.size > 1 else None
    tables: dict[int, Entries] = {}
    buckets: defaultdict[Any, dict[int, np.ndarray]] = defaultdict(dict)
    # In strict mode DensifyWarning is an error, and only the ranks with a sparse value would raise it.
    densifies = any(form and form.densifies for form in forms)
    with agreement(group, "making a sparse value dense") if densifies else nullcontext():
        for position, (value, form) in enumerate(zip(values, forms, strict=True)):
            if form is None:
                continue
            if form.kind == DENSE:
                array = _as_array(value, form, op)
                buckets[array.dtype if array.nbytes < PACK_BELOW_BYTES else position][position] = array
            else:
                tables[position] = _as_entries(value, form)

    results: list[Any] = [None] * len(values)

    def reduce_bucket(arrays: dict[int, np.ndarray]) -> Plan[None]:
        parts = [array.reshape(-1) for array in arrays.values()]
        flat = parts[0] if len(parts) == 1 else np.concatenate(parts)
        flat = yield from allreduce_array(group, flat, Reduction.of(op, flat.dtype, wire))
        for (position, array), part in zip(arrays.items(), split(flat, list(map(len, parts))), strict=True):
            results[position] = part.reshape(array.shape)

    def reduce_table(position: int, counts: np.ndarray) -> Plan[None]:
        local, form = tables[position], forms[position]
        assert form is not None
        merged = yield from allreduce_entries(
            group, local, counts, Reduction.of(op, local.dtype, wire), algorithm
        )
        results[position] = _as_sparse(merged, form)

    plans = list(map(reduce_bucket, buckets.values()))
    if tables:
        counts = group.stack(np.array([len(local.rows()) for local in tables.values()], np.int64))
        plans += map(reduce_table, tables, counts.T)
    with np.errstate(all="ignore"):  # inf and NaN are results; a warning could stop one rank halfway
        run_together(group, plans)
    return results


def _as_array(value: Any, form: JointForm, op: str) -> np.ndarray:
    if isinstance(value, np.ndarray):
        return dtypes.cast(value, form.dtype)
    if value is None or len(value.indices) == 0:
        return lowlevel.zeros(form.shape, form.dtype)
    return densify(value, f"the {op} over ranks, of which another has a dense value,")


def _as_entries(value: Any, form: JointForm) -> Entries:
    """Return a sparse value as rows; a COOTensor as the rows of its flattened shape."""
    shape = form.shape if form.kind == ROWS else (math.prod(form.shape),)
    if value is None:
        return Entries(np.empty(0, np.int64), shape[0], np.empty((0, *shape[1:]), form.dtype))
    entries = Entries.of((value if form.kind == ROWS else value.reshape(shape)).to_row_tensor())
    if dtypes.is_inexact(entries.dtype):
        return entries
    return entries.summed()  # in the value's own integer type, as its dense equivalent is


def _as_sparse(merged: Entries, form: JointForm) -> RowTensor | COOTensor:
    rows = lowlevel.from_entries(merged)
    return rows if form.kind == ROWS else rows.to_coo().reshape(form.shape).coalesce()
