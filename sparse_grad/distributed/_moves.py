"""The collectives that only move values, each beside its gradient rule."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from rowtensor import lowlevel
from rowtensor.lowlevel import as_ids, as_int, dtypes
from sparse_grad.autodiff._authoring import is_traced, resolve
from sparse_grad.autodiff._tree import children, map_tree

from ._agreement import common
from ._call import Call, as_rank, collective
from ._group import Group
from ._reductions import reduce
from ._rounds import even_counts, incoming_counts, run, split, trade
from ._world import Comm, group_of

Counts = Sequence[int] | np.ndarray


def move_rows(group: Group, rows: np.ndarray, sent: Counts, received: Counts) -> np.ndarray:
    """Send `sent[r]` consecutive rows to rank r, and return those that arrive, in rank order."""
    out = lowlevel.empty((int(np.sum(received)), *rows.shape[1:]), rows.dtype)
    outgoing, incoming = split(rows, sent), split(out, received)
    incoming[group.rank][...] = outgoing[group.rank]
    group.exchange(*trade(group, (outgoing, incoming)))
    return out


def route(group: Group, call: Call, rows: np.ndarray, sent: Counts, received: Counts) -> Any:
    """`move_rows` on the elements of the call's operand, if it has one. The gradient takes the way back."""
    out = move_rows(group, rows, sent, received)
    name, shape, dtype = f"the gradient of {call.name}", out.shape, out.dtype
    operand_shapes = [np.shape(x) for x in call.operands]

    def pullback(g: Any) -> list[Any]:
        with collective(group, name) as back:
            back.own = g is not None
            g_rows = np.zeros(shape, dtype) if g is None else back.operand(g)
        if not any(back.each):
            return [None]
        gradient = route(group, back, g_rows, received, sent)
        return [gradient.reshape(operand_shape) for operand_shape in operand_shapes]

    return call.record(out, lambda *_: pullback)


def _only(rank: int, count: int, group: Group) -> list[int]:
    return [count if other == rank else 0 for other in range(group.size)]


def gather(x: Any, root: int = 0, *, comm: Comm = None) -> Any:
    """Return the ranks' arrays joined on axis 0 on `root`, and None on the other ranks."""
    group = group_of(comm)
    with collective(group, "gather") as call:
        call.same["root"] = root = as_rank(root, "root", group)
        rows, _ = call.rows_to_join(x)
    received = call.each if group.rank == root else [0] * group.size
    out = route(group, call, rows, _only(root, len(rows), group), received)
    return out if group.rank == root else None


def scatter(x: Any, root: int = 0, *, comm: Comm = None) -> Any:
    """Return this rank's part of axis 0 of `root`'s array, split as by `np.array_split`.

    `x` is not read on the other ranks, and may be None.
    """
    group = group_of(comm)
    with collective(group, "scatter") as call:
        rows = _root_operand(group, call, x, root)
        if rows is not None and rows.ndim == 0:
            raise ValueError("x of scatter must have an axis to split, got shape ()")
    dtype, shape = call.each[root]
    counts = even_counts(shape[0], group.size)
    received = _only(root, counts[group.rank], group)
    if rows is None:
        return route(group, call, np.empty((0, *shape[1:]), dtype), [0] * group.size, received)
    return route(group, call, rows, counts, received)


def broadcast(x: Any, root: int = 0, *, comm: Comm = None) -> Any:
    """Return a copy of `root`'s array on every rank. `x` is not read on the others, and may be None."""
    group = group_of(comm)
    with collective(group, "broadcast") as call:
        array = _root_operand(group, call, x, root)
    dtype, shape = call.each[root]
    out = lowlevel.empty(tuple(shape), dtypes.as_dtype(dtype))
    if array is not None:
        out[...] = array
    group.broadcast(out, root)
    return call.record(out, lambda *_: lambda g: [reduce(g, root, comm=comm)])


def _root_operand(group: Group, call: Call, x: Any, root: int) -> np.ndarray | None:
    call.same["root"] = as_rank(root, "root", group)
    if group.rank != root:
        return None
    array = call.operand(x)
    call.own = [array.dtype.name, array.shape]
    return array


def shard(x: Any, axis: int = 0, *, comm: Comm = None) -> Any:
    """Return this rank's part of an array that all ranks have, split as by `np.array_split`.

    It is a slice: nothing is copied or communicated, and the gradient is zero outside it. In a mapping, a
    dataclass or a tuple of arrays, each is split by itself, and scalars stay.
    """
    group = group_of(comm)

    def part_of(column: Any) -> Any:
        column = _sliceable(column)
        along = normalize_axis_index(as_int(axis, "axis"), column.ndim)
        counts = even_counts(column.shape[along], group.size)
        return _slice(getattr(column, "iloc", column), along, sum(counts[: group.rank]), counts[group.rank])

    if not _holds_columns(x):
        return part_of(x)
    return map_tree(
        lambda leaf: part_of(leaf) if _is_column(leaf) else leaf, x, lambda y: not _holds_columns(y)
    )


def _is_column(x: Any) -> bool:
    return isinstance(x, tuple | list | range) or bool(getattr(x, "ndim", 0))


