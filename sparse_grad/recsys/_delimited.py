"""Delimited text to a table of strings, with the line that each row came from."""

from __future__ import annotations

import re
from functools import reduce

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from ._decoding import line_at
from ._layout import STAND_IN, Layout
from ._notices import option, shown

_BLOCK_BYTES = 1 << 24  # also the longest row
_TOTAL = re.compile(r"(grand |sub)?(totals?|sum):?", re.IGNORECASE)


def without_heading(text: bytes, layout: Layout) -> bytes:
    """The text with the lines above the first row emptied, so that the others keep their numbers."""
    start = 0
    for _ in range(layout.skipped):
        start = text.index(b"\n", start) + 1
    return b"\n" * layout.skipped + memoryview(text)[start:] if start else text


def parse_rows(text: bytes, layout: Layout, source: str) -> tuple[list[pa.ChunkedArray], np.ndarray]:
    """The columns of a text `without_heading`, trimmed and without blank rows, and each row's line."""
    mark = layout.separator
    if len(mark.encode()) > 1:
        if (position := text.find(STAND_IN.encode())) >= 0:
            raise ValueError(f"{source}, line {line_at(text, position)}: a control character")
        text, mark = text.replace(mark.encode(), STAND_IN.encode()), STAND_IN
    text, quoted = _checked_quotes(text, mark, source)

    table, misfits = _parse(text, mark, len(layout.names), quoted, source)
    lines = _line_numbers(table, [number for number, _ in misfits], quoted)
    for number, row in misfits:
        if row.text.strip(mark + ' \t"'):
            raise ValueError(
                f"{source}, line {lines[number - 1]}: {row.actual_columns} field(s) where other rows have "
                f"{row.expected_columns}: {shown(row.text.replace(mark, layout.separator))}. Quote a field "
                f"that holds {layout.separator!r}, or give {option('separator')}"
            )
    lines = np.delete(lines, [number - 1 for number, _ in misfits])

    columns = table.columns
    del table
    filled = reduce(pc.or_, (pc.not_equal(pc.utf8_trim_whitespace(column), "") for column in columns))
    for position, column in enumerate(columns):  # one at a time, to hold one copy of the table
        column = pc.utf8_trim_whitespace(column).filter(filled)
        if mark != layout.separator and quoted:
            column = pc.replace_substring(column, mark, layout.separator)
        columns[position] = column
    lines = lines[filled.to_numpy()]
    _refuse_other_rows(columns, lines, layout, source)
    return columns, lines


def _checked_quotes(text: bytes, mark: str, source: str) -> tuple[bytes, bool]:
    """The text without spaces before opening quotes, and whether its quotes enclose fields.

    Arrow lets a quote that is never closed swallow the rows after it, so the quoting is checked first.
    """
    if b'"' not in text:
        return text, False
    end, pad = f"\\x{ord(mark):02x}\\n", "" if mark == " " else " *"
    field = f'"(?:[^"]|"")*"{pad}|{pad}(?:[^" {end}][^{end}]*)?'
    whole = pa.array([text], pa.large_binary())
    if pc.match_substring_regex(whole, f"\\A(?:(?:{field})[{end}])*\\z")[0].as_py():
        return text, True
    first_row = text.lstrip(b"\n").partition(b"\n")[0] + b"\n"
    if mark in ("\t", STAND_IN) and not re.search(f'(?<![^{end}]) *"[^"]*" *[{end}]'.encode(), first_row):
        return text, False  # such files are often written with no quoting at all

    def unpadded(match: re.Match[bytes]) -> bytes:
        if match[1] == b'"':
            line = line_at(text, match.start())
            raise ValueError(f"{source}, line {line}: a quote opens a field, but none closes it at its end")
        return match[1]

    opening = f'(?<![^{end}]){pad}("[^"]*(?:""[^"]*)*"{pad}(?=[{end}])|")'
    return re.sub(opening.encode(), unpadded, text), True


def _parse(
    text: bytes, mark: str, width: int, quoted: bool, source: str
) -> tuple[pa.Table, list[tuple[int, pyarrow.csv.InvalidRow]]]:
    """The rows of `width` fields, blank lines among them; and the other rows, by their number."""
    misfits = []

    def set_aside(row: pyarrow.csv.InvalidRow) -> str:
        misfits.append((row.number, row))
        return "skip"

    names = [str(position) for position in range(width)]
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(text),
            # Only on one thread does Arrow know the number of a row.
            pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=_BLOCK_BYTES),
            pyarrow.csv.ParseOptions(
                delimiter=mark,
                quote_char='"' if quoted else False,
                newlines_in_values=quoted,
                ignore_empty_lines=False,
                invalid_row_handler=set_aside,
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
        )
    except pa.ArrowInvalid as error:
        raise ValueError(f"{source} can't be read as a table: {error}") from None
    return table, misfits


def _line_numbers(table: pa.Table, misfits: list[int], quoted: bool) -> np.ndarray:
    """The first line of every row, misfits included. A quoted field may span lines."""
    lines = np.arange(1, len(table) + len(misfits) + 1)
    if quoted:
        breaks = np.zeros_like(lines)
        fitting = np.delete(lines, [number - 1 for number in misfits]) - 1
        breaks[fitting] = sum(pc.count_substring(column, "\n").to_numpy() for column in table.columns)
        lines[1:] += np.cumsum(breaks[:-1])
    return lines


def _refuse_other_rows(
    columns: list[pa.ChunkedArray], lines: np.ndarray, layout: Layout, source: str
) -> None:
    """A second header or a row of totals would pass for a user and an item."""
    if not len(lines):
        raise ValueError(f"{source} has no rows" + (" below its header" if layout.has_header else ""))
    if layout.has_header and not layout.names[-1].isdigit():
        matches = (pc.equal(column, name) for column, name in zip(columns, layout.names, strict=True))
        if (row := pc.index(reduce(pc.and_, matches), True).as_py()) >= 0:
            raise ValueError(f"{source}, line {lines[row]}: the header comes again; delete that line")
    last = columns[0][-1].as_py()
    if _TOTAL.fullmatch(last) and pc.index(columns[0], last).as_py() == len(lines) - 1:
        raise ValueError(
            f"{source}, line {lines[-1]}: {shown(last)} begins a row of totals; delete that line"
        )
