"""Where the table is in a text file: its separator, its header and its first row."""

from __future__ import annotations

import csv
import re
from collections import Counter
from collections.abc import Callable
from itertools import takewhile
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
from clevercsv.detect_pattern import pattern_score
from clevercsv.dialect import SimpleDialect

from .._columns.cells import MISSING
from .._columns.names import is_known_name
from .._notices import listed, notify, option, shown
from .limits import COLUMNS, check_columns
from .quoting import tidy_quotes
from .text import Text

_SAMPLE_CHARACTERS = 1 << 15
_NUMBER = re.compile(r"[-+\u2212]?[.,]?\d[\d.,]*([eE][-+]?\d+)?")

STAND_IN = "\x1f"
"""Takes the place of a separator of several characters, since CSV parsers know only single ones."""

# In order of preference: where a semicolon and a comma both fit, the comma is a decimal mark.
_MARKS = STAND_IN + "\t;,|"
_QUOTED = re.compile(f'(?<![^{_MARKS}\n ])(?:"[^"]*")+(?![^{_MARKS}\n ])')  # CleverCSV trips on a stray quote


class Layout(NamedTuple):
    """`names` has one entry per field, empty if it has no name; the rows start after `skipped` lines.

    In an `aligned` table, any number of spaces is one separator.
    """

    separator: str
    aligned: bool
    names: list[str]
    has_header: bool
    skipped: int

    @property
    def mark(self) -> str:
        """The one byte that stands for the separator."""
        return self.separator if len(self.separator.encode()) == 1 else STAND_IN


def squeezed(data: bytes, quoted: bool) -> bytes:
    """Lines with one space between their fields, and none at their ends."""
    kept = '"[^"]*"' if quoted else "\0"
    pattern = f"(?m)({kept})|^ +| +$|( ) +"
    return pc.replace_substring_regex(pa.array([data], pa.large_binary()), pattern, r"\1\2")[0].as_py()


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
    def has_known_names(self) -> bool:
        return sum(map(is_known_name, self.cells)) >= 2


def find_layout(text: Text, separator: str | None, header: bool | None, quoted: bool) -> Layout:
    """Work out from the first lines what `separator` and `header` leave open."""
    lines, source = text.head.copy(), text.name
    if hint := lines and re.fullmatch(r'"?sep=(.)"?\W*', lines[0]):  # Excel's own first line
        separator, lines[0] = separator or hint[1], ""
    if not any(line.strip() for line in lines):
        raise ValueError(f"{source} has no rows" + (" in its first lines" if len(lines) > 100 else ""))

    separator = separator or _separator(lines)
    if aligned := not separator:
        lines = squeezed("\n".join(lines).encode(), quoted).decode().split("\n")
    rows = _split(lines, separator := separator or " ", quoted)
    if not rows:
        raise ValueError(f"{source} has no rows")
    width, count = _usual_width(rows)
    if aligned and (width == 1 or 2 * count < len(rows)):
        raise ValueError(
            f"{source}: no comma, semicolon, tab, '::', '|' or space clearly separates the fields; "
            f"give {option('separator')} or {option('format')}"
        )
    check_columns(width, source)
    found = None if header is False else _header_row(rows, width, source, must_exist=bool(header))
    if found is None:
        skipped = _lines_of_title(rows, width, source) or int(bool(hint))
        return Layout(separator, aligned, [""] * width, False, skipped)

    _check_above_header([row for row in rows if len(row.filled) == width > 1], found, source)
    names = found.cells
    below = [row for row in rows if row.line > found.line and len(row.cells) == width]
    lacks_one = len(names) == width - 1 and any(row.cells[-1] for row in below)
    if lacks_one and len({row.cells[0] for row in below}) == len(below):
        names = ["", *names]  # R writes no name for its row names
    elif lacks_one or any(names[width:]):
        raise ValueError(f"{source}, line {found.line}: {len(names)} names for rows of {width} fields")
    return Layout(separator, aligned, [*names, ""][:width], True, found.last_line)


