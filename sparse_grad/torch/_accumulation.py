"""Adding up a table's sparse gradients over many `backward` calls, in linear time.

PyTorch copies all of `weight.grad` to add to it, and in half precision can't add to it at all.
"""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ._arrays import KERNEL_DTYPES
from ._internals import unguarded
from ._sparse import row_entries, summed_tensor


class _Room(NamedTuple):
    """Buffers whose first `used` entries are a gradient's."""

    indices: Tensor
    values: Tensor
    used: int

    def holds(self, gradient: Tensor) -> bool:
        return (
            gradient._nnz() == self.used
            and gradient._indices().data_ptr() == self.indices.data_ptr()
            and gradient._values().data_ptr() == self.values.data_ptr()
        )


_rooms = WeakIdKeyDictionary()  # of gradients
# PyTorch adds up gradients as quickly as we would for this many lookups between updates, and in one graph.
_FEW_LOOKUPS, _MANY_LOOKUPS = 8, 32
_COUNT, _NO_LOOKUPS = "_lookups_since", (-1, 0)  # in a layer's notes: its weight's version, and their number


def counted(notes: dict[str, Any], weight: Tensor, out: Tensor) -> Tensor:
    """Count a layer's lookup in its `notes`, and return the result."""
    if out.requires_grad:
        version, count = notes.get(_COUNT, _NO_LOOKUPS)
        if version != (now := weight._version):
            count = 0
        notes[_COUNT] = now, count + 1
        if count >= _FEW_LOOKUPS:
            out.register_hook(partial(_start_backward, notes, weight, now))
    return out


def has_many_lookups(notes: dict[str, Any]) -> bool:
    """Whether so many lookups await one backward pass that they should share a collector."""
    return notes.get(_COUNT, _NO_LOOKUPS)[1] >= _MANY_LOOKUPS


def _start_backward(notes: dict[str, Any], weight: Tensor, version: int, _: Tensor) -> None:
    notes[_COUNT] = version, _FEW_LOOKUPS
    take_over_accumulation(weight)


def take_over_accumulation(weight: Tensor) -> None:
    """Have this `backward` call append to `weight.grad`. A lookup calls it before it hands on a gradient."""
    if not weight.is_leaf or weight.grad is None:
        return
    # Unlike a hook on the tensor, one on this node doesn't run under `torch.autograd.grad`.
    with torch.enable_grad(), unguarded():
        accumulator = torch.autograd.graph.get_gradient_edge(weight).node
    notes: Any = accumulator.metadata
    if __name__ not in notes:
        notes[__name__] = accumulator.register_prehook(partial(_accumulate, weight))


def _accumulate(weight: Tensor, incoming: tuple[Tensor | None]) -> tuple[Tensor] | None:
    """Add the incoming gradient to `weight.grad`, and leave an empty one for PyTorch to add."""
    total, (addend,) = weight.grad, incoming
    if total is None or addend is None or not (_is_rows(total) and _is_rows(addend)):
        return None
    room, count = _rooms.get(total), addend._nnz()
    if room is None or not room.holds(total) or room.used + count > len(room.values):
        room = _new_room(total, count)
    end = room.used + count
    room.indices[:, room.used : end] = addend._indices()
    room.values[room.used : end] = addend._values()
    _rooms[total] = room._replace(used=end)
    total.data = _first_entries(room, end, total.shape)
    return (_first_entries(room, 0, total.shape),)


def _is_rows(gradient: Tensor) -> bool:
    is_plain = gradient.is_sparse and not gradient.requires_grad
    return is_plain and gradient.sparse_dim() == 1 and gradient.dtype in KERNEL_DTYPES


def _new_room(total: Tensor, count: int) -> _Room:
    """Summing the duplicates at each move keeps the buffers within a few times the distinct rows."""
    summed = summed_tensor(row_entries(total, "the gradient of weight"), total.dtype)
    indices, values = summed._indices(), summed._values()
    used = len(values)
    size = 2 * used + count
    room = _Room(indices.new_empty((1, size)), values.new_empty((size, *values.shape[1:])), used)
    room.indices[:, :used], room.values[:used] = indices, values
    return room


def _first_entries(room: _Room, count: int, shape: torch.Size) -> Tensor:
    return torch.sparse_coo_tensor(
        room.indices[:, :count], room.values[:count], shape, device="cpu", check_invariants=False
    )
