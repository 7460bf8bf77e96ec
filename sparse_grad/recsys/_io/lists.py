"""Adjacency lists, as LightGCN's data sets have them: `user item item ...` on each line."""

from __future__ import annotations

from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .._columns.cells import matches
from .rows import Rows, joined
from .text import Text

_ID = r"[\w-]*\d[\w-]*"
_BETWEEN = r":?[\s,;]+"


def fits(lines: pa.Array) -> bool:
    """Whether the lines hold only ids, in no usual number, and each starts with another."""
    items = "|".join(f"({mark}{_ID})*{mark}?" for mark in ("(?: +)", "\t", "(?:, ?)", ";"))
    if not matches(lines, f"{_ID}:?([\t,; ] ?{_ID})?({items})").all():
        return False
    widths = Counter(pc.count_substring_regex(lines, r"[\w-]+").to_pylist())
    users = pc.unique(pc.extract_regex(lines, f"(?P<user>{_ID})").field("user"))
    return len(widths) >= 3 and max(widths.values()) <= 0.8 * len(lines) and len(users) == len(lines)


def read(text: Text) -> Rows:
    """A row of `user` and `item` for each item of each line."""
    parts = []
    for lines, numbers in text.lines(r"[^,;:].*", "a user and their items"):
        ids = pc.split_pattern_regex(pc.utf8_rtrim(lines, ":,; "), _BETWEEN)
        items = pc.list_slice(ids, 1)
        owners = np.asarray(pc.list_parent_indices(items))
        table = pa.table({"user": pc.list_element(ids, 0).take(owners), "item": items.flatten()})
        parts.append(Rows.of(table, numbers[owners]))
    return joined(parts)
