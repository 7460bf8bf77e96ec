"""The lines of libsvm and libFM: `label index:value index:value ...`, where an absent index means 0."""

from __future__ import annotations

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .._columns.cells import matches
from .._notices import notify
from .limits import CELL_BYTES, check_columns, check_expansion
from .rows import Rows, joined
from .text import Text

AMOUNT = "feature_"
"""With an index, the name of its column."""

_NUMBER = r"[-+]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?"
_LINE = rf"{_NUMBER}(?:[ \t]+\w+:{_NUMBER})*(?:\s*#.*)?"
_FLAGS_AS_COLUMNS = 500


def fits(lines: pa.Array) -> bool:
    """Whether most lines are a number and then pairs with a colon."""
    pairs = rf"{_NUMBER}(?:[ \t]+\w+:[\d.:eE+-]+)+\s*(?:#.*)?"
    return bool(matches(lines, pairs).mean() > 0.5)


def read(text: Text) -> Rows:
    """A column `label`, and one of numbers for each index.

    Indices whose value is always 1 are categories in one-hot form. If each line has as many of them, or if
    they are too many for a column each, the first of a line goes to `field_1_id`, the second to `field_2_id`.
    """
    parts = []
    for lines, numbers in text.lines(_LINE, "libsvm's 'label index:value ...'"):
        words = pc.ascii_split_whitespace(pc.replace_substring_regex(lines, r"\s*#.*", ""))
        table = pa.table({"label": pc.list_element(words, 0), "pairs": pc.list_slice(words, 1)})
        parts.append(Rows.of(table, numbers))
    table, places = joined(parts)
    if not len(table):
        return Rows(table, places)

    owners = np.repeat(np.arange(len(table)), pc.list_value_length(table["pairs"]).to_numpy())
    pairs = pc.split_pattern(pc.list_flatten(table["pairs"]), ":")
    indices, values = (pc.list_element(pairs, k).cast(pa.large_string()).combine_chunks() for k in (0, 1))
    codes = np.asarray((encoded := indices.dictionary_encode()).indices)
    is_flag = np.bincount(codes, ~matches(values, r"\+?1(\.0*)?")) == 0
    flags = np.flatnonzero(is_flag[codes])
    counts = np.bincount(owners[flags], minlength=len(table))
    is_even = counts.min() == counts.max()
    if is_flag.sum() <= (counts[0] if is_even else _FLAGS_AS_COLUMNS):
        is_flag[:], flags = False, flags[:0]
    elif not is_even:
        notify(
            f"{text.name}: lines differ in their number of indices; each place in a line is taken as a field"
        )

    names = sorted(encoded.dictionary.filter(pa.array(~is_flag)).to_pylist(), key=lambda n: (len(n), n))
    n_fields = int(counts.max()) if len(flags) else 0
    check_columns(width := len(names) + n_fields, f"{text.name}, with a column for each libsvm index")
    check_expansion(indices.nbytes + values.nbytes, CELL_BYTES * width * len(table), text.name)
    column_of = np.array(pc.index_in(indices, pa.array(names, indices.type)).fill_null(0))
    column_of[flags] = len(names) + np.arange(len(flags)) - (np.cumsum(counts) - counts)[owners[flags]]

    columns = {"label": table["label"]}
    by_column = np.split(np.argsort(column_of, kind="stable"), np.cumsum(np.bincount(column_of))[:-1])
    for column, entries in enumerate(by_column[:width]):
        if (twice := np.diff(owners[entries]) == 0).any():
            line = places[owners[entries][twice.argmax()]]
            raise ValueError(f"{text.name}, line {line}: index {names[column]} comes twice")
        entry_of = np.full(len(table), -1)
        entry_of[owners[entries]] = entries
        taken = pa.array(entry_of, mask=entry_of < 0)
        if column < len(names):
            columns[AMOUNT + names[column]] = values.take(taken).fill_null("0")
        else:
            columns[f"field_{column - len(names) + 1}_id"] = indices.take(taken).fill_null("")
    if (n_fields, names) == (2, []) and len(pc.unique(table["label"])) > 2:
        notify(
            f"{text.name}: taking the target as a rating, the first index as the user, the second as the item"
        )
        return Rows(pa.table(list(columns.values()), ["rating", "user", "item"]), places)
    return Rows(pa.table(columns), places)
