"""One checkpoint file for all ranks, which any number of ranks can read.

Rank 0 writes what `sg.save` would for one process, with sharded arrays in global row order. Whatever else
differs on another rank, such as a random state or a local Parameter, goes into one more part.
"""

import math
import os
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from rowtensor.lowlevel import dtypes, locked
from sparse_grad.train._file import CheckpointFile
from sparse_grad.train._format import BLOCK_BYTES, CheckpointError, Header, checksum_of, name_of, parent_of
from sparse_grad.train._parts import listed_stores
from sparse_grad.train._restore import OwnRows, Restore
from sparse_grad.train._snapshot import Snapshot, Stream

from ._agreement import agreement, share
from ._group import Group
from ._in_step import rejoin_replicas
from ._partition import Consecutive, Partition, check_fits
from ._world import Comm, group_of

_RANKS = "_ranks"
_OPEN_ATTEMPTS = 100


class _Spread(NamedTuple):
    """An array of the file whose rows rank 0 collects."""

    partition: Partition
    dtype: np.dtype
    row_shape: tuple[int, ...]
    own_rows: np.ndarray | None


def save(path: str | os.PathLike[str], *, comm: Comm = None, **parts: Any) -> None:
    """Write one checkpoint of all ranks, as `sg.save` does for one process. Collective and atomic.

    Sharded Parameters and their optimizer state are written in global row order, a block at a time, so no
    rank holds a whole table. `sg.load`, and `load` with any number of ranks, can read the file.
    """
    with locked(listed_stores(parts)):
        rejoin_replicas(group := group_of(comm), "save")
        _save(group, path, parts)


def _save(group: Group, path: str | os.PathLike[str], parts: dict[str, Any]) -> None:
    snapshot, partitions = _surveyed(group, "save", parts)
    spreads = {
        name: _Spread(partition, snapshot.tensors[name].dtype, array.shape[1:], array)
        for name, partition in partitions.items()
        for array in [snapshot.arrays[name]]
    }
    records = _records_of_other_ranks(group, snapshot, spreads)

    with agreement(group, "save") as terms:
        if group.rank == 0:
            if records:
                snapshot = Snapshot({**parts, _RANKS: {"size": group.size, "own": records}})
            terms.own = [name for name in snapshot.arrays if name in spreads]
    transfers = {name: _collected(group, spreads[name]) for name in terms.each[0]}
    with agreement(group, "save"):
        try:
            if group.rank == 0:
                streams = {
                    name: Stream(spreads[name].partition.n_rows, transfers[name]) for name in transfers
                }
                snapshot.write(path, streams)
        finally:  # the others send their rows here, and rank 0 takes the rest if writing failed
            for transfer in transfers.values():
                for _ in transfer:
                    pass
    paths = (entry["path"] for record in records.values() for entry in record["arrays"])
    if apart := sorted({n for n in map(name_of, paths) if _placement(snapshot, n) == "replicated"}):
        message = f"the replicas of {', '.join(apart)} differ between the ranks; each rank's was saved"
        warnings.warn(message, RuntimeWarning, stacklevel=3)


def load(path: str | os.PathLike[str], *, grow: bool = False, comm: Comm = None, **parts: Any) -> None:
    """Fill the parts on every rank from a file that `save` or `sg.save` wrote. Collective.

    Each rank reads its own rows of the sharded arrays. With as many ranks as saved the file, each gets back
    its own local Parameters, Generators and dicts; otherwise all get those of rank 0. If the file is damaged
    or doesn't fit on some rank, all raise and nothing has changed. `grow` is as in `sg.load`.
    """
    group = group_of(comm)
    snapshot, partitions = _surveyed(group, "load", parts)
    rows = {
        partition: partition.rows_of(group.rank, 0, partition.n_rows)
        for partition in set(partitions.values())
    }
    shards = {name: OwnRows(partition.n_rows, rows[partition]) for name, partition in partitions.items()}
    with locked(snapshot.stores), _opened_by_all(group, path) as file:
        with agreement(group, "load") as terms:
            terms.same["grow"] = bool(grow)
            restore = Restore(file, snapshot, grow, shards, view=partial(_seen_by, group))
        with agreement(group, "load"):
            restore.apply(consent=agreement(group, "load"))


@contextmanager
def _opened_by_all(group: Group, path: str | os.PathLike[str]) -> Iterator[CheckpointFile]:
    """Open one and the same file on every rank, though a save may replace it at any moment."""
    for _ in range(_OPEN_ATTEMPTS):
        with ExitStack() as stack:
            with agreement(group, "load") as terms:
                file = stack.enter_context(CheckpointFile(path))
                terms.own = [os.path.abspath(path), file.fingerprint()]
            # A file that is still in place after all have opened theirs is the one that all have. But a
            # network file system may answer from its cache, so the headers under one path must match too.
            with agreement(group, "load") as verdicts:
                name, fingerprint = terms.own
                differs = any(other == name and seen != fingerprint for other, seen in terms.each)
                verdicts.own = differs or file.was_replaced()
            if not any(verdicts.each):
                yield file
                return
    raise CheckpointError(
        f"can't load {os.fspath(path)}: the ranks found different files there in {_OPEN_ATTEMPTS} attempts"
    )


def _placement(snapshot: Snapshot, name: str) -> str | None:
    return snapshot.layouts[name].placement if name in snapshot.layouts else None


