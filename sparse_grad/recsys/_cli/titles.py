"""Names for items, from `--titles`."""

from __future__ import annotations

import numpy as np
import pandas as pd
import pyarrow as pa

from .._columns.cells import Column
from .._columns.roles import all_named, complain
from .._columns.vocabulary import Ids, Vocabulary
from .._io.reader import read_table


class Titles:
    """A file with ids in its first column, and their names in one called title or name, else the second."""

    def __init__(self, path: str) -> None:
        table = read_table(path)
        if table.shape[1] < 2:
            raise complain(table, "--titles needs a column of ids and one of titles")
        named = [name for name in all_named(table.iloc[:, 1:], ("title", "name")).values() if name]
        ids, names = Column(table.iloc[:, 0]).ids(), Column(table[named[0] if named else table.columns[1]])
        self._ids = Vocabulary.of(ids)
        codes = names.codes[np.unique(self._ids.rows(ids), return_index=True)[1]]
        codes = np.append(codes, [-1])  # for unknown ids
        self._names = names.text.take(pa.array(codes, mask=codes < 0))

    def of(self, items: pd.Series) -> pa.Array:
        """The title of each item, or null."""
        cells = Column(items)
        return self._names.take(self._ids.rows(Ids(cells.codes, cells.text, False)))
