"""Which rows say that a user did not like an item."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping
from contextlib import suppress

import numpy as np

from .._notices import listed, notify, option
from .cells import DISLIKES, Column, matches
from .names import names_clicks, names_dislikes, names_id, names_likes, names_title, rank_as, simplified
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
    found: dict[str | None, list[str]] = defaultdict(list)
    for name in (name for name in table.names if name not in ids.values() and not names_title(name)):
        is_weight, is_judged = name == roles.get("weight"), name in (trained_on or ())
        is_score = is_weight or name == rating or _names_score(name)
        with suppress(ValueError):  # lists or records
            if not is_score and len(table.sample[name].values) > _FEW_VALUES:
                continue
            cells = table[name]  # all of it, since dislikes may be rare
            if names_dislikes(name) or _are_words(cells).any():
                sign = "words" if _labels(cells) <= {0, 1} else None  # and not an item's count of dislikes
            elif is_weight:
                sign = "numbers" if _has_negatives(cells) else None
            elif is_judged:  # a few rows can't show that -1 is "not rated", or that 0 is on the scale
                sign = "numbers" if is_score and (cells.parsed < -1).any() else None
            elif is_score:
                sign = _sign_in_scores(cells, is_training=trained_on is None)
            else:
                sign = "numbers" if _is_signed(cells, table, ids.get("user")) else None
            found[sign].append(name)
    # A column of only likes may have dislikes in later tables.
    return found["words"], found["numbers"] or ([] if found["words"] else found["likes"][:1])


def dislike_column(table: Table, roles: Mapping[str, str], trained_on: Collection[str] | None) -> str | None:
    """The one column that shows dislikes, if there is any."""
    outspoken, by_number = dislike_columns(table, roles, trained_on)
    found, zeros = outspoken or by_number, []
    if len(outspoken) == 1:
        is_like = ~disliked_rows(table[outspoken[0]])
        for cells in map(table.__getitem__, by_number):
            if cells.per_row(cells.parsed < 0, False)[is_like].any():
                found = [*found, cells.name]
            elif disliked_rows(cells)[is_like].any():  # beside a column of dislikes, a 0 may be neutral
                zeros.append(cells.name)
    if len(found) > 1:
        raise table.error(
            f"any of {listed(found)} could show dislikes; choose with {option('dislikes')}, or give "
            "--no-dislikes (dislikes=False) if every row is a like"
        )
    if zeros:
        notify(f"rows with a 0 in {listed(zeros)} count as likes too; see {option('dislikes')}")
    return found[0] if found else None


def are_dislikes(cells: Column) -> np.ndarray:
    """Which distinct values are dislikes: a word for one, a score of 0 or less, or a flag that is set."""
    is_word = _are_words(cells)
    is_score = _names_score(cells.name) or cells.name.isdigit() or is_word.any() or (cells.parsed < 0).any()
    is_flag = names_dislikes(cells.name) or (not is_score and not (cells.as_labels > 1).any())
    return cells.as_labels > 0 if is_flag else is_word | (cells.as_labels <= 0)


def disliked_rows(cells: Column) -> np.ndarray:
    """Which rows hold one of those values."""
    return cells.per_row(are_dislikes(cells), False)


def _names_score(name: str) -> bool:
    return names_likes(name) or rank_as("label", name) is not None or rank_as("rating", name) is not None


def _are_words(cells: Column) -> np.ndarray:
    return np.zeros(len(cells.values), bool) if cells.is_numeric else matches(cells.text, _A_DISLIKE)


def _labels(cells: Column) -> set[float]:
    return set(np.unique(cells.as_labels[np.isfinite(cells.as_labels)])[:_FEW_VALUES])


def _has_negatives(cells: Column) -> bool:
    values = np.unique(cells.parsed[np.isfinite(cells.parsed)])
    is_rating = rank_as("rating", cells.name) is not None or cells.name.isdigit()
    return bool(len(values) and values[0] < 0 and not (is_rating and has_code_of_minus_one(values)))


def _sign_in_scores(cells: Column, is_training: bool) -> str | None:
    if _has_negatives(cells):
        return "numbers"
    if (labels := _labels(cells)) not in ({0}, {0, 1}):
        return "likes" if labels == {1} else None
    are_rare = cells.counts[cells.as_labels == 1].sum() < _RARE * len(cells.codes)
    return None if is_training and are_rare and not names_clicks(cells.name) else "numbers"


def _is_signed(cells: Column, table: Table, user: str | None) -> bool:
    """Whether a column with no telling name is 1 and -1, or is a pair's only value and at times negative."""
    if len(table.names) == 3 and simplified(cells.name) in ("value", "weight"):
        return _has_negatives(cells)
    if names_id(cells.name) or set(cells.parsed[np.isfinite(cells.parsed)]) != {-1, 1}:
        return False
    if user is None:
        return True
    users = table[user].codes + 1  # a sign that never changes for a user describes the user
    negatives = np.bincount(users, cells.per_row(cells.parsed < 0, False))
    return bool(negatives.max() < 2 or ((negatives > 0) & (negatives < np.bincount(users))).any())
