"""The files of a directory, and the bytes of a file, unpacked in one pass."""

from __future__ import annotations

import errno
import io
import re
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from xopen import xopen

from .._notices import listed, shown
from .rows import check_expansion

START = 1 << 20  # bytes that a look at an opened file shows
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


@contextmanager
def opened(name: str) -> Iterator[io.BufferedReader]:
    """The content of a file or a pipe, however it is packed and whatever it is called."""
    with open(name, "rb") as file:
        if file.seekable():  # a start that expands too much is refused before any rows are held
            with _unpacked(file, name) as content:
                while content.read(START) and file.tell() <= START:
                    pass
            file.seek(0)
        with _unpacked(file, name) as content:
            yield content


@contextmanager
def _unpacked(file: io.BufferedReader, name: str) -> Iterator[io.BufferedReader]:
    def unpack(buffer: Any) -> int:
        try:
            size: int = stream.readinto(buffer)
        except Exception as error:  # each codec has classes of its own
            raise ValueError(f"{name}: the packed data is damaged or cut short ({shown(error)})") from None
        check_expansion(file.tell() if file.seekable() else stored.count, unpacked.count + size, name)
        return size

    packed = io.BufferedReader(stored := _Counted(file.readinto))
    if (magic := packed.peek()[:4]) == b"\xd0\xcf\x11\xe0":
        raise ValueError(f"{name} is an Excel workbook; save it as CSV")
    if magic == b"PK\x03\x04":
        stream: Any = _only_member(file if file.seekable() else io.BytesIO(packed.read()), name)
    else:
        stream = xopen(packed, "rb", threads=0, format="zst" if _SKIPPABLE_FRAME.match(magic) else None)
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
