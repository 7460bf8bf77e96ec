"""Where the ids are: in a table that describes them, or in whatever holds those of a query or a filter."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import scipy.sparse

from .._notices import listed, shown
from .cells import Column
from .lists import is_list
from .names import names_export_index, rank_as, simplified
from .table import Table, as_table
from .values import as_frame
from .vocabulary import Vocabulary


def with_ids_first(
    table: Table, role: str, name: str, known: Vocabulary, features: Collection[str] = ()
) -> Table:
    """A side table that starts with its ids, less any row numbers. The main table has them in column `name`.

    They are in the first column, unless names or the `known` ids show that it is another, or the index.
    """
    table = _with_index(table, role, name)
    if len(table.names) < 2 or not len(table):
        raise table.error(f"it needs rows with an id and more columns, got shape {table.frame.shape}")
    first, others = table.names[0], [each for each in table.names[1:] if each not in features]
    named = [each for each in (first, *others) if _names_ids(each, role, name)][:1]
    is_exported = names_export_index(first) and len(table.names) > 2 and bool(others)
    if is_exported and not named and _names_an_id(others[0], role):
        named = others[:1]
    if named and (is_exported or features):
        candidates = named  # row numbers may match more of the known ids than the ids themselves do
    elif is_exported and _counts_rows(table[first]):
        candidates = [others[0], first]
    else:
        candidates = [*named, first]
    if not any(_count_known(table, each, known) > 0 for each in candidates):
        candidates += [each for each in others if _names_an_id(each, role)]
    ids = max(candidates, key=lambda each: _count_known(table, each, known))
    kept = [each for each in table.names if each != ids and not (each == first and table[each].never_repeats)]
    return table.with_frame(table.frame[[ids, *kept]])


def _with_index(table: Table, role: str, name: str) -> Table:
    """`table` with its index as the first column, if that is named as the ids are."""
    index = table.frame.index
    label = str(index.name)
    is_id = _names_ids(label, role, name) or (
        _names_an_id(label, role) and not _names_an_id(table.names[0], role)
    )
    if not is_id or label in table.names:
        return table
    return table.with_frame(
        index.to_frame(name=label)
        .rename_axis(None)
        .assign(**{each: table.frame[each].array for each in table.names})
    )


def _names_ids(column: str, role: str, name: str) -> bool:
    """Whether `column` is named as the main table's ids are, or as the role itself."""
    return (not name.isdigit() and simplified(column) == simplified(name)) or rank_as(role, column) in (0, 1)


def _names_an_id(column: str, role: str) -> bool:
    return simplified(column) == "id" or rank_as(role, column) in (0, 1, 2)


def _counts_rows(cells: Column) -> bool:
    """Whether the values may be row numbers, perhaps of rows that were sorted or filtered since."""
    return len(cells.values) == len(cells.codes) and bool((cells.parsed % 1 == 0).all())


def _count_known(table: Table, name: str, known: Vocabulary) -> int:
    with suppress(ValueError):  # lists or records
        return int(np.sum(np.unique(known.rows(table[name].categories())) < len(known)))
    return -1


def ids_in(holder: Any, argument: str, role: str, name: str, known: Vocabulary) -> pd.Series:
    """The ids that `argument` holds: one, or any collection or array of them, or a table's column."""
    if is_table(holder):
        table = _with_index(as_table(holder, argument), role, name)
        found = (
            table.names
            if len(table.names) == 1
            else [each for each in table.names if _names_ids(each, role, name)]
        )
        if len(found) != 1:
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
        cells = pd.Series(np.asarray(holder).ravel())
    else:
        cells = pd.Series(list(holder) if pd.api.types.is_list_like(holder) else [holder], dtype=object)
    if len(cells) and pd.api.types.infer_dtype(cells) == "boolean":
        raise ValueError(f"{argument} must hold ids, not a mask such as {shown(cells.iloc[0])}")
    if cells.dtype == object and (odd := [each for each in cells if _is_no_id(each, known)]):
        raise ValueError(f"{argument} must be one id or a list of them, but holds {shown(odd[0])}")
    return cells.rename(argument)


def _is_no_id(cell: object, known: Vocabulary) -> bool:
    if isinstance(cell, tuple):  # a database's row of one field, or an id of several parts as in training
        return len(cell) != 1 and not known.all().text[0].as_py().startswith("(")
    return is_list(cell) or callable(cell) or isinstance(cell, slice | Mapping)


def is_table(holder: Any) -> bool:
    """Whether `holder` has named columns."""
    if isinstance(holder, Mapping):  # otherwise its keys are the ids
        return bool(holder) and all(map(is_list, holder.values()))
    return isinstance(holder, Table | pd.DataFrame) or hasattr(holder, "columns")
