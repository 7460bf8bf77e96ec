"""What the columns of a table mean, and reading other tables in that way."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from .._notices import listed, shown
from .cells import Column
from .dataset import Dataset
from .matrices import table_for
from .roles import Wanted
from .table import ColumnName, Table
from .times import moments

_PURPOSES = ("training", "scoring", "predicting")


@dataclass(frozen=True, kw_only=True)
class Schema(ABC):
    """What the columns mean, as training decided it.

    `names` are all of the table's columns. `columns` has the one for each role, and `features` the kind of
    each feature. `target` is the role that the model predicts: "rating", "label", or None if it ranks.
    """

    names: list[str]
    columns: dict[str, str]
    target: str | None
    features: dict[str, str] = field(default_factory=dict)
    settings: dict[str, Any] = field(
        default_factory=dict, repr=False
    )  # those of the model that chose all this
    more_follow: bool = field(default=False, repr=False)  # each table is only a part of a log

    _inputs: ClassVar[tuple[str, ...]]  # the roles that predicting needs

    def read(
        self,
        data: Any,
        y: ArrayLike | None = None,
        *,
        columns: Mapping[str, ColumnName] | None = None,
        purpose: str = "scoring",
    ) -> Dataset:
        """Find the columns in another table, and check every row. `columns` names those that have changed.

        For "predicting", no targets are read and no row is skipped. Weights are read only for "training".
        """
        if purpose not in _PURPOSES:
            raise ValueError(f"purpose must be one of {listed(_PURPOSES)}, got {purpose!r}")
        given = dict(columns or {})
        roles = [*self._inputs, *([self.target] if self.target and purpose != "predicting" else [])]
        if foreign := [role for role in given if role not in (*roles, "weight", "dislikes", "time")]:
            raise ValueError(
                f"{purpose} with this model needs no {foreign[0]!r} column, only {listed(roles)}"
            )
        if y is not None and self.target is None:
            raise ValueError("a ranking model takes every row as a positive, so y must be None")
        table = table_for(self.target, data, y, as_stored=purpose == "predicting")
        wanted = {role: given.get(role) for role in roles if y is None or role != self.target}

        def read(table: Table) -> Dataset:
            rows = self._read(table, y, wanted, given, purpose)
            if purpose == "training" and (name := given.get("weight", self.columns.get("weight"))):
                rows = _with_weights(rows, table, table.require(name, "weight"))
            if "time" in given:
                name = table.require(given["time"], "time")
                rows = replace(rows, columns=rows.columns | {"time": name}, times=moments(table, name))
            return rows

        if purpose == "predicting":
            return read(table)
        if not len(table):
            raise table.error("data has no rows")
        rows, usable = table.read_usable(read)
        return rows if usable is None else rows[usable]

    @abstractmethod
    def _read(
        self, table: Table, y: ArrayLike | None, wanted: Wanted, given: Mapping[str, ColumnName], purpose: str
    ) -> Dataset:
        """The inputs, and the targets if they are `wanted` or in `y`."""


def target_column(table: Table, y: ArrayLike | None, name: str | None) -> Column:
    """The targets: `y` if it is given, else the column `name`."""
    if y is None:
        return table[str(name)]
    if np.shape(y) != (len(table),):
        raise ValueError(f"y must have one value for each of the {len(table)} rows, got shape {np.shape(y)}")
    return table.column_of(pd.Series(np.asarray(y), table.frame.index, name="y"))


def _with_weights(rows: Dataset, table: Table, name: str) -> Dataset:
    cells = table[name]
    numbers = cells.numbers()
    if rows.columns.get("dislikes") == name:
        numbers = np.maximum(numbers, 0)
    cells.reject(is_bad := (numbers < 0) | (numbers > 1e15), "is not a weight from 0 to 1e15")
    weights = np.where(is_bad, 0, numbers).astype(np.float32)
    may_be_zero = rows.schema.more_follow or (rows.disliked is not None and rows.disliked.all())
    if not (weights > 0).any() and not may_be_zero:
        raise table.error(f"no weight in column {shown(name)} is above 0")
    return replace(rows, columns=rows.columns | {"weight": name}, weights=cells.per_row(weights, 0))
