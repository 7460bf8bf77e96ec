"""Embedding layers that subclass PyTorch's and run on our kernels."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rowtensor import _memory
from rowtensor._checks import checked_ids

from ._arrays import HALF_DTYPES, KERNEL_DTYPES, as_tensor, check_cpu
from ._functions import SparseEmbedding, SparseEmbeddingBag
from ._gradients import gradient_target
from ._internals import is_in_func_transform

BAG_FREQUENCY_FAULT = "PyTorch's CPU kernel for bags scales each row by the frequency of another row"
_PLAIN_TYPES = (Tensor, nn.Parameter)
# A stock bag takes these too, as it promotes its ids and offsets to a common type.
_NARROW_INTEGERS = (torch.uint8, torch.int8, torch.int16)
# Up to this many numbers, an autograd function written in Python costs more than our kernels save.
_SMALL_OUTPUT = 2**15


class Embedding(nn.Embedding):
    """`torch.nn.Embedding` for the CPU, with the same arguments, initial values and `state_dict`.

    With `sparse=True` it runs on rowtensor's kernels, `weight.grad` is an ordinary sparse tensor, and
    `scale_grad_by_freq` works too. With `sparse=False` it computes as the stock layer does.
    """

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
            if _suits_kernels(weight, input) and self.sparse:
                return _lookup(self, weight, input)
            sparse = sparse and not _is_dense_here(self)
        sparse = sparse and not self.scale_grad_by_freq
        return F.embedding(
            input, weight, self.padding_idx, self.max_norm, self.norm_type, self.scale_grad_by_freq, sparse
        )


class EmbeddingBag(nn.EmbeddingBag):
    """`torch.nn.EmbeddingBag` for the CPU, with the same arguments, initial values and `state_dict`.

    With `sparse=True` it runs on rowtensor's kernels, `weight.grad` is an ordinary sparse tensor with one
    entry for each distinct id, and `mode="max"` works too. With `sparse=False` it computes as the stock layer
    does. As in PyTorch, `scale_grad_by_freq` needs `sparse=False`.
    """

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
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        """Reduce each bag: a row of a 2-D `input`, or the run of a 1-D `input` that starts at an offset."""
        weight, sparse = self.weight, self.sparse
        if not torch.jit.is_scripting():
            if _suits_kernels(weight, input) and self.sparse:
                return _bag(self, weight, input, offsets, per_sample_weights)
            sparse = sparse and not _is_dense_here(self)
        return F.embedding_bag(
            input,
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


def _new_table(rows: int, width: int, device: torch.device | str | None, dtype: torch.dtype | None) -> Tensor:
    """Allocate a table on huge pages, which PyTorch doesn't ask for by default."""
    table = torch.empty((rows, width), device=device, dtype=dtype)
    if type(table) is Tensor and table.is_cpu and table.dtype in KERNEL_DTYPES and table.numel():
        return as_tensor(_memory.empty((rows, width), KERNEL_DTYPES[table.dtype]))
    return table


def _suits_kernels(weight: Tensor, input: Tensor) -> bool:
    """Tell plain tensors from what needs PyTorch's own operator: subclasses, capture and `torch.func`."""
    if type(weight) not in _PLAIN_TYPES or type(input) not in _PLAIN_TYPES:
        return False
    if not (weight.is_cpu and input.is_cpu):
        check_cpu(weight, "weight")
        check_cpu(input, "input")
    return (
        weight.dtype in KERNEL_DTYPES
        and weight.dim() == 2
        and not (input.is_nested or torch.jit.is_tracing() or torch.compiler.is_exporting())
        and not is_in_func_transform()
    )


def _is_dense_here(layer: nn.Module) -> bool:
    """Most of `torch.func` refuses sparse gradients, so a layer that was dense before `convert` stays so."""
    return getattr(layer, "_was_dense", False) and is_in_func_transform()


def _lookup(layer: Embedding, weight: Tensor, input: Tensor) -> Tensor:
    is_plain = layer.padding_idx is None and layer.max_norm is None and not layer.scale_grad_by_freq
    is_small = not torch.compiler.is_compiling() and input.numel() * layer.embedding_dim <= _SMALL_OUTPUT
    if is_plain and is_small and weight.dtype not in HALF_DTYPES:
        try:
            # The gradient would borrow the ids, which the caller may refill.
            return torch.embedding(weight, input.clone(), -1, False, True)
        except (IndexError, RuntimeError):
            pass  # Our own checks say what is wrong.
    return _kernel_lookup(layer, weight, input)