def _surveyed(group: Group, call: str, parts: dict[str, Any]) -> tuple[Snapshot, dict[str, Partition]]:
    """Check that the ranks' parts fit together, and return them with the partition of each sharded array."""
    with agreement(group, call) as terms:
        if reserved := {_RANKS, "grow"} & parts.keys():
            raise TypeError(f"a part can't be named {reserved.pop()!r}")
        snapshot = Snapshot(parts)
        sharded = sorted(name for name in snapshot.arrays if _placement(snapshot, name) == "sharded")
        replicated = sorted(name for name in snapshot.arrays if _placement(snapshot, name) == "replicated")
        terms.same["the set of parts"] = sorted(parts)
        terms.same["the set of sharded arrays"], terms.same["the set of replicated arrays"] = (
            sharded,
            replicated,
        )
        for name in (*sharded, *replicated):
            terms.same[f"the dtype of {name}"] = str(snapshot.tensors[name].dtype)
        for name in replicated:
            terms.same[f"the shape of {name}"] = snapshot.arrays[name].shape
        for name in sharded:
            terms.same[f"the shape of a row of {name}"] = snapshot.arrays[name].shape[1:]
            _check_shard(group, name, snapshot)
        terms.own = [len(snapshot.arrays[name]) for name in sharded]
    partitions: dict[str, Partition] = {}
    for name, counts in zip(sharded, zip(*terms.each, strict=True), strict=True):
        shard = snapshot.layouts[name].shard
        partitions[name] = (
            Consecutive(counts) if shard is None or shard.partition is None else shard.partition
        )
    return snapshot, partitions


def _check_shard(group: Group, name: str, snapshot: Snapshot) -> None:
    if snapshot.arrays[name].ndim == 0:
        raise ValueError(f"{name} is sharded, so it needs an axis of rows, but has shape ()")
    if (shard := snapshot.layouts[name].shard) is not None:
        check_fits(shard, group, name)


def _records_of_other_ranks(group: Group, snapshot: Snapshot, spreads: dict[str, _Spread]) -> dict[str, Any]:
    """Describe each rank whose state isn't that of rank 0, and add the arrays that differ to `spreads`."""
    own = {
        name: [tensor.path, str(tensor.dtype), tensor.shape, _fingerprint(group, snapshot, name)]
        for name, tensor in snapshot.tensors.items()
        if _placement(snapshot, name) != "sharded"
    }
    notes = share(group, [snapshot.values, own])
    records = {}
    for rank, (values, arrays) in enumerate(notes):
        if notes[rank] == notes[0]:
            continue
        first = notes[0][1]
        differing = [name for name in arrays if arrays[name] != first.get(name)]
        entries = []
        for number, name in enumerate(differing):
            path, dtype, shape, _ = arrays[name]
            n_rows, *row_shape = shape or [1]
            partition = Consecutive(tuple(n_rows if other == rank else 0 for other in range(group.size)))
            rows = np.atleast_1d(snapshot.arrays[name]) if rank == group.rank else None
            spreads[_stored_name(rank, number)] = _Spread(
                partition, dtypes.as_dtype(dtype), tuple(row_shape), rows
            )
            entries.append({"path": path, "scalar": not shape, "rows": np.empty((0, *row_shape), dtype)})
        records[str(rank)] = {
            "values": values,
            "lacks": sorted(first.keys() - arrays.keys()),
            "arrays": entries,
        }
    return records


def _stored_name(rank: int, number: int) -> str:
    return name_of((_RANKS, "own", rank, "arrays", number, "rows"))


def _fingerprint(group: Group, snapshot: Snapshot, name: str) -> str:
    if group.size == 1 or _placement(snapshot, name) == "local":  # meant to differ, and may be large
        return f"rank {group.rank}"
    return checksum_of(snapshot.arrays[name])


def _collected(group: Group, spread: _Spread) -> Iterator[np.ndarray]:
    """On rank 0, yield the array in blocks of consecutive rows. On the others, send their rows of each."""
    partition, dtype, row_shape, own_rows = spread
    span = max(1, BLOCK_BYTES // max(1, math.prod(row_shape) * dtype.itemsize))
    done = 0
    for start in range(0, partition.n_rows, span):
        stop = min(start + span, partition.n_rows)
        count = len(partition.rows_of(group.rank, start, stop))
        own = np.empty((0, *row_shape), dtype) if own_rows is None else own_rows[done : done + count]
        done += count
        if group.rank != 0:
            group.exchange([(0, np.ascontiguousarray(own, dtype))], [])
            continue
        places = [partition.rows_of(rank, start, stop) - start for rank in range(group.size)]
        pieces = [own, *(np.empty((len(rows), *row_shape), dtype) for rows in places[1:])]
        group.exchange([], list(enumerate(pieces))[1:])
        block = np.empty((stop - start, *row_shape), dtype)
        for rows, piece in zip(places, pieces, strict=True):
            block[rows] = piece
        yield block


def _seen_by(group: Group, header: Header) -> Header:
    """Return the contents of a file with this rank's own state in the place of rank 0's."""
    values, tensors = header.values, header.tensors
    try:
        saved = values.get(_RANKS)
        record = saved and saved["size"] == group.size and saved["own"].get(str(group.rank))
        if not record:
            return header
        values = {name: dict(state) for name, state in record["values"].items()}
        seen = {name: t for name, t in tensors.items() if t.path[0] != _RANKS and name not in record["lacks"]}
        for number, entry in enumerate(record["arrays"]):
            stored, path = tensors[_stored_name(group.rank, number)], tuple(entry["path"])
            if entry["scalar"] and stored.shape != (1,):
                raise ValueError(f"a scalar has shape {stored.shape}")
            seen[name_of(path)] = replace(stored, path=path, shape=() if entry["scalar"] else stored.shape)
        if any(len(t.path) < 2 or parent_of(values, t.path)[t.path[-1]] is not None for t in seen.values()):
            raise ValueError("an array has no place")
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise CheckpointError(f"its record of rank {group.rank} is damaged: {error}") from None
    return header._replace(values=values, tensors=seen)