def _holds_columns(x: Any) -> bool:
    """Tell whether to look inside `x`. A list, or a tuple of scalars, is itself a column."""
    if isinstance(x, tuple):
        return any(_is_column(item) or _holds_columns(item) for item in x)
    return (isinstance(x, Mapping) or dataclasses.is_dataclass(x)) and children(x) is not None


def _sliceable(x: Any) -> Any:
    if hasattr(x, "tocsr"):
        return x.tocsr()  # not every SciPy format can be sliced
    x = resolve(x)
    return x if is_traced(x) or hasattr(x, "iloc") else np.asanyarray(x)


def _slice(x: Any, axis: int, start: int, length: int) -> Any:
    return x[(*[slice(None)] * axis, slice(start, start + length))]


def alltoallv(x: Any, send_counts: Counts, *, return_counts: bool = False, comm: Comm = None) -> Any:
    """Send the next `send_counts[r]` rows of `x` to rank r, and return the rows that arrive, in rank order.

    With `return_counts`, return also how many came from each rank: the `send_counts` of the way back.
    """
    group = group_of(comm)
    with collective(group, "alltoallv") as call:
        rows, _ = call.rows_to_join(x)
        sent = as_ids(send_counts, "send_counts").astype(np.int64)
        if sent.shape != (group.size,) or sent.min() < 0 or sum(sent.tolist()) != len(rows):
            raise ValueError(
                f"send_counts must have one count for each of the {group.size} ranks, none negative, "
                f"that add up to the {len(rows)} rows of x, got {sent.tolist()}"
            )
    received = run(group, incoming_counts(group, sent))
    out = route(group, call, rows, sent, received)
    return (out, received.copy()) if return_counts else out


def alltoall(x: Any, split_axis: int = 0, concat_axis: int = 0, *, comm: Comm = None) -> Any:
    """Split `x` on `split_axis` as by `np.array_split`, send part r to rank r, and join what arrives.

    The ranks' shapes may differ only on `concat_axis`, on which the parts are joined.
    """
    group = group_of(comm)
    with collective(group, "alltoall") as call:
        x = _sliceable(x)
        call.same["split_axis"] = split_axis = normalize_axis_index(as_int(split_axis, "split_axis"), x.ndim)
        call.same["concat_axis"] = concat_axis = normalize_axis_index(
            as_int(concat_axis, "concat_axis"), x.ndim
        )
        # With the split axis first, each part is one run of memory.
        flat = call.operand(np.moveaxis(x, split_axis, 0)).reshape(-1)
        call.same["the dtype of x"], call.own = flat.dtype.name, x.shape
    elsewhere = [shape[:concat_axis] + shape[concat_axis + 1 :] for shape in call.each]
    common("alltoall", "the shape of x apart from concat_axis", elsewhere)

    def part_shape(sender: int, receiver: int) -> tuple[int, ...]:
        shape = call.each[sender]
        share, rest = divmod(shape[split_axis], group.size)
        return share + (receiver < rest), *shape[:split_axis], *shape[split_axis + 1 :]

    sent = [math.prod(part_shape(group.rank, peer)) for peer in range(group.size)]
    shapes = [part_shape(peer, group.rank) for peer in range(group.size)]
    received = list(map(math.prod, shapes))
    arrived = route(group, call, flat, sent, received)
    if split_axis == concat_axis:
        return np.moveaxis(arrived.reshape(sum(shape[0] for shape in shapes), *shapes[0][1:]), 0, split_axis)
    parts = zip(split(arrived, received), shapes, strict=True)
    return np.concatenate(
        [np.moveaxis(part.reshape(shape), 0, split_axis) for part, shape in parts], concat_axis
    )


def neighbor_exchange(messages: Mapping[int, Any], *, comm: Comm = None) -> dict[int, Any]:
    """Send `messages[r]` to rank r, and return what the ranks sent to this one, by sender in rank order.

    Every rank calls it, if only with `{}`. The arrays may have any shapes and dtypes.
    """
    group = group_of(comm)
    with collective(group, "neighbor_exchange") as call:
        if not isinstance(messages, Mapping):
            raise TypeError(f"messages must be a dict from ranks to arrays, got {type(messages).__name__}")
        outgoing = {
            as_rank(peer, "a key of messages", group): call.operand(x, f"messages[{peer}]")
            for peer, x in messages.items()
        }
        call.own = {str(peer): [array.dtype.name, array.shape] for peer, array in outgoing.items()}
    layouts = {peer: note[str(group.rank)] for peer, note in enumerate(call.each) if str(group.rank) in note}
    incoming = {
        peer: lowlevel.empty(tuple(shape), dtypes.as_dtype(dtype)) for peer, (dtype, shape) in layouts.items()
    }
    if group.rank in outgoing:
        incoming[group.rank][...] = outgoing[group.rank]
    group.exchange(
        *([item for item in side.items() if item[0] != group.rank] for side in (outgoing, incoming))
    )
    senders, receivers = list(incoming), list(outgoing)

    def pullback(gs: tuple[Any, ...] | None) -> list[Any]:
        gs = gs or (None,) * len(senders)
        returned = neighbor_exchange(
            {peer: g for peer, g in zip(senders, gs, strict=True) if g is not None}, comm=comm
        )
        return [returned.get(peer) for peer in receivers]

    return dict(zip(senders, call.record(tuple(incoming.values()), lambda *_: pullback), strict=True))
