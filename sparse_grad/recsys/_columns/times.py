"""Columns of times: which one it is, and the order of its rows."""

from __future__ import annotations

from contextlib import suppress

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from .._notices import listed
from .cells import Column, matches
from .dates import COMPACT_CLOCK, COMPACT_YEAR_LAST, DAY_OR_MONTH, ISO, dates, holds_dates
from .names import names_id, names_time
from .table import Table

_COMPACT_DATE = r"(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])(([01]\d|2[0-3])([0-5]\d){0,2})?"
_YEAR_DAY_MONTH = r"(19|20)\d\d([0-2]\d|3[01])(0\d|1[0-2])"
_EPOCH_SECONDS = (7.8e8, 2.2e9)  # 1995 to 2039
_UNITS = (1, 1e3, 1e6, 1e9)


def is_time(candidate: Column) -> bool:
    """Whether a column holds dates, 20210301 too, or times since 1970 in any usual unit, or is named so."""
    if names_time(candidate.name) or candidate.values.dtype.kind == "M":
        return True
    if names_id(candidate.name) or candidate.is_missing.all():
        return False
    present = ~candidate.is_missing
    numbers = candidate.parsed[present]
    if np.isnan(numbers).all():
        return holds_dates(candidate)
    if (numbers > 1e6).all() and candidate.all_match(f"{_COMPACT_DATE}|{COMPACT_YEAR_LAST}"):
        return True
    return bool((_epoch_units(numbers) > 0).all())


def time_column(table: Table, taken: list[str]) -> str:
    """The one column of times, among those that are not `taken`."""
    names = [name for name in table.names if name not in taken and _is_time_in(table.sample, name)]
    if len(names) != 1:
        found = (
            f"any of {listed(names)} could be it"
            if names
            else f"none of {listed(table.names)} looks like one"
        )
        raise table.error(f"--split time needs a time column, and {found}; name it with --time")
    return names[0]


def _is_time_in(table: Table, name: str) -> bool:
    with suppress(ValueError):  # lists or records
        return is_time(table[name])
    return False


def moments(table: Table, name: str) -> np.ndarray:
    """For each row a number that rises with its time."""
    sample = table.sample[name]
    is_typed = sample.values.dtype.kind == "M"
    if not is_typed and np.isfinite(sample.parsed).any() and not sample.all_match(COMPACT_YEAR_LAST):
        _check_digits(sample)
        if (numbers := _integers(table.frame[name])) is None:
            numbers = (column := table[name]).per_row(column.numbers(), np.nan)
        _check_unit(table, name, numbers)
        return numbers
    column = table[name]
    column.reject(column.is_missing & (not is_typed), "is not a time", nulls=True)
    return column.per_row(column.values.argsort().argsort() if is_typed else dates(column).asi8, 0)  # type: ignore[attr-defined]


def _check_digits(column: Column) -> None:
    """Refuse numbers such as 310121, which may be dates that don't rise with the time."""
    if column.all_match(_YEAR_DAY_MONTH) and not column.all_match(_COMPACT_DATE):
        column.refuse(~column.is_missing, f"seems to have its day before its month; {ISO}")
    if not column.all_match(rf"{DAY_OR_MONTH}\d\d{COMPACT_CLOCK}"):
        return
    digits = column.text.filter(pa.array(~column.is_missing))
    if (width := pc.max(pc.utf8_length(digits)).as_py()) % 2:  # such as a spreadsheet's days, which have five
        return
    digits = pc.utf8_lpad(digits, width, "0")
    first, second, third = (
        np.unique(pc.utf8_slice_codeunits(digits, at, at + 2).cast(pa.int8())) for at in (0, 2, 4)
    )
    has_year_first = second[-1] <= 12 and third[0] >= 1 and third[-1] <= 31 and len(first) < len(third)
    if len(first) > 1 and min(first[-1], second[-1]) <= 12 and not has_year_first:
        column.refuse(~column.is_missing, f"may have its day, its month or its year first; {ISO}")


def _integers(cells: pd.Series) -> np.ndarray | None:
    """Timestamps seldom repeat, so a Column of them would be large, and floats would lose nanoseconds."""
    if cells.dtype.kind in "Ui" and not cells.hasnans and not isinstance(cells.dtype, pd.SparseDtype):
        with suppress(pa.ArrowInvalid):
            return np.asarray(pa.array(cells.array).cast(pa.int64()))
    return None


def _epoch_units(numbers: np.ndarray) -> np.ndarray:
    """For each number the unit in which it is a recent time since 1970, or 0."""
    low, high = _EPOCH_SECONDS
    return np.select([(numbers > low * unit) & (numbers < high * unit) for unit in _UNITS], _UNITS)


def _check_unit(table: Table, name: str, numbers: np.ndarray) -> None:
    """Refuse seconds among milliseconds, or dates among either: their order is not that of the times."""
    if not (could_be := numbers > 1e7).any():  # a 0 may stand for an unknown time
        return
    least = numbers.min(where=could_be, initial=np.nanmax(numbers))
    rows = np.array([(numbers == least).argmax(), np.nanargmax(numbers)])
    ends = table.column_of(table.frame[name].iloc[rows])
    are_times = (matches(ends.text, _COMPACT_DATE) | (_epoch_units(ends.parsed) > 0)).all()
    if are_times and (is_far := ends.parsed > 50.0 * least).any():
        ends.refuse(is_far, f"has another unit than {ends.text[0]}; give all times in one")
