"""The lines of a text file, a block at a time, and what becomes of those that can't be read."""

from __future__ import annotations

import codecs
import io
import math
import re
from collections.abc import Iterator
from functools import cached_property
from typing import cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from charset_normalizer import from_bytes

from .._columns.cells import matches
from .._notices import BadRows, notify, option, shown
from .rows import LINE_LENGTH
from .source import START, DamagedError

_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
_UNREADABLE = re.compile("[\0\ud800-\udfff]")
_MARKING = "sparse_grad.unreadable"  # leaves a surrogate for what a codec can't decode
codecs.register_error(_MARKING, lambda error: ("\udcff", cast(UnicodeDecodeError, error).end))

_GROWN = 1 << 23  # bytes up to which blocks grow
_MOST_LINES = 1 << 17  # in a block, since each may be a bad row, which takes far more memory than its text

HEAD_LINES = 500
NUMBER = r"[-+]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?"
COMMENT = "(?:#|//|```).*"  # a line that holds no data, in the formats whose rows never start so


class Text:
    """A text file, which can be gone through once. `bad_rows` is told of each line that is of no use.

    Text is kept as UTF-8, which Arrow reads, so a file in that encoding is checked but never decoded.
    """

    def __init__(self, file: io.BufferedReader, name: str, encoding: str | None, bad_rows: BadRows) -> None:
        self.name, self.bad_rows, self._file = name, bad_rows, file
        self.cut = ""  # why the text ends before the file should
        first, self._decoder, self._ends_in_return = self._stored(), None, False
        # A short start is the whole file, or else only the next read shows that it was cut.
        is_whole = len(first) < START and not self._stored() and not self.cut
        self._encoding = encoding or _encoding_of(first, is_whole, name)
        try:
            "a".encode(self._encoding)
        except LookupError:
            raise ValueError(f"unknown encoding {encoding!r}") from None
        if codecs.lookup(self._encoding).name != "utf-8":
            self._decoder = codecs.getincrementaldecoder(self._encoding)(_MARKING)
        self._ahead = self._converted(first)
        self.start = _without_marks(self._ahead).decode(errors="surrogateescape")

    def _stored(self) -> bytes:
        try:
            return b"" if self.cut else self._file.read1(START)
        except DamagedError as error:
            self.cut = error.problem
            return b""

    def _converted(self, data: bytes) -> bytes:
        """The next stored bytes in UTF-8, with a line feed for each end of a line."""
        try:
            if self._decoder:
                data = self._decoder.decode(data, final=not data).encode(errors="surrogatepass")
        except UnicodeError as error:
            raise ValueError(f"{self.name}: {error}; mend the file or give {option('encoding')}") from None
        is_split, self._ends_in_return = self._ends_in_return and data[:1] == b"\n", data[-1:] == b"\r"
        if b"\r" in data:
            data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        return data[is_split:]

    def _read(self) -> bytes:
        """More text, or nothing at the end."""
        while data := self._stored():
            if text := self._converted(data):
                return text
        return self._converted(b"")

    def _whole_lines(self, size: int) -> bytes:
        """The next `size` bytes, and the rest of their last line."""
        parts, last, beyond = [], self._ahead, 0
        while (end := last.find(b"\n", max(size, 0)) + 1) == 0:
            parts.append(last)
            beyond += _length(last) if size <= 0 else 0
            size -= len(last)
            if beyond > LINE_LENGTH or not (last := self._read()):
                last = b""
                break
        data, self._ahead = b"".join([*parts, last[:end]]), last[end:]
        start = data.rfind(b"\n", 0, -1) + 1
        if len(data) - start > LINE_LENGTH and _length(data[start:].rstrip(b"\n")) > LINE_LENGTH:
            self.cut, self._ahead = f"longer than the limit of {LINE_LENGTH:,} characters", b""
            return data[:start]
        if end or not data or data.endswith(b"\n"):
            return data
        return data[:start] if self.cut else data + b"\n"

    def _block(self, size: int, line: int) -> bytes:
        """The lines from `line` on. Those that are not text are bad rows."""
        data = self._whole_lines(size)
        if self.cut and not self._ahead:
            self.bad_rows.stop(line + _count_lines(data), self.cut)
        if b"\0" not in data and data.isascii():
            return data
        if b"\0" not in (data := _without_marks(data)) and _is_utf8(data):
            return data
        for offset, content in enumerate(lines := data.decode(errors="surrogateescape").split("\n")):
            if found := _UNREADABLE.search(content):
                problem = "a NUL byte, as in utf-16-le" if found[0] == "\0" else f"not valid {self._encoding}"
                self.bad_rows.add(line + offset, f"{problem}; mend the line or give {option('encoding')}")
                # A line that ends the file keeps its quotes, which may close a field of an earlier line.
                lines[offset] = "" if self.bad_rows.skip else _UNREADABLE.sub("?", content)
        return "\n".join(lines).encode()

    @cached_property
    def _first_block(self) -> bytes:
        data = self._block(START, 1)
        self.bad_rows.check(1)
        return data or b"\n"

    @cached_property
    def head(self) -> list[str]:
        """The first lines."""
        return self._first_block.decode().split("\n", HEAD_LINES)[:-1]

    def whole(self) -> str:
        """All the text, for a format that has no lines."""
        data = b"".join([self._ahead, *iter(self._read, b"")])
        if self.cut:
            raise ValueError(f"{self.name}: {self.cut}")
        return _without_marks(data).decode(errors="surrogateescape")

    def blocks(self, after: int = 0, size: int = 0, height: int = 0) -> Iterator[tuple[bytes, range]]:
        """Whole lines in UTF-8, and their numbers, from below line `after` of the head.

        A block has about a MiB, or `size` bytes. Blocks grow to `height` lines, but only to a small share of
        what came before, so that the reader of a slow pipe waits little longer.
        """
        data, line, done = self._first_block.split(b"\n", after)[-1], after + 1, 0
        while True:
            for part, count in _parts(data):
                yield part, range(line, line + count)
                line, done = line + count, done + len(part)
            grown = min(height * done // line, done // 8, _GROWN)
            if not (data := self._block(min(max(size, grown, START), LINE_LENGTH), line)):
                return

    def lines(self, pattern: str, meaning: str, after: int = 0) -> Iterator[tuple[pa.Array, np.ndarray]]:
        """Blocks of trimmed lines that match `pattern`, with their numbers.

        Of the others, blank lines and comments are passed over, and the rest are bad rows: not `meaning`.
        """
        for data, numbers in self.blocks(after):
            starts = np.flatnonzero(np.frombuffer(b"\n" + data, np.uint8) == ord("\n")).astype(np.int32)
            lines = pa.StringArray.from_buffers(len(starts) - 1, pa.py_buffer(starts), pa.py_buffer(data))
            fits = matches(lines := pc.utf8_trim_whitespace(lines), pattern)
            others = np.flatnonzero(~fits)
            for offset in others[~matches(lines.take(others), f"({COMMENT})?")].tolist():
                self.bad_rows.add(numbers[offset], f"{shown(lines[offset])} is not {meaning}")
            if fits.any():
                yield lines.filter(fits), numbers.start + np.flatnonzero(fits)
            self.bad_rows.check(numbers.stop)


def _count_lines(data: bytes) -> int:
    """NumPy is faster than `bytes.count` and frees the GIL. A piece at a time needs no fresh memory."""
    pieces = np.split(np.frombuffer(data, np.uint8), range(START, len(data), START))
    return sum(int(np.count_nonzero(piece == ord("\n"))) for piece in pieces)


def _parts(data: bytes) -> list[tuple[bytes, int]]:
    """`data` in parts of not too many lines, each with their number."""
    if (count := _count_lines(data)) <= _MOST_LINES:
        return [(data, count)]
    middle = data.rfind(b"\n", 0, len(data) // 2) + 1 or data.index(b"\n") + 1
    return _parts(data[:middle]) + _parts(data[middle:])


def _length(data: bytes) -> int:
    return len(data.decode(errors="replace"))


def _without_marks(data: bytes) -> bytes:
    """Joined files each bring their byte-order mark."""
    if codecs.BOM_UTF8[:1] not in data:  # one byte is found much faster
        return data
    return data.removeprefix(codecs.BOM_UTF8).replace(b"\n" + codecs.BOM_UTF8, b"\n")


def _is_utf8(data: bytes) -> bool:
    try:
        pa.array([data], pa.binary()).cast(pa.string())
    except pa.ArrowInvalid:
        return False
    return True


def _encoding_of(start: bytes, is_whole: bool, name: str) -> str:
    if not is_whole:  # cut between two characters, whichever the encoding
        ends = range(len(start) // 4 * 4, 0, -4)
        start = start[: next((end for end in ends if start[end - 4 : end].isascii()), 0)]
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
