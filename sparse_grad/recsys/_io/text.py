"""The lines of a text file, a block at a time, and what becomes of those that can't be read."""

from __future__ import annotations

import io
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from charset_normalizer import from_bytes

from .._columns.cells import matches
from .._notices import BadRows, notify, option, shown
from .rows import LINE_LENGTH
from .source import START

_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
_UNREADABLE = re.compile("[\0\ud800-\udfff]")

HEAD_LINES = 500
NUMBER = r"[-+]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?"
COMMENT = "(?:#|//|```).*"  # a line that holds no data, in the formats whose rows never start so


class Text:
    """A text file, which can be gone through once. `bad_rows` is told of each line that is of no use."""

    def __init__(self, file: io.BufferedReader, name: str, encoding: str | None, bad_rows: BadRows) -> None:
        self.name, self.bad_rows = name, bad_rows
        self._encoding = encoding or _encoding_of(file.peek(), name)
        try:
            self._file = io.TextIOWrapper(file, self._encoding, "surrogateescape")
        except LookupError:
            raise ValueError(f"unknown encoding {encoding!r}") from None
        self.start = self._read(START)

    def _read(self, size: int) -> str:
        try:
            text = self._file.read(size) + self._file.readline(LINE_LENGTH + 1)
        except UnicodeError as error:
            raise ValueError(f"{self.name}: {error}; mend the file or give {option('encoding')}") from None
        return text.removeprefix("\ufeff").replace("\n\ufeff", "\n")  # joined files each bring their mark

    def _block(self, text: str, line: int) -> bytes:
        """`text`, which starts at `line`, in UTF-8. Lines that are not text are bad rows, and are emptied."""
        text = text if text.endswith("\n") else text + "\n"
        if len(text) - text.rfind("\n", 0, -1) > LINE_LENGTH + 2:
            line += text.count("\n") - 1
            raise ValueError(f"{self.name}, line {line}: longer than the limit of {LINE_LENGTH:,} characters")
        with suppress(UnicodeError):
            if "\0" not in text:
                return text.encode()
        for offset, content in enumerate(lines := text.split("\n")):
            if found := _UNREADABLE.search(content):
                problem = "a NUL byte, as in utf-16-le" if found[0] == "\0" else f"not valid {self._encoding}"
                self.bad_rows.add(line + offset, f"{problem}; mend the line or give {option('encoding')}")
                lines[offset] = ""
        return "\n".join(lines).encode()

    @cached_property
    def _first_block(self) -> bytes:
        return self._block(self.start, 1)

    @cached_property
    def head(self) -> list[str]:
        """The first lines."""
        return self._first_block.decode().split("\n", HEAD_LINES)[:-1]

    def whole(self) -> str:
        """All the text, for a format that has no lines."""
        return self.start + self._read(-1)

    def blocks(self, after: int = 0, size: int = 0) -> Iterator[tuple[bytes, int]]:
        """Whole lines in UTF-8, and the number of the first, from below line `after` of the head."""
        data, line = self._first_block.split(b"\n", after)[-1], after + 1
        while True:
            yield data, line
            line += int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n")))
            if not (text := self._read(min(max(size, START), LINE_LENGTH))):
                return
            data = self._block(text, line)

    def lines(self, pattern: str, meaning: str, after: int = 0) -> Iterator[tuple[pa.Array, np.ndarray]]:
        """Blocks of trimmed lines that match `pattern`, with their numbers.

        Of the others, blank lines and comments are passed over, and the rest are bad rows: not `meaning`.
        """
        for data, first in self.blocks(after):
            starts = np.flatnonzero(np.frombuffer(b"\n" + data, np.uint8) == ord("\n")).astype(np.int32)
            lines = pa.StringArray.from_buffers(len(starts) - 1, pa.py_buffer(starts), pa.py_buffer(data))
            fits = matches(lines := pc.utf8_trim_whitespace(lines), pattern)
            others = np.flatnonzero(~fits)
            for offset in others[~matches(lines.take(others), f"({COMMENT})?")].tolist():
                self.bad_rows.add(first + offset, f"{shown(lines[offset])} is not {meaning}")
            if fits.any():
                yield lines.filter(fits), first + np.flatnonzero(fits)


def _encoding_of(start: bytes, name: str) -> str:
    if len(start) == START:  # cut between two characters, whichever the encoding
        start = start[: next((end for end in range(START, 0, -4) if start[end - 4 : end].isascii()), 0)]
    # Ids are no prose, and by their style the library would take some UTF-8 for windows-1252. So it is given
    # one character to judge, and no limit: only whether the bytes are valid counts.
    found = from_bytes(
        start, steps=1, chunk_size=1, threshold=math.inf, cp_isolation=_ENCODINGS, preemptive_behaviour=False
    )
    if (best := found.best()) is None:
        raise ValueError(f"{name} is not text in a usual encoding; give {option('encoding')}")
    if best.encoding == "cp1252":
        notify(f"{name} is not UTF-8 and was read as windows-1252; for another, give {option('encoding')}")
    return best.encoding.replace("_", "-")
