"""Split the parts of a checkpoint into JSON values and live arrays, and write them out."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from sparse_grad.autodiff import Parameter
from sparse_grad.autodiff._owners import owner_of

from ._atomic import replacing
from ._format import MAX_DEPTH, Path, Tensor, blocks, encode_header, is_storable, little_endian, name_of
from ._parts import owners_in, state_of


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
        self.states = {name: state_of(name, part) for name, part in parts.items()}
        self.leaves: dict[str, np.ndarray | Parameter] = {}
        self.arrays: dict[str, np.ndarray] = {}
        self.owners: dict[str, Parameter] = {}
        self.tensors: dict[str, Tensor] = {}
        self._owners_by_id = {key: p for part in parts.values() for key, p in owners_in(part).items()}
        self.values = self._split(self.states, ())
        self._link_state_to_its_data()
        # With the widest types first, every array of the file is aligned.
        self.arrays = dict(sorted(self.arrays.items(), key=lambda item: -item[1].dtype.alignment))

    def write(self, path: str | os.PathLike[str], streams: Mapping[str, Stream] | None = None) -> None:
        """Replace the file at `path`, atomically and durably."""
        streams = streams or {}
        tensors = {name: self.tensors[name] for name in self.arrays}
        for name, stream in streams.items():
            tensors[name] = replace(tensors[name], shape=(stream.n_rows, *tensors[name].shape[1:]))
        header = encode_header(self.values, list(tensors.values()))
        with replacing(path) as file:
            file.write(header)
            for name, tensor in tensors.items():
                pieces = streams[name].blocks if name in streams else [self.arrays[name]]
                written = sum(
                    file.write(np.ascontiguousarray(block, tensor.dtype).reshape(-1).view(np.uint8).data)
                    for piece in pieces
                    for block in blocks(np.asarray(piece))
                )
                if written != tensor.nbytes:
                    raise ValueError(f"{name} gave {written} bytes where {tensor.nbytes} were expected")

    def _link_state_to_its_data(self) -> None:
        names: dict[Parameter, str | None] = {}
        for name, owner in self.owners.items():
            if self.arrays[name] is owner.data:
                names[owner] = None if owner in names else name  # of two names, a load may keep either
        for name, owner in self.owners.items():
            if self.arrays[name] is not owner.data:
                self.tensors[name] = replace(self.tensors[name], state_of=names.get(owner))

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
        array, owner = (leaf.data, leaf) if isinstance(leaf, Parameter) else (leaf, None)
        if owner is None:
            owner = self._owners_by_id.get(id(array), owner_of(array))
        if name in self.arrays:
            raise ValueError(f"two arrays would both be saved as {name!r}; rename one of them")
        if not is_storable(array.dtype):
            hint = "; convert text with astype(str)" if array.dtype.kind in "OT" else ""
            raise TypeError(f"{name} has dtype {array.dtype}, which a checkpoint can't hold{hint}")
        if isinstance(array, np.ma.MaskedArray):
            raise TypeError(f"{name} is a masked array; save its data and its mask separately")
        fields = None
        if owner is not None:
            self.owners[name] = owner
            if owner._fields is not None:
                fields = np.diff(owner._fields).tolist()
        self.leaves[name], self.arrays[name] = leaf, array
        self.tensors[name] = Tensor(path, little_endian(array.dtype), array.shape, fields)
