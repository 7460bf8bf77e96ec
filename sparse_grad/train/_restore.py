"""Check a checkpoint against the objects that are to receive it, then read it into their arrays."""

import math
import os
import stat
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ._format import BLOCK_BYTES, CheckpointError, Tensor, blocks, parent_of, read_header
from ._parts import check_loadable, is_plain, set_state
from ._snapshot import Snapshot

# Arrays up to this size, random states among them, are backed up so that their part may still refuse them.
_SMALL_BYTES = 4096

Header = tuple[dict[str, Any], dict[str, Tensor]]


class Shard(NamedTuple):
    """Says that an array holds only the rows `global_ids`, ascending, of a table of `n_rows`."""

    n_rows: int
    global_ids: np.ndarray


class Restore:
    """An open checkpoint that was found to fit the parts of `snapshot`. Only `apply` changes them.

    `view` may rearrange the file's values and tensors before they are matched with the parts.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        snapshot: Snapshot,
        grow: bool = False,
        shards: Mapping[str, Shard] | None = None,
        view: Callable[[dict[str, Any], dict[str, Tensor]], Header] | None = None,
    ) -> None:
        for name, part in snapshot.parts.items():
            check_loadable(name, part)
        self._path, self._snapshot, self._grow, self._shards = os.fspath(path), snapshot, grow, shards or {}
        self._reads: dict[str, Callable[[], None]] = {}
        # Without O_NONBLOCK, opening a pipe would wait for a writer.
        self._file = open(self._path, "rb", opener=lambda p, flags: os.open(p, flags | os.O_NONBLOCK))  # noqa: SIM115
        try:
            with self._naming_the_file():
                if not stat.S_ISREG(os.fstat(self._file.fileno()).st_mode):
                    raise CheckpointError("it is not a regular file")
                header = read_header(self._file)
                self._states, tensors = header if view is None else view(*header)
                self._check_keys(tensors)
                self._plan(tensors)
        except BaseException:
            self._file.close()
            raise

    def __enter__(self) -> "Restore":
        return self

    def __exit__(self, *exception: object) -> None:
        self._file.close()

    def apply(self, consent: AbstractContextManager[Any] | None = None) -> None:
        """Fill the parts. If one of them refuses its new state, all are left as they were.

        `consent` is entered around the parts' own checks, and may refuse too, by raising on its way out.
        """
        snapshot = self._snapshot
        self._rehearse(consent or nullcontext())
        for name, owner in snapshot.owners.items():
            if snapshot.arrays[name] is owner.data:
                owner._mark_updated()
        with self._naming_the_file():
            for read in self._reads.values():
                read()
        # Again, for the parts whose state_dict gave copies.
        for name, part in snapshot.parts.items():
            set_state(part, self._states[name])

    def _rehearse(self, consent: AbstractContextManager[Any]) -> None:
        """Hand the parts all but their large arrays, while that can still be undone."""
        snapshot = self._snapshot
        small = [name for name in self._reads if snapshot.arrays[name].nbytes <= _SMALL_BYTES]
        backups = {name: snapshot.arrays[name].copy() for name in small}
        touched = []
        try:
            with consent, self._naming_the_file():
                for name in backups:
                    self._reads.pop(name)()
                for name, part in snapshot.parts.items():
                    if not is_plain(part):
                        touched.append(name)
                        _offer(name, part, self._states[name])
        except BaseException:
            for name, backup in backups.items():
                snapshot.arrays[name][...] = backup
            for name in touched:
                with suppress(Exception):  # the first error is the one to report
                    set_state(snapshot.parts[name], snapshot.states[name])
            raise

    def _check_keys(self, tensors: dict[str, Tensor]) -> None:
        snapshot = self._snapshot
        for name in snapshot.parts:
            if name not in self._states:
                raise CheckpointError(f"it has no part {name!r}, only {sorted(self._states)}")
        for name, tensor in snapshot.tensors.items():
            if name not in tensors or tensors[name].path != tensor.path:
                raise CheckpointError(f"it has no array {name!r}")
            owner, saved_owner = (snapshot.owners.get(t.state_of or "") for t in (tensor, tensors[name]))
            if owner is not None and saved_owner is not None and owner is not saved_owner:
                raise CheckpointError(
                    f"{name} was saved for {tensors[name].state_of}, but is for {tensor.state_of} here; "
                    "give the optimizer its Parameters in the order that it had"
                )
        for name, tensor in tensors.items():
            part, key = str(tensor.path[0]), tensor.path[1]
            state = snapshot.states.get(part)
            if state is not None and key not in state and not is_plain(snapshot.parts[part]):
                raise CheckpointError(f"it has an array {name!r}, for which {part} has no place")
        for name, part in snapshot.parts.items():
            if is_plain(part) and (missing := sorted(part.keys() - self._states[name].keys())):
                raise CheckpointError(f"its part {name!r} lacks the keys {missing}")

    def _plan(self, tensors: dict[str, Tensor]) -> None:
        """Put in the states the array that is to receive each tensor, and decide how it is read."""
        snapshot = self._snapshot
        for name, array in snapshot.arrays.items():
            read = self._plan_read(name, tensors[name], np.asarray(array))
            if array.flags.writeable:
                self._reads[name] = read
            elif not self._equals(tensors[name], np.asarray(array)):  # a frozen table needs no loading
                raise CheckpointError(f"{name} is read-only here, and differs from what was saved")
        for name, tensor in tensors.items():
            if tensor.path[0] in snapshot.parts:
                leaf: Any = snapshot.leaves.get(name)
                if leaf is None:
                    leaf = np.empty(tensor.shape, tensor.dtype)
                    self._read(tensor, 0, leaf)
                parent_of(self._states, tensor.path)[tensor.path[-1]] = leaf

    def _plan_read(self, name: str, saved: Tensor, array: np.ndarray) -> Callable[[], None]:
        wanted, shard = self._snapshot.tensors[name], self._shards.get(name)
        if shard is not None:
            wanted = replace(wanted, shape=(shard.n_rows, *wanted.shape[1:]))
        if saved.dtype != wanted.dtype:
            raise CheckpointError(f"{name} was saved as {saved.dtype}, but is {wanted.dtype} here")
        runs = _match_rows(name, saved, wanted, self._grow)
        if shard is not None:
            return partial(self._read_shard, saved, np.asarray(shard.global_ids), array)
        if runs is None:
            return partial(self._read, saved, 0, array)
        return partial(self._read_runs, saved, runs, array)

    def _read_runs(self, saved: Tensor, runs: list[tuple[int, int]], array: np.ndarray) -> None:
        first_saved = first = 0
        for saved_rows, rows in runs:
            self._read(saved, first_saved, array[first : first + saved_rows])
            first_saved, first = first_saved + saved_rows, first + rows

    def _read_shard(self, saved: Tensor, global_ids: np.ndarray, array: np.ndarray) -> None:
        global_ids = global_ids[: np.searchsorted(global_ids, saved.shape[0])]  # the rest are new rows
        span = max(1, BLOCK_BYTES * saved.shape[0] // max(1, saved.nbytes))
        start = 0
        while start < len(global_ids):
            first = int(global_ids[start])
            stop = int(np.searchsorted(global_ids, first + span))
            block = np.empty((global_ids[stop - 1] - first + 1, *saved.shape[1:]), saved.dtype)
            self._read(saved, first, block)
            array[start:stop] = block[global_ids[start:stop] - first]
            start = stop

    def _read(self, saved: Tensor, first_row: int, array: np.ndarray) -> None:
        self._file.seek(saved.start + first_row * math.prod(saved.shape[1:]) * saved.dtype.itemsize)
        for block in blocks(array):
            direct = block.flags.c_contiguous and block.dtype == saved.dtype
            buffer = block if direct else np.empty(block.shape, saved.dtype)
            if self._file.readinto(buffer.reshape(-1).view(np.uint8).data) != buffer.nbytes:
                raise CheckpointError("it was truncated while it was being read")
            if not direct:
                block[...] = buffer

    def _equals(self, saved: Tensor, array: np.ndarray) -> bool:
        self._file.seek(saved.start)
        pieces = (block.astype(saved.dtype, copy=False).tobytes() for block in blocks(array))
        return saved.shape == array.shape and all(self._file.read(len(piece)) == piece for piece in pieces)

    @contextmanager
    def _naming_the_file(self) -> Iterator[None]:
        try:
            yield
        except CheckpointError as error:
            raise CheckpointError(f"can't load {self._path}: {error}") from error.__cause__


def _offer(name: str, part: Any, state: Mapping[str, Any]) -> None:
    try:
        set_state(part, state)
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise CheckpointError(f"{name} refused its saved state: {error}") from error


def _match_rows(name: str, saved: Tensor, wanted: Tensor, grow: bool) -> list[tuple[int, int]] | None:
    """The saved and the present rows of each field of a table that has grown, or None if it hasn't."""
    if saved.fields is not None and wanted.fields is not None and saved.fields != wanted.fields:
        before, after = saved.fields, wanted.fields
        complaint = f"{name} was saved with fields of {before} rows, but has {after} here"
    elif saved.shape != wanted.shape:
        before, after = saved.fields or list(saved.shape[:1]), wanted.fields or list(wanted.shape[:1])
        complaint = f"{name} was saved with shape {saved.shape}, but has {wanted.shape} here"
    else:
        return None
    runs = list(zip(before, after, strict=False))
    if (
        saved.shape[1:] != wanted.shape[1:]
        or len(before) != len(after)
        or any(old > new for old, new in runs)
    ):
        raise CheckpointError(complaint)
    if not grow:
        raise CheckpointError(f"{complaint}; pass grow=True to keep the new rows")
    return runs
