"""Embedding layers that subclass PyTorch's and run on our kernels."""

from typing import Any, Optional

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.nn import functional as F

from . import _ddp
from ._backend import HALF_DTYPES, TABLE_DTYPES, backend_for, backends
from ._internals import (
    is_capturing_cuda_graph,
    is_in_func_transform,
    is_tracing,
    uncompiled,
    without_torch_function,
)
from ._lookup.arguments import Options, bag, check_device, lookup
from ._table.owner import table_of
from ._table.parameter import GuardedParameter
from ._table.scripting import settled

_PLAIN_TYPES = (Tensor, nn.Parameter)
_TABLE_TYPES = (*_PLAIN_TYPES, GuardedParameter)
# Up to this many numbers, an autograd function written in Python costs more than our kernels save.
_SMALL_OUTPUT = 2**15


class Embedding(nn.Embedding):
    """`torch.nn.Embedding` with the same arguments, initial values and `state_dict`.

    With `sparse=True` it runs on rowtensor's kernels, `weight.grad` is an ordinary sparse tensor, and
    `scale_grad_by_freq` works too. With `sparse=False` it computes as the stock layer does.
    """

    __prepare_scriptable__ = settled

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        _weight: Tensor | None = None,
        _freeze: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        table = _new_table(num_embeddings, embedding_dim, device, dtype) if _weight is None else _weight
        super().__init__(
            num_embeddings,
            embedding_dim,
            padding_idx,
            max_norm,
            norm_type,
            scale_grad_by_freq,
            sparse,
            table,
            _freeze,
        )
        if _weight is None:
            self.reset_parameters()

    def forward(self, input: Tensor) -> Tensor:
        """Return the rows that `input` names, with shape `(*input.shape, embedding_dim)`."""
        weight, sparse = self.weight, self.sparse
        if not torch.jit.is_scripting():
            out = _small_lookup(self, weight, input) if sparse else None
            if out is not None:
                return out
            if sparse and _suits_kernels(weight, input):
                return _kernel_lookup(self, weight, input)
            sparse = sparse and not _is_dense_here(self)
        sparse = sparse and not self.scale_grad_by_freq
        if sparse and self.padding_idx is None:
            if self.max_norm is not None:
                F.embedding(input, weight, None, self.max_norm, self.norm_type)  # Shrinks the rows.
            # The gradient borrows the ids and the output's gradient, unless there is padding to leave out.
            # So name a padding row that no id can equal; -1 would mean none.
            return torch.embedding(weight, input, -2, False, True)
        return F.embedding(
            input, weight, self.padding_idx, self.max_norm, self.norm_type, self.scale_grad_by_freq, sparse
        )


class EmbeddingBag(nn.EmbeddingBag):
    """`torch.nn.EmbeddingBag` with the same arguments, initial values and `state_dict`.

    With `sparse=True` it runs on rowtensor's kernels, `weight.grad` is an ordinary sparse tensor with one
    entry for each distinct id, and `mode="max"` works too. With `sparse=False` it computes as the stock layer
    does. As in PyTorch, `scale_grad_by_freq` needs `sparse=False`.
    """

    __prepare_scriptable__ = settled

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        mode: str = "mean",
        sparse: bool = False,
        _weight: Tensor | None = None,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        table = _new_table(num_embeddings, embedding_dim, device, dtype) if _weight is None else _weight
        super().__init__(
            num_embeddings,
            embedding_dim,
            max_norm,
            norm_type,
            scale_grad_by_freq,
            mode,
            sparse,
            table,
            include_last_offset,
            padding_idx,
        )
        if _weight is None:
            self.reset_parameters()

    def forward(
        self,
        input: Tensor,
        offsets: Optional[Tensor] = None,  # noqa: UP045, as torch.fx in PyTorch 2.7 fails on `|`
        per_sample_weights: Optional[Tensor] = None,  # noqa: UP045
    ) -> Tensor:
        """Reduce each bag: a row of a 2-D `input`, or the run of a 1-D `input` that starts at an offset."""
        weight, sparse = self.weight, self.sparse
        if not torch.jit.is_scripting():
            if sparse and _suits_kernels(weight, input):
                return _bag(self, weight, input, offsets, per_sample_weights)
            sparse = sparse and not _is_dense_here(self)
        return F.embedding_bag(
            input.clone() if sparse else input,  # A sparse gradient borrows the ids.
            weight,
            offsets,
            self.max_norm,
            self.norm_type,
            self.scale_grad_by_freq,
            self.mode,
            sparse and self.mode != "max",
            per_sample_weights,
            self.include_last_offset,
            self.padding_idx,
        )


