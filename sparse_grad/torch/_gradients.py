"""The way of a table's sparse gradient from our kernels to `weight.grad`."""

import weakref
from typing import Any

import torch
from torch import Tensor

from rowtensor.lowlevel import Entries

from ._accumulation import take_over_accumulation
from ._arrays import HALF_DTYPES, KERNEL_DTYPES
from ._internals import run_last
from ._row_gradient import RowGradient
from ._rows import Rows
from ._sparse import row_entries, summed_tensor

# Lookups keep their collector alive, and it keeps its table alive, so an id in a key is never stale.
_collectors: "weakref.WeakValueDictionary[tuple, Tensor]" = weakref.WeakValueDictionary()


def gradient_target(weight: Tensor, is_one_of_many: bool) -> Tensor:
    """Return the tensor to which a lookup of `weight` is to send its gradient.

    That is `weight`, or a collector that its lookups share. PyTorch copies the whole sum so far for each
    sparse gradient that it adds, and in half precision can't add them at all.
    """
    needs_collector = is_one_of_many or weight.dtype in HALF_DTYPES
    if not (needs_collector and weight.requires_grad and torch.is_grad_enabled()):
        return weight
    dtype = getattr(weight, "grad_dtype", None) if weight.is_leaf else None  # Older releases lack it.
    key = id(weight), type(weight), weight.shape, weight.dtype, dtype
    collector = _collectors.get(key)
    if collector is None:
        collector = _collectors[key] = _Collect.apply(weight, dtype or weight.dtype)
        vars(collector)["_is_collector"] = True
        run_last(collector.grad_fn)  # Otherwise PyTorch would copy its sum for each earlier lookup.
    return collector


def sparse_gradient(entries: Entries, target: Tensor) -> Tensor:
    """The gradient of a lookup, with memory of its own, in the form that its target takes."""
    if "_is_collector" in vars(target) and not torch.is_grad_enabled():
        return collected(entries, target)
    take_over_accumulation(target)
    return summed_tensor(entries, target.dtype)


def collected(entries: Entries, collector: Tensor) -> RowGradient:
    """A gradient for a collector. Autograd adds up many of these without copying their rows."""
    summed = entries.summed(KERNEL_DTYPES[collector.dtype]).lengthened(len(collector))
    return RowGradient.of(Rows.of(summed), collector.dtype)


class _Collect(torch.autograd.Function):
    """A stand-in for a table without contents. It is float32 for half precision, so that sums are."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, dtype: torch.dtype) -> Tensor:
        ctx.weight, ctx.dtype = weight, dtype
        summed_in = torch.promote_types(weight.dtype, torch.float32)
        return torch.zeros((), dtype=summed_in, device="cpu").expand(weight.shape)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        take_over_accumulation(ctx.weight)
        if isinstance(gradient, RowGradient) and (entries := gradient.entries()):
            return summed_tensor(entries, ctx.dtype), None
        if gradient.requires_grad or not gradient.is_sparse:
            return gradient, None
        return summed_tensor(row_entries(gradient, "the gradient of weight"), ctx.dtype), None
