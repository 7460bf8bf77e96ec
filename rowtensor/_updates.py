"""Applying a gradient to a table in place. All of a step's updates are prepared before any is applied."""

from collections.abc import Sequence

import numpy as np

from . import _kernels
from ._dtypes import COMPUTED_IN, cast, is_floating
from ._memory import packed
from ._row_tensor import RowTensor
from ._rules import Rule

Update = _kernels.Update
apply_updates = _kernels.apply_updates

_MASK = 2**64 - 1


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
    dtype = table.dtype
    computed = COMPUTED_IN.get(dtype.type)
    if computed is None:
        raise TypeError(f"{name} must be float16, bfloat16, float32 or float64 to be updated, got {dtype}")
    if not table.flags.writeable:
        raise ValueError(f"{name} is read-only, so it cannot be updated")
    if 0 in table.strides and _repeats_elements(table):
        raise ValueError(f"{name} is a broadcast view, with strides {table.strides}; copy it to update it")
    if gradient.shape != table.shape:
        raise ValueError(f"the gradient of {name} must have shape {table.shape}, got {gradient.shape}")
    converts = COMPUTED_IN.get(gradient.dtype.type) is not computed
    if converts and not is_floating(gradient.dtype):
        raise TypeError(f"the gradient of {name} must be of a real float type, got {gradient.dtype}")
    if state or rule.state:
        _check_state(rule, table, state, computed, name)

    groups, scale = None, 1.0
    if isinstance(gradient, RowTensor):
        entries = gradient._entries
        if converts:
            widens = entries.dtype.itemsize < computed.itemsize
            entries = entries.widened(computed) if widens else entries.summed(computed)
        groups, source, scale = entries.groups(), packed(entries.source), entries.scale
    else:
        source = np.asarray(gradient)
        if converts:
            source = cast(source, computed)
        table, source, *state = _as_long_rows(rule, [table, source, *state])
    sweeps = not lazy and rule.moves_unlisted_rows
    key = _rounding_key(rounding) if rounding is not None and table.itemsize == 2 else None
    return Update(
        rule.formula,
        rule.settings,
        rule.maximize,
        rule.decay,
        table,
        tuple(state),
        groups,
        source,
        scale,
        sweeps,
        key,
    )


def _repeats_elements(table: np.ndarray) -> bool:
    """Whether an axis has stride 0, so that threads would race to update the same memory."""
    return table.size > 0 and any(n > 1 and not s for n, s in zip(table.shape, table.strides, strict=True))


def _check_state(
    rule: Rule, table: np.ndarray, state: Sequence[np.ndarray], dtype: np.dtype, name: str
) -> None:
    if len(state) != len(rule.state):
        raise ValueError(f"the update of {name} needs the state {rule.state}, got {len(state)} arrays")
    shape = table.shape[:1] if rule.row_wise else table.shape
    for label, array in zip(rule.state, state, strict=True):
        if array.shape != shape or array.dtype.type is not dtype.type:
            raise ValueError(
                f"the state {label!r} of {name} must be {dtype} of shape {shape}, "
                f"got {array.dtype} of shape {array.shape}"
            )
        if not array.flags.writeable:
            raise ValueError(f"the state {label!r} of {name} is read-only")


def _as_long_rows(rule: Rule, operands: list[np.ndarray]) -> list[np.ndarray]:
    """Views of a table, its dense gradient and its state on which the kernel makes long contiguous runs."""
    table, gradient = operands[:2]
    if table.ndim == 0:
        return [array.reshape(1) for array in operands]
    if not rule.row_wise and all(array.flags.c_contiguous for array in operands):
        return [array.reshape(-1) for array in operands]
    return [table, packed(gradient), *operands[2:]]


def _rounding_key(parts: tuple[int, ...]) -> int:
    """Mix integers into 64 bits, with a round of SplitMix64 for each."""
    key = 0
    for part in parts:
        key = (key + int(part) + 0x9E3779B97F4A7C15) & _MASK
        key = (key ^ key >> 30) * 0xBF58476D1CE4E5B9 & _MASK
        key = (key ^ key >> 27) * 0x94D049BB133111EB & _MASK
        key ^= key >> 31
    return key
