"""Checks the arguments of PyTorch's lookups, and puts them in a back end's terms."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._backend import Bags, Lookup, Store, backend_for, runs_ahead
from .._internals import unguarded, unwrapped
from .._table.guard import Guarded
from .._table.owner import table_of
from .errors import also_runtime_errors
from .functions import apply_bags, apply_lookup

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


@also_runtime_errors
def lookup(weight: Tensor, input: Tensor, options: Options) -> Tensor:
    """Return the rows of `weight` that `input` names."""
    weight = unwrapped(weight)
    ids, padding = _integers(input, "input", weight), _padding_row(options.padding_idx, weight)
    request = Lookup(*_readable(weight), ids, padding, options.scale_grad_by_freq, options.wraps)
    return _run(apply_lookup, weight, options, request)


@also_runtime_errors
def bag(
    weight: Tensor, input: Tensor, offsets: Tensor | None, sample_weights: Tensor | None, options: Options
) -> Tensor:
    """Return a reduction of each bag of rows."""
    if options.scale_grad_by_freq:
        raise NotImplementedError(
            f"scale_grad_by_freq=True needs sparse=False in an EmbeddingBag: {BAG_FREQUENCY_FAULT}"
        )
    weight = unwrapped(weight)
    ids, saved_table = _integers(input, "input", weight), None
    offsets = checked_offsets(offsets, ids.shape, weight)
    if sample_weights is not None:
        check_sample_weights(sample_weights, ids.shape, weight, options.mode)
        sample_weights = unwrapped(sample_weights)
        saved_table = _unsettled(weight) if sample_weights.requires_grad else None
    padding = _padding_row(options.padding_idx, weight)
    request = Bags(
        *_readable(weight), ids, offsets, options.include_last_offset, options.mode, sample_weights, padding
    )
    return _run(apply_bags, weight, options, request, sample_weights, saved_table)


def _run(
    apply: Callable[..., Tensor], weight: Tensor, options: Options, request: Lookup | Bags, *others: Any
) -> Tensor:
    coo = table_of(weight).coo if options.sparse else None
    collects = coo is not None and coo.needs_collector(weight)
    target = coo.collector(weight) if coo and collects else weight
    if options.max_norm is None or not len(weight):
        out = apply(target, coo, collects, request, *others)
    else:
        with _renormalized(weight, request.ids, options.max_norm, options.norm_type):
            out = apply(target, coo, collects, request, *others)
    return out if coo is None else coo.counted(weight, out)


def _readable(weight: Tensor) -> tuple[Tensor, Store | None]:
    """A guarded table is read through its store. Without one it is settled, and read as a plain tensor."""
    if not isinstance(weight, Guarded):
        return weight, None
    store = table_of(weight).store(weight)
    return weight.detach() if store is None else weight, store


def _unsettled(weight: Tensor) -> Tensor:
    """The table's memory as it is, outside autograd."""
    with unguarded():
        return weight.detach()


def check_device(tensor: Tensor, name: str, weight: Tensor) -> None:
    if not isinstance(tensor, Tensor) or tensor.device != weight.device:
        backend_for(tensor, name)
        raise ValueError(f"{name} is on device '{tensor.device}', but weight is on '{weight.device}'")


def _integers(tensor: Tensor, name: str, weight: Tensor) -> Tensor:
    check_device(tensor, name, weight)
    if tensor.dtype is torch.int64 or tensor.dtype is torch.int32:
        return tensor
    if tensor.dtype not in _NARROW_INTEGERS:
        raise TypeError(f"{name} must be of dtype torch.int64 or torch.int32, got {tensor.dtype}")
    return tensor.long()


def _padding_row(row: int | None, weight: Tensor) -> int | None:
    if row is None:
        return None
    rows = weight.shape[0]
    if not -rows <= row < rows:
        raise ValueError(f"padding_idx must be within the table's {rows} rows, got {row}")
    return row % rows


def checked_offsets(offsets: Tensor | None, ids_shape: Sequence[int], weight: Tensor) -> Tensor | None:
    """Check all but their values, which only a back end reads."""
    if len(ids_shape) == 2:
        if offsets is not None:
            raise ValueError(f"offsets must be None when input is 2-D, got input of shape {tuple(ids_shape)}")
        return None
    if len(ids_shape) != 1:
        raise ValueError(f"input must be 1-D or 2-D, got shape {tuple(ids_shape)}")
    if offsets is None:
        raise ValueError("offsets must be a 1-D Tensor when input is 1-D, got None")
    offsets = _integers(offsets, "offsets", weight)
    if offsets.dim() != 1:
        raise ValueError(f"offsets must be 1-D, got shape {tuple(offsets.shape)}")
    return offsets


def check_sample_weights(sample_weights: Tensor, ids_shape: Sequence[int], weight: Tensor, mode: str) -> None:
    check_device(sample_weights, "per_sample_weights", weight)
    if mode != "sum":
        raise NotImplementedError(f"per_sample_weights need mode='sum', as in PyTorch, got mode={mode!r}")
    if sample_weights.shape != ids_shape:
        raise ValueError(
            f"per_sample_weights must have the shape of input, {tuple(ids_shape)}, "
            f"got {tuple(sample_weights.shape)}"
        )
    if sample_weights.dtype != weight.dtype:
        raise TypeError(
            f"per_sample_weights must have the dtype of weight, {weight.dtype}, got {sample_weights.dtype}"
        )


@contextmanager
def _renormalized(weight: Tensor, ids: Tensor, max_norm: float, norm_type: float) -> Iterator[None]:
    """Shrink the named rows to `max_norm` for good, unless the block raises, as it does for a bad id.

    This is `torch.embedding_renorm_` for all rows at once; that one dispatches several operators a row.
    """
    table = _unsettled(weight)
    # A GPU would wait for a selection, so there each id writes its row, and repeats write the same.
    rows, selects = ids.flatten().long().clamp(0, len(table) - 1), not runs_ahead(table.device)
    rows = rows.unique() if selects else rows
    if isinstance(weight, Guarded):
        table_of(weight).catch_up(rows)
    before = table[rows]
    norms = torch.linalg.vector_norm(before, norm_type, dim=1).double()
    if selects:
        too_long = norms > max_norm
        rows, before, norms = rows[too_long], before[too_long], norms[too_long]
    factors = torch.where(norms > max_norm, max_norm / (norms + 1e-7), 1)
    table[rows] = (before * factors[:, None]).to(table.dtype)
    try:
        yield
    except BaseException:
        table[rows] = before
        raise
