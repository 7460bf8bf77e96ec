"""Columns of dates and timestamps."""

from __future__ import annotations

import warnings
from contextlib import suppress

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from .cells import Column, matches
from .names import names_id, names_time

_MONTH = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-zA-Z]*\.?"
_YEAR_LAST = r"\d\d?[-/.]\d\d?[-/.]\d{4}|\d\d?/\d\d?/\d\d"
_IN_WORDS = rf"\d\d?[- ]{_MONTH}[- ]\d\d(\d\d)?|{_MONTH} \d\d?,? \d{{4}}"
DATE = rf"(\d{{4}}[-/.]\d\d?[-/.]\d\d?|{_YEAR_LAST}|{_IN_WORDS})(,?[ T].*)?"
_COMPACT_DATE = r"(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])(([01]\d|2[0-3])([0-5]\d){0,2})?"
_EPOCH_SECONDS = (7.8e8, 2.2e9)  # 1995 to 2039


def is_time(candidate: Column) -> bool:
    """Whether a column holds dates, 20210301 too, or times since 1970 in any usual unit, or is named so."""
    if names_time(candidate.name) or candidate.values.dtype.kind == "M":
        return True
    if names_id(candidate.name) or candidate.is_missing.all():
        return False
    present, (low, high) = ~candidate.is_missing, _EPOCH_SECONDS
    numbers = candidate.parsed[present]
    if any(((numbers > low * unit) & (numbers < high * unit)).all() for unit in (1, 1e3, 1e6, 1e9)):
        return True
    if np.isnan(numbers).all():
        return holds_dates(candidate)
    return bool((numbers > 1e7).all() and matches(candidate.text, _COMPACT_DATE)[present].all())


def holds_dates(column: Column) -> bool:
    """Whether each value that is not missing is spelled as a date."""
    return bool((matches(column.text, DATE) | column.is_missing).all() and not column.is_missing.all())


def dates(column: Column) -> pd.DatetimeIndex:
    """The distinct values of a column of dates as text, in UTC if some name a zone, and NaT if missing."""
    is_year_last = matches(column.text, f"({_YEAR_LAST})(,?[ T].*)?")
    found = pc.extract_regex(column.text.filter(pa.array(is_year_last)), r"^(?P<a>\d+).(?P<b>\d+)")
    first, second = (np.asarray(found.field(name).cast(pa.int64())) for name in "ab")
    day_first = bool((first > 12).any() or matches(column.text, r"\d\d?\..*").any())
    if (first != second).any() and day_first == (second > 12).any():
        column.refuse(is_year_last, "may have its day or its month first; write dates as 2021-03-01")
    text = column.text
    if day_first:  # pandas's own `dayfirst` would also turn around the dates that start with their year
        text = pc.replace_substring_regex(text, r"^(\d\d?)[-/.](\d\d?)[-/.]", r"\2/\1/")
    has_zones = matches(text, r".*:.*(Z|UTC|GMT|[-+]\d\d(:?\d\d)?)").any()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # on unknown zones, in pandas 2
        parsed = pd.to_datetime(text.to_pylist(), format="mixed", errors="coerce", utc=bool(has_zones))
    column.refuse(parsed.isna() & ~column.is_missing, "is not a date")
    return parsed


def moments(series: pd.Series) -> np.ndarray:
    """For each row a number that rises with its time. Raises if one has none."""
    if series.dtype.kind == "U" and not series.hasnans:
        with suppress(pa.ArrowInvalid):  # timestamps seldom repeat, so a Column of them would be large
            return np.asarray(pa.array(series.array).cast(pa.int64()))
    column = Column(series)
    column.refuse(column.is_missing & (column.values.dtype.kind != "M"), "is not a time", nulls=True)
    if column.values.dtype.kind == "M":
        order = column.values.argsort().argsort()
    elif column.values.dtype.kind not in "biuf" and matches(column.text, DATE).any():
        order = dates(column).asi8  # type: ignore[attr-defined]
    else:
        order = column.numbers()
    return order[column.codes]
