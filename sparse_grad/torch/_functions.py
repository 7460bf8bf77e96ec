"""Lookups and bags as autograd functions whose table gradient is sparse.

Each reads a detached `table`, and sends that table's gradient to `target`: see `gradient_target`.
"""

from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from rowtensor._bag import planned_bag
from rowtensor._entries import Entries
from rowtensor._lookup import planned_lookup

from ._arrays import as_array, as_tensor
from ._gradients import summed_tensor


class SparseEmbedding(torch.autograd.Function):
    """`table[ids]`. As in PyTorch, the padding row is read like any other, and only lacks a gradient."""

    @staticmethod
    def forward(
        ctx: Any, target: Tensor, table: Tensor, ids: np.ndarray, padding_idx: int | None, by_frequency: bool
    ) -> Tensor:
        out, plan = planned_lookup(as_array(table), ids)
        ctx.saved = target, plan.indices, padding_idx, by_frequency
        return as_tensor(out)

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor, None, None, None, None]:
        target, indices, padding_idx, by_frequency = ctx.saved
        rows, width = target.shape
        dout = _strided(dout)
        is_traced = torch.is_grad_enabled() and dout.requires_grad
        if is_traced and not by_frequency:
            padding = -1 if padding_idx is None else padding_idx
            ids = torch.from_numpy(indices.copy()).view(dout.shape[:-1])
            gradient = torch.ops.aten.embedding_backward(dout, ids, rows, padding, False, True)
            return gradient, None, None, None, None

        source = as_array(dout).reshape(len(indices), width)
        positions = factors = None
        if padding_idx is not None:
            positions = np.flatnonzero(indices != padding_idx)
            indices = indices[positions]
        if by_frequency:
            _, inverse, counts = np.unique(indices, return_inverse=True, return_counts=True)
            factors = 1 / counts[inverse]
        entries = Entries(indices, rows, source, source_rows=positions, weights=factors)
        gradient = summed_tensor(entries, target.dtype)
        if is_traced:
            gradient = _FirstOrderOnly.apply(gradient, "a sparse Embedding with scale_grad_by_freq", dout)
        return gradient, None, None, None, None


class SparseEmbeddingBag(torch.autograd.Function):
    """A reduction of bags of rows. `offsets` end with the number of ids, or are None for 2-D ids."""

    @staticmethod
    def forward(
        ctx: Any,
        target: Tensor,
        sample_weights: Tensor | None,
        table: Tensor,
        ids: np.ndarray,
        offsets: np.ndarray | None,
        mode: str,
        padding_idx: int | None,
    ) -> Tensor:
        weights = None if sample_weights is None else as_array(sample_weights)
        out, plan = planned_bag(
            as_array(table), ids, offsets, mode=mode, weights=weights, padding_idx=padding_idx
        )
        ctx.saved = target, sample_weights, plan
        if sample_weights is not None and sample_weights.requires_grad:
            # Only their gradient reads the table again, and so must notice an update in between.
            ctx.save_for_backward(table)
        return as_tensor(out)

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        target, sample_weights, plan = ctx.saved
        source = as_array(_strided(dout))
        gradients: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
        if ctx.needs_input_grad[0]:
            gradients[0] = summed_tensor(plan.gradient(source)._entries, target.dtype)
        if ctx.needs_input_grad[1]:
            gradients[1] = as_tensor(plan.weights_gradient(as_array(ctx.saved_tensors[0]), source))
        if torch.is_grad_enabled():
            sources = dout, target, sample_weights
            return tuple(
                g if g is None else _FirstOrderOnly.apply(g, "EmbeddingBag", *sources) for g in gradients
            )
        return tuple(gradients)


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
    return dout if dout.layout is torch.strided else dout.to_dense()
