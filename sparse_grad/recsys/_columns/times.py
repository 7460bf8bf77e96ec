"""Columns of dates and timestamps. pandas parses them; we respell what it would misread, or refuse it."""

from __future__ import annotations

from contextlib import suppress

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from .._notices import listed
from .cells import Column, matches
from .lists import has_list_cells
from .names import names_id, names_time
from .table import Table

_MONTH = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-zA-Z]*\.?"
_WEEKDAY = r"(?i:mon|tue|wed|thu|fri|sat|sun)[a-zA-Z]*\.?,? "
_DAY = r"\d\d?(?:st|nd|rd|th|\.)?"
_YEAR_FIRST = rf"\d{{4}}[-/. ](?:\d\d?|{_MONTH})[-/. ]\d\d?|\d{{8}}(?:T\d+(?:Z|[-+]\d+)?| \d\d:[\d:]+)"
_YEAR_LAST = r"\d\d?[-/.]\d\d?[-/.](?:\d\d)?\d\d|\d\d? \d\d?, \d{4}"
_IN_WORDS = (
    rf"{_DAY}[-/ ]?{_MONTH},?[-/ ]?(?:\d\d)?\d\d|{_MONTH}[- ]+{_DAY}(?:[,-]? ?\d{{4}}| [\d:]+ .*\d{{4}})"
)
_WHOLE_MONTH = rf"(?:19|20)\d\d-(?:0\d|1[0-2])|{_MONTH},? \d{{4}}"
_CLOCK = r"(?:[,:]?[ T].*|:\d\d:.*)?"
DATE = rf"(?:{_WEEKDAY})?(?:{_YEAR_FIRST}|{_YEAR_LAST}|{_IN_WORDS}){_CLOCK}|{_WHOLE_MONTH}"
_LIKE_A_CATEGORY = rf"{_WHOLE_MONTH}|\d\d?\.\d\d?\.\d\d"

_COMPACT_DATE = r"(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])(([01]\d|2[0-3])([0-5]\d){0,2})?"
_DAY_OR_MONTH = r"(0?[1-9]|[12]\d|3[01])(0[1-9]|[12]\d|3[01])"
_COMPACT_CLOCK = r"(?:([01]\d|2[0-3])([0-5]\d)([0-5]\d)?)?"
_COMPACT_YEAR_LAST = rf"{_DAY_OR_MONTH}((?:19|20)\d\d){_COMPACT_CLOCK}"
_EPOCH_SECONDS = (7.8e8, 2.2e9)  # 1995 to 2039
_UNITS = (1, 1e3, 1e6, 1e9)

# Others, such as CST, IST and BST, mean different zones in different countries.
_ZONES = {"EDT": -4, "EST": -5, "CDT": -5, "MDT": -6, "MST": -7, "PDT": -7, "PST": -8}
_ZONES |= {"CET": 1, "CEST": 2, "EET": 2, "EEST": 3, "MSK": 3, "JST": 9, "KST": 9, "UTC": 0, "GMT": 0}
_ISO = "write times as 2021-03-01 or 2021-03-01T10:00+09:00"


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
    if (numbers > 1e6).all() and _all_match(candidate, f"{_COMPACT_DATE}|{_COMPACT_YEAR_LAST}"):
        return True
    return bool((_epoch_units(numbers) > 0).all())


def time_column(table: Table, taken: list[str]) -> str:
    """The one column of times, among those that are not `taken`."""
    others = (
        name for name in table.names if name not in taken and not has_list_cells(table.sample.frame[name])
    )
    if len(names := [name for name in others if _is_time_in(table.sample, name)]) != 1:
        found = (
            f"any of {listed(names)} could be it"
            if names
            else f"none of {listed(table.names)} looks like one"
        )
        raise table.error(f"--split time needs a time column, and {found}; name it with --time")
    return names[0]


def _is_time_in(table: Table, name: str) -> bool:
    with suppress(ValueError):  # records
        return is_time(table[name])
    return False


def holds_dates(column: Column) -> bool:
    """Whether each value that is not missing is spelled as a date, and not also as a cohort or a version."""
    return _all_match(column, DATE) and not _all_match(column, _LIKE_A_CATEGORY)


def _all_match(column: Column, pattern: str) -> bool:
    return bool((matches(column.text, pattern) | column.is_missing).all() and not column.is_missing.all())


def dates(column: Column) -> pd.DatetimeIndex:
    """The distinct values of a column of dates as text, in UTC if some name a zone, and NaT if missing."""
    text = column.text
    if _all_match(column, _COMPACT_YEAR_LAST):
        text = pc.replace_substring_regex(text, f"^{_COMPACT_YEAR_LAST}$", r"\1/\2/\3 \4:\5:\6")
        text = pc.utf8_rtrim(text, " :")
    _check_short_years(column)
    is_date = matches(text, DATE)
    text = _with_offsets(column, _month_first(column, pc.replace_substring_regex(text, f"^{_WEEKDAY}", "")))
    text = pc.replace_substring_regex(text, r"(/\d{4}):", r"\1 ")  # as in a web server's log
    # pandas is ten times as quick at ISO's order, in which it would take a month above 12 for the day.
    text = pc.replace_substring_regex(text, r"^(\d\d?/\d\d?)/(\d{4})", r"\2/\1")
    is_date = is_date & ~matches(text, r"\d{4}[-/. ](1[3-9]|[2-9]\d)\D.*")
    has_zones = bool(matches(text, r".*(:\d\d.*[-+]\d\d?(:?\d\d)?( \d{4})?|\d ?Z)").any())
    cells = pc.if_else(pa.array(is_date), text, None).to_pylist()
    parsed = pd.to_datetime(cells, format="mixed", errors="coerce", utc=has_zones)
    column.reject(parsed.isna() & ~column.is_missing, f"is not a date; {_ISO}")
    return parsed


