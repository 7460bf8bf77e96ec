"""Which rows say that a user did not like an item."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from contextlib import suppress

import numpy as np

from .._notices import listed, notify, option
from .cells import DISLIKES, Column, matches
from .names import names_clicks, names_dislikes, names_id, names_likes, rank_as, simplified
from .ratings import has_code_of_minus_one
from .roles import guess_roles
from .table import Table

_FEW_VALUES = 20
_RARE = 0.2  # with fewer likes, the other rows are plays without a like
_A_DISLIKE = rf"(?i)\s*({DISLIKES})\s*"


def dislike_columns(
    table: Table, roles: Mapping[str, str], trained_on: Collection[str] | None = None
) -> tuple[list[str], list[str]]:
    """The columns that show dislikes by saying so, and those that do by a 0 or a negative number.

    `roles` has the columns of the ids and the weights. For a table after training, those `trained_on` were
    judged then, and on more rows.
    """
    ids = {role: name for role, name in roles.items() if role != "weight"}
    rating = guess_roles(table, ids).get("rating") if table.is_unnamed else None
    outspoken, by_number, all_liked = [], [], []
    for name in (name for name in table.names if name not in ids.values()):
        is_score = name in (roles.get("weight"), rating) or _names_score(name)
        with suppress(ValueError):  # lists or records
            if not is_score and len(table.sample[name].values) > _FEW_VALUES:
                continue
            cells = table[name]  # all of it, since dislikes may be rare
            labels = set(np.unique(cells.as_labels[np.isfinite(cells.as_labels)])[:_FEW_VALUES])
            if (is_word := _are_words(cells)).any() and not is_score and trained_on is None:
                outspoken += [name] * _is_of_pairs(cells.per_row(is_word, False), table, ids.values())
            elif is_word.any() or names_dislikes(name):
                outspoken += [name] * (labels <= {0, 1})  # an item's count of dislikes is not this user's
            elif not is_score:
                is_new = name not in (trained_on or ())
                by_number += [name] * (is_new and _is_signed_for_pairs(cells, table, ids.values()))
            elif name == roles.get("weight") and rank_as("rating", name) is None:
                by_number += [name] * bool((cells.parsed < 0).any())
            elif trained_on is not None and name in trained_on:
                by_number += [name] * bool((cells.parsed < -1).any())
            elif labels == {1}:
                all_liked.append(name)  # later tables may have dislikes in it
            elif _has_negatives(cells) or (labels in ({0}, {0, 1}) and name != roles.get("weight")):
                by_number += [name] * (trained_on is not None or not _are_likes_rare(cells))
    return outspoken, by_number or all_liked[: not outspoken]


def dislike_column(table: Table, roles: Mapping[str, str], trained_on: Collection[str] | None) -> str | None:
    """The one column that shows dislikes, if there is any."""
    outspoken, by_number = dislike_columns(table, roles, trained_on)
    if len(found := outspoken or by_number) > 1:
        raise table.error(
            f"any of {listed(found)} could show dislikes; choose with {option('dislikes')}, or give "
            "--no-dislikes (dislikes=False) if every row is a like"
        )
    if outspoken and by_number:
        notify(f"rows with a 0 or less in {listed(by_number)} count as likes too; see {option('dislikes')}")
    return found[0] if found else None


def are_dislikes(cells: Column) -> np.ndarray:
    """Which distinct values are dislikes: a word for one, a score of 0 or less, or a flag that is set."""
    is_word = _are_words(cells)
    is_score = _names_score(cells.name) or cells.name.isdigit() or is_word.any() or (cells.parsed < 0).any()
    is_flag = names_dislikes(cells.name) or (not is_score and not (cells.as_labels > 1).any())
    return cells.as_labels > 0 if is_flag else is_word | (cells.as_labels <= 0)


def _names_score(name: str) -> bool:
    return names_likes(name) or rank_as("label", name) is not None or rank_as("rating", name) is not None


def _are_words(cells: Column) -> np.ndarray:
    return np.zeros(len(cells.values), bool) if cells.is_numeric else matches(cells.text, _A_DISLIKE)


def _has_negatives(cells: Column) -> bool:
    values = np.unique(cells.parsed[np.isfinite(cells.parsed)])
    return bool(len(values) and values[0] < 0 and not has_code_of_minus_one(values))


def _are_likes_rare(cells: Column) -> bool:
    """Whether a 0 only says that no button was pressed. A row without a click is never a like."""
    if (cells.parsed < 0).any() or names_clicks(cells.name):
        return False
    return bool(cells.counts[cells.as_labels == 1].sum() < _RARE * len(cells.codes))


def _is_signed_for_pairs(cells: Column, table: Table, ids: Collection[str]) -> bool:
    """Whether a column with no telling name is a pair's 1 or -1, or its only value and at times negative."""
    is_value = (
        len(table.names) == 3 and simplified(cells.name) in ("value", "weight") and _has_negatives(cells)
    )
    if names_id(cells.name) or not (is_value or set(cells.parsed[np.isfinite(cells.parsed)]) == {-1, 1}):
        return False
    return _is_of_pairs(cells.per_row(cells.parsed < 0, False), table, ids)


def _is_of_pairs(is_marked: np.ndarray, table: Table, ids: Collection[str]) -> bool:
    """Whether a mark on some rows is no property of the user or the item, as a song's title "Hate" is."""
    for owners in (table[name].codes + 1 for name in ids):
        marked = np.bincount(owners, is_marked)
        if marked.max() > 1 and not ((marked > 0) & (marked < np.bincount(owners))).any():
            return False
    return True
