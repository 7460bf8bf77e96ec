"""Where the table is in a text file: its separator, its header and its first row."""

from __future__ import annotations

import csv
import re
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from ._cells import MISSING
from ._names import is_usual
from ._notices import listed, notify, shown

# In order of preference: where a semicolon and a comma both fit, the comma is a decimal mark.
_SEPARATORS = ("::", "\t", ";", ",", "|")
_SAMPLE_LINES = 500
_NUMBER = re.compile(r"[-+\u2212]?[.,]?\d[\d.,]*([eE][-+]?\d+)?")

STAND_IN = "\x1f"
"""Takes the place of a separator of several characters, since CSV parsers know only single ones."""


class Layout(NamedTuple):
    """`names` has one entry per field, empty if it has no name; the rows start after `skipped` lines."""

    separator: str
    names: list[str]
    has_header: bool
    skipped: int


class _Row(NamedTuple):
    line: int
    last_line: int
    cells: list[str]

    @property
    def filled(self) -> list[str]:
        return [cell for cell in self.cells if cell]

    @property
    def has_number(self) -> bool:
        return any(_NUMBER.fullmatch(cell) for cell in self.cells)

    @property
    def has_usual_names(self) -> bool:
        return sum(map(is_usual, self.cells)) >= 2


def find_layout(text: bytes, source: str, separator: str | None, header: bool | None) -> Layout:
    """Work out from the first lines what `separator` and `header` leave open."""
    end = 0
    for _ in range(_SAMPLE_LINES):
        end = text.find(b"\n", end) + 1 or len(text)
    lines = text[:end].decode().split("\n")
    if hint := re.fullmatch(r'"?sep=(.)"?\W*', lines[0]):  # Excel's own first line
        separator, lines[0] = separator or hint[1], ""
    if not any(line.strip() for line in lines):
        raise ValueError(f"{source} has no rows" + (" in its first lines" if end < len(text) else ""))

    separator = separator or _best_separator(lines, source)
    rows = _split(lines, separator)
    if not rows:
        raise ValueError(f"{source} has no rows")
    width = _usual_width(rows)[0]
    found = None if header is False else _header_row(rows, width, source, must_exist=bool(header))
    if found is None:
        return Layout(separator, [""] * width, False, _lines_of_title(rows, width, source) or int(bool(hint)))

    _check_above_header([row for row in rows if len(row.filled) == width > 1], found, source)
    names = found.cells
    below = [row for row in rows if row.line > found.line and len(row.cells) == width]
    lacks_one = len(names) == width - 1 and any(row.cells[-1] for row in below)
    if lacks_one and len({row.cells[0] for row in below}) == len(below):
        names = ["", *names]  # R writes no name for its row names
    elif lacks_one or any(names[width:]):
        raise ValueError(f"{source}, line {found.line}: {len(names)} names for rows of {width} fields")
    return Layout(separator, [*names, ""][:width], True, found.last_line)


def _split(lines: list[str], separator: str) -> list[_Row]:
    """The rows that hold anything. A line with a stray quote is split plainly, and spoils no other."""
    mark = separator if len(separator) == 1 else STAND_IN
    lines = [line.replace(separator, mark) + "\n" for line in lines]
    rows, done = [], 0
    while done < len(lines):
        reader = csv.reader(lines[done:], delimiter=mark, skipinitialspace=mark != " ", strict=True)
        try:
            cells, length = next(reader), reader.line_num
        except csv.Error:
            cells, length = [cell.strip().strip('"') for cell in lines[done].split(mark)], 1
        rows.append(_Row(done + 1, done + length, [cell.strip() for cell in cells]))
        done += length
    return [row for row in rows if row.filled]


def _usual_width(rows: list[_Row]) -> tuple[int, int]:
    """The commonest number of fields, and how many rows have it. Titles have one field, and don't vote."""
    widths = Counter(len(row.cells) for row in rows if len(row.cells) > 1)
    return widths.most_common(1)[0] if widths else (1, len(rows))


