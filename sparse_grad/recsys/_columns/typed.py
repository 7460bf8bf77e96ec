"""Columns of text as numbers and dates, where that loses nothing."""

from __future__ import annotations

from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from .._notices import notify
from .cells import Column, matches
from .dates import dates, holds_dates
from .names import names_id
from .table import Table


def with_types(table: Table) -> pd.DataFrame:
    """A frame with integers, floats and timestamps for the columns of text that hold only those."""
    columns = {}
    for name, series in table.frame.items():
        columns[name] = series.array
        if pd.api.types.is_string_dtype(series.dtype):
            cells = table.column_of(series)
            try:
                if (values := _typed(cells)) is not None:
                    rows = pa.array(cells.codes, mask=cells.codes < 0)
                    columns[name] = pd.arrays.ArrowExtensionArray(values.take(rows))  # type: ignore[attr-defined]
            except ValueError as error:
                notify(f"{error}. The column stays text")
    return pd.DataFrame(columns, table.frame.index)


def _typed(cells: Column) -> pa.Array | None:
    """The distinct values, with nulls for the missing ones."""
    missing = cells.is_missing
    text = pc.if_else(missing, None, cells.text)
    present = text.drop_null()
    if not len(present):
        return None
    if matches(present, r"0|-?[1-9]\d*").all():
        for kind in (pa.int64(), pa.uint64()):
            try:
                return text.cast(kind)
            except pa.ArrowInvalid:
                continue
        return None
    if holds_dates(cells):
        return pa.array(dates(cells))
    is_number = np.isfinite(cells.parsed) & ~matches(cells.text, r"[-+]?0\d.*|\D*")
    if names_id(cells.name) or not (is_number | missing).all():  # as ids, 1.1 and 1.10 differ
        return None
    numbers = cells.numbers(allow_missing=True)
    for place in np.flatnonzero(np.asarray(pc.utf8_length(cells.text)) > 15):  # a float holds 15 digits
        digits = "".join(filter(str.isdigit, cells.text[place].as_py().lower().partition("e")[0])).strip("0")
        if (
            digits
            and "".join(map(str, Decimal(f"{numbers[place]:.{len(digits) - 1}e}").as_tuple().digits))
            != digits
        ):
            return None
    return pa.array(numbers, mask=missing)
