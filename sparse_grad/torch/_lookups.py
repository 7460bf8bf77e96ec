"""PyTorch's lookups on our kernels: its arguments are checked, and put in rowtensor's terms."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rowtensor.lowlevel import RowStore, checked_ids

from ._arrays import as_array, check_cpu
from ._errors import also_runtime_errors
from ._functions import Bag, Lookup
from ._gradients import gradient_target
from ._internals import unguarded
from ._ledger import ledger_of

BAG_FREQUENCY_FAULT = "PyTorch's CPU kernel for bags scales each row by the frequency of another row"
# A stock bag takes these too, as it promotes its ids and offsets to a common type.
_NARROW_INTEGERS = (torch.uint8, torch.int8, torch.int16)


class Options(NamedTuple):
    """The options of PyTorch's layers. Without `sparse`, the gradient is a RowGradient."""

    padding_idx: int | None = None
    max_norm: float | None = None
    norm_type: float = 2.0
    scale_grad_by_freq: bool = False
    sparse: bool = False
    mode: str = "sum"
    include_last_offset: bool = False
    wraps: bool = False  # negative ids count from the end
    is_one_of_many: bool = False  # lookups of the table in one graph


@also_runtime_errors
def lookup(weight: Tensor, input: Tensor, options: Options) -> Tensor:
    """Return the rows of `weight` that `input` names."""
    store, ids = _store(weight), _integers(input, "input")
    padding = _padding_row(options.padding_idx, store)
    target = gradient_target(weight, options.is_one_of_many) if options.sparse else weight
    arguments = target, store, ids, padding, options.scale_grad_by_freq, options.wraps, options.sparse
    if options.max_norm is None:
        return Lookup.apply(*arguments)
    with _renormalized(weight, store, ids, options.max_norm, options.norm_type):
        return Lookup.apply(*arguments)


@also_runtime_errors
def bag(
    weight: Tensor, input: Tensor, offsets: Tensor | None, sample_weights: Tensor | None, options: Options
) -> Tensor:
    """Return a reduction of each bag of rows."""
    if options.scale_grad_by_freq:
        raise NotImplementedError(
            f"scale_grad_by_freq=True needs sparse=False in an EmbeddingBag: {BAG_FREQUENCY_FAULT}"
        )
    store, ids = _store(weight), _integers(input, "input")
    boundaries = _bag_boundaries(ids, offsets, options.include_last_offset)
    table = None
    if sample_weights is not None:
        _check_sample_weights(sample_weights, input, weight, options.mode)
        table = _raw(weight) if sample_weights.requires_grad else None
    padding = _padding_row(options.padding_idx, store)
    target = gradient_target(weight, options.is_one_of_many) if options.sparse else weight
    arguments = target, sample_weights, table, store, ids, boundaries, options.mode, padding, options.sparse
    if options.max_norm is None:
        return Bag.apply(*arguments)
    with _renormalized(weight, store, ids, options.max_norm, options.norm_type):
        return Bag.apply(*arguments)


def _store(weight: Tensor) -> RowStore:
    ledger = ledger_of(weight)
    return (ledger and ledger.store(weight)) or RowStore(as_array(weight.detach()))


def _raw(weight: Tensor) -> Tensor:
    """The table outside autograd, without settling it."""
    with unguarded():
        return weight.detach()


def _integers(tensor: Tensor, name: str) -> np.ndarray:
    check_cpu(tensor, name)
    if tensor.dtype is not torch.int64 and tensor.dtype is not torch.int32:
        if tensor.dtype not in _NARROW_INTEGERS:
            raise TypeError(f"{name} must be of dtype torch.int64 or torch.int32, got {tensor.dtype}")
        tensor = tensor.long()
    return tensor.numpy()


def _padding_row(row: int | None, store: RowStore) -> int | None:
    if row is None:
        return None
    rows = store.shape[0]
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
def _renormalized(
    weight: Tensor, store: RowStore, ids: np.ndarray, max_norm: float, norm_type: float
) -> Iterator[None]:
    """Shrink the named rows to `max_norm` for good, unless the block raises.

    This is `torch.embedding_renorm_` for all rows at once; that one dispatches several operators a row.
    """
    table = _raw(weight)
    rows = torch.from_numpy(np.unique(checked_ids(ids, len(table), "input")))
    store.settle(rows.numpy())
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
