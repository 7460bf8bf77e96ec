"""The Netflix prize's blocks: a line such as `17:` names an item, and lines of `user,rating,date` follow."""

from __future__ import annotations

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .._columns.cells import matches
from .._columns.times import DATE
from .rows import Rows, joined
from .text import Text

_ITEM = r"[\w-]+:"
_BETWEEN = r"\s*[,;\t ]\s*"


def fits(lines: pa.Array) -> bool:
    """Whether the first line names an item, and a row of a few ids and numbers follows, not a header."""
    first = _first_row(lines.to_pylist())
    return bool(matches(lines, r"[\w-]*\d:\s*")[0]) and len(first) <= 3 and not any(map(str.isalpha, first))


def _first_row(lines: list[str]) -> list[str]:
    rows = (line.strip() for line in lines if not re.fullmatch(rf"\s*({_ITEM}|#.*)?\s*", line))
    return re.split(_BETWEEN, next(rows, ""), maxsplit=3)


def read(text: Text) -> Rows:
    """Rows of `user` and `item`, and of `rating` and `date` if the file has them."""
    rest = _first_row(text.head)[1:3]
    names = ["date"] if len(rest) == 1 and re.fullmatch(DATE, rest[0]) else ["rating", "date"][: len(rest)]
    row = _BETWEEN.join([r"[^\s,;]+"] * (1 + len(names)))
    parts, item = [], pa.array([None], pa.string())
    for lines, numbers in text.lines(f"{_ITEM}|{row}", f"'item:' or {','.join(['user', *names])!r}"):
        is_item = matches(lines, _ITEM)
        items = pa.concat_arrays([item, pc.utf8_rtrim(lines.filter(pa.array(is_item)), ":")])
        cells = pc.split_pattern_regex(lines.filter(pa.array(~is_item)), _BETWEEN)
        columns = {"user": pc.list_element(cells, 0), "item": items.take(np.cumsum(is_item)[~is_item])}
        columns |= {name: pc.list_element(cells, place) for place, name in enumerate(names, 1)}
        parts.append(Rows.of(pa.table(columns), numbers[~is_item]))
        item = items[-1:]
    return joined(parts)
