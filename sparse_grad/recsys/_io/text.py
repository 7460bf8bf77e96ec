"""The lines of a text file, a block at a time, and what becomes of those that can't be read."""

from __future__ import annotations

import codecs
import io
import math
import re
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import charset_normalizer
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .._columns.cells import matches
from .._notices import BadRows, notify, option, shown
from .limits import LINE_LENGTH
from .source import Source

# Among all single-byte encodings, a few accented letters in a table of ids are often taken for the wrong one.
_NARROW, _WESTERN = ["utf_8", "latin_1"], "windows-1252"
_WIDE = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "utf_32_le", "utf_32_be"]
_SAMPLE_BYTES = 1 << 16
_HEAD_LINES, _HEAD_BYTES = 500, 1 << 20
_UNREADABLE = re.compile("^[^\n\0\ud800-\udfff]*([\0\ud800-\udfff]).*", re.MULTILINE)
_UNASSIGNED_IN_1252 = {0xDC00 + byte: byte for byte in b"\x81\x8d\x8f\x90\x9d"}  # Windows passes them through

COMMENT = "(?:#|//|```).*"
"""A line that holds no data, in the formats whose rows never start so."""


class Block(NamedTuple):
    """Whole lines in UTF-8, each ending in a line feed, of which the first is number `line` of its file."""

    data: bytes
    line: int


def count_lines(data: bytes) -> int:
    """The number of line feeds."""
    return int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n")))


class Text:
    """A text file. `bad_rows` is told of each line that a reader can't use."""

    def __init__(self, source: Source, encoding: str | None, bad_rows: BadRows) -> None:
        self.name, self._source, self.bad_rows = source.name, source, bad_rows
        self._encoding = encoding or _encoding_of(source)
        try:
            io.TextIOWrapper(io.BytesIO(), self._encoding)
        except LookupError:
            raise ValueError(f"unknown encoding {encoding!r}") from None
        if encoding and (name := codecs.lookup(encoding).name) in ("utf-16", "utf-32"):
            has_mark = next(source.chunks(4), b"").lstrip(b"\0")[:2] in (codecs.BOM_LE, codecs.BOM_BE)
            self._encoding = name if has_mark else f"{name}-le"  # Python reads in chunks only with an order

    def chunks(self, size: int = 1 << 20) -> Iterator[str]:
        """The text with line feeds for line ends, and surrogates for bytes that are not valid."""
        decoder = codecs.getincrementaldecoder(self._encoding)("surrogateescape")
        lines = io.IncrementalNewlineDecoder(decoder, translate=True)
        try:
            for number, chunk in enumerate(self._source.chunks(size)):
                yield lines.decode(chunk) if number else lines.decode(chunk).removeprefix("\ufeff")
            yield lines.decode(b"", final=True)
        except UnicodeError as error:
            raise ValueError(
                f"{self.name} is not valid {self._encoding} ({error}); mend it or give {option('encoding')}"
            ) from None

    def blocks(self, size: int = 1 << 20, *, quiet: bool = False) -> Iterator[Block]:
        """The text in blocks of about `size`. A `quiet` pass counts no skipped rows."""
        bad_rows, rest, line = BadRows(self.name, self.bad_rows.skip) if quiet else self.bad_rows, "", 1
        for chunk in self.chunks(min(size, LINE_LENGTH)):
            if len(rest) + (chunk.index("\n") if "\n" in chunk else len(chunk)) > LINE_LENGTH:
                raise ValueError(
                    f"{self.name}, line {line}: longer than the limit of {LINE_LENGTH:,} characters"
                )
            whole, end, rest = (rest + chunk).rpartition("\n")
            if end:
                yield Block(data := self.encoded(whole + end, line, bad_rows), line)
                line += count_lines(data)
        if rest:
            yield Block(self.encoded(rest + "\n", line, bad_rows), line)

    def encoded(self, text: str, line: int, bad_rows: BadRows) -> bytes:
        """`text`, which starts at `line`, in UTF-8. Lines that are not text are bad rows, and are emptied."""
        try:
            if "\0" not in text:
                return text.encode()
        except UnicodeError:
            pass
        lines = (text.translate(_UNASSIGNED_IN_1252) if self._encoding == _WESTERN else text).split("\n")
        invalid = f"not valid {self._encoding}; mend the line or give {option('encoding')}"
        for offset, content in enumerate(lines):
            if found := _UNREADABLE.match(content):
                bad_rows.add(
                    line + offset, "a NUL byte, so this is not text" if found[1] == "\0" else invalid
                )
                lines[offset] = ""
        return "\n".join(lines).encode()

    @cached_property
    def head(self) -> list[str]:
        """The first lines."""
        data = b""
        for block in self.blocks(_HEAD_BYTES, quiet=True):
            data += block.data
            if len(data) >= _HEAD_BYTES or count_lines(data) >= _HEAD_LINES:
                break
        return data.decode().split("\n", _HEAD_LINES)[:-1]

    def lines(self, pattern: str, meaning: str) -> Iterator[tuple[pa.Array, np.ndarray]]:
        """Blocks of trimmed lines that match `pattern`, with their numbers.

        Blank lines and comments are passed over. Any other line is a bad row, since it is not `meaning`.
        """
        for data, first in self.blocks():
            lines = pc.utf8_trim_whitespace(pc.split_pattern(pa.array([data], pa.string()), "\n").flatten())
            filled = ~matches(lines, f"({COMMENT})?")
            fits = filled & matches(lines, pattern)
            for offset in np.flatnonzero(filled & ~fits).tolist():
                self.bad_rows.add(first + offset, f"{shown(lines[offset])} is not {meaning}")
            yield lines.filter(pa.array(fits)), first + np.flatnonzero(fits)


def _encoding_of(source: Source) -> str:
    sample, candidates = _evidence(source)
    # Ids are no prose, so no reading is too disorderly.
    best = charset_normalizer.from_bytes(sample, cp_isolation=candidates, threshold=math.inf).best()
    if (encoding := best.encoding if best else "utf_8").startswith("utf"):
        return encoding.replace("_", "-")
    # Western text is rarely valid UTF-8 by chance, so valid sequences beside bad bytes mean damaged UTF-8.
    as_utf8 = sample.decode(errors="surrogateescape").replace(" ", "")
    if len(as_utf8) >= 2 * len(re.findall("[\udc80-\udcff]", as_utf8)):
        return "utf-8"
    notify(
        f"{source.name} is not UTF-8 and was read as {_WESTERN}; if that is wrong, give {option('encoding')}"
    )
    return _WESTERN


def _evidence(source: Source) -> tuple[bytes, list[str]]:
    """The bytes that are not ASCII, which may come only after a million rows, and what they could be."""
    sample = b""
    for number, chunk in enumerate(source.chunks()):
        if not number and chunk.count(0, 0, 1000) >= 4:  # the first lines, up to a whole character
            return re.sub(rb"(?s)(..)?([\xd8-\xdb].|.[\xd8-\xdb])\Z", b"", chunk[:1000]), _WIDE
        if not chunk.isascii():
            sample += re.sub(rb"[\0-\x7f]+", b" ", chunk)
        if len(sample) >= _SAMPLE_BYTES:
            break
    return sample[:_SAMPLE_BYTES], _NARROW