def _check_short_years(column: Column) -> None:
    """Refuse dates such as 21/11/04, unless the first place has more values than the last, as days do."""
    pattern = rf"(?P<first>\d\d)[-/. ](?:0?\d|1[0-2]|{_MONTH})[-/. ](?P<last>[0-2]\d|3[01]){_CLOCK}"
    if _all_match(column, pattern):
        first, last = (
            len(pc.unique(each)) for each in pc.extract_regex(column.text, f"^{pattern}").flatten()
        )
        if first <= last and len(column.values) > 1:
            column.refuse(~column.is_missing, f"may have its year first or last; {_ISO}")


def _month_first(column: Column, text: pa.Array) -> pa.Array:
    """The dates that end in their year, in the one order that all of them allow, as pandas reads them."""
    is_year_last = matches(text, f"(?:{_YEAR_LAST}){_CLOCK}")
    found = pc.extract_regex(text.filter(pa.array(is_year_last)), r"^(?P<a>\d+).(?P<b>\d+)")
    first, second = (np.asarray(found.field(name).cast(pa.int64())) for name in "ab")
    day_first = bool((first > 12).any() or (matches(text, r"\d\d?\.\d.*").any() and (second <= 12).all()))
    if (first != second).any() and day_first == (second > 12).any():
        column.refuse(is_year_last, f"may have its day or its month first; {_ISO}")
    return pc.replace_substring_regex(
        text, r"^(\d\d?)[-/. ](\d\d?)(?:[-/.]|, )", r"\2/\1/" if day_first else r"\1/\2/"
    )


def _with_offsets(column: Column, text: pa.Array) -> pa.Array:
    """Zones as bare offsets. In "UTC+09:00" pandas would turn the sign around, as POSIX does."""
    if not matches(text, r".*:\d\d.*[A-Za-z]{3}.*").any():
        return text
    text = pc.replace_substring_regex(text, r"(?i) ?(?:UTC|GMT) ?([-+]\d)", r" \1")
    text = pc.replace_substring_regex(
        text, r"(:\d\d.*(?:[-+]\d\d?(?::?\d\d)?|Z))(?: ?[(\[].*| [A-Z]+)$", r"\1"
    )
    for zone, hours in _ZONES.items():
        text = pc.replace_substring_regex(text, rf"([\dM]) ?{zone}\b", rf"\1 {hours:+03}00")
    column.refuse(matches(text, r".*:\d\d( ?[AP]M)? [A-Z]{3,5}\b.*"), f"has a zone that is in doubt; {_ISO}")
    return text


def moments(table: Table, name: str) -> np.ndarray:
    """For each row a number that rises with its time."""
    cells, sample = table.frame[name], table.sample[name]
    is_typed = sample.values.dtype.kind == "M"
    if (
        not is_typed
        and _all_match(sample, r"(19|20)\d\d([0-2]\d|3[01])(0\d|1[0-2])")
        and not _all_match(sample, f"{_COMPACT_DATE}|{_COMPACT_YEAR_LAST}")
    ):
        sample.refuse(~sample.is_missing, f"seems to have its day before its month; {_ISO}")
    if not is_typed and _may_end_in_a_short_year(sample):
        sample.refuse(~sample.is_missing, f"may have its day, its month or its year first; {_ISO}")
    if not is_typed and np.isfinite(sample.parsed).any() and not _all_match(sample, _COMPACT_YEAR_LAST):
        numbers = _integers(cells)
        if numbers is None:
            column = table[name]
            numbers = column.per_row(column.numbers(), np.nan)
        _check_unit(table, name, numbers)
        return numbers
    column = table[name]
    column.reject(column.is_missing & (not is_typed), "is not a time", nulls=True)
    return column.per_row(column.values.argsort().argsort() if is_typed else dates(column).asi8, 0)  # type: ignore[attr-defined]


def _may_end_in_a_short_year(column: Column) -> bool:
    """Whether digits such as 310121 may be a day, a month and a year, and so not rise with the time."""
    if not _all_match(column, rf"{_DAY_OR_MONTH}\d\d{_COMPACT_CLOCK}") or _all_match(
        column, _COMPACT_YEAR_LAST
    ):
        return False
    digits = column.text.filter(pa.array(~column.is_missing))
    if (width := pc.max(pc.utf8_length(digits)).as_py()) % 2:  # such as a spreadsheet's days, which have five
        return False
    digits = pc.utf8_lpad(digits, width, "0")
    first, second, third = (
        np.unique(pc.utf8_slice_codeunits(digits, at, at + 2).cast(pa.int8())) for at in (0, 2, 4)
    )
    has_year_first = second[-1] <= 12 and third[0] >= 1 and third[-1] <= 31 and len(first) < len(third)
    return bool(len(first) > 1 and min(first[-1], second[-1]) <= 12 and not has_year_first)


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
    ends = table.column_of(
        table.frame[name].iloc[np.array([(numbers == least).argmax(), np.nanargmax(numbers)])]
    )
    if (matches(ends.text, _COMPACT_DATE) | (_epoch_units(ends.parsed) > 0)).all() and ends.parsed[
        -1
    ] > 50 * ends.parsed[0]:
        ends.refuse(
            ends.parsed > ends.parsed[0], f"has another unit than {ends.text[0]}; give all times in one"
        )
