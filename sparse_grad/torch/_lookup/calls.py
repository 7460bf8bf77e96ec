"""The calls of PyTorch that look up a guarded table's rows.

Each takes the arguments of PyTorch's function, and returns NotImplemented to leave the call to PyTorch.
"""

from types import NoneType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .._backend import FULL_DTYPES, Lookup, backends
from .._internals import is_transformed, unguarded
from .._table.guard import Guarded, owner_of, replaces
from .._table.parameter import GuardedAlias
from .arguments import Options, bag, lookup
from .functions import apply_lookup
from .rows import on_rows, window


def _suits(table: Tensor, ids: Any) -> bool:
    if type(ids) is not Tensor or ids.dtype not in (torch.int64, torch.int32) or ids.is_nested:
        return False
    if not isinstance(table, Guarded) or not issubclass(type(table), nn.Parameter):
        return False
    owner_of(table).log.is_table = True
    if table.dtype not in FULL_DTYPES or is_transformed():
        return False
    return (device := table.device) == ids.device and backends[device] is not None


def _rows_of(table: Tensor, ids: Tensor, wraps: bool = False) -> Tensor:
    """A lookup without options. `_suits` has made all the checks that it needs."""
    if (store := owner_of(table).store(table)) is None:
        return lookup(table, ids, Options(wraps=wraps))
    return apply_lookup(table, None, False, Lookup(table, store, ids, None, False, wraps))


@replaces(F.embedding)
def _embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Any:
    if type(weight) is GuardedAlias:
        options = padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse
        return on_rows(lambda table: F.embedding(input, table, *options), weight, input)
    if not _suits(weight, input) or weight.dim() != 2 or (sparse and scale_grad_by_freq):
        return NotImplemented
    if padding_idx is None and max_norm is None and not (scale_grad_by_freq or sparse):
        return _rows_of(weight, input)
    return lookup(weight, input, Options(padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse))


@replaces(torch.embedding)
def _embedding_operator(
    weight: Tensor,
    indices: Tensor,
    padding_idx: int = -1,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Any:
    padding = None if padding_idx < 0 else padding_idx
    return _embedding(indices, weight, padding, None, 2.0, scale_grad_by_freq, sparse)


@replaces(F.embedding_bag)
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
) -> Any:
    if not _suits(weight, input) or weight.dim() != 2:
        return NotImplemented
    if include_last_offset and input.dim() == 2:  # Releases of PyTorch differ on what that means.
        return NotImplemented
    if any(type(tensor) not in (NoneType, Tensor, nn.Parameter) for tensor in (offsets, per_sample_weights)):
        return NotImplemented
    options = Options(padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse, mode, include_last_offset)
    return bag(weight, input, offsets, per_sample_weights, options)


@replaces(torch.index_select, Tensor.index_select)
def _index_select(input: Tensor, dim: int, index: Tensor) -> Any:
    if dim == 0 and type(input) is GuardedAlias:
        return on_rows(lambda table: table.index_select(0, index), input, index)
    if dim not in (0, -input.dim()) or not _suits(input, index) or index.dim() != 1:
        return NotImplemented
    return _rows_of(input, index)


@replaces(Tensor.__setitem__)
def _setitem(table: Tensor, key: Any, value: Any) -> Any:
    return on_rows(lambda plain: plain.__setitem__(key, value), table, key, value)


def _write_by_index(method: Any) -> None:
    @replaces(method)
    def write(table: Tensor, dim: int, index: Tensor, value: Any, **options: Any) -> Any:
        if dim != 0:
            return NotImplemented
        return on_rows(lambda plain: method(plain, 0, index, value, **options), table, index, value)


for _method in Tensor.index_fill_, Tensor.index_copy_, Tensor.index_add_:
    _write_by_index(_method)


@replaces(Tensor.__getitem__)
def _getitem(table: Tensor, key: Any) -> Any:
    if (rows := _gathered(table, key)) is not NotImplemented:
        return rows
    if table.requires_grad and torch.is_grad_enabled():
        return window(table, key)
    return on_rows(lambda plain: plain[key], table, key)


def _gathered(table: Tensor, key: Any) -> Any:
    ids, *rest = key if type(key) is tuple else (key,)
    if not all(part is ... or type(part) is slice for part in rest):
        return NotImplemented
    is_array = hasattr(ids, "__array_interface__") and ids.ndim
    if is_array or (type(ids) is list and all(type(id) is int for id in ids)):
        ids = torch.tensor(ids, device=table.device)
    elif type(ids) is Tensor and ids.is_cpu and not table.is_cpu and ids.dim():  # PyTorch allows that.
        ids = ids.to(table.device)
    if not _suits(table, ids) or ids.dim() == 0:  # PyTorch answers a single id with a view.
        return NotImplemented
    rows = _rows_of(table, ids, wraps=True)
    if not rest and table.is_contiguous() and (ids.dim() == 1 or ids.is_contiguous()):
        return rows
    # PyTorch lays the result out after the ids and the table, and `view` and dropout depend on that.
    with torch.no_grad(), unguarded():
        like = table[key]
    return like.copy_(rows[(slice(None),) * ids.dim() + tuple(rest)])
