"""Lookups and bags as autograd functions whose table gradient lists rows.

Each reads a `store`, and sends its gradient to `target` (see `gradient_target`): as a sparse tensor if
`sparse` is set, and otherwise as a RowGradient.
"""

from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from rowtensor.lowlevel import BagPlan, Entries, LookupPlan, RowStore

from ._arrays import as_array, as_tensor
from ._gradients import sparse_gradient
from ._internals import has_storage
from ._row_gradient import RowGradient
from ._rows import Rows


class Lookup(torch.autograd.Function):
    """`table[ids]`. As in PyTorch, the padding row is read like any other, and only lacks a gradient."""

    @staticmethod
    def forward(
        ctx: Any,
        target: Tensor,
        store: RowStore,
        ids: np.ndarray,
        padding_idx: int | None,
        by_frequency: bool,
        wraps: bool,
        sparse: bool,
    ) -> Tensor:
        out, plan = LookupPlan.run(store, ids, wrap=wraps)
        ctx.saved = target, plan.table_shape, plan.indices, padding_idx, by_frequency, sparse
        return as_tensor(out)

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        target, shape, indices, padding_idx, by_frequency, sparse = ctx.saved
        dout, others = _strided(dout), (None,) * 6
        is_traced = torch.is_grad_enabled() and dout.requires_grad
        if not (sparse and by_frequency) and (is_traced or not (sparse or has_storage(dout))):
            padding = -1 if padding_idx is None else padding_idx
            rows = dout.reshape(len(indices), int(np.prod(shape[1:]))).clone()
            ids = torch.from_numpy(indices.copy())
            gradient = torch.ops.aten.embedding_backward(rows, ids, shape[0], padding, by_frequency, sparse)
            return gradient if sparse else gradient.view(shape), *others

        source = as_array(dout).reshape(len(indices), *shape[1:])
        positions = factors = None
        if padding_idx is not None:
            positions = np.flatnonzero(indices != padding_idx)
            indices = indices[positions]
        if by_frequency:
            _, inverse, counts = np.unique(indices, return_inverse=True, return_counts=True)
            factors = 1 / counts[inverse]
        entries = Entries(indices, shape[0], source, source_rows=positions, weights=factors)
        gradient = _table_gradient(entries, target, dout.dtype, sparse)
        if is_traced:
            gradient = _FirstOrderOnly.apply(gradient, "a sparse Embedding with scale_grad_by_freq", dout)
        return gradient, *others


class Bag(torch.autograd.Function):
    """A reduction of bags of rows. `offsets` end with the number of ids, or are None for 2-D ids.

    Only the gradient of `sample_weights` reads the `table` again, and so must notice an update in between.
    """

    @staticmethod
    def forward(
        ctx: Any,
        target: Tensor,
        sample_weights: Tensor | None,
        table: Tensor | None,
        store: RowStore,
        ids: np.ndarray,
        offsets: np.ndarray | None,
        mode: str,
        padding_idx: int | None,
        sparse: bool,
    ) -> Tensor:
        weights = None if sample_weights is None else as_array(sample_weights)
        out, plan = BagPlan.run(store, ids, offsets, mode=mode, weights=weights, padding_idx=padding_idx)
        ctx.saved = target, sample_weights, plan, sparse
        if table is not None:
            ctx.save_for_backward(table)
        return as_tensor(out)

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        target, sample_weights, plan, sparse = ctx.saved
        source = as_array(_strided(dout))
        gradients: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
        if ctx.needs_input_grad[0]:
            gradients[0] = _table_gradient(Entries.of(plan.gradient(source)), target, dout.dtype, sparse)
        if ctx.needs_input_grad[1]:
            gradients[1] = as_tensor(plan.weights_gradient(as_array(ctx.saved_tensors[0]), source))
        if torch.is_grad_enabled():
            sources = dout, target, sample_weights
            return tuple(
                g if g is None else _FirstOrderOnly.apply(g, "EmbeddingBag", *sources) for g in gradients
            )
        return tuple(gradients)


def _table_gradient(entries: Entries, target: Tensor, dtype: torch.dtype, sparse: bool) -> Tensor:
    """A gradient that no longer borrows the output's."""
    if sparse:
        return sparse_gradient(entries, target)
    rows = Rows.of(entries.copy())
    return rows.summed().to_dense() if torch.is_grad_enabled() else RowGradient.of(rows, dtype)


class _FirstOrderOnly(torch.autograd.Function):
    """Ties a gradient to what it depends on, so that differentiating it raises instead of giving zero."""

    @staticmethod
    def forward(ctx: Any, gradient: Tensor, layer: str, *sources: Tensor | None) -> Tensor:
        ctx.layer = layer
        return gradient.clone()

    @staticmethod
    def backward(ctx: Any, *douts: Tensor) -> NoReturn:
        raise NotImplementedError(f"{ctx.layer} has no second derivative, here as in PyTorch")


def _strided(dout: Tensor) -> Tensor:
    """The output may itself have served as the table of a sparse lookup."""
    if isinstance(dout, RowGradient):
        return dout.content.dense("a lookup's backward pass")
    return dout if dout.layout is torch.strided else dout.to_dense()