def _best_separator(lines: list[str], source: str) -> str:
    merits = {}
    for separator in _SEPARATORS:
        if rows := _split(lines, separator):
            width, count = _usual_width(rows)
            names = max(
                sum(map(is_usual, row.cells))
                for row in rows[:10]
                if len(row.cells) >= width - 1 or row is rows[0]
            )
            if width > 1:
                merits[separator] = (names >= 2, 2 * count >= len(rows), width)
    if not merits:
        raise ValueError(
            f"{source}: no comma, semicolon, tab, '::' or '|' separates the fields; "
            "give --separator (separator= in Python)"
        )
    return max(merits, key=merits.__getitem__)


def _header_row(rows: list[_Row], width: int, source: str, must_exist: bool) -> _Row | None:
    """The header stands above the first row that looks like data, perhaps under a title."""
    full = [row for row in rows if len(row.cells) >= width - 1 and len(row.filled) >= min(2, width)]
    if not full:
        return None
    candidates = []
    for row in full[:20]:
        if row.has_usual_names and not _recurs(row, full, is_usual):
            return row
        if row is full[0] and _opens_with_numbered_title(full):
            continue
        if row.has_number and len(row.cells) == width and 2 * len(row.filled) > width:
            break
        if not row.has_number and not _recurs(row, full):
            candidates.append(row)

    first = full[0]
    is_counting = first.filled == [str(number) for number in range(len(first.filled))]
    best = max(candidates, key=lambda row: (any(map(is_usual, row.cells)), len(row.filled)), default=None)
    if must_exist:
        return best if best and not is_counting and any(row.has_number for row in full) else first
    if best and (any(map(is_usual, best.cells)) or _tops_numbers(best, full)):
        return best
    if is_counting and not first.cells[0]:
        return first  # pandas, with an index and no column names
    if best is first or is_counting:
        raise ValueError(
            f"{source}, line {first.line}: can't tell whether {listed(first.cells, 5)} are column names; "
            "give --header or --no-header (header= in Python)"
        )
    return None


def _opens_with_numbered_title(full: list[_Row]) -> bool:
    """Whether the first row is a title such as "Ratings, March 3, 2024", right above usual names."""
    is_phrase = any(" " in cell for cell in full[0].cells)
    return is_phrase and full[0].has_number and len(full) > 1 and full[1].has_usual_names


def _check_above_header(full: list[_Row], header: _Row, source: str) -> None:
    """A line above the header that fills every column may be data, which must not vanish unnoticed."""
    below = [row for row in full if row.line > header.line]
    for row in (row for row in full if row.line < header.line):
        if _recurs(row, below):
            raise ValueError(
                f"{source}, line {row.line}: a row of data stands above the header, "
                f"which is line {header.line}"
            )
        _notify_of_title(row, source)


def _notify_of_title(row: _Row, source: str) -> None:
    notify(f"{source}, line {row.line}: {shown(row.filled[0])} was taken for a title, not a row")


def _recurs(row: _Row, rows: list[_Row], matters: Callable[[str], bool] = bool) -> bool:
    """Whether a cell of `row` that `matters` comes again in its column, as values do and names don't."""
    others = (other.cells for other in rows if other.line > row.line and other.cells != row.cells)
    return any(a == b and matters(a) for cells in others for a, b in zip(row.cells, cells, strict=False))


def _tops_numbers(row: _Row, rows: list[_Row]) -> bool:
    """Whether `row` has a word above a column of numbers."""
    below = [other.cells for other in rows if other.line > row.line and len(other.cells) >= len(row.cells)]
    return any(
        name.casefold() not in MISSING
        and 2 * sum(bool(_NUMBER.fullmatch(cells[column])) for cells in below) > len(below)
        for column, name in enumerate(row.cells)
    )


def _lines_of_title(rows: list[_Row], width: int, source: str) -> int:
    """With no header to mark the start, only comments and lone phrases are passed over, and with a notice."""
    skipped = 0
    for row in rows:
        is_comment = row.cells[0].startswith("#") and len(row.cells) != width
        if not is_comment and (width == 1 or len(row.filled) > 1 or row.has_number):
            break
        _notify_of_title(row, source)
        skipped = row.last_line
    return skipped
