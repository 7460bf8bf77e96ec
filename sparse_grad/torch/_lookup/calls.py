"""The calls of PyTorch that look up a guarded table's rows.

Each takes the arguments of PyTorch's function, and returns None to leave the call to PyTorch. That includes
bad input, so that the error is PyTorch's own.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .._backend import backends
from .._internals import is_in_func_transform, unguarded
from .._table.guard import LOOKUPS, Guarded, owner_of
from .arguments import Options, bag, lookup

_FULL_PRECISION = (torch.float32, torch.float64)


def _replaces(*functions: Any) -> Callable[[Callable[..., Tensor | None]], None]:
    def register(replacement: Callable[..., Tensor | None]) -> None:
        @functools.wraps(replacement)
        def attempt(*args: Any, **kwargs: Any) -> Tensor | None:
            try:
                return replacement(*args, **kwargs)
            except (IndexError, TypeError, ValueError, NotImplementedError):
                return None

        LOOKUPS.update(dict.fromkeys(functions, attempt))

    return register


def _suits(table: Tensor, ids: Any) -> bool:
    if type(ids) is not Tensor or ids.dtype not in (torch.int64, torch.int32) or ids.is_nested:
        return False
    if not (isinstance(table, Guarded) and isinstance(table, nn.Parameter)):
        return False
    owner_of(table).log.is_table = True
    if is_in_func_transform() or torch.jit.is_tracing() or table.dtype not in _FULL_PRECISION:
        return False
    return (device := table.device) == ids.device and backends[device] is not None


@_replaces(F.embedding)
def _embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor | None:
    if not _suits(weight, input) or weight.dim() != 2 or (sparse and scale_grad_by_freq):
        return None
    return lookup(weight, input, Options(padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse))


@_replaces(torch.embedding)
def _embedding_operator(
    weight: Tensor,
    indices: Tensor,
    padding_idx: int = -1,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor | None:
    padding = None if padding_idx < 0 else padding_idx
    return LOOKUPS[F.embedding](indices, weight, padding, None, 2.0, scale_grad_by_freq, sparse)


@_replaces(F.embedding_bag)
def _embedding_bag(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    max_norm: float | None = None,
    norm_type: float = 2,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Tensor | None:
    if not _suits(weight, input) or weight.dim() != 2:
        return None
    if include_last_offset and input.dim() == 2:  # Releases of PyTorch differ on what that means.
        return None
    if any(tensor is not None and type(tensor) is not Tensor for tensor in (offsets, per_sample_weights)):
        return None
    options = Options(padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse, mode, include_last_offset)
    return bag(weight, input, offsets, per_sample_weights, options)


@_replaces(torch.index_select, Tensor.index_select)
def _index_select(input: Tensor, dim: int, index: Tensor) -> Tensor | None:
    if dim not in (0, -input.dim()) or not _suits(input, index) or index.dim() != 1:
        return None
    return lookup(input, index, Options())


@_replaces(Tensor.__getitem__)
def _getitem(table: Tensor, key: Any) -> Tensor | None:
    ids, *rest = key if type(key) is tuple else (key,)
    if not all(part is ... or type(part) is slice for part in rest):
        return None
    is_array = hasattr(ids, "__array_interface__") and ids.ndim
    if is_array or (type(ids) is list and all(type(id) is int for id in ids)):
        ids = torch.tensor(ids, device=table.device)
    if not _suits(table, ids) or ids.dim() == 0:  # PyTorch answers a single id with a view.
        return None
    rows = lookup(table, ids, Options(wraps=True))
    if not rest and table.is_contiguous() and (ids.dim() == 1 or ids.is_contiguous()):
        return rows
    # PyTorch lays the result out after the ids and the table, and `view` and dropout depend on that.
    with torch.no_grad(), unguarded():
        like = table[key]
    return like.copy_(rows[(slice(None),) * ids.dim() + tuple(rest)])
