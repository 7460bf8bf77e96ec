"""The three algorithms of sparse allreduce.

Each sums a rank's own duplicates first, and then adds the ranks' sums of a row in rank order with the same
kernel. So they give the same bits as each other, on every rank.
"""

import math

import numpy as np

from rowtensor import lowlevel
from rowtensor.lowlevel import Entries, dtypes, exchange_cost

from ._dense import Reduction
from ._group import Group
from ._rounds import Plan, complete, even_counts, incoming_counts, split, stacked, trade


def allreduce_entries(
    group: Group, local: Entries, counts: np.ndarray, reduction: Reduction, algorithm: str | None
) -> Plan[Entries]:
    """Sum or average over the ranks, of which rank r lists `counts[r]` distinct rows."""
    if algorithm is None:
        row_bytes = math.prod(local.shape[1:]) * _part_dtype(reduction).itemsize
        algorithm = exchange_cost.choose(counts.tolist(), local.shape[0], row_bytes)
    if group.size == 1 or not counts.any():
        indices, values = local.rows(), _buffer(local, counts[0], reduction.dtype)
        local.summed(values.dtype, out=values)
    elif algorithm == "allgather":
        indices, values = yield from _by_allgather(group, local, counts, reduction)
    elif algorithm == "owner":
        indices, values = yield from _by_owner(group, local, counts, reduction)
    else:
        indices, values = yield from _by_table(group, local, reduction)
    values = dtypes.cast(values, reduction.dtype)
    return Entries(indices, local.n_rows, values, is_coalesced=True, moment=local.moment)


def _part_dtype(reduction: Reduction) -> np.dtype:
    """A rank's sums aren't final, so half precision travels widened unless a wire dtype says otherwise."""
    return reduction.accumulator if reduction.wire is None else reduction.wire


def _buffer(like: Entries, n_rows: int, dtype: np.dtype) -> np.ndarray:
    return lowlevel.empty((int(n_rows), *like.shape[1:]), dtype)


def _unmerged(
    group: Group,
    reduction: Reduction,
    n_rows: int,
    indices: np.ndarray,
    parts: np.ndarray,
    positions: np.ndarray | None = None,
) -> Entries:
    scale = 1 / group.size if reduction.op == "mean" else 1.0
    return Entries(indices, n_rows, parts, source_rows=positions, scale=scale, dtype=reduction.accumulator)


def _by_allgather(
    group: Group, local: Entries, counts: np.ndarray, reduction: Reduction
) -> Plan[tuple[np.ndarray, np.ndarray]]:
    """Every rank receives all the others' rows, and merges them itself."""
    indices = np.empty(counts.sum(), np.int64)
    parts = _buffer(local, len(indices), _part_dtype(reduction))
    index_pieces, part_pieces = split(indices, counts), split(parts, counts)
    index_pieces[group.rank][:] = local.rows()
    local.summed(parts.dtype, out=part_pieces[group.rank])
    yield complete(group, index_pieces, part_pieces)

    merged = _unmerged(group, reduction, local.shape[0], indices, parts).summed(reduction.sent)
    return merged.indices, merged.values()


def _by_owner(
    group: Group, local: Entries, counts: np.ndarray, reduction: Reduction
) -> Plan[tuple[np.ndarray, np.ndarray]]:
    """Each rank merges one range of rows, and the merged ranges are gathered.

    Ranges of sorted rows are sent as they lie, and the gathered result is sorted.
    """
    rows, rank = np.ascontiguousarray(local.rows()), group.rank
    boundaries = yield from _balanced_boundaries(group, rows, counts)
    sent = np.diff(np.searchsorted(rows, boundaries), prepend=0, append=len(rows))
    received = yield from incoming_counts(group, sent)

    # One buffer holds this rank's sums, then the others', so that the rows it owns needn't move.
    from_others = np.where(np.arange(group.size) == rank, 0, received)
    parts = _buffer(local, len(rows) + from_others.sum(), _part_dtype(reduction))
    own_parts, other_parts = parts[: len(rows)], parts[len(rows) :]
    local.summed(parts.dtype, out=own_parts)
    positions = split(np.arange(len(rows), len(parts)), from_others)
    positions[rank] = np.arange(sent[rank]) + sent[:rank].sum()
    indices = np.empty(received.sum(), np.int64)
    row_pieces, index_pieces = split(rows, sent), split(indices, received)
    index_pieces[rank][:] = row_pieces[rank]
    yield trade(group, (row_pieces, index_pieces), (split(own_parts, sent), split(other_parts, from_others)))

    owned = _unmerged(group, reduction, local.shape[0], indices, parts, np.concatenate(positions))
    merged_counts = yield from stacked(group, np.array(len(owned.rows()), np.int64))
    union = np.empty(merged_counts.sum(), np.int64)
    values = _buffer(local, len(union), reduction.sent)
    union_pieces, value_pieces = split(union, merged_counts), split(values, merged_counts)
    union_pieces[rank][:] = owned.rows()
    owned.summed(values.dtype, out=value_pieces[rank])
    yield complete(group, union_pieces, value_pieces)
    return union, values


