"""Split the parts of a checkpoint into JSON values and live arrays, and write them out."""

import os
import threading
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any, BinaryIO, NamedTuple, TypeVar

import numpy as np

from rowtensor.lowlevel import KeyedStore, Layout, RowStore, StoredArray, empty, locked
from sparse_grad.autodiff import Parameter

from ._atomic import replacing
from ._format import (
    MAX_DEPTH,
    PIECE_BYTES,
    HeaderWriter,
    Path,
    Tensor,
    blocks,
    is_storable,
    little_endian,
    name_of,
    new_checksum,
)
from ._parts import listed_stores, state_of

T = TypeVar("T")
_COPIED_BYTES = 256 << 10  # small enough to be hashed and written while it is in the processor's cache


class Stream(NamedTuple):
    """The rows to write in place of an array of which this process holds only some."""

    n_rows: int
    blocks: Iterable[np.ndarray]


class Snapshot:
    """The present state of some parts. No array is copied."""

    def __init__(self, parts: Mapping[str, Any]) -> None:
        if not parts:
            raise TypeError("name at least one part, as in model=model")
        self.parts = parts
        with RowStore.logging_reads() as read:
            self.states = {name: state_of(name, part) for name, part in parts.items()}
        self.leaves: dict[str, np.ndarray | Parameter] = {}
        self.arrays: dict[str, np.ndarray] = {}
        self.tensors: dict[str, Tensor] = {}
        self.layouts: dict[str, Layout] = {}  # of the arrays that come from a table
        self.tables: dict[str, RowStore] = {}  # of the arrays that are a table's own rows
        self.stores = {*read, *listed_stores(parts)}
        self.values = self._split(self.states, ())
        self._find_tables()
        self._check_keys_come_along()
        # With the widest types first, every array of the file is aligned.
        self.arrays = dict(sorted(self.arrays.items(), key=lambda item: -item[1].dtype.alignment))

    def write(self, path: str | os.PathLike[str], streams: Mapping[str, Stream] | None = None) -> None:
        """Replace the file at `path`, atomically and durably."""
        streams = streams or {}
        tensors = {name: self.tensors[name] for name in self.arrays}
        for name, stream in streams.items():
            tensors[name] = replace(tensors[name], shape=(stream.n_rows, *tensors[name].shape[1:]))
        header = HeaderWriter(self.values, list(tensors.values()))
        with replacing(path) as file:
            file.seek(header.nbytes)
            checksums = [
                _write_array(file, tensor, streams[name].blocks if name in streams else [self.arrays[name]])
                for name, tensor in tensors.items()
            ]
            file.seek(0)
            file.write(header.encode(checksums))

    def _find_tables(self) -> None:
        """Note the fields of each array that comes from a table, and which table's state it is."""
        by_rows = {id(store.unsettled): store for store in self.stores}
        state_for: dict[str, RowStore] = {}
        for name, array in self.arrays.items():
            if isinstance(array, StoredArray):
                if array.store is not None:
                    (state_for if array.is_state else self.tables)[name] = array.store
                if array.store is not None or array.layout != Layout():
                    self.layouts[name] = array.layout
            elif (store := by_rows.get(id(array))) is not None:
                self.tables[name], self.layouts[name] = store, store.layout
        names: dict[RowStore | None, str | None] = {}
        for name, store in self.tables.items():
            names[store] = None if store in names else name  # of two names, a load may keep either
        for name, layout in self.layouts.items():
            fields = None if layout.fields is None else list(layout.fields)
            self.tensors[name] = replace(
                self.tensors[name], fields=fields, state_of=names.get(state_for.get(name))
            )

    def _check_keys_come_along(self) -> None:
        with_keys = {a.store for a in self.arrays.values() if isinstance(a, StoredArray) and a.entry}
        for name, store in self.tables.items():
            if isinstance(store, KeyedStore) and store not in with_keys:
                raise TypeError(
                    f"{name} is the weight of a keyed table, which means nothing without its keys; "
                    "give its layer or a model around it, or table.keys() and table.vectors(table.keys())"
                )

    def _split(self, value: Any, path: Path) -> Any:
        """`value` as JSON, with None in the place of each array."""
        if len(path) > MAX_DEPTH:
            raise ValueError(f"{name_of(path[:2])} contains itself, or is nested more than {MAX_DEPTH} deep")
        if isinstance(value, np.ndarray | Parameter):
            self._add_array(value, path)
            return None
        if isinstance(value, Mapping):
            for key in value:
                if not isinstance(key, str):
                    raise TypeError(f"the keys of {name_of(path)} must be strings, got {key!r}")
            return {key: self._split(item, (*path, key)) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._split(item, (*path, position)) for position, item in enumerate(value)]
        if isinstance(value, np.generic) and value.dtype.kind not in "Mm":
            value = value.item()
        if value is None or isinstance(value, str | int | float):
            return value
        raise TypeError(f"{name_of(path)} must be an array or a JSON value, got {type(value).__name__}")

    def _add_array(self, leaf: np.ndarray | Parameter, path: Path) -> None:
        name = name_of(path)
        array = leaf.data if isinstance(leaf, Parameter) else leaf
        if isinstance(leaf, Parameter):
            self.stores.add(leaf._store)
        elif isinstance(leaf, StoredArray) and leaf.store is not None:
            self.stores.add(leaf.store)
        if name in self.arrays:
            raise ValueError(f"two arrays would both be saved as {name!r}; rename one of them")
        if not is_storable(array.dtype):
            hint = "; convert text with astype(str)" if array.dtype.kind in "OT" else ""
            raise TypeError(f"{name} has dtype {array.dtype}, which a checkpoint can't hold{hint}")
        if isinstance(array, np.ma.MaskedArray):
            raise TypeError(f"{name} is a masked array; save its data and its mask separately")
        self.leaves[name], self.arrays[name] = leaf, array
        self.tensors[name] = Tensor(path, little_endian(array.dtype), array.shape, None)