@_ddp.chooses_tables
def _tables_in(model: nn.Module) -> list[Tensor] | None:
    layers = [
        layer for layer in model.modules() if isinstance(layer, Embedding | EmbeddingBag) and layer.sparse
    ]
    return [weight for layer in layers if (weight := layer._parameters.get("weight")) is not None] or None


def _new_table(rows: int, width: int, device: torch.device | str | None, dtype: torch.dtype | None) -> Tensor:
    table = torch.empty((rows, width), device=device, dtype=dtype)
    backend = backends[table.device]
    if type(table) is Tensor and backend and table.dtype in TABLE_DTYPES and table.numel():
        return backend.zeros(table.shape, table.dtype, table.device)
    return table


def _suits_kernels(weight: Tensor, input: Tensor) -> bool:
    """Tell plain tensors from what needs PyTorch's own operator: subclasses, capture and `torch.func`."""
    if type(weight) not in _TABLE_TYPES or type(input) not in _PLAIN_TYPES:
        return False
    if not (weight.is_cpu and input.is_cpu):
        backend_for(weight, "weight")
        check_device(input, "input", weight)
    return (
        weight.dtype in TABLE_DTYPES
        and weight.dim() == 2
        and not (input.is_nested or torch.jit.is_tracing() or torch.compiler.is_exporting())
        and not (is_in_func_transform() or is_capturing_cuda_graph())
    )


def _is_dense_here(layer: nn.Module) -> bool:
    """Most of `torch.func` refuses sparse gradients, so a layer that was dense before `convert` stays so."""
    return getattr(layer, "_was_dense", False) and is_in_func_transform()


def _small_lookup(layer: Embedding, weight: Tensor, input: Tensor) -> Tensor | None:
    """Run PyTorch's own operator where that is quicker than our kernels for the CPU."""
    if type(weight) is not nn.Parameter or type(input) is not Tensor or not (weight.is_cpu and input.is_cpu):
        return None
    if is_compiling() or is_tracing() or is_in_func_transform():
        return None
    options = vars(layer)  # quicker than a Module's attributes
    if options["padding_idx"] is not None or options["max_norm"] is not None or options["scale_grad_by_freq"]:
        return None
    is_large = input.numel() * options["embedding_dim"] > _SMALL_OUTPUT
    if is_large or weight.dtype in HALF_DTYPES or (coo := table_of(weight).coo).has_many_lookups:
        return None
    try:
        # Its gradient borrows the ids and the output's gradient, so it gets copies of both. A flip of no
        # dimensions is the cheapest operator whose backward pass copies.
        out = torch.embedding(weight, input.clone(), -1, False, True).flip(())
    except (IndexError, RuntimeError):
        return None  # Our own checks say what is wrong.
    return coo.counted(weight, out)


@uncompiled
def _kernel_lookup(layer: Embedding, weight: Tensor, input: Tensor) -> Tensor:
    with without_torch_function():  # Each attribute of a guarded table would pass through its guard.
        return lookup(weight, input, _options(layer))


@uncompiled
def _bag(
    layer: EmbeddingBag, weight: Tensor, input: Tensor, offsets: Tensor | None, sample_weights: Tensor | None
) -> Tensor:
    with without_torch_function():
        return bag(
            weight, input, offsets, sample_weights, _options(layer, layer.mode, layer.include_last_offset)
        )


def _options(layer: Embedding | EmbeddingBag, *of_bags: Any) -> Options:
    shared = layer.padding_idx, layer.max_norm, layer.norm_type, layer.scale_grad_by_freq, layer.sparse
    return Options(*shared, *of_bags)
