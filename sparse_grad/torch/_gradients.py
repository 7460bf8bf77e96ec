"""The way of a table's sparse gradient from our kernels to `weight.grad`."""

import weakref
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rowtensor._entries import Entries

from ._arrays import HALF_DTYPES, KERNEL_DTYPES, as_tensor
from ._sparse import row_entries, sparse_tensor

# Lookups keep their collector alive, and it keeps its table alive, so an id in a key is never stale.
_collectors: "weakref.WeakValueDictionary[tuple, Tensor]" = weakref.WeakValueDictionary()


def summed_tensor(entries: Entries, dtype: torch.dtype) -> Tensor:
    """Return entries that are not marked as coalesced as a coalesced tensor with memory of its own.

    Autograd stores a gradient without a copy, and `div_`, GradScaler and DistributedDataParallel then write
    to it. Were it to borrow the incoming gradient, as that of a stock layer does, they would also change
    every other gradient that borrows it: both of those in `users(u) + items(i)`, for one.
    """
    summed = entries.summed(KERNEL_DTYPES[dtype])
    return sparse_tensor(summed.indices, as_tensor(summed.source), summed.shape, True)


def gradient_target(weight: Tensor) -> Tensor:
    """Return the tensor to which a lookup of `weight` is to send its gradient.

    That is `weight`, except in half precision, in which PyTorch can't add sparse tensors. There all lookups
    of a table share a float32 collector, so that their gradients add up before they are rounded.
    """
    if weight.dtype not in HALF_DTYPES or not (weight.requires_grad and torch.is_grad_enabled()):
        return weight
    dtype = weight.grad_dtype if weight.is_leaf else None
    key = id(weight), weight.shape, weight.dtype, dtype
    collector = _collectors.get(key)
    if collector is None:
        collector = _collectors[key] = _Collect.apply(weight, dtype or weight.dtype)
        if weight.is_leaf:
            # Unlike a hook on the tensor, one on this node doesn't run under `torch.autograd.grad`.
            accumulator = torch.autograd.graph.get_gradient_edge(weight).node
            hook = accumulator.register_prehook(partial(_absorb_earlier_gradient, weight))
            weakref.finalize(collector, hook.remove)
    return collector


class _Collect(torch.autograd.Function):
    """A float32 stand-in for a table. It has the table's shape and no contents."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, dtype: torch.dtype) -> Tensor:
        ctx.weight, ctx.dtype = weight, dtype
        return weight.new_zeros((), dtype=torch.float32).expand(weight.shape)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        if gradient.requires_grad or not gradient.is_sparse:
            return gradient, None
        return summed_tensor(row_entries(gradient, "the gradient of weight"), ctx.dtype), None


def _absorb_earlier_gradient(weight: Tensor, incoming: tuple[Tensor | None]) -> tuple[Tensor] | None:
    """Add the gradient of earlier `backward` calls to the incoming one, where PyTorch would fail to."""
    parts = []
    for gradient in weight.grad, *incoming:
        if gradient is None or gradient.dtype not in HALF_DTYPES or gradient.requires_grad:
            return None
        if not gradient.is_sparse or gradient.sparse_dim() != 1:
            return None
        parts.append(gradient)
    entries = Entries.concatenate([row_entries(part, "the gradient of weight") for part in parts])
    total = summed_tensor(entries, parts[0].dtype)
    weight.grad = None
    return (total,)
