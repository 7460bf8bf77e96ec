"""The bytes of a file, unpacked."""

from __future__ import annotations

import io
import os
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from xopen import xopen

from .._notices import listed, shown
from .limits import check_expansion

_PACKINGS = {b"\x1f\x8b": "gzip", b"BZ": "bzip2", b"\xfd7": "xz", b"(\xb5": "Zstandard"}  # for messages
_NOT_DATA = re.compile(r"(.*/)?([._].*|(readme|licen[cs]e)[^/]*|)", re.IGNORECASE)


def is_data(name: str) -> bool:
    """Whether a member of an archive or a directory is more than a folder, a note or a tool's own file."""
    return not _NOT_DATA.fullmatch(name)


class Source:
    """A file that can be read several times, a chunk at a time. Only a pipe is held in memory."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._piped = None if os.path.isfile(name) else Path(name).read_bytes()

    def chunks(self, size: int = 1 << 20) -> Iterator[bytes]:
        """The unpacked bytes."""
        # By descriptor, so that xopen goes by the content and not by the name.
        with (
            open(os.open(self.name, os.O_RDONLY), "rb") if self._piped is None else io.BytesIO(self._piped)
        ) as file:
            magic, expanded = file.read(4), 0
            file.seek(0)
            if magic == b"\xd0\xcf\x11\xe0":
                raise ValueError(f"{self.name} is an Excel workbook; save it as CSV")
            is_zip = magic == b"PK\x03\x04"
            with self._member(file) if is_zip else xopen(file, "rb", threads=0) as stream:
                while True:
                    try:
                        chunk = stream.read(size)
                    except Exception as error:  # each codec has classes of its own
                        kind = "zip" if is_zip else _PACKINGS.get(magic[:2], "file's")
                        raise ValueError(
                            f"{self.name}: the {kind} data is damaged or cut short ({shown(error, 200)})"
                        ) from None
                    if not chunk:
                        return
                    check_expansion(file.tell(), expanded := expanded + len(chunk), self.name)
                    yield chunk

    def _member(self, file: IO[bytes]) -> IO[bytes]:
        try:
            archive = zipfile.ZipFile(file)
            names = [name for name in archive.namelist() if is_data(name)]
            if len(names) == 1:
                return archive.open(names[0])
        except (zipfile.BadZipFile, RuntimeError, ValueError, OSError) as error:
            raise ValueError(
                f"{self.name} is a zip archive or an Excel workbook that can't be opened: {shown(error, 200)}"
            ) from None
        if "[Content_Types].xml" in names or "mimetype" in names:
            raise ValueError(f"{self.name} is an Excel workbook or another office document; save it as CSV")
        raise ValueError(f"{self.name} is a zip archive of {len(names)} files; unpack one of {listed(names)}")
