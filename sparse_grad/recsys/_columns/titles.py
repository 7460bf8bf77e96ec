"""Names for items."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from .._notices import shown
from .cells import Column
from .id_lists import ids_in
from .names import names_title
from .side_ids import with_ids_first
from .table import as_table
from .vocabulary import Ids, Vocabulary


class Titles:
    """The names of a model's items, from a table of their ids and a column called title or name.

    The ids are found as in a table of features. Without such a column, the names are in the next one.
    """

    def __init__(self, data: Any, model: Any) -> None:
        if not hasattr(model, "items_"):
            raise ValueError(f"model must be a trained model of users and items, got {shown(model, 30)}")
        self._column = model.columns_["item"]
        known = Vocabulary.of(Column(pd.Series(model.items_)).categories())
        table = with_ids_first(as_table(data, "titles"), "item", self._column, known)
        found = [*table.find_all(("title", "name")).values(), *filter(names_title, table.names)]
        named = [name for name in found if name and name != table.names[0]]
        ids, usable = table.read_usable(lambda table: table[table.names[0]].ids())
        names = table[named[0] if named else table.names[1]]
        codes = names.codes
        if usable is not None:
            ids, codes = ids[usable], codes[usable]
        self._ids = Vocabulary.of(ids)
        if (self._ids.rows(known.all()) == len(self._ids)).all():
            raise table.error(f"none of the model's items is in column {table.names[0]!r}")
        codes = np.append(
            codes[np.unique(self._ids.rows(ids), return_index=True)[1]], [-1, -1]
        )  # for unknown ids
        self._names = names.text.take(pa.array(codes, mask=codes < 0))

    def of(self, items: Any) -> np.ndarray:
        """The title of each item, or None."""
        cells = Column(ids_in(items, "items", "item", self._column, self._ids))
        rows = self._ids.rows(Ids(cells.codes, cells.text, False))
        return self._names.take(rows).to_numpy(zero_copy_only=False)