def _split(lines: list[str], separator: str, quoted: bool) -> list[_Row]:
    """The rows that hold anything. A line with a stray quote is split plainly, and spoils no other."""
    mark = separator if len(separator.encode()) == 1 else STAND_IN
    data = "".join(line.replace(separator, mark) + "\n" for line in lines).encode()
    lines = re.findall(".*\n", (tidy_quotes(data, mark) if quoted else data).decode())
    rows, done = [], 0
    while done < len(lines):
        reader = csv.reader(
            takewhile(lambda line: len(line) < 1 << 20 or line.count(mark) < COLUMNS, lines[done:]),
            delimiter=mark,
            quotechar='"' if quoted else None,
            skipinitialspace=mark != " ",
            strict=True,
        )
        try:
            cells, length = next(reader), reader.line_num
        except (csv.Error, StopIteration):
            cells, length = [cell.strip().strip('"') for cell in lines[done].split(mark, COLUMNS)], 1
        rows.append(_Row(done + 1, done + length, [cell.strip() for cell in cells]))
        done += length
    return [row for row in rows if row.filled]


def _usual_width(rows: list[_Row]) -> tuple[int, int]:
    """The commonest number of fields, and how many rows have it. Titles have one field, and don't vote."""
    widths = Counter(len(row.cells) for row in rows if len(row.cells) > 1)
    return widths.most_common(1)[0] if widths else (1, len(rows))


def _separator(lines: list[str]) -> str:
    """The separator that divides the lines most evenly, among those that fit a header. "" is for spaces."""
    lines = [line.replace("::", STAND_IN) for line in lines if line.strip()]
    lines = [line for line in lines if not line.startswith("# ")] or lines
    rows = _QUOTED.sub("x", "\n".join(lines)).split("\n")
    below_titles = "".join(rows[min(5, len(rows) // 2) :])
    marks = [mark for mark in _MARKS if mark in below_titles]
    in_header = [mark for mark in marks if any(_is_header(line, mark) for line in lines[:10])]
    is_even = len({line.count(" ") for line in lines[:10]}) == 1
    if not marks or (
        not set(marks) & set(lines[0]) and is_even and not in_header and _is_header(lines[0], " ")
    ):
        return ""
    sample = "\n".join(rows)[:_SAMPLE_CHARACTERS]
    best = max(in_header or marks, key=lambda mark: pattern_score(sample, SimpleDialect(mark, "", "")))
    return best.replace(STAND_IN, "::")


def _is_header(line: str, mark: str) -> bool:
    return sum(map(is_known_name, line[:1000].split(mark))) >= 2


def _header_row(rows: list[_Row], width: int, source: str, must_exist: bool) -> _Row | None:
    """The header stands above the first row that looks like data, perhaps under a title."""
    full = [row for row in rows if len(row.cells) >= width - 1 and len(row.filled) >= min(2, width)]
    if not full:
        return None
    candidates = []
    for row in full[:20]:
        if row.has_known_names and not _recurs(row, full, is_known_name):
            return row
        if row is full[0] and _opens_with_numbered_title(full):
            continue
        if row.has_number and len(row.cells) == width and 2 * len(row.filled) > width:
            break
        if not row.has_number and not _recurs(row, full):
            candidates.append(row)

    first = full[0]
    is_counting = first.filled == [str(number) for number in range(len(first.filled))]
    best = max(
        candidates, key=lambda row: (any(map(is_known_name, row.cells)), len(row.filled)), default=None
    )
    if must_exist:
        return best if best and not is_counting and any(row.has_number for row in full) else first
    if best and (any(map(is_known_name, best.cells)) or _tops_numbers(best, full)):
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
    return is_phrase and full[0].has_number and len(full) > 1 and full[1].has_known_names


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
