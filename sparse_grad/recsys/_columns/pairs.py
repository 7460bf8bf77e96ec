"""Tables in which a row is a user and an item, perhaps with a rating."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .._notices import notify, shown
from .dataset import Dataset
from .dislikes import are_dislikes, dislike_column
from .id_columns import is_table
from .matrices import MATRIX
from .ratings import notify_of_odd_ratings
from .roles import Wanted, find_roles, notify_of_positions, roles_again
from .schema import Schema, target_column
from .table import ColumnName, Table, as_table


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
        if not isinstance(dislikes, bool):
            columns["dislikes"] = table.require(dislikes, "dislikes")
        elif dislikes and (
            found := _found_dislikes(table, [columns["user"], columns["item"]], columns.get("weight"))
        ):
            columns["dislikes"] = found
        return cls(names=table.names, columns=columns, target=target, finds_dislikes=dislikes is True)

    def _read(
        self, table: Table, y: ArrayLike | None, wanted: Wanted, given: Mapping[str, ColumnName], purpose: str
    ) -> Dataset:
        columns = roles_again(table, wanted, self.columns, self.names)
        rows = Dataset(self, columns, users=table[columns["user"]].ids(), items=table[columns["item"]].ids())
        if purpose == "predicting":
            return rows
        if self.target:
            ratings = target_column(table, y, columns.get("rating"))
            ratings.reject(np.abs(ratings.numbers()) > 1e30, "is too large for a rating")
            notify_of_odd_ratings(ratings, training=purpose == "training")
            return replace(rows, targets=ratings.per_row(ratings.parsed, np.nan))
        if name := self._dislikes_in(table, columns.values(), given.get("dislikes")):
            return replace(rows, columns=columns | {"dislikes": name}, disliked=are_dislikes(table[name]))
        return rows

    def disliked_in(self, history: Any) -> np.ndarray | None:
        """For each row of a visitor's table of items, whether it is a dislike. None if no column says."""
        if not is_table(history):
            return None
        name = self._dislikes_in(table := as_table(history), [self.columns["item"]])
        return are_dislikes(table[name]) if name and len(table.names) > 1 else None

    def _dislikes_in(self, table: Table, ids: Collection[str], given: ColumnName | None = None) -> str | None:
        """The column of dislikes in another table, whose columns of `ids` are known."""
        if given is not None:
            return table.require(given, "dislikes")
        if trained := self.columns.get("dislikes"):
            if table.is_unnamed and len(table.names) == len(self.names):
                return table.names[self.names.index(trained)]
            if found := table.find(trained, by_position=False):
                return found
        is_new = table.names is not self.names  # training's own table has been searched
        weight = table.find(self.columns["weight"]) if "weight" in self.columns else None
        return _found_dislikes(table, ids, weight) if self.finds_dislikes and is_new else None


def _found_dislikes(table: Table, ids: Collection[str], weight: str | None) -> str | None:
    if name := dislike_column(table, ids, weight):
        where = "the matrix has" if table.name == MATRIX else f"column {shown(name)} shows"
        notify(
            f"{where} {are_dislikes(table[name]).sum():,} dislike(s), which are not learned as likes and "
            "stay out of the lists; if every row is a like, give --no-dislikes (dislikes=False in Python)"
        )
    return name