def with_snapshot(parts: Mapping[str, Any], use: Callable[[Snapshot], T]) -> T:
    """Call `use` on a snapshot, while other threads wait with their steps on its tables."""
    stores = listed_stores(parts)
    has_tried = False
    while True:
        with locked(stores):
            snapshot = Snapshot(parts)
            try:
                # Only its state shows which tables a user's own part has, and those may have moved on since.
                if snapshot.stores <= stores or threading.active_count() == 1 or has_tried:
                    return use(snapshot)
                stores, has_tried = stores | snapshot.stores, True
            finally:
                del snapshot  # or the next step would find its memory held


def _write_array(file: BinaryIO, tensor: Tensor, arrays: Iterable[np.ndarray]) -> list[str]:
    """Write consecutive runs of a tensor's rows, and return the checksums of its pieces."""
    checksums, written = [], 0
    buffer = empty(min(_COPIED_BYTES, tensor.nbytes), np.uint8).data
    for array in arrays:
        for block in blocks(np.asarray(array)):
            data = np.ascontiguousarray(block, tensor.dtype).reshape(-1).view(np.uint8).data
            while data:
                if written % PIECE_BYTES == 0:
                    checksums.append(new_checksum())
                # A copy, so that the checksum is of the bytes in the file, whoever writes to the array.
                chunk = buffer[: min(len(data), PIECE_BYTES - written % PIECE_BYTES)]
                chunk[:] = data[: len(chunk)]
                written += file.write(chunk)
                checksums[-1].update(chunk)
                data = data[len(chunk) :]
    if written != tensor.nbytes:
        raise ValueError(f"{name_of(tensor.path)} gave {written} bytes where {tensor.nbytes} were expected")
    return [checksum.hexdigest() for checksum in checksums]
