"""The value of a gradient that lists some rows of a table, and the operators that keep it so."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rowtensor.lowlevel import Entries

from ._arrays import as_array, as_tensor

aten = torch.ops.aten


class Rows(NamedTuple):
    """The sum of `parts` in the rows that they list, and `fill` in the others. Nothing in it ever changes."""

    parts: tuple[Entries, ...]
    fill: Tensor | None = None  # one element, in as many dimensions as the table; None for zero
    size: int = 0  # the number of entries in all parts

    @classmethod
    def of(cls, entries: Entries, fill: Tensor | None = None) -> "Rows":
        return cls((entries,), fill if fill is not None and fill.any() else None, len(entries.indices))

    @classmethod
    def listing(cls, indices: np.ndarray, rows: int, values: Tensor, fill: Tensor | None = None) -> "Rows":
        return cls.of(Entries(indices, rows, as_array(values), is_coalesced=True), fill)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.parts[0].shape

    def entries(self) -> Entries:
        return Entries.concatenate(self.parts)

    def summed(self) -> "Rows":
        """The same value with one entry for each listed row, which is what the following methods need."""
        return Rows.of(self.entries().summed(), self.fill)

    @property
    def indices(self) -> np.ndarray:
        return self.parts[0].indices

    @property
    def values(self) -> Tensor:
        return as_tensor(self.parts[0].source)

    def filler(self) -> Tensor:
        return self.values.new_zeros((1,) * len(self.shape)) if self.fill is None else self.fill

    def to_dense(self) -> Tensor:
        dense = self.filler().expand(self.shape).clone(memory_format=torch.contiguous_format)
        return dense.index_copy_(0, torch.tensor(self.indices), self.values)

    def plus(self, other: "Rows") -> "Rows":
        """Add two without a fill. The work waits until it is needed, or the entries outgrow the table."""
        total = Rows(self.parts + other.parts, None, self.size + other.size)
        return total.summed() if total.size > 2 * self.shape[0] else total


def elementwise(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Rows | None:
    """Apply an elementwise operator to single numbers and summed Rows, if these list the same rows."""
    first, *others = (arg for arg in args if isinstance(arg, Rows))
    for other in others:
        if other.shape != first.shape or not np.array_equal(other.indices, first.indices):
            return None
    for arg in (*args, *kwargs.values()):
        if isinstance(arg, Tensor) and (arg.numel() != 1 or arg.dim() > len(first.shape)):
            return None

    def apply(pick: Any) -> Tensor:
        operands = [pick(arg) if isinstance(arg, Rows) else arg for arg in args]
        if func._schema.is_mutable:
            operands[0] = operands[0].clone()
        return func(*operands, **kwargs)

    return Rows.listing(first.indices, first.shape[0], apply(lambda rows: rows.values), apply(Rows.filler))


def reduced(func: Any, rows: Rows, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor | None:
    """Reduce all elements of summed Rows to one number, with an operator from `REDUCTIONS`."""
    values, size = rows.values, math.prod(rows.shape)
    unlisted = size - values.numel()
    if func is aten.linalg_vector_norm.default:
        dim, keepdim = (*args[1:], None, False)[:2]
        if dim is not None or keepdim or rows.fill is not None:
            return None
    elif func not in _ORDER_ONLY:
        total = aten.sum.default if func is aten.mean.default else func
        result = total(values, **kwargs)
        if rows.fill is not None and unlisted:
            result += total(rows.fill, **kwargs) * unlisted
        return result / size if func is aten.mean.default else result
    # One element can stand for all the unlisted ones.
    elements = torch.cat([values.flatten(), rows.filler().flatten()]) if unlisted else values
    return func(elements, *args, **kwargs)


_ORDER_ONLY = [getattr(aten, name).default for name in ("max", "min", "any", "all", "_is_any_true")]
REDUCTIONS = frozenset(
    (
        *_ORDER_ONLY,
        aten.sum.default,
        aten.mean.default,
        aten.count_nonzero.default,
        aten.linalg_vector_norm.default,
    )
)
