"""The ids of a query or a filter, in whatever holds them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import scipy.sparse

from .._notices import listed, shown
from .cells import Column
from .lists import is_list
from .plain_ids import is_sequence, plain_ids
from .side_ids import names_the_ids, with_index
from .table import Table, as_table
from .values import as_frame
from .vocabulary import Ids, Vocabulary


def checked_ids(holder: Any, argument: str, role: str, name: str, known: Vocabulary) -> tuple[Any, Ids]:
    """Those of `ids_in` as they were given, in a column for `frame_of`, and as `Ids`."""
    listing: Any = [holder] if type(holder) in (int, str) else list(holder) if type(holder) is set else holder
    if is_sequence(listing) and (ids := plain_ids(listing)):
        first = listing[0]
        return np.array(listing, object if isinstance(first, str) else type(first)), ids
    cells = ids_in(holder, argument, role, name, known)
    ids = plain_ids(cells) or Column(cells).ids()
    return cells.infer_objects().array, ids


def ids_in(holder: Any, argument: str, role: str, name: str, known: Vocabulary) -> pd.Series:
    """The ids that `argument` holds: one, or any collection or array of them, or a table's column."""
    if isinstance(holder, pd.Series) and any(
        names_the_ids(str(each), role, name) for each in holder.index.names
    ):
        holder = holder.to_frame(str(holder.name))  # such as counts by item
    if is_table(holder):
        table = with_index(as_table(holder, argument), role, name)
        named = [each for each in table.names if names_the_ids(each, role, name) or each == "similar"]
        if len(found := table.names if len(table.names) == 1 else named) != 1:
            raise ValueError(
                f"{argument} has the columns {listed(table.names)}; give only that of the {role}s"
            )
        cells = table.frame[found[0]]
    elif isinstance(holder, pd.Series | pd.Index) and not isinstance(holder, pd.MultiIndex):
        cells = pd.Series(holder.array)
    elif hasattr(holder, "__arrow_c_array__") or hasattr(holder, "__arrow_c_stream__"):
        cells = as_frame(pa.table({role: pa.chunked_array(holder)}))[role]
    elif scipy.sparse.issparse(holder) or sum(size > 1 for size in getattr(holder, "shape", ())) > 1:
        raise ValueError(
            f"{argument} must be one id or a list of them, got an array of shape {tuple(holder.shape)}"
        )
    elif hasattr(holder, "__array__") and not np.isscalar(holder):
        cells = pd.Series(values.tolist() if (values := np.asarray(holder).ravel()).dtype.names else values)
    else:
        cells = pd.Series(list(holder) if pd.api.types.is_list_like(holder) else [holder], dtype=object)
    if len(cells) and pd.api.types.infer_dtype(cells) == "boolean":
        raise ValueError(f"{argument} must hold ids, not a mask such as {shown(cells.iloc[0])}")
    if cells.dtype == object and (odd := [each for each in cells if _is_no_id(each, known)]):
        raise ValueError(f"{argument} must be one id or a list of them, but holds {shown(odd[0])}")
    return cells.rename(argument)


def _is_no_id(cell: object, known: Vocabulary) -> bool:
    if isinstance(cell, tuple):  # a database's row of one field, or an id of several parts as in training
        return len(cell) != 1 and not str(known.ids(np.zeros(1, int))[0]).startswith("(")
    return is_list(cell) or callable(cell) or isinstance(cell, slice | Mapping)


def is_table(holder: Any) -> bool:
    """Whether `holder` has named columns."""
    if isinstance(holder, Mapping):  # otherwise its keys are the ids
        return bool(holder) and all(map(is_list, holder.values()))
    return isinstance(holder, Table | pd.DataFrame) or hasattr(holder, "columns")