def _balanced_boundaries(group: Group, rows: np.ndarray, counts: np.ndarray) -> Plan[np.ndarray]:
    """Return the first row of each owner after rank 0, as quantiles of a sample of all listed rows.

    Equal ranges wouldn't do: where ids are sorted by frequency, rank 0 would own nearly every listed row.
    """
    # Ranks sample at staggered offsets, so that similar rows on all of them still give distinct samples.
    n_samples = exchange_cost.SAMPLES_PER_RANK
    fractions = (np.arange(n_samples) + (group.rank + 0.5) / group.size) / n_samples
    own = rows[(fractions * len(rows)).astype(np.int64)] if len(rows) else np.zeros(len(fractions), np.int64)
    samples = (yield from stacked(group, own)).reshape(-1)
    order = np.argsort(samples, kind="stable")
    weight_so_far = np.cumsum(np.repeat(counts, len(own))[order])
    shares = weight_so_far[-1] * np.arange(1, group.size) // group.size
    return samples[order[np.searchsorted(weight_so_far, shares, side="right")]]


def _by_table(group: Group, local: Entries, reduction: Reduction) -> Plan[tuple[np.ndarray, np.ndarray]]:
    """A dense allreduce of the whole table, with one bit a row that says whether it is listed."""
    n_rows, size, rank = local.shape[0], group.size, group.rank
    counts = even_counts(n_rows, size)
    n_owned = counts[rank]
    table, listed = _spread(local.summed(_part_dtype(reduction)))
    table_pieces, bit_pieces = split(table, counts), [np.packbits(piece) for piece in split(listed, counts)]
    parts = _buffer(local, size * n_owned, table.dtype)
    part_pieces, bits = split(parts, [n_owned] * size), np.tile(bit_pieces[rank], (size, 1))
    part_pieces[rank][:] = table_pieces[rank]
    yield trade(group, (table_pieces, part_pieces), (bit_pieces, list(bits)))

    positions = np.flatnonzero(np.unpackbits(bits, axis=1, count=n_owned))
    owned = _unmerged(group, reduction, n_owned, positions % max(n_owned, 1), parts, positions)
    values = _buffer(local, n_rows, reduction.sent)
    value_pieces = split(values, counts)
    value_pieces[rank][:], owned_listed = _spread(owned.summed(values.dtype))
    bit_pieces[rank] = np.packbits(owned_listed)
    yield complete(group, value_pieces, bit_pieces)

    masks = [np.unpackbits(piece, count=count) for piece, count in zip(bit_pieces, counts, strict=True)]
    union = np.flatnonzero(np.concatenate(masks))
    return union, values if len(union) == n_rows else values[union]


def _spread(summed: Entries) -> tuple[np.ndarray, np.ndarray]:
    """Return coalesced entries as a table, and the mask of the listed rows."""
    listed = np.zeros(summed.shape[0], bool)
    listed[summed.indices] = True
    if len(summed.indices) == len(listed):
        return np.ascontiguousarray(summed.values()), listed
    table = lowlevel.zeros(summed.shape, summed.dtype)
    table[summed.indices] = summed.values()
    return table, listed
