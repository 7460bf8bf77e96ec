"""Check a checkpoint against the objects that are to receive it, then read it into their arrays."""

import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from rowtensor.lowlevel import uninterrupted
from sparse_grad import _migrations
from sparse_grad.autodiff._tree import map_tree

from ._file import CheckpointFile
from ._format import CheckpointError, Header, Tensor, parent_of
from ._keyed import keyed_loads
from ._parts import check_loadable, is_plain, set_state
from ._snapshot import Snapshot

# Arrays up to this size, random states among them, are backed up so that their part may still refuse them.
_SMALL_BYTES = 4096


class OwnRows(NamedTuple):
    """Says that an array holds only the rows `global_ids`, ascending, of a table of `n_rows`."""

    n_rows: int
    global_ids: np.ndarray


class Restore:
    """An open checkpoint that has sound arrays that fit the parts of `snapshot`. Only `apply` changes them.

    `view` may rearrange the file's values and tensors before they are matched with the parts.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        snapshot: Snapshot,
        grow: bool = False,
        shards: Mapping[str, OwnRows] | None = None,
        view: Callable[[Header], Header] | None = None,
    ) -> None:
        for name, part in snapshot.parts.items():
            check_loadable(name, part)
        self._snapshot, self._grow, self._shards = snapshot, grow, shards or {}
        with ExitStack() as stack:
            self._file = (
                path if isinstance(path, CheckpointFile) else stack.enter_context(CheckpointFile(path))
            )
            with self._file.named_in_errors():
                header = self._file.header() if view is None else view(self._file.header())
                kept = _migrations.complete_header(header, snapshot) if header.intact is None else set()
                self._states, self._header_is_damaged = header.values, header.intact is False
                tensors = {name: t for name, t in header.tensors.items() if t.path[0] in snapshot.parts}
                policies = _migrations.missing_policies(tensors, snapshot.arrays)
                self._take_from(snapshot, policies)
                unsaved = {*policies, *kept}
                wanted = [name for name in snapshot.arrays if name not in unsaved]
                self._check_keys(wanted, tensors)
                self._keyed = keyed_loads(snapshot)
                keyed = {name for load in self._keyed for name in (*load.entries, *load.by_row)}
                self._reads = {n: self._plan_read(n, tensors[n]) for n in wanted if n not in keyed}
                self._file.verify(
                    tensors, {n: s.global_ids for n, s in self._shards.items() if n not in keyed}
                )
                for load in self._keyed:
                    load.prepare(self._file, tensors, snapshot)
                self._place_arrays(tensors)
            if kept:
                lack = f"{os.fspath(path)} is of an older release, which did not save {sorted(kept)}"
                warnings.warn(f"{lack}; they keep their present values", stacklevel=3)
            self._opened = stack.pop_all()

    def __enter__(self) -> "Restore":
        return self

    def __exit__(self, *exception: object) -> None:
        self._opened.close()

    def apply(self, consent: AbstractContextManager[Any] | None = None) -> None:
        """Fill the parts. If one of them refuses its new state, all are left as they were.

        `consent` is entered around the parts' own checks, and may refuse too, by raising on its way out.
        """
        snapshot = self._snapshot
        with uninterrupted:  # half a load would be the state of no step
            self._rehearse(consent or nullcontext())
            for store in snapshot.tables.values():
                store.mark_loaded()
            with self._file.named_in_errors():
                for read in self._reads.values():
                    read()
                if self._keyed:
                    self._read_keyed()
            # Again, for the parts whose state_dict gave copies.
            for name, part in snapshot.parts.items():
                set_state(part, self._states[name])
            for load in self._keyed:
                if load.has_state:
                    load.store.accept_states()

    def _take_from(self, snapshot: Snapshot, names: Iterable[str]) -> None:
        """Put these arrays of `snapshot` into the states that the parts are to get."""
        for name in names:
            path = snapshot.tensors[name].path
            parent_of(self._states, path)[path[-1]] = snapshot.leaves[name]

    def _read_keyed(self) -> None:
        """Until now the states have held the keyed tables' present arrays, which loading passes over."""
        for load in self._keyed:
            load.resize()
        resized = Snapshot(self._snapshot.parts)
        for load in self._keyed:
            load.read(self._file, resized)
            self._take_from(resized, (*load.entries, *load.by_row))

    def _rehearse(self, consent: AbstractContextManager[Any]) -> None:
        """Hand the parts all but their large arrays, while that can still be undone."""
        snapshot = self._snapshot
        small = [name for name in self._reads if snapshot.arrays[name].nbytes <= _SMALL_BYTES]
        backups = {name: snapshot.arrays[name].copy() for name in small}
        touched = {}
        try:
            with consent, self._file.named_in_errors():
                for name in backups:
                    self._reads.pop(name)()
                for name, part in snapshot.parts.items():
                    if not is_plain(part):
                        # New containers, since a part may refill the very ones that its state_dict gave.
                        touched[name] = map_tree(lambda leaf: leaf, snapshot.states[name])
                        _offer(name, part, self._states[name])
                if self._header_is_damaged:  # last, as the other checks can say what is wrong with it
                    raise CheckpointError("its header is damaged: the checksum differs")
        except BaseException:
            for name, backup in backups.items():
                snapshot.arrays[name][...] = backup
            for name, state in touched.items():
                with suppress(Exception):  # the first error is the one to report
                    set_state(snapshot.parts[name], state)
            raise

    def _check_keys(self, wanted: list[str], tensors: dict[str, Tensor]) -> None:
        snapshot = self._snapshot
        for name in snapshot.parts:
            if name not in self._states:
                raise CheckpointError(f"it has no part {name!r}, only {sorted(self._states)}")
        for name in wanted:
            tensor = snapshot.tensors[name]
            if name not in tensors or tensors[name].path != tensor.path:
                raise CheckpointError(f"it has no array {name!r}")
            owner, saved_owner = (snapshot.tables.get(t.state_of or "") for t in (tensor, tensors[name]))
            if owner is not None and saved_owner is not None and owner is not saved_owner:
                raise CheckpointError(
                    f"{name} was saved for {tensors[name].state_of}, but is for {tensor.state_of} here; "
                    "give the optimizer its Parameters in the order that it had"
                )
        for name, tensor in tensors.items():
            part, key = str(tensor.path[0]), tensor.path[1]
            if key not in snapshot.states[part] and not is_plain(snapshot.parts[part]):
                raise CheckpointError(f"it has an array {name!r}, for which {part} has no place")
        for name, part in snapshot.parts.items():
            if is_plain(part) and (missing := sorted(part.keys() - self._states[name].keys())):
                raise CheckpointError(f"its part {name!r} lacks the keys {missing}")

    def _place_arrays(self, tensors: dict[str, Tensor]) -> None:
        """Put in the states the array that is to receive each tensor, or a new one that holds it."""
        for name, saved in tensors.items():
            leaf = self._snapshot.leaves.get(name)
            if leaf is None:
                leaf = np.empty(saved.shape, saved.dtype)
                self._file.read(saved, leaf)
            elif not (array := self._snapshot.arrays[name]).flags.writeable:
                if not self._file.equals(saved, np.asarray(array)):
                    raise CheckpointError(f"{name} is read-only here, and differs from what was saved")
                del self._reads[name]  # a frozen table needs no loading
            parent_of(self._states, saved.path)[saved.path[-1]] = leaf

    def _plan_read(self, name: str, saved: Tensor) -> Callable[[], None]:
        array = np.asarray(self._snapshot.arrays[name])
        wanted, shard = self._snapshot.tensors[name], self._shards.get(name)
        if shard is not None:
            wanted = replace(wanted, shape=(shard.n_rows, *wanted.shape[1:]))
        if saved.dtype != wanted.dtype:
            raise CheckpointError(f"{name} was saved as {saved.dtype}, but is {wanted.dtype} here")
        if _migrations.is_generator_without_seeds(saved.shape, array):
            return partial(self._file.read, saved, array[: saved.shape[0]])
        runs = _match_rows(name, saved, wanted, self._grow)
        if runs is not None and name not in self._snapshot.layouts:
            self._check_is_one_table(name, array)
        if shard is not None:
            return partial(self._file.read_rows, saved, array, np.asarray(shard.global_ids))
        if runs is not None:
            return partial(self._file.read_fields, saved, array, runs)
        return partial(self._file.read, saved, array)

    def _check_is_one_table(self, name: str, array: np.ndarray) -> None:
        """An array of unknown origin grows at its end, which is wrong for a copy of a table with fields."""
        for store in self._snapshot.stores:
            if len(store.layout.fields or ()) > 1 and store.shape[0] == len(array):
                raise CheckpointError(
                    f"{name} may be a copy of a table with fields of {store.layout.fields} rows, so it can't "
                    "grow; have state_dict return the layer's own arrays, or their copy()"
                )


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
