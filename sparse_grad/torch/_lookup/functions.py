"""Lookups and bags as autograd functions whose table gradient lists rows.

Each sends that gradient to `target`. Without a `coo` face this is the table, and gets a RowGradient. With
one it is the table or, if it `collects`, the table's collector.
"""

import math
from typing import Any, NoReturn

import torch
from torch import Tensor

from .._backend import Bags, Lookup, Pullback, backends
from .._gradient.coo import as_coo
from .._gradient.coo_face import CooFace
from .._gradient.dense_face import Content, RowGradient
from .._internals import direct_apply, has_storage
from .._table.guard import owner_of


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, target: Tensor, coo: CooFace | None, collects: bool, lookup: Lookup) -> Tensor:
        ((out, pullback),) = backends[lookup.ids.device].look_up([lookup])
        _note_read(lookup)
        ctx.set_materialize_grads(False)
        ctx.saved = pullback, target, coo, collects
        ctx.options = lookup.weight.shape, lookup.padding_idx, lookup.by_frequency
        return out

    @staticmethod
    def backward(ctx: Any, dout: Tensor | None) -> tuple[Tensor | None, ...]:
        if dout is None:
            return (None,) * 4
        (pullback, _, coo, _), (shape, padding_idx, by_frequency) = ctx.saved, ctx.options
        is_plain = type(dout) is Tensor and not dout.is_sparse and has_storage(dout)
        if coo is None and is_plain and not torch.is_grad_enabled():  # The usual case needs no more checks.
            content = Content(pullback.table_gradient(dout, None))
            return RowGradient.holding(content, dout, shape), None, None, None
        dout, sparse = strided(dout), coo is not None
        is_traced = torch.is_grad_enabled() and dout.requires_grad
        if not (sparse and by_frequency) and (is_traced or not (sparse or has_storage(dout))):
            # PyTorch's own operator can be differentiated again, and batched.
            ids, padding = pullback.ids(), -1 if padding_idx is None else padding_idx
            rows = dout.reshape(len(ids), math.prod(shape[1:])).clone()
            gradient = torch.ops.aten.embedding_backward(rows, ids, shape[0], padding, by_frequency, sparse)
            return gradient if sparse else gradient.view(shape), None, None, None
        gradient = _table_gradient(dout, *ctx.saved)
        if is_traced:
            gradient = _FirstOrderOnly.apply(gradient, "a sparse Embedding with scale_grad_by_freq", dout)
        return gradient, None, None, None


class _Bags(torch.autograd.Function):
    """Only the gradient of `sample_weights` reads the `table` again, and so must notice an update between."""

    @staticmethod
    def forward(
        ctx: Any,
        target: Tensor,
        coo: CooFace | None,
        collects: bool,
        bags: Bags,
        sample_weights: Tensor | None,
        table: Tensor | None,
    ) -> Tensor:
        ((out, pullback),) = backends[bags.ids.device].pool([bags])
        _note_read(bags)
        ctx.set_materialize_grads(False)
        ctx.saved, ctx.sample_weights = (pullback, target, coo, collects), sample_weights
        if table is not None:
            ctx.save_for_backward(table)
        return out

    @staticmethod
    def backward(ctx: Any, dout: Tensor | None) -> tuple[Tensor | None, ...]:
        gradients: list[Tensor | None] = [None] * 6
        if dout is None:
            return tuple(gradients)
        (pullback, target, _, _), plain_dout = ctx.saved, strided(dout)
        if ctx.needs_input_grad[0]:
            gradients[0] = _table_gradient(plain_dout, *ctx.saved)
        if ctx.needs_input_grad[4]:
            gradients[4] = pullback.sample_weights_gradient(ctx.saved_tensors[0], plain_dout)
        if torch.is_grad_enabled():
            sources = dout, target, ctx.sample_weights
            return tuple(
                g if g is None else _FirstOrderOnly.apply(g, "EmbeddingBag", *sources) for g in gradients
            )
        return tuple(gradients)


apply_lookup, apply_bags = direct_apply(_Lookup), direct_apply(_Bags)


def _note_read(request: Lookup | Bags) -> None:
    if request.store is not None:
        owner_of(request.weight).note_lookup(request.ids)


def _table_gradient(
    dout: Tensor, pullback: Pullback, target: Tensor, coo: CooFace | None, collects: bool
) -> Tensor:
    """The gradient in the form that its target takes, with memory of its own.

    Autograd stores a gradient without a copy, and `div_`, GradScaler and DistributedDataParallel then write
    to it. Were it to borrow `dout`, as that of a stock layer does, they would also change every other
    gradient that borrows it: both of those in `users(u) + items(i)`, for one.
    """
    if coo is None:
        rows = pullback.table_gradient(dout, None)
        return Content(rows).dense("create_graph") if torch.is_grad_enabled() else RowGradient.of(rows)
    rows = pullback.table_gradient(dout, target.dtype)
    if collects and not torch.is_grad_enabled():
        return RowGradient.of(rows)
    coo.take_over_accumulation(target)
    return as_coo(rows)


class _FirstOrderOnly(torch.autograd.Function):
    """Ties a gradient to what it depends on, so that differentiating it raises instead of giving zero."""

    @staticmethod
    def forward(ctx: Any, gradient: Tensor, layer: str, *sources: Tensor | None) -> Tensor:
        ctx.layer = layer
        return gradient.clone()

    @staticmethod
    def backward(ctx: Any, *douts: Tensor) -> NoReturn:
        raise NotImplementedError(f"{ctx.layer} has no second derivative, here as in PyTorch")


def strided(dout: Tensor) -> Tensor:
    """The output may itself have served as the table of a sparse lookup."""
    if isinstance(dout, RowGradient):
        return dout.content.dense("a lookup's backward pass")
    return dout if dout.layout is torch.strided else dout.to_dense()
