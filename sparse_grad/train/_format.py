"""The checkpoint file: a safetensors header, with our metadata in it, and then the arrays' bytes.

The safetensors library reads these files, but isn't used here. Its writer wants every array contiguous and
in memory, and its reader copies them and maps the whole file, which fails under an address-space limit.
"""

import json
import math
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np

from rowtensor._dtypes import bfloat16

FORMAT = "rowtensor"
VERSION = "1"
BLOCK_BYTES = 4 << 20
MAX_DEPTH = 32
_MAX_HEADER_BYTES = 100_000_000  # the limit of safetensors itself
_MAX_AXES = 64

_DTYPES: dict[str, np.dtype] = {
    "BOOL": np.dtype(bool),
    "BF16": bfloat16,
    **{f"F{8 * size}": np.dtype(f"<f{size}") for size in (2, 4, 8)},
    **{f"{kind.upper()}{8 * size}": np.dtype(f"<{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)},
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}
# Types that safetensors lacks are stored as a last axis of one that it has.
_CARRIERS = {"<c8": "F32", "<c16": "F64", r"<U\d+": "U32", r"\|S\d+": "U8", r"<[Mm]8(\[\w+\])?": "I64"}

Path = tuple[str | int, ...]


class CheckpointError(ValueError):
    """A file is not a whole checkpoint, or doesn't fit what it is loaded into."""


@dataclass(frozen=True)
class Tensor:
    """One array of a checkpoint."""

    path: Path  # the part's name, then the keys and positions that lead to the array
    dtype: np.dtype
    shape: tuple[int, ...]
    fields: list[int] | None = None  # the rows of each field, for a table that holds several
    start: int = 0  # in a file that was read, the position of the first byte
    state_of: str | None = None  # for optimizer state, the name of its Parameter, if that is saved too

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def name_of(path: Path) -> str:
    return ".".join(map(str, path))


def little_endian(dtype: np.dtype) -> np.dtype:
    return dtype if dtype.byteorder == "|" or dtype == bfloat16 else dtype.newbyteorder("<")


def is_storable(dtype: np.dtype) -> bool:
    return little_endian(dtype) in _CODES or _carrier(little_endian(dtype).str) is not None


def blocks(array: np.ndarray) -> Iterator[np.ndarray]:
    """Views that cover `array` in C order, each small enough to copy."""
    if array.nbytes <= BLOCK_BYTES or array.ndim == 0:
        if array.size:
            yield array
    elif rows := BLOCK_BYTES * len(array) // array.nbytes:
        for start in range(0, len(array), rows):
            yield array[start : start + rows]
    else:
        for row in range(len(array)):
            yield from blocks(array[row, ...])


def encode_header(values: dict[str, Any], tensors: list[Tensor]) -> bytes:
    """The start of a file that goes on with the bytes of `tensors`, in that order."""
    entries: dict[str, Any] = {}
    notes: dict[str, Any] = {}
    end = 0
    for tensor in tensors:
        name, shape = name_of(tensor.path), list(tensor.shape)
        notes[name] = {"path": tensor.path}
        if tensor.fields is not None:
            notes[name]["fields"] = tensor.fields
        if tensor.state_of is not None:
            notes[name]["state_of"] = tensor.state_of
        if carrier := _carrier(tensor.dtype.str):
            notes[name]["dtype"] = tensor.dtype.str
            shape.append(tensor.dtype.itemsize // _DTYPES[carrier].itemsize)
        start, end = end, end + tensor.nbytes
        entries[name] = {
            "dtype": carrier or _CODES[tensor.dtype],
            "shape": shape,
            "data_offsets": [start, end],
        }
    metadata = {"format": FORMAT, "format_version": VERSION, "parts": _dumps(values), "arrays": _dumps(notes)}
    text = _dumps({"__metadata__": metadata, **entries}).encode()
    text += b" " * (-(8 + len(text)) % 64)  # aligns the arrays for readers that map the file
    if len(text) > _MAX_HEADER_BYTES:
        raise ValueError(f"the JSON values take {len(text)} bytes, too many; save long lists as arrays")
    return len(text).to_bytes(8, "little") + text


def read_header(file: BinaryIO) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The parts' JSON values, and the tensors by name. Every size is checked against that of the file."""
    size = os.fstat(file.fileno()).st_size
    opening = file.read(9)
    length = int.from_bytes(opening[:8], "little")
    _require(opening[8:] == b"{" and 2 <= length <= _MAX_HEADER_BYTES, "it is not a safetensors file")
    _require(8 + length <= size, "it is truncated")
    entries = _loads(b"{" + file.read(length - 1), "header")
    metadata = entries.pop("__metadata__", None)
    _require(isinstance(metadata, dict) and metadata.get("format") == FORMAT, "it was not written by sg.save")
    version = metadata.get("format_version")
    _require(version == VERSION, f"its format version is {version!r}, and this release reads {VERSION!r}")
    values, notes = (
        _loads(metadata.get("parts"), "list of parts"),
        _loads(metadata.get("arrays"), "list of arrays"),
    )
    _require(all(isinstance(part, dict) for part in values.values()), "its list of parts is damaged")
    _require(notes.keys() == entries.keys(), "its list of arrays is damaged")

    tensors = {}
    for name, entry in entries.items():
        try:
            tensors[name] = _parse_tensor(name, entry, notes[name], values, 8 + length)
        except (LookupError, TypeError, ValueError) as error:
            raise CheckpointError(f"its entry for {name!r} is damaged: {error}") from None
    end = 8 + length
    for tensor in sorted(tensors.values(), key=lambda tensor: (tensor.start, tensor.nbytes)):
        _require(tensor.start == end, "its arrays overlap or leave gaps")
        end += tensor.nbytes
    _require(end <= size, f"it is truncated: it has {size} of {end} bytes")
    _require(end == size, f"it has {size - end} bytes after its last array")
    return values, tensors


def parent_of(values: Any, path: Path) -> Any:
    """The dict or list in `values` that holds the end of `path`."""
    for key in path[:-1]:
        values = values[key]
    return values


def _parse_tensor(name: str, entry: Any, note: Any, values: dict[str, Any], origin: int) -> Tensor:
    shape, (start, end) = _sizes(entry["shape"]), _sizes(entry["data_offsets"])
    dtype, path = _DTYPES[entry["dtype"]], tuple(note["path"])
    _require(len(shape) <= _MAX_AXES, "too many axes")
    _require(math.prod(filter(None, shape)) * dtype.itemsize < 2**63, "impossible shape")
    _require(math.prod(shape) * dtype.itemsize == end - start, "the shape and the size disagree")
    _require(name_of(path) == name and len(path) <= MAX_DEPTH, "wrong path")
    _sizes([key for key in path if not isinstance(key, str)])
    _require(parent_of(values, path)[path[-1]] is None, "wrong path")
    if "dtype" in note:
        _require(_carrier(note["dtype"]) == entry["dtype"], "unknown dtype")
        width, dtype = shape.pop() * dtype.itemsize, np.dtype(note["dtype"])
        _require(width == dtype.itemsize > 0, "the shape and the dtype disagree")
    fields = _sizes(note["fields"]) if "fields" in note else None
    _require(fields is None or sum(fields) == shape[0], "the fields don't add up to the rows")
    state_of = note.get("state_of")
    _require(isinstance(state_of, str | None), "wrong name of a Parameter")
    return Tensor(path, dtype, tuple(shape), fields, origin + start, state_of)


def _sizes(numbers: Any) -> list[int]:
    valid = isinstance(numbers, list) and all(type(n) is int and 0 <= n < 2**63 for n in numbers)
    _require(valid, "expected a list of sizes")
    return numbers


def _carrier(dtype: str) -> str | None:
    return next((code for pattern, code in _CARRIERS.items() if re.fullmatch(pattern, dtype, re.ASCII)), None)


def _dumps(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"))


def _loads(text: Any, what: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (TypeError, ValueError, RecursionError):
        value = None
    _require(isinstance(value, dict), f"its {what} is damaged")
    return value


def _require(condition: bool, complaint: str) -> None:
    if not condition:
        raise CheckpointError(complaint)
