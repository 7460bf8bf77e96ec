"""The checkpoint file: a safetensors header, with our metadata in it, and then the arrays' bytes.

The safetensors library reads these files, but isn't used here. Its writer wants every array contiguous and
in memory, and its reader copies them and maps the whole file, which fails under an address-space limit.
"""

import json
import math
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from xxhash import xxh3_64 as new_checksum

from rowtensor.lowlevel import dtypes

FORMAT = "rowtensor"
VERSION = "1"
BLOCK_BYTES = 4 << 20
PIECE_BYTES = 4 << 20  # an array has a checksum for each piece, so that threads can share the verifying
MAX_DEPTH = 32
_MAX_HEADER_BYTES = 100_000_000  # the limit of safetensors itself
_MAX_AXES = 64

_DTYPES: dict[str, np.dtype] = {
    "BOOL": np.dtype(bool),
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
    checksums: Sequence[str] = ()  # in a file that was read, those of the pieces, if it has any

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def n_pieces(self) -> int:
        return -(-self.nbytes // PIECE_BYTES)


class Header(NamedTuple):
    """What a file says of itself."""

    values: dict[str, Any]  # the JSON values of each part, with None in the place of each array
    tensors: dict[str, Tensor]
    intact: bool | None  # whether it matches its checksum; None in a file from before there were any


def name_of(path: Path) -> str:
    return ".".join(map(str, path))


def little_endian(dtype: np.dtype) -> np.dtype:
    return dtype if dtype.byteorder == "|" or _code_of(dtype) == "BF16" else dtype.newbyteorder("<")


def is_storable(dtype: np.dtype) -> bool:
    return bool(_code_of(little_endian(dtype)) or _carrier(little_endian(dtype).str))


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


def checksum_of(array: np.ndarray) -> str:
    """Of the values of an array of any layout."""
    checksum = new_checksum()
    for block in blocks(np.asarray(array)):
        checksum.update(np.ascontiguousarray(block).reshape(-1).view(np.uint8).data)
    return checksum.hexdigest()


class HeaderWriter:
    """Encodes the start of a file that goes on with the bytes of `tensors`, in that order."""

    def __init__(self, values: dict[str, Any], tensors: Sequence[Tensor]) -> None:
        self._entries: dict[str, Any] = {}
        notes: dict[str, Any] = {}
        end = 0
        for tensor in tensors:
            name, shape = _stored_name(tensor.path), list(tensor.shape)
            if name in notes:
                raise ValueError(f"two arrays would both be saved as {name!r}; rename one of them")
            notes[name] = {"path": tensor.path}
            if tensor.fields is not None:
                notes[name]["fields"] = tensor.fields
            if tensor.state_of is not None:
                notes[name]["state_of"] = tensor.state_of
            code = _code_of(tensor.dtype)
            if code is None and (code := _carrier(tensor.dtype.str)):
                notes[name]["dtype"] = tensor.dtype.str
                shape.append(tensor.dtype.itemsize // _DTYPES[code].itemsize)
            start, end = end, end + tensor.nbytes
            self._entries[name] = {"dtype": code, "shape": shape, "data_offsets": [start, end]}
        self._metadata = {
            "format": FORMAT,
            "format_version": VERSION,
            "parts": _dumps(values),
            "arrays": _dumps(notes),
        }
        self._metadata["header_checksum"] = _header_checksum(self._metadata, self._entries)
        # Checksums have one width, so the arrays can be written before theirs are known.
        self.nbytes = len(self.encode([["0" * 16] * tensor.n_pieces for tensor in tensors]))

    def encode(self, checksums: Sequence[list[str]]) -> bytes:
        by_name = _dumps(dict(zip(self._entries, checksums, strict=True)))
        text = _dumps({"__metadata__": {**self._metadata, "checksums": by_name}, **self._entries}).encode()
        text += b" " * (-(8 + len(text)) % 64)  # aligns the arrays for readers that map the file
        if len(text) > _MAX_HEADER_BYTES:
            raise ValueError(f"the JSON values take {len(text)} bytes, too many; save long lists as arrays")
        return len(text).to_bytes(8, "little") + text


def read_header_text(file: BinaryIO) -> bytes:
    opening = file.read(9)
    length = int.from_bytes(opening[:8], "little")
    _require(opening[8:] == b"{" and 2 <= length <= _MAX_HEADER_BYTES, "it is not a safetensors file")
    _require(8 + length <= os.fstat(file.fileno()).st_size, "it is truncated")
    return b"{" + file.read(length - 1)


def parse_header(text: bytes, size: int) -> Header:
    """Parse the header of a file of `size` bytes, against which every size in it is checked."""
    entries, origin = _loads(text, "header"), 8 + len(text)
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
    # Either key shows that the file had both, so damage to the name of one can't switch its check off.
    is_guarded = "checksums" in metadata or "header_checksum" in metadata
    checksums = _loads(metadata.get("checksums"), "list of checksums") if is_guarded else None
    _require(checksums is None or checksums.keys() == entries.keys(), "its list of checksums is damaged")

    tensors = {}
    for name, entry in entries.items():
        try:
            tensor = _parse_tensor(
                name, entry, notes[name], values, origin, checksums[name] if checksums else ()
            )
            _require(not checksums or len(tensor.checksums) == tensor.n_pieces, "wrong number of checksums")
        except (LookupError, TypeError, ValueError) as error:
            raise CheckpointError(f"its entry for {name!r} is damaged: {error}") from None
        tensors[name_of(tensor.path)] = tensor
    end = origin
    for tensor in sorted(tensors.values(), key=lambda tensor: (tensor.start, tensor.nbytes)):
        _require(tensor.start == end, "its arrays overlap or leave gaps")
        end += tensor.nbytes
    _require(end <= size, f"it is truncated: it has {size} of {end} bytes")
    _require(end == size, f"it has {size - end} bytes after its last array")
    intact = metadata.get("header_checksum") == _header_checksum(metadata, entries) if is_guarded else None
    return Header(values, tensors, intact)


def parent_of(values: Any, path: Path) -> Any:
    """The dict or list in `values` that holds the end of `path`."""
    for key in path[:-1]:
        values = values[key]
    return values


def _stored_name(path: Path) -> str:
    """The tensor's name as valid Unicode, which safetensors insists on: a lone surrogate is spelled out."""
    # JSON joins surrogates that form a pair, in the stored path too.
    name = name_of(path)
    return name if name.isascii() else json.loads(_dumps(name)).encode(errors="backslashreplace").decode()


def _header_checksum(metadata: dict[str, Any], entries: dict[str, Any]) -> str:
    """Leaves out the arrays' order and offsets, so that it holds after another writer has repacked them."""
    layouts = [[name, entries[name]["dtype"], entries[name]["shape"]] for name in sorted(entries)]
    text = metadata["parts"] + metadata["arrays"] + _dumps(layouts)
    return new_checksum(text.encode(errors="backslashreplace")).hexdigest()


def _parse_tensor(
    name: str, entry: Any, note: Any, values: dict[str, Any], origin: int, checksums: Any
) -> Tensor:
    shape, (start, end) = _sizes(entry["shape"]), _sizes(entry["data_offsets"])
    dtype, path = _dtype_of(entry["dtype"]), tuple(note["path"])
    _require(len(shape) <= _MAX_AXES, "too many axes")
    _require(math.prod(filter(None, shape)) * dtype.itemsize < 2**63, "impossible shape")
    _require(math.prod(shape) * dtype.itemsize == end - start, "the shape and the size disagree")
    _require(name in (name_of(path), _stored_name(path)) and len(path) <= MAX_DEPTH, "wrong path")
    _sizes([key for key in path if not isinstance(key, str)])
    _require(parent_of(values, path)[path[-1]] is None, "wrong path")
    if "dtype" in note:
        _require(_carrier(note["dtype"]) == entry["dtype"], "unknown dtype")
        shape, width, dtype = shape[:-1], shape[-1] * dtype.itemsize, np.dtype(note["dtype"])
        _require(width == dtype.itemsize > 0, "the shape and the dtype disagree")
    fields = _sizes(note["fields"]) if "fields" in note else None
    _require(fields is None or sum(fields) == shape[0], "the fields don't add up to the rows")
    state_of = note.get("state_of")
    _require(isinstance(state_of, str | None), "wrong name of a Parameter")
    return Tensor(path, dtype, tuple(shape), fields, origin + start, state_of, tuple(checksums))


def _sizes(numbers: Any) -> list[int]:
    valid = isinstance(numbers, list) and all(type(n) is int and 0 <= n < 2**63 for n in numbers)
    _require(valid, "expected a list of sizes")
    return numbers


def _code_of(dtype: np.dtype) -> str | None:
    return "BF16" if dtypes.is_bfloat16(dtype) and dtype.isnative else _CODES.get(dtype)


def _dtype_of(code: str) -> np.dtype:
    return dtypes.bfloat16 if code == "BF16" else _DTYPES[code]  # not in the table: it is slow to import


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
