"""Two stray quotes make a valid field of the rows between them. Only what it holds can give it away."""

from __future__ import annotations

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .._notices import notify, option
from .text import Block, count_lines

_SAMPLE_LINES = 10_000
_BEYOND_CHANCE = 5  # lines
_NUMBER = re.compile(r" *[-+]?\d[\d.,]* *")


class SwallowedRows:
    """Refuses a field that is surely rows, unless quotes are `trusted`. One that may be gets a notice."""

    def __init__(self, source: str, mark: str, width: int, trusted: bool) -> None:
        self._source, self._mark, self._width, self._trusted = source, mark, width, trusted
        self._whole_field = re.compile(f'(?<![^{re.escape(mark)}])(?:"[^"]*")+ *(?![^{re.escape(mark)}])')
        self._has_notified = False

    def check(self, block: Block, first_lines: np.ndarray) -> None:
        """Look at the rows of several lines in `block`, given the line on which each row starts."""
        if self._width == 1 or count_lines(block.data) == len(first_lines):
            return
        lines = pc.split_pattern(pa.array([block.data], pa.string()), "\n").flatten()
        bounds = np.append(first_lines - block.line, [len(lines)])
        could_be_row = pc.count_substring(lines, self._mark).to_numpy() >= self._width - 1
        could_be_row[bounds[:-1]] = False
        only_quotes = block.data.count(b'"') == 2
        for row in np.flatnonzero(np.logical_or.reduceat(could_be_row, bounds[:-1])):
            self._check_row(lines[bounds[row] : bounds[row + 1]], first_lines[row], only_quotes)

    def _check_row(self, lines: pa.Array, line: int, only_quotes: bool) -> None:
        first, *others = (self._cells(each) for each in lines[:_SAMPLE_LINES].to_pylist() if each)
        fitting = [cells for cells in others if len(cells) == self._width]
        rows = [cells for cells in fitting if not _is_prose(cells)]
        all_fit = len(first) == self._width and len(fitting) == len(others)
        is_sure = len(rows) >= _BEYOND_CHANCE and 2 * len(rows) > len(others)
        if only_quotes and all_fit:
            is_sure |= any(all(map(_NUMBER.fullmatch, column)) for column in zip(first, *others, strict=True))
        if is_sure and not self._trusted:
            raise ValueError(
                f"{self._opening(lines, line)}, but they look like rows. Mend it, or give 'unquoted' as "
                f"{option('format')} if quotes are ordinary characters here, or 'csv' if the field is right"
            )
        if (all_fit or rows) and not self._has_notified:
            self._has_notified = True
            notify(
                f"{self._opening(lines, line)}. If they are rows, mend it or give 'unquoted' as "
                f"{option('format')}"
            )

    def _cells(self, line: str) -> list[str]:
        return self._whole_field.sub("x", line).split(self._mark)

    def _opening(self, lines: pa.Array, line: int) -> str:
        count = np.flatnonzero(pc.binary_length(lines))[-1]
        return f"{self._source}, line {line}: a quote opens a field that takes in the next {count:,} line(s)"


def _is_prose(cells: list[str]) -> bool:
    """Whether a space follows each separator, and no cell is a number."""
    return all(cell.startswith(" ") for cell in cells[1:]) and not any(map(_NUMBER.fullmatch, cells))
