"""Which column is the user, the item, the rating or the label."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping
from contextlib import suppress

import numpy as np
import pandas as pd

from .._notices import listed, notify, option, shown
from .cells import DISLIKES, Column, matches
from .names import names_likes, names_row_number, rank_as, simplified
from .times import DATE, is_time

ColumnName = str | int
"""A column's name in any letter case, or its position counted from 1."""

_SAMPLE_ROWS = 5000
_ENOUGH_ROWS = 20  # below this, values that are all distinct say nothing about a column


def names_of(frame: pd.DataFrame) -> list[str]:
    """The column names as strings."""
    return [str(label) for label in frame.columns]


def column(frame: pd.DataFrame, name: str) -> Column:
    """The column with exactly this name, in a frame whose names are strings."""
    return Column(frame[name])


def sample_of(frame: pd.DataFrame) -> pd.DataFrame:
    """Enough rows, from all over the table, to show what its columns hold."""
    if (step := len(frame) // _SAMPLE_ROWS) < 2:
        return frame
    wanted = np.zeros(len(frame), bool)
    wanted[::step] = True  # for a slice, Arrow would first copy each column into one piece
    sample = pd.DataFrame({name: cells.array[wanted] for name, cells in frame.items()}, frame.index[::step])
    sample.attrs = frame.attrs
    return sample


def is_unnamed(names: list[str]) -> bool:
    """Whether the columns have only numbers for names, as when a file has no header."""
    return all(name.isdigit() for name in names)


def complain(frame: pd.DataFrame, problem: str) -> ValueError:
    """An error about the whole table, naming its file if it has one."""
    source = frame.attrs.get("source")
    return ValueError(f"{source}: {problem}" if source else problem)


def named(frame: pd.DataFrame, name: ColumnName, *, by_position: bool = True) -> str | None:
    """The exact name of the column that a user means by `name`."""
    found = all_named(frame, [name := str(name)])[name]
    if found is None and by_position and name.isdecimal() and 1 <= int(name) <= frame.shape[1]:
        return frame.columns[int(name) - 1]
    return found


def all_named(frame: pd.DataFrame, names: Collection[str]) -> dict[str, str | None]:
    """For each of `names` the column of that name, perhaps in another letter case or punctuation."""
    found: dict[str, str | None] = {name: name if name in frame.columns else None for name in names}
    if not (others := [name for name in names if found[name] is None]):
        return found
    spellings = defaultdict(list)
    for name in names_of(frame):
        spellings[simplified(name)].append(name)
    for name in others:
        if len(alike := spellings[simplified(name)]) > 1:
            raise complain(frame, f"{shown(name)} could be any of the columns {listed(alike)}; rename one")
        found[name] = alike[0] if alike else None
    return found


def required(frame: pd.DataFrame, name: ColumnName, setting: str) -> str:
    """As `named`, for a column that the option `setting` names."""
    if (found := named(frame, name)) is None:
        raise complain(
            frame, f"no column {shown(name)} for {option(setting)}; there are {listed(names_of(frame))}"
        )
    return found


def usual(frame: pd.DataFrame, role: str, taken: tuple[str, ...] = ()) -> list[str]:
    """The columns whose names most surely mean `role`."""
    ranks = {name: rank_as(role, name) for name in names_of(frame) if name not in taken}
    best = min((rank for rank in ranks.values() if rank is not None), default=-1)
    return [name for name, rank in ranks.items() if rank == best]


def find_roles(frame: pd.DataFrame, wanted: Mapping[str, ColumnName | None]) -> dict[str, str]:
    """A column for each role: the one given, else one with a usual name, else one in the usual place."""
    found = {role: required(frame, name, role) for role, name in wanted.items() if name is not None}
    if len(set(found.values())) < len(found):
        raise complain(frame, f"one column is given for two of {', '.join(found)}")
    missing = [role for role in wanted if role not in found]
    if missing and is_unnamed(names_of(frame)):
        guessed = guess_roles(frame, "label" in wanted)
        agrees = {guessed.get(role) for role in found} == set(found.values())
        if not agrees or any(role not in guessed for role in missing):
            flags = " and ".join(option(role) for role in missing)
            raise complain(
                frame,
                f"the columns have no names, and their values don't show the {' or the '.join(missing)}; "
                f"give {flags}, each as one of {listed(names_of(frame))}",
            )
        found.update({role: guessed[role] for role in missing})
        return {role: found[role] for role in wanted}

    for role in missing:
        candidates = usual(frame, role, tuple(found.values()))
        if len(candidates) > 1:
            raise complain(
                frame, f"any of {listed(candidates)} could be the {role}; choose with {option(role)}"
            )
        if not candidates:
            columns = listed(names_of(frame))
            raise complain(
                frame, f"none of the columns {columns} is named like the {role}; give {option(role)}"
            )
        found[role] = candidates[0]
    return {role: found[role] for role in wanted}


def guess_roles(frame: pd.DataFrame, for_clicks: bool) -> dict[str, str]:
    """Roles in a table without names, or none if it isn't laid out as usual.

    Usual is an optional row number and then: the label; or the user, the item, and an optional rating and
    timestamp. A label may also be anywhere if it is the only column of zeros and ones.
    """
    sample = sample_of(frame)
    columns = [Column(sample.iloc[:, position]) for position in range(frame.shape[1])]
    if len(columns) > 2 and _never_repeats(columns[0]):
        del columns[0]
    if for_clicks:
        binary = [each for each in columns if each.is_binary]
        binary = [each for each in binary if not (each.parsed == -1).any()] or binary  # 0 and 1 are surer
        return {"label": binary[0].name} if len(binary) == 1 or columns[0] in binary else {}

    rest = [each for each in columns[2:] if not is_time(each)]
    if len(columns) < 2 or len(rest) > 1 or not all(_could_be_ids(each, rest) for each in columns[:2]):
        return {}
    roles = {"user": columns[0].name, "item": columns[1].name}
    if (
        rest
        and not _never_repeats(rest[0])
        and 2 * rest[0].counts[np.isfinite(rest[0].parsed)].sum() > len(sample)
    ):
        roles["rating"] = rest[0].name
    return roles


def dislike_columns(frame: pd.DataFrame, taken: Collection[str] = ()) -> list[str]:
    """The columns which show that some rows are dislikes: by a word, by 1 and -1, or by name and 0."""
    found, sample = [], sample_of(frame)
    for name in (name for name in names_of(frame) if name not in taken):
        with suppress(ValueError):  # lists or records
            if len((cells := column(sample, name)).values) <= 20 and (
                matches(cells.text, f"(?i){'|'.join(DISLIKES)}").any()
                or (cells.is_binary and (names_likes(name) or (cells.parsed == -1).any()))
            ):
                found.append(name)
    return found


def _could_be_ids(candidate: Column, others: list[Column]) -> bool:
    numbers = candidate.parsed
    if matches(candidate.text, DATE).any() or (np.isfinite(numbers).all() and (numbers % 1).any()):
        return False
    # A column of a few small numbers is more likely the rating than a later one that is no better at it.
    if len(candidate.codes) < _ENOUGH_ROWS or not (len(numbers) <= 11 and (np.abs(numbers) <= 10).all()):
        return True
    return bool(others) and len(others[0].values) <= 11 and bool((np.abs(others[0].parsed) <= 10).all())


def _never_repeats(candidate: Column) -> bool:
    """Whether a column holds a different whole number in each of enough rows."""
    is_distinct = len(candidate.values) == len(candidate.codes) >= _ENOUGH_ROWS
    return is_distinct and bool(np.isfinite(candidate.parsed).all()) and not (candidate.parsed % 1).any()


def is_row_number(candidate: Column) -> bool:
    """Whether a column never repeats, and is named like a row number, rises, or fills most of its range."""
    if len(candidate.values) < len(candidate.codes):
        return False
    if names_row_number(candidate.name):
        return True
    if not _never_repeats(candidate):
        return False
    numbers = candidate.parsed
    return bool((np.diff(numbers) > 0).all() or np.ptp(numbers) < 10 * len(numbers))


def in_order_of(trained_on: list[str], names: list[str]) -> list[str]:
    """Numbered columns go by their position, unless they are those of training, rearranged."""
    return trained_on if set(names) == set(trained_on) else names


def roles_again(
    frame: pd.DataFrame,
    wanted: Mapping[str, ColumnName | None],
    trained: Mapping[str, str],
    trained_on: list[str],
) -> dict[str, str]:
    """As `find_roles`, but preferring the columns that had the roles among those `trained_on`.

    Columns without names are taken to be in the order of training, perhaps less a target that isn't wanted.
    """
    names, known, order = names_of(frame), dict(wanted), trained_on
    if len(names) < len(order):
        order = [name for name in order if name not in (trained[role] for role in trained.keys() - wanted)]
    for role in wanted.keys() & trained.keys():
        if known[role] is None and not is_unnamed(names):
            known[role] = named(frame, trained[role], by_position=False)
        elif known[role] is None and len(names) == len(order):
            known[role] = in_order_of(order, names)[order.index(trained[role])]
    found = find_roles(frame, known)
    if not is_unnamed(trained_on) or len(names) != len(order):
        notify_of_positions(frame, found, wanted)
    return found


def notify_of_positions(frame: pd.DataFrame, found: Mapping[str, str], given: Mapping[str, object]) -> None:
    """Say which columns were chosen by their place alone."""
    guessed = [f"{name} as the {role}" for role, name in found.items() if given[role] is None]
    if guessed and is_unnamed(names_of(frame)):
        notify(f"the columns have no names; taking column {', '.join(guessed)}")
