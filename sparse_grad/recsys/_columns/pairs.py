"""Tables in which a row is a user and an item, perhaps with a rating."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .._notices import notify, shown
from .dataset import Dataset
from .dislikes import are_dislikes, dislike_column, disliked_rows
from .id_lists import is_table
from .matrices import MATRIX
from .plain_ids import plain_columns, plain_ids
from .ratings import notify_of_odd_ratings
from .roles import Wanted, find_roles, notify_of_positions, roles_again
from .schema import Schema, target_column
from .table import ColumnName, Table, are_unnamed, as_table
from .vocabulary import Ids

_REQUEST_ROWS = 1000  # in more, it pays to read each distinct id once


@dataclass(frozen=True, kw_only=True)
class PairSchema(Schema):
    """With `finds_dislikes`, a table that lacks training's column of dislikes is searched for one."""

    finds_dislikes: bool = False

    _inputs = ("user", "item")

    @classmethod
    def of(
        cls,
        table: Table,
        target: str | None,
        wanted: Wanted,
        weight: ColumnName | None,
        dislikes: ColumnName | bool,
    ) -> PairSchema:
        """Choose the columns. `dislikes` names that column, or says whether to look for one."""
        columns = find_roles(table, wanted)
        notify_of_positions(table, columns, wanted)
        if weight is not None:
            columns["weight"] = table.require(weight, "weight")
        if not isinstance(dislikes, bool | None):
            columns["dislikes"] = _announced(table, table.require(dislikes, "dislikes"))
        elif dislikes and (found := dislike_column(table, columns, None)):
            columns["dislikes"] = _announced(table, found)
        return cls(names=table.names, columns=columns, target=target, finds_dislikes=dislikes is True)

    def requested(self, data: Any) -> tuple[Ids, Ids] | None:
        """The users and items that `read` finds for predicting, if `data` is small and plain."""
        names, cells = plain_columns(data, _REQUEST_ROWS) or ([], {})
        if set(map(type, names)) != {str} or len(set(names)) < len(names) or are_unnamed(names):
            return None
        user, item = _named_ids(tuple(names), self.columns["user"], self.columns["item"])
        users, items = plain_ids(cells[user]), plain_ids(cells[item])
        return (users, items) if users and items else None

    def _read(
        self, table: Table, y: ArrayLike | None, wanted: Wanted, given: Mapping[str, ColumnName], purpose: str
    ) -> Dataset:
        columns = roles_again(table, wanted, self.columns, self.names)
        is_request = purpose == "predicting" and len(table) <= _REQUEST_ROWS
        users, items = (
            (is_request and plain_ids(table.frame[columns[role]])) or table[columns[role]].ids()
            for role in self._inputs
        )
        rows = Dataset(self, columns, users=users, items=items)
        if purpose == "predicting":
            return rows
        if self.target:
            ratings = target_column(table, y, columns.get("rating"))
            ratings.reject(np.abs(ratings.numbers()) > 1e30, "is too large for a rating")
            notify_of_odd_ratings(ratings, training=purpose == "training")
            return replace(rows, targets=ratings.per_row(ratings.parsed, np.nan))
        if name := self._dislikes_in(table, columns, given.get("dislikes")):
            return replace(rows, columns=columns | {"dislikes": name}, disliked=disliked_rows(table[name]))
        return rows

    def disliked_in(self, history: Any) -> np.ndarray | None:
        """For each row of a visitor's table of items, whether it is a dislike. None if no column says."""
        if not is_table(history):
            return None
        name = self._dislikes_in(table := as_table(history), {"item": self.columns["item"]})
        return disliked_rows(table[name]) if name and len(table.names) > 1 else None

    def _dislikes_in(
        self, table: Table, ids: Mapping[str, str], given: ColumnName | None = None
    ) -> str | None:
        """The column of dislikes in another table, whose columns of `ids` are known."""
        if given is not None:
            return table.require(given, "dislikes")
        if trained := self.columns.get("dislikes"):
            if table.is_unnamed and len(table.names) == len(self.names):
                return table.names[self.names.index(trained)]
            if found := table.find(trained, by_position=False):
                return found
        if not self.finds_dislikes or table.names is self.names:  # training's own table has been searched
            return None
        weight = table.find(self.columns["weight"]) if "weight" in self.columns else None
        found = dislike_column(table, {**ids, **({"weight": weight} if weight else {})}, self.names)
        return found and _announced(table, found)


@lru_cache(64)
def _named_ids(names: tuple[str, ...], user: str, item: str) -> tuple[str, str]:
    """Which of these columns are training's `user` and `item`. Where there are names, cells don't matter."""
    trained = {"user": user, "item": item}
    columns = roles_again(Table({name: [] for name in names}), dict.fromkeys(trained), trained, [])
    return columns["user"], columns["item"]


def _announced(table: Table, name: str) -> str:
    """`name`, after a notice of the dislikes in that column."""
    if (values := are_dislikes(cells := table[name])).any():
        example = f"{shown(cells.text[values.argmax()])} in column {shown(name)}"
        notify(
            f"{cells.counts[values].sum():,} of {len(table):,} rows are dislikes, such as "
            f"{'a negative entry' if table.name == MATRIX else example}; they are not learned as likes, and "
            "stay out of the lists. If every row is a like, give --no-dislikes (dislikes=False in Python)"
        )
    return name
