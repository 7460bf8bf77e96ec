"""The files of a directory, and the bytes of a file, unpacked in one pass."""

from __future__ import annotations

import errno
import io
import re
import sys
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from xopen import xopen

from .._notices import listed, shown
from . import gunzip
from .rows import check_expansion

STDIN = "-"
START = 1 << 20  # bytes that a look at an opened file shows, and that are read at a time
_NOT_DATA = re.compile(r"(?i)(.*/)?([._].*|(readme|licen[cs]e)[^/]*|)")  # folders, notes, tools' own files
_LOGS = {"Delta": "_delta_log", "Hudi": ".hoodie", "Iceberg": "metadata/*.metadata.json*"}
_SKIPPABLE_FRAME = re.compile(rb"[P-_]\*M\x18")  # of Zstandard, which xopen doesn't know by it


def parts_of(root: Path) -> list[Path]:
    """The files of a directory that is one table, as Spark writes it."""
    above = root.resolve()
    while "=" in above.name or above.name == "data":  # perhaps a partition of a table
        above = above.parent
    for kind in (kind for kind, log in _LOGS.items() if any(above.glob(log)) or any(root.rglob(log))):
        raise ValueError(f"{root}: {kind} tables keep the files of deleted rows; export it as plain Parquet")
    parts = [path.relative_to(root) for path in root.rglob("*") if path.is_file() and path.stat().st_size]
    for part in (parts := sorted(part for part in parts if not _NOT_DATA.fullmatch(part.as_posix()))):
        if not part.name.startswith("part") and not {".parquet", ".pq"} & set(part.suffixes):
            problem = f"Is a directory, and {shown(part.name)} in it is not Parquet or named as a part"
            raise IsADirectoryError(errno.EISDIR, problem, str(root))
    return parts


class _Counted(io.RawIOBase):
    """A stream that knows how far it was read, as a pipe doesn't."""

    def __init__(self, fill: Callable[[Any], int]) -> None:
        self._fill, self.count = fill, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self.count += (size := self._fill(buffer))
        return size


class DamagedError(ValueError):
    """Packed data can't be unpacked any further."""

    def __init__(self, name: str, problem: str) -> None:
        super().__init__(f"{name}: {problem}")
        self.problem = problem


@contextmanager
def opened(path: str, name: str) -> Iterator[io.BufferedReader]:
    """The content of a file or a pipe, however it is packed and whatever it is called.

    `read1(START)` gives that many bytes until the end, and all that a file holds before it is cut short.
    """
    if path == STDIN and sys.stdin is None:
        raise ValueError(f"{name} is closed")
    # Python can't exit while a thread waits in sys.stdin's own buffer.
    with open(sys.stdin.fileno() if path == STDIN else path, "rb", closefd=path != STDIN) as file:
        if file.seekable():  # a start that expands too much is refused before any rows are held
            first = file.tell()
            with _unpacked(file, name) as content, suppress(DamagedError):
                while content.read(START) and file.tell() <= first + START:
                    pass
            file.seek(first)
        with _unpacked(file, name) as content:
            yield content


@contextmanager
def _unpacked(file: io.BufferedReader, name: str) -> Iterator[io.BufferedReader]:
    damage = ""  # which is reported after the bytes before it

    def unpack(buffer: Any) -> int:
        nonlocal damage
        size = 0
        try:
            while not damage and size < len(buffer) and (more := stream.readinto1(buffer[size:])):
                size += more
        except Exception as error:  # each codec has classes of its own
            damage = f"the packed data is damaged or cut short ({shown(error)})"
        if damage and not size:
            raise DamagedError(name, damage)
        check_expansion(file.tell() if file.seekable() else stored.count, unpacked.count + size, name)
        return size

    packed = io.BufferedReader(stored := _Counted(file.readinto))
    if (magic := packed.peek()[:4]) == b"\xd0\xcf\x11\xe0":
        raise ValueError(f"{name} is an Excel workbook; save it as CSV")
    if magic == b"PK\x03\x04":
        stream: Any = _only_member(file if file.seekable() else io.BytesIO(packed.read()), name)
    elif magic.startswith(gunzip.MAGIC):
        stream = gunzip.Gunzipped(packed)
    else:
        stream = xopen(packed, "rb", threads=0, format="zst" if _SKIPPABLE_FRAME.match(magic) else None)
        if stream is not packed and isinstance(stream, io.BufferedReader):
            stream = stream.detach()  # this buffer would drop what comes just before an error
    with stream:
        yield io.BufferedReader(unpacked := _Counted(unpack), START)


def _only_member(file: IO[bytes], name: str) -> IO[bytes]:
    try:
        archive = zipfile.ZipFile(file)
        members = [each for each in archive.namelist() if not _NOT_DATA.fullmatch(each)]
        if len(members) == 1:
            return archive.open(members[0])
    except (zipfile.BadZipFile, RuntimeError, ValueError, OSError) as error:
        raise ValueError(f"{name} is a damaged zip archive or Excel workbook: {shown(error, 200)}") from None
    if "[Content_Types].xml" in members or "mimetype" in members:
        raise ValueError(f"{name} is an Excel workbook or another office document; save it as CSV")
    raise ValueError(f"{name} is a zip archive of {len(members)} files; unpack one of {listed(members)}")
