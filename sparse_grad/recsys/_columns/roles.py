"""Which column is the user, the item, the rating or the label."""

from __future__ import annotations

from collections.abc import Collection, Mapping

import numpy as np

from .._notices import listed, notify, option
from .cells import ENOUGH_ROWS, Column, matches
from .dates import DATE
from .names import names_row_number, rank_as
from .table import ColumnName, Table, are_unnamed
from .times import is_time

Wanted = Mapping[str, ColumnName | None]
"""Roles, each with the column that the user gave for it, or None."""


def usual(table: Table, role: str, taken: Collection[str] = ()) -> list[str]:
    """The columns whose names most surely mean `role`."""
    ranks = {name: rank_as(role, name) for name in table.names if name not in taken}
    best = min((rank for rank in ranks.values() if rank is not None), default=-1)
    return [name for name, rank in ranks.items() if rank == best]


def find_roles(table: Table, wanted: Wanted) -> dict[str, str]:
    """A column for each role: the one given, else one with a usual name, else one in the usual place."""
    found = {role: table.require(name, role) for role, name in wanted.items() if name is not None}
    if len(set(found.values())) < len(found):
        raise table.error(f"one column is given for two of {', '.join(found)}")
    missing = [role for role in wanted if role not in found]
    if missing and table.is_unnamed:
        found = guess_label(table) if "label" in wanted else guess_roles(table, found)
        if any(role not in found for role in missing):
            flags = " and ".join(option(role) for role in missing)
            raise table.error(
                f"the columns have no names, and their values don't show the {' or the '.join(missing)}; "
                f"give {flags}, each as one of {listed(table.names)}"
            )
        return {role: found[role] for role in wanted}

    for role in missing:
        candidates = usual(table, role, found.values())
        if len(candidates) > 1:
            raise table.error(f"any of {listed(candidates)} could be the {role}; choose with {option(role)}")
        if not candidates:
            columns = listed(table.names)
            raise table.error(f"none of the columns {columns} is named like the {role}; give {option(role)}")
        found[role] = candidates[0]
    return {role: found[role] for role in wanted}


def _after_row_numbers(table: Table) -> list[Column]:
    columns = [table.sample[name] for name in table.names]
    return columns[1:] if len(columns) > 2 and columns[0].never_repeats else columns


def guess_label(table: Table) -> dict[str, str]:
    """In a table without names, the column of zeros and ones that comes first or is the only one."""
    columns = _after_row_numbers(table)
    binary = [each for each in columns if each.is_binary]
    binary = [each for each in binary if not (each.parsed == -1).any()] or binary  # 0 and 1 are surer
    return {"label": binary[0].name} if len(binary) == 1 or columns[0] in binary else {}


def guess_roles(table: Table, given: Mapping[str, str]) -> dict[str, str]:
    """The `given` roles in a table without names, and the others if it is laid out as usual.

    Usual is an optional row number, the user, the item, and an optional rating and timestamp.
    """
    columns, roles = _after_row_numbers(table), dict(given)
    has_ids = given.keys() >= {"user", "item"}
    others = [each for each in columns if each.name not in given.values()] if has_ids else columns[2:]
    if len(rest := [each for each in others if not is_time(each)]) > 1:
        return roles
    if not has_ids and (len(columns) < 2 or not all(_could_be_ids(each, rest) for each in columns[:2])):
        return roles
    guessed = {} if has_ids else {"user": columns[0].name, "item": columns[1].name}
    if (
        rest
        and not rest[0].never_repeats
        and 2 * rest[0].counts[np.isfinite(rest[0].parsed)].sum() > len(rest[0].codes)
    ):
        guessed["rating"] = rest[0].name
    agrees = has_ids or all(guessed.get(role) == name for role, name in given.items())
    return guessed | roles if agrees else roles


def _could_be_ids(candidate: Column, others: list[Column]) -> bool:
    numbers = candidate.parsed
    if matches(candidate.text, DATE).mean() > 0.5 or (np.isfinite(numbers).all() and (numbers % 1).any()):
        return False
    # A column of a few small numbers is more likely the rating than a later one that is no better at it.
    if len(candidate.codes) < ENOUGH_ROWS or not (len(numbers) <= 11 and (np.abs(numbers) <= 10).all()):
        return True
    return bool(others) and len(others[0].values) <= 11 and bool((np.abs(others[0].parsed) <= 10).all())


def is_row_number(candidate: Column) -> bool:
    """Whether a column never repeats, and is named like a row number, rises, or fills most of its range."""
    if len(candidate.values) < len(candidate.codes):
        return False
    if names_row_number(candidate.name):
        return True
    if not candidate.never_repeats:
        return False
    numbers = candidate.parsed
    return bool((np.diff(numbers) > 0).all() or np.ptp(numbers) < 10 * len(numbers))


def in_order_of(trained_on: list[str], names: list[str]) -> list[str]:
    """Numbered columns go by their position, unless they are those of training, rearranged."""
    return trained_on if set(names) == set(trained_on) else names


def roles_again(
    table: Table, wanted: Wanted, trained: Mapping[str, str], trained_on: list[str]
) -> dict[str, str]:
    """As `find_roles`, but preferring the columns that had the roles among those `trained_on`.

    Columns without names are taken to be in the order of training, perhaps less a target that isn't wanted.
    """
    names, known, order = table.names, dict(wanted), trained_on
    if len(names) < len(order):
        order = [name for name in order if name not in (trained[role] for role in trained.keys() - wanted)]
    for role in wanted.keys() & trained.keys():
        if known[role] is None and not table.is_unnamed:
            known[role] = table.find(trained[role], by_position=False)
        elif known[role] is None and len(names) == len(order):
            known[role] = in_order_of(order, names)[order.index(trained[role])]
    found = find_roles(table, known)
    if not are_unnamed(trained_on) or len(names) != len(order):
        notify_of_positions(table, found, wanted)
    return found


def notify_of_positions(table: Table, found: Mapping[str, str], given: Wanted) -> None:
    """Say which columns were chosen by their place alone."""
    guessed = [f"{name} as the {role}" for role, name in found.items() if given[role] is None]
    if guessed and table.is_unnamed:
        notify(f"the columns have no names; taking column {', '.join(guessed)}")
