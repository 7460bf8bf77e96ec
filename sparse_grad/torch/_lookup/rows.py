"""Reading and writing a few rows of a guarded table in place, as `w[:8]` and `w.data[0] = 0` do.

Only those rows are settled. Each function returns NotImplemented to leave the call to the guard.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._backend import Rows
from .._gradient.dense_face import RowGradient
from .._internals import direct_apply, has_storage, is_transformed, unguarded
from .._table.guard import owner_of
from .._table.parameter import GuardedAlias, GuardedParameter
from .functions import strided


def on_rows(function: Callable[..., Any], table: Any, key: Any, *others: Any) -> Any:
    """`function(table)`, which touches only the rows that `key` names, and `others`. It has no gradient."""
    if not all(type(other) in (Tensor, int, float, bool) for other in others):
        return NotImplemented
    tensors = (tensor for tensor in (table, *others) if isinstance(tensor, Tensor))
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        return NotImplemented
    if _settle_rows(table, key) is None:
        return NotImplemented
    target = table._stand_in()
    with unguarded():
        result = function(target)
    return table if result is target else result


def window(table: Any, key: Any) -> Any:
    """`table[key]` for an integer or a slice. It is a view, as in PyTorch, with the gradient of a lookup."""
    first, *rest = key if type(key) is tuple and key else (key,)
    is_view = type(first) is slice or (type(first) is not list and not getattr(first, "ndim", 0))
    if type(table) is not GuardedParameter or not is_view or not all(map(_is_basic, rest)):
        return NotImplemented
    if (rows := _settle_rows(table, first)) is None:
        return NotImplemented
    view = _apply_window(table, first if type(first) is slice else operator.index(first), rows)
    owner = owner_of(table)
    owner.log.is_table = True
    owner.loans.add_window(view, rows)
    return view[(slice(None),) * (type(first) is slice) + tuple(rest)] if rest else view


def _is_basic(part: Any) -> bool:
    return part is None or part is ... or type(part) in (int, slice)


def _settle_rows(table: Any, key: Any) -> Tensor | None:
    if type(table) not in (GuardedParameter, GuardedAlias) or is_transformed():
        return None
    plain = table._stand_in()
    rows = _rows_named(key[0] if type(key) is tuple and key else key, plain) if plain.dim() else None
    if rows is not None:
        owner_of(table).settle_rows(plain, rows)
    return rows


def _rows_named(key: Any, table: Tensor) -> Tensor | None:
    """The row for each id of an index. None if they are most of the table. PyTorch will refuse a bad one."""
    length = len(table)
    if type(key) is slice:
        named = range(*key.indices(length))
        is_few = named.step > 0 and 0 < len(named) <= length // 2
        return torch.arange(named.start, named.stop, named.step, device=table.device) if is_few else None
    if type(key) is int and length:  # This needs no copy to a device.
        return torch.full((1,), key % length, dtype=torch.int64, device=table.device)
    if type(key) is list and not all(type(id) is int for id in key):
        return None
    if type(key) not in (list, Tensor) and not hasattr(key, "__array_interface__"):
        return None
    ids = torch.as_tensor(key, device=table.device)
    if ids.dtype not in (torch.int64, torch.int32) or ids.is_nested or not (ids.numel() and length):
        return None
    return ids.flatten().long() % length


class _Window(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, table: Tensor, key: int | slice, rows: Tensor) -> Tensor:
        ctx.saved = table.shape, rows
        with unguarded():
            return table.detach()[key].detach()  # Autograd would refuse a view once its base has changed.

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor, None, None]:
        shape, rows = ctx.saved
        values = strided(dout).reshape(len(rows), *shape[1:])
        if torch.is_grad_enabled() or not has_storage(values):
            return values.new_zeros(shape).index_add(0, rows, values), None, None
        values = values.clone(memory_format=torch.contiguous_format)
        return RowGradient.of(Rows(shape[0], rows, values, is_summed=True)), None, None


_apply_window = direct_apply(_Window)
