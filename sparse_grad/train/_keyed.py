"""Loading a keyed table, which takes on the saved number of rows, together with its optimizers' state."""

from collections.abc import Mapping

import numpy as np

from rowtensor.lowlevel import KeyedStore

from ._file import CheckpointFile
from ._format import CheckpointError, Tensor
from ._snapshot import Snapshot


class KeyedLoad:
    """The arrays of a snapshot that belong to one keyed table, by name."""

    def __init__(self, store: KeyedStore) -> None:
        self.store = store
        self.entries: dict[str, str] = {}  # of the allocator, with what each is called there
        self.by_row: list[str] = []  # the rows, and state for them

    @property
    def has_state(self) -> bool:
        return len(self.by_row) > 1

    def prepare(self, file: CheckpointFile, tensors: Mapping[str, Tensor], snapshot: Snapshot) -> None:
        """Read the allocator, check all against it, and allocate."""
        saved = {}
        for name, entry in self.entries.items():
            if name not in tensors:  # an earlier release did not save it
                saved[entry] = np.asarray(snapshot.arrays[name])
                continue
            saved[entry] = np.empty(tensors[name].shape, tensors[name].dtype)
            file.read(tensors[name], saved[entry])
        try:
            self._rows, share = self.store.share_of(saved)
            ages = next(snapshot.arrays[name] for name, entry in self.entries.items() if entry == "last_used")
            self.resize = self.store.prepare_load(share, (len(self._rows), self.store.shape[1]), ages)
        except ValueError as error:
            raise CheckpointError(
                f"the keyed table of {next(iter(self.entries))} is refused: {error}"
            ) from None
        self._tensors = {name: tensors[name] for name in self.by_row}
        for name, tensor in self._tensors.items():
            here = snapshot.tensors[name]
            shape = (len(saved["keys"]), *here.shape[1:])
            if (tensor.dtype, tensor.shape) != (here.dtype, shape):
                raise CheckpointError(
                    f"{name} was saved as {tensor.dtype} of shape {tensor.shape}, "
                    f"but must be {here.dtype} of shape {shape} here"
                )

    def read(self, file: CheckpointFile, resized: Snapshot) -> None:
        for name, tensor in self._tensors.items():
            array = np.asarray(resized.arrays[name])
            if len(self._rows) == tensor.shape[0]:
                file.read(tensor, array)
            else:
                file.read_rows(tensor, array, self._rows)


def keyed_loads(snapshot: Snapshot) -> list[KeyedLoad]:
    """One for each keyed table whose keys are in `snapshot`. Other arrays of one must fit as they are."""
    loads: dict[KeyedStore, KeyedLoad] = {}
    for name, array in snapshot.arrays.items():
        store = snapshot.tables.get(name) or getattr(array, "store", None)
        if isinstance(store, KeyedStore):
            load = loads.setdefault(store, KeyedLoad(store))
            if entry := getattr(array, "entry", None):
                load.entries[name] = entry
            else:
                load.by_row.append(name)
    for load in loads.values():
        if not load.entries and load.store.layout.shard is not None:
            raise CheckpointError(f"{load.by_row[0]} is sharded by key; load it in one call with its layer")
    return [load for load in loads.values() if load.entries]
