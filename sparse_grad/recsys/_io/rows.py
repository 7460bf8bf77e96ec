"""What the reader of each format gives."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa


class Rows(NamedTuple):
    """A table, and where in its file each row is: an index called "line", or "row" if it has no lines."""

    table: pa.Table
    places: pd.Index

    @classmethod
    def of(cls, table: pa.Table, lines: np.ndarray | None = None) -> Rows:
        """The rows from `lines`, or without them, rows that are counted from 1."""
        if lines is None:
            return cls(table, pd.RangeIndex(1, len(table) + 1, name="row"))
        if len(lines) and (np.diff(lines) == 1).all():  # a range takes no memory
            return cls(table, pd.RangeIndex(lines[0], lines[-1] + 1, name="line"))
        return cls(table, pd.Index(lines.astype(np.int64), name="line"))


def joined(parts: list[Rows]) -> Rows:
    """The rows of all `parts`. A column that some lack is null there."""
    if not (parts := [part for part in parts if len(part.places)]):
        return Rows.of(pa.table({}))
    table = pa.concat_tables([part.table for part in parts], promote_options="permissive")
    return Rows(table, parts[0].places.append([part.places for part in parts[1:]]))
