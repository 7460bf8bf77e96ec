"""The way of a table's gradient into an ordinary sparse `weight.grad`.

PyTorch copies the whole sum so far for each sparse gradient that it adds, and in half precision can't add
them at all. So many lookups in one graph send theirs to a *collector*, which adds them up as RowGradients.
And over many `backward` calls, a hook appends to `weight.grad` before PyTorch can add to it.
"""

import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from .._backend import HALF_DTYPES, Rows
from .._internals import run_last, unguarded
from .coo import as_coo, empty_coo, lists_rows, rows_of
from .dense_face import listed_rows
from .rows import add, merged

# PyTorch adds up gradients as quickly as we would for this many lookups between updates, and in one graph.
_FEW_LOOKUPS, _MANY_LOOKUPS = 8, 32
_NAME = "the gradient of weight"


class CooFace:
    """What one table needs for that. It keeps neither the table nor its gradient alive."""

    def __init__(self) -> None:
        self._version, self._lookups = -1, 0  # the number of lookups since the table got this version
        self._collector: weakref.ref[Tensor] | None = None
        self._totals = WeakIdKeyDictionary()  # the running sum under a `weight.grad`

    @property
    def has_many_lookups(self) -> bool:
        """Whether so many lookups await one backward pass that they should share a collector."""
        return self._lookups >= _MANY_LOOKUPS

    def counted(self, weight: Tensor, out: Tensor) -> Tensor:
        """Count a lookup, and return its result."""
        if out.requires_grad:
            if self._version != (version := weight._version):
                self._version, self._lookups = version, 0
            self._lookups += 1
            if self._lookups > _FEW_LOOKUPS:
                out.register_hook(partial(self._start_backward, weight, version))
        return out

    def _start_backward(self, weight: Tensor, version: int, _: Tensor) -> None:
        self._version, self._lookups = version, _FEW_LOOKUPS
        self.take_over_accumulation(weight)

    def needs_collector(self, weight: Tensor) -> bool:
        is_needed = self.has_many_lookups or weight.dtype in HALF_DTYPES
        return is_needed and weight.requires_grad and torch.is_grad_enabled()

    def collector(self, weight: Tensor) -> Tensor:
        """The tensor that stands for `weight` in the graphs that are alive."""
        dtype = getattr(weight, "grad_dtype", None) if weight.is_leaf else None  # Older releases lack it.
        kind = id(weight), type(weight), self.collected_shape(weight), weight.dtype, dtype
        collector = None if self._collector is None else self._collector()
        if collector is None or collector.grad_fn.kind != kind:  # type: ignore[union-attr]
            collector = _Collect.apply(weight, self, kind, dtype or weight.dtype)
            self._collector = weakref.ref(collector)
            run_last(collector.grad_fn)  # Otherwise PyTorch would copy its sum for each earlier lookup.
        return collector

    def collected_shape(self, weight: Tensor) -> Sequence[int]:
        return weight.shape

    def hand_over(self, total: Rows, weight: Tensor, expected_shape: torch.Size) -> Tensor:
        """What a collector passes to the table, which had `expected_shape` when the collector was made."""
        return as_coo(total)

    def take_over_accumulation(self, weight: Tensor) -> None:
        """Have this `backward` call append to `weight.grad`. Call it before handing on a gradient."""
        if not weight.is_leaf or weight.grad is None:
            return
        # Unlike a hook on the tensor, one on this node doesn't run under `torch.autograd.grad`.
        with torch.enable_grad(), unguarded():
            accumulator = torch.autograd.graph.get_gradient_edge(weight).node
        notes: Any = accumulator.metadata
        if __name__ not in notes:
            notes[__name__] = accumulator.register_prehook(partial(self._accumulate, weight))

    def _accumulate(self, weight: Tensor, incoming: tuple[Tensor | None]) -> tuple[Tensor] | None:
        """Add the incoming gradient to `weight.grad`, and leave an empty one for PyTorch to add."""
        gradient, (term,) = weight.grad, incoming
        if gradient is None or term is None or gradient.requires_grad or term.requires_grad:
            return None
        if not (lists_rows(gradient) and lists_rows(term)):
            return None
        total, earlier = rows_of(gradient, _NAME), self._totals.get(gradient)
        if earlier is not None and _places(earlier) == _places(total):
            total.buffers = earlier.buffers
        self._totals[gradient] = total = add(total, rows_of(term, _NAME))
        gradient.data = as_coo(total)
        return (empty_coo(term, gradient.shape),)


def _places(rows: Rows) -> tuple[int, int]:
    return rows.indices.data_ptr(), rows.values.data_ptr()


class _Collect(torch.autograd.Function):
    """A stand-in for a table without contents. It is float32 for half precision, so that sums are."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, face: CooFace, kind: object, dtype: torch.dtype) -> Tensor:
        ctx.saved, ctx.kind = (weight, face, weight.shape, dtype), kind
        summed_in = torch.promote_types(weight.dtype, torch.float32)
        return torch.zeros((), dtype=summed_in, device=weight.device).expand(face.collected_shape(weight))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        weight, face, shape, dtype = ctx.saved
        face.take_over_accumulation(weight)
        rows = listed_rows(gradient)
        if rows is None and gradient.is_sparse and not gradient.requires_grad:
            rows = rows_of(gradient, _NAME)
        if rows is not None:
            gradient = face.hand_over(merged(rows, dtype), weight, shape)
        return gradient, None, None, None
