"""Which column has the ids, in a table that describes users or items."""

from __future__ import annotations

from collections.abc import Callable, Collection
from contextlib import suppress
from functools import cache

import numpy as np

from .._notices import notify, shown
from .lists import has_list_cells
from .names import names_export_index, names_id, names_row_number, rank_as, simplified
from .table import Table
from .vocabulary import Vocabulary

_NEARLY_AS_MANY = 0.9


def with_ids_first(
    table: Table, role: str, name: str, known: Vocabulary, features: Collection[str] = ()
) -> Table:
    """A side table that starts with its ids, less any row numbers. The main table has them in column `name`.

    They are in the first column, unless names and the `known` ids show that it is another, or the index.
    `features` are those of an earlier table, which this one updates.
    """
    table = with_index(table, role, name)
    if len(table.names) < 2 or not len(table):
        raise table.error(f"it needs rows with an id and more columns, got shape {table.frame.shape}")

    @cache
    def count(column: str) -> int:
        with suppress(ValueError):  # lists or records
            return int(np.sum(np.unique(known.rows(table[column].categories())) < len(known)))
        return 0

    first = table.names[0]
    others = [each for each in table.names[1:] if each not in features and not _is_exported(table, each)]
    named = [each for each in (first, *others) if names_the_ids(each, role, name)]
    if features and _is_exported(table, first):
        named += [each for each in others if _names_an_id(each, role)]
    # Row numbers match about as many of the known ids as the real ones do, or more, so a name comes first.
    enough = 1 if _is_exported(table, first) or names_row_number(first) else max(count(first) / 2, 1)
    if named and (features or count(named[0]) >= enough):
        ids = named[0]
    elif (ids := _first_or_rival(table, role, others, count)) == first and not features:
        is_feature = 0 < count(first) < len(known) / 2 and len(table[first].values) < len(table)
        if is_feature and not _names_an_id(first, role):
            raise table.error(f"its first column, {shown(first)}, repeats and has few of the {role}s' ids")
    has_counter = ids != first and not has_list_cells(table.frame[first]) and table[first].never_repeats
    kept = [each for each in table.names[has_counter:] if each != ids and not _is_exported(table, each)]
    return table.with_frame(table.frame[[ids, *kept]])


def _first_or_rival(table: Table, role: str, others: list[str], count: Callable[[str], int]) -> str:
    """The first column, or one of the `others` that has as good a `count` of known ids and a better claim."""
    first = table.names[0]
    if rank_as(role, first) == 2:
        return first
    rivals, is_exported = [each for each in others if _names_an_id(each, role)], _is_exported(table, first)
    may_count_rows = is_exported or (table.is_unnamed and count(first) and table[first].never_repeats)
    if may_count_rows and len(table.names) > 2:
        rivals += others[:1]
    for rival in filter(count, rivals):
        if count(rival) > count(first) or rank_as("user" if role == "item" else "item", first) is not None:
            return rival
        share = 0.5 if is_exported and len(table[rival].values) == len(table) else _NEARLY_AS_MANY
        if count(rival) >= share * count(first):
            return _of_two(table, role, first, rival)
    return first


def _of_two(table: Table, role: str, first: str, rival: str) -> str:
    """Which of two columns with about as many known ids has the ids, by their names."""
    advice = f"to choose, call one {role!r}"
    if not (table.is_unnamed or _names_an_id(rival, role) or names_id(rival)):
        raise table.error(f"the ids could be in its first column or in {shown(rival)}; {advice}")
    taken, other = (first, rival) if table.is_unnamed else (rival, first)
    notify(f"{table.name}: taking column {shown(taken)} for the ids, not {shown(other)}; {advice}")
    return taken


def _is_exported(table: Table, column: str) -> bool:
    """Whether a column is an index that pandas, R or Spark wrote. The reader calls a blank first one "1"."""
    if column == table.names[0] and not table.is_unnamed and column in ("1", "X", "index", "row", "_c0"):
        return not has_list_cells(table.frame[column]) and not (table[column].parsed % 1).any()
    return names_export_index(column) or (column in ("X", "index") and table[column].never_repeats)


def with_index(table: Table, role: str, name: str) -> Table:
    """`table` with its index as the first columns, if that is named as the ids are."""
    labels = [str(label) for label in table.frame.index.names]
    is_id = any(
        names_the_ids(label, role, name)
        or (_names_an_id(label, role) and not _names_an_id(table.names[0], role))
        for label in labels
    )
    return (
        table.with_frame(table.frame.reset_index()) if is_id and not set(labels) & set(table.names) else table
    )


def names_the_ids(column: str, role: str, name: str) -> bool:
    """Whether `column` is named as the main table's ids are, or as the role itself."""
    return (not name.isdigit() and simplified(column) == simplified(name)) or rank_as(role, column) in (0, 1)


def _names_an_id(column: str, role: str) -> bool:
    return simplified(column) == "id" or rank_as(role, column) in (0, 1, 2)
