"""Delimited text to a table of strings, with the line that each row came from."""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import reduce

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from .._notices import option, shown
from .layout import STAND_IN, Layout, squeezed
from .quoting import BAD_QUOTE, whole_rows
from .rows import Rows, joined
from .swallowed import SwallowedRows
from .text import Block, Text

_TOTAL = re.compile(r"(grand |sub)?(totals?|sum):?", re.IGNORECASE)


def read_delimited(text: Text, layout: Layout, quoted: bool, trusts_quotes: bool) -> Rows:
    """The rows below the heading, trimmed, and without those that are blank."""
    quoted = quoted and not _quotes_are_text(text, layout)
    blocks = _blocks(text, layout, quoted)
    if quoted:
        blocks = whole_rows(blocks, layout.mark, len(layout.names))
    swallowed = SwallowedRows(text.name, layout.mark, len(layout.names), trusts_quotes)
    rows = joined(
        [_parse(each, text, layout, quoted, swallowed) for each in blocks if each.data.strip(b"\n")]
    )
    if not len(rows.table):
        return rows

    # A row of totals would pass for a user and an item.
    table, lines = rows
    last = table[0][-1].as_py()
    if _TOTAL.fullmatch(last) and pc.index(table[0], last).as_py() == len(table) - 1:
        text.bad_rows.add(lines[-1], f"{shown(last)} begins a row of totals; delete that line")
        table, lines = table[:-1], lines[:-1]
    table = table.rename_columns([name or str(place) for place, name in enumerate(layout.names, 1)])
    if not layout.names[-1] and not pc.max(pc.binary_length(table.columns[-1])).as_py():
        table = table.remove_column(table.num_columns - 1)  # every line ends in a separator
    return Rows(table, lines)


def _blocks(text: Text, layout: Layout, quoted: bool, quiet: bool = False) -> Iterator[Block]:
    """The lines below the heading, with one byte between fields."""
    # Each block costs some calls for each column, so it should hold many rows.
    for data, line in text.blocks(max(1 << 20, len(layout.names) << 13), quiet=quiet):
        if line <= layout.skipped:
            *heading, data = data.split(b"\n", layout.skipped - line + 1)
            line += len(heading)
        if layout.mark == STAND_IN:
            if (position := data.find(STAND_IN.encode())) >= 0:
                line += data.count(b"\n", 0, position)
                raise ValueError(f"{text.name}, line {line}: a control character")
            data = data.replace(layout.separator.encode(), STAND_IN.encode())
        yield Block(squeezed(data, quoted) if layout.aligned else data, line)


def _quotes_are_text(text: Text, layout: Layout) -> bool:
    """Files with tabs or "::" are often written with no quoting at all. A stray quote shows it."""
    if layout.mark not in ("\t", STAND_IN):
        return False
    first_row = next((line for line in text.head[layout.skipped :] if line), "")
    if any(re.fullmatch(r' *"[^"]*" *', cell) for cell in first_row.split(layout.separator)):
        return False
    rows = whole_rows(_blocks(text, layout, quoted=True, quiet=True), layout.mark, len(layout.names))
    return any(BAD_QUOTE.encode() in block.data for block in rows)


def _parse(block: Block, text: Text, layout: Layout, quoted: bool, swallowed: SwallowedRows) -> Rows:
    misfits: list[pyarrow.csv.InvalidRow] = []
    names = [str(position) for position in range(len(layout.names))]
    table = pyarrow.csv.read_csv(
        # Arrow would drop a byte-order mark from the start of each block.
        pa.BufferReader(b"\n" + block.data),
        # Only on one thread does Arrow know the number of a row.
        pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=len(block.data) + 2),
        pyarrow.csv.ParseOptions(
            delimiter=layout.mark,
            quote_char='"' if quoted else False,
            newlines_in_values=quoted,
            invalid_row_handler=lambda row: misfits.append(row) or "skip",  # type: ignore[func-returns-value]
        ),
        pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
    )
    lines = _first_lines(block, table, misfits)
    if has_quotes := quoted and b'"' in block.data:
        swallowed.check(block, lines)
    if misfits:
        _report(misfits, lines, text, layout)
        lines = np.delete(lines, [row.number - 1 for row in misfits])
    columns = table.columns
    if has_quotes and layout.mark != layout.separator:
        columns = [pc.replace_substring(column, layout.mark, layout.separator) for column in columns]
    table = pa.table([pc.utf8_trim_whitespace(column) for column in columns], names)

    unwanted = _rows_of(table, [""] * len(names))
    if layout.has_header and not layout.names[-1].isdigit():
        headers = _rows_of(table, layout.names)
        for line in lines[headers]:
            text.bad_rows.add(line, "the header comes again; delete that line")
        unwanted = unwanted | headers
    return Rows.of(table.filter(~unwanted), lines[~unwanted]) if unwanted.any() else Rows.of(table, lines)


def _first_lines(block: Block, table: pa.Table, misfits: list[pyarrow.csv.InvalidRow]) -> np.ndarray:
    """The line on which each row starts, misfits included. Arrow passes over empty lines."""
    is_end = np.frombuffer(b"\n" + block.data, np.uint8) == ord("\n")
    is_empty = is_end[:-1][is_end[1:]]  # a byte for each line, as there may be millions of empty ones
    lines = np.flatnonzero(~is_empty)
    lines += block.line
    if len(lines) == len(table) + len(misfits):
        return lines
    spans, fits = np.ones((2, len(table) + len(misfits)), np.int64)
    for row in misfits:
        spans[row.number - 1], fits[row.number - 1] = len(re.findall(".+", row.text)), 0
    spans[fits > 0] += sum(pc.count_substring_regex(column, "\n+").to_numpy() for column in table.columns)
    return lines[np.cumsum(spans) - spans]


def _report(misfits: list[pyarrow.csv.InvalidRow], lines: np.ndarray, text: Text, layout: Layout) -> None:
    for row in misfits:
        if BAD_QUOTE in row.text:
            text.bad_rows.add(
                lines[row.number - 1],
                "a quote opens a field, but none closes it at its end. Mend it, or if quotes are "
                f"ordinary characters in this file, give 'unquoted' as {option('format')}",
            )
        elif row.text.strip(layout.mark + ' \t"`'):
            text.bad_rows.add(
                lines[row.number - 1],
                f"{row.actual_columns} field(s) where other rows have {row.expected_columns}: "
                f"{shown(row.text.replace(layout.mark, layout.separator))}. Quote a field that holds "
                f"{layout.separator!r}, or give {option('separator')}",
            )


def _rows_of(table: pa.Table, cells: list[str]) -> np.ndarray:
    """Which rows consist of `cells`."""
    if not pc.any(pc.equal(table.columns[-1], cells[-1])).as_py():
        return np.zeros(len(table), bool)
    return reduce(pc.and_, map(pc.equal, table.columns, cells)).to_numpy()