@torch.compiler.disable
def _kernel_lookup(layer: Embedding, weight: Tensor, input: Tensor) -> Tensor:
    padding = _padding_row(layer, weight)
    ids = _integers(input, "input")
    arguments = gradient_target(weight), weight.detach(), ids, padding, layer.scale_grad_by_freq
    if layer.max_norm is None:
        return SparseEmbedding.apply(*arguments)
    with _renormalized(weight, ids, layer.max_norm, layer.norm_type):
        return SparseEmbedding.apply(*arguments)


@torch.compiler.disable
def _bag(
    layer: EmbeddingBag, weight: Tensor, input: Tensor, offsets: Tensor | None, sample_weights: Tensor | None
) -> Tensor:
    if layer.scale_grad_by_freq:
        raise NotImplementedError(
            f"scale_grad_by_freq=True needs sparse=False in an EmbeddingBag: {BAG_FREQUENCY_FAULT}"
        )
    ids = _integers(input, "input")
    boundaries = _bag_boundaries(ids, offsets, layer.include_last_offset)
    if sample_weights is not None:
        _check_sample_weights(sample_weights, input, weight, layer.mode)
    padding = _padding_row(layer, weight)
    arguments = gradient_target(weight), sample_weights, weight.detach(), ids, boundaries, layer.mode, padding
    if layer.max_norm is None:
        return SparseEmbeddingBag.apply(*arguments)
    with _renormalized(weight, ids, layer.max_norm, layer.norm_type):
        return SparseEmbeddingBag.apply(*arguments)


def _integers(tensor: Tensor, name: str) -> np.ndarray:
    check_cpu(tensor, name)
    if tensor.dtype is not torch.int64 and tensor.dtype is not torch.int32:
        if tensor.dtype not in _NARROW_INTEGERS:
            raise TypeError(f"{name} must be of dtype torch.int64 or torch.int32, got {tensor.dtype}")
        tensor = tensor.long()
    return tensor.numpy()


def _padding_row(layer: Embedding | EmbeddingBag, weight: Tensor) -> int | None:
    row = layer.padding_idx
    if row is None:
        return None
    rows = weight.shape[0]
    if not -rows <= row < rows:
        raise ValueError(f"padding_idx must be within the table's {rows} rows, got {row}")
    return row % rows


def _bag_boundaries(ids: np.ndarray, offsets: Tensor | None, include_last_offset: bool) -> np.ndarray | None:
    """Turn PyTorch's offsets into ours, which always include the last."""
    if ids.ndim == 2:
        if offsets is not None:
            raise ValueError(f"offsets must be None when input is 2-D, got input of shape {ids.shape}")
        return None
    if ids.ndim != 1:
        raise ValueError(f"input must be 1-D or 2-D, got shape {ids.shape}")
    if offsets is None:
        raise ValueError("offsets must be a 1-D Tensor when input is 1-D, got None")
    starts = _integers(offsets, "offsets")
    if starts.ndim != 1:
        raise ValueError(f"offsets must be 1-D, got shape {starts.shape}")
    return starts if include_last_offset else np.concatenate([starts, [len(ids)]])


def _check_sample_weights(sample_weights: Tensor, input: Tensor, weight: Tensor, mode: str) -> None:
    check_cpu(sample_weights, "per_sample_weights")
    if mode != "sum":
        raise NotImplementedError(f"per_sample_weights need mode='sum', as in PyTorch, got mode={mode!r}")
    if sample_weights.shape != input.shape:
        raise ValueError(
            f"per_sample_weights must have the shape of input, {tuple(input.shape)}, "
            f"got {tuple(sample_weights.shape)}"
        )
    if sample_weights.dtype != weight.dtype:
        raise TypeError(
            f"per_sample_weights must have the dtype of weight, {weight.dtype}, got {sample_weights.dtype}"
        )


@contextmanager
def _renormalized(weight: Tensor, ids: np.ndarray, max_norm: float, norm_type: float) -> Iterator[None]:
    """Shrink the named rows to `max_norm` for good, unless the block raises.

    This is `torch.embedding_renorm_` for all rows at once; that one dispatches several operators a row.
    """
    table = weight.detach()
    rows = torch.from_numpy(np.unique(checked_ids(ids, len(table), "input")))
    before = table[rows]
    norms = torch.linalg.vector_norm(before, norm_type, dim=1).double()
    too_long = norms > max_norm
    rows, before = rows[too_long], before[too_long]
    table[rows] = (before * (max_norm / (norms[too_long, None] + 1e-7))).to(table.dtype)
    try:
        yield
    except BaseException:
        table[rows] = before
        raise
