"""Quoted fields as Arrow needs them. It lets a quote that is never closed swallow the rows after it."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from itertools import chain

import pyarrow as pa
import pyarrow.compute as pc

from .limits import LINE_LENGTH
from .text import Block, count_lines

BAD_QUOTE = "\0"
"""Marks a row whose quoting is broken. No text holds it."""

_DOUBLED = r'(?:"[^"]*")+'
_BACKSLASHED = r'(?="[^"]*\\")"[^"\\]*(?:\\[\s\S][^"\\]*)*"'
_CUT_SHORT = r'"[^"]*(?:(?:""|(?<=\\)")[^"]*)*\Z'


def tidy_quotes(data: bytes, mark: str, stray: Callable[[bytes], bytes] = bytes) -> bytes:
    """`data` with no spaces around quoted fields, and two quotes for one that has a backslash.

    `stray` gives what replaces a quote that isn't closed, with the rest of its line; or with the rest of
    `data`, if more text could still close it.
    """
    end, pad = _ends_and_padding(mark)
    closed = f"(?:({_DOUBLED})|({_BACKSLASHED})){pad}(?=[{end}])"

    def tidy(match: re.Match[bytes]) -> bytes:
        doubled, backslashed, unclosed = match.groups()
        if backslashed:
            return re.sub(rb'\\(["\\])', lambda pair: pair[1].replace(b'"', b'""'), backslashed)
        return doubled or stray(unclosed)

    return re.sub(f'(?<![^{end}]){pad}(?:{closed}|({_CUT_SHORT}|".*))'.encode(), tidy, data)


def _ends_and_padding(mark: str) -> tuple[str, str]:
    return f"\\x{ord(mark):02x}\\n", "" if mark == " " else " *"


def whole_rows(blocks: Iterator[Block], mark: str, width: int) -> Iterator[Block]:
    """The same lines in blocks that end between rows, and with tidy quotes.

    A row with a stray quote gets a `BAD_QUOTE` and more than `width` fields, so that Arrow sets it aside.
    """
    end, pad = _ends_and_padding(mark)
    field = f'(?:{_DOUBLED}{pad}|{pad}(?:[^" {end}][^{end}]*)?)'
    tidy_rows = f"\\A(?:(?:{field}[{end}])*{field}\\n)?"

    def remainder(data: bytes) -> bytes:
        if b'"' not in data:
            return b""
        whole = pa.array([data], pa.large_binary())
        return pc.replace_substring_regex(whole, tidy_rows, "", max_replacements=1)[0].as_py()

    def marked(unclosed: bytes) -> bytes:
        _, newline, below = unclosed.partition(b"\n")
        if newline and may_go_on:
            return unclosed
        return (BAD_QUOTE + mark * width).encode() + newline + tidy_quotes(below, mark, marked)

    rest, line = b"", 0
    for block in chain((block for block in blocks if block.data), [Block(b"", 0)]):
        may_go_on = bool(block.data) and len(rest) <= LINE_LENGTH
        data, line = rest + block.data, line if rest else block.line
        if rest and may_go_on and b'"' not in block.data:
            rest = data
        elif rest := remainder(data):
            data = data[: -len(rest)] + tidy_quotes(rest, mark, marked)
            rest = remainder(data)
        yield Block(data := data[: len(data) - len(rest)], line)
        line += count_lines(data) if rest else 0
    assert not rest
