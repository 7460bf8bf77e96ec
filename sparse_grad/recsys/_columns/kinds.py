"""What kind of feature a column is, and its values as that kind. Click logs and side tables share this."""

from __future__ import annotations

import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from .._notices import listed, notify, option, shown
from .cells import MISSING, Column, matches
from .lists import LIST_KINDS, has_list_cells, kind_of_list_text, kind_of_short_ids, read_lists, values_in
from .names import names_id
from .plain import Texts, plain_numbers
from .table import ColumnName, Table
from .vectors import holds_vectors, read_vectors

GivenKinds = Mapping[str, Sequence[ColumnName]]
"""The columns that the settings `categorical`, `numeric` and `ignore` name."""

KIND_SETTINGS = ("categorical", "numeric", "ignore")
_MOST_WORDS = 2000  # among more, twins are to be expected


def given_kinds(table: Table, given: GivenKinds, taken: Mapping[str, str]) -> dict[str, str]:
    """For each column that is `given`, or is `taken` for a role, the setting or the role."""
    kinds = dict(taken)
    for kind, names in given.items():
        for name in (table.require(name, kind) for name in names):
            if kinds.setdefault(name, kind) != kind:
                raise table.error(f"column {shown(name)} is given as both {kinds[name]} and {kind}")
            if kind != "ignore" and has_list_cells(table.frame[name]):
                kinds[name] = "list" if kind == "categorical" else "vector"
            elif kind == "numeric" and matches(table.sample[name].text, r"(?s)\[.*\]").any():
                kinds[name] = "vector"
    return kinds


def kind_of(table: Table, name: str) -> tuple[str | None, Column | None]:
    """The kind that a column's values show, or None for a constant; and its cells, unless they are lists."""
    if has_list_cells(table.frame[name]):
        return "vector" if holds_vectors(table, name) else "list", None
    column = table[name]
    if len(column.values) + (column.codes.min() < 0) < 2:
        return None, column
    if not isinstance(table.frame[name].dtype, pd.CategoricalDtype) and _holds_amounts(column):
        return kind_of_short_ids(column) or "numeric", column
    if column.values.dtype.kind in "biufmM":
        return "categorical", column
    if holds_vectors(table, name, column):
        return "vector", column
    kind = kind_of_list_text(column) or "categorical"
    if len(column.values) <= _MOST_WORDS and not names_id(name):
        _notify_of_twins(column, column.text if kind == "categorical" else values_in(column.text, kind))
    return kind, column


def kind_of_constant(column: Column) -> str:
    """The kind of a column that has one value in the first rows of a log. Categories can take any other."""
    return "numeric" if _holds_amounts(column) else "categorical"


def _notify_of_twins(column: Column, words: pa.Array) -> None:
    """Say if two categories are spelled almost alike, as "Drama" and "DRAMA" are."""
    spellings: dict[str, str] = {}
    for word in words.to_pylist():
        plain = unicodedata.normalize("NFKC", word).casefold().removesuffix(".")
        if len(plain) > 2 and plain not in MISSING and spellings.setdefault(plain, word) != word:
            notify(
                f"{listed([spellings[plain], word])} in column {shown(column.name)} count as two categories"
            )
            return


def feature_values(table: Table, name: str, kind: str, *, for_keys: bool = False) -> Any:
    """A column of that kind as `Encoder` takes it: numbers, a row of numbers each, `Ids` or `Lists`.

    If they are only `for_keys`, categories may be `Texts`.
    """
    if kind in LIST_KINDS:
        return read_lists(table, name, kind)
    if kind == "vector":
        return read_vectors(table, name)
    if (text := table.text_of(name)) is not None:
        if kind == "categorical" and for_keys:
            return Texts(text.chunk(0) if text.num_chunks == 1 else text.combine_chunks())
        if kind == "numeric" and (numbers := plain_numbers(text)) is not None:
            return numbers
    column = table[name]
    if kind == "categorical":
        return column.categories()
    advice = f"; if the column holds categories, train with {option('categorical')}"
    return column.per_row(column.numbers(allow_missing=True, advice=advice), np.nan)


def _holds_amounts(column: Column) -> bool:
    """Whether a column is meant to hold numbers, even if a few of its cells are something else."""
    present = ~column.is_missing
    if names_id(column.name) or not present.any():
        return False
    is_number = column.looks_numeric
    if not column.is_numeric:
        text = column.text.filter(pa.array(present))
        is_hash = not is_number[present].all() and matches(text, "[0-9a-fA-F]{6,}").all()
        if is_hash or matches(text, r"0\d+").any():
            return False
    numbers = column.parsed[np.isfinite(column.parsed)]
    if column.values.dtype.kind != "f" and (np.abs(numbers) >= 2**53).any():
        return False
    return bool(column.counts[is_number].sum() >= 0.9 * column.counts[present].sum())
