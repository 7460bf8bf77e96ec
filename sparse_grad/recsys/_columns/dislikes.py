"""Which rows say that a user did not like an item."""

from __future__ import annotations

from collections.abc import Collection
from contextlib import suppress

import numpy as np

from .._notices import listed, notify, option
from .cells import DISLIKES, Column, matches
from .names import names_dislikes, names_id, names_likes, rank_as
from .ratings import has_code_of_minus_one
from .table import Table

_FEW_VALUES = 20
_A_DISLIKE = rf"(?i)\s*({DISLIKES})\s*"


def dislike_columns(table: Table, taken: Collection[str], weight: str | None) -> tuple[list[str], list[str]]:
    """The columns that show dislikes by saying so, and those that may by a 0 or a negative number."""
    outspoken, by_number = [], []
    for name in table.names:
        is_score = name == weight or names_likes(name) or _is_target(name)
        if name in taken or names_id(name):
            continue
        with suppress(ValueError):  # lists or records
            if not is_score and len(table.sample[name].values) > _FEW_VALUES:
                continue
            cells = table[name]  # all of it, since dislikes may be rare
            if names_dislikes(name) or matches(cells.text, _A_DISLIKE).any():
                outspoken += [name] * _is_flag_or_words(cells)
            elif _has_negatives(cells, is_score, name == weight):
                by_number.append(name)
    return outspoken, by_number


def dislike_column(table: Table, taken: Collection[str], weight: str | None) -> str | None:
    """The one column that shows dislikes, if there is any."""
    outspoken, by_number = dislike_columns(table, taken, weight)
    if len(found := outspoken or by_number) > 1:
        raise table.error(
            f"any of {listed(found)} could show dislikes; choose with {option('dislikes')}, or give "
            "--no-dislikes (dislikes=False) if every row is a like"
        )
    if outspoken and by_number:
        notify(f"rows with a 0 or less in {listed(by_number)} count as likes too; see {option('dislikes')}")
    return found[0] if found else None


def are_dislikes(cells: Column) -> np.ndarray:
    """For each row whether it is a dislike: by a word, or by a number that is not above 0."""
    if names_dislikes(cells.name):
        return cells.per_row(cells.as_labels > 0, False)
    return cells.per_row(matches(cells.text, _A_DISLIKE) | (cells.as_labels <= 0), False)


def _is_target(name: str) -> bool:
    return rank_as("label", name) is not None or rank_as("rating", name) is not None


def _is_flag_or_words(cells: Column) -> bool:
    """An item's count of dislikes says nothing about this user."""
    return bool(np.isin(cells.as_labels[np.isfinite(cells.as_labels)], (0, 1)).all())


def _has_negatives(cells: Column, is_score: bool, is_weight: bool) -> bool:
    values = np.unique(cells.parsed[np.isfinite(cells.parsed)])
    if not is_score:
        return values.tolist() == [-1, 1]
    if len(values) and values[0] < 0:
        return not has_code_of_minus_one(values)
    labels = set(cells.as_labels[np.isfinite(cells.as_labels)])
    return not is_weight and (labels == {0, 1} or (labels == {0} and names_likes(cells.name)))
