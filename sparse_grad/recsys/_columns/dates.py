"""Dates in text. pandas parses them; we respell what it would misread, or refuse it."""

from __future__ import annotations

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from .cells import Column, matches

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

DAY_OR_MONTH = r"(0?[1-9]|[12]\d|3[01])(0[1-9]|[12]\d|3[01])"
COMPACT_CLOCK = r"(?:([01]\d|2[0-3])([0-5]\d)([0-5]\d)?)?"
COMPACT_YEAR_LAST = rf"{DAY_OR_MONTH}((?:19|20)\d\d){COMPACT_CLOCK}"

# Others, such as CST, IST and BST, mean different zones in different countries.
_ZONES = {"EDT": -4, "EST": -5, "CDT": -5, "MDT": -6, "MST": -7, "PDT": -7, "PST": -8}
_ZONES |= {"CET": 1, "CEST": 2, "EET": 2, "EEST": 3, "MSK": 3, "JST": 9, "KST": 9, "UTC": 0, "GMT": 0}
ISO = "write times as 2021-03-01 or 2021-03-01T10:00+09:00"


def holds_dates(column: Column) -> bool:
    """Whether each value that is not missing is spelled as a date, and not also as a cohort or a version."""
    return column.all_match(DATE) and not column.all_match(_LIKE_A_CATEGORY)


def dates(column: Column) -> pd.DatetimeIndex:
    """The distinct values of a column of dates as text, in UTC if some name a zone, and NaT if missing."""
    text = column.text
    if column.all_match(COMPACT_YEAR_LAST):
        text = pc.replace_substring_regex(text, f"^{COMPACT_YEAR_LAST}$", r"\1/\2/\3 \4:\5:\6")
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
    column.reject(parsed.isna() & ~column.is_missing, f"is not a date; {ISO}")
    return parsed


def _check_short_years(column: Column) -> None:
    """Refuse dates such as 21/11/04, unless the first place has more values than the last, as days do."""
    pattern = rf"(?P<first>\d\d)[-/. ](?:0?\d|1[0-2]|{_MONTH})[-/. ](?P<last>[0-2]\d|3[01]){_CLOCK}"
    if column.all_match(pattern):
        first, last = (
            len(pc.unique(each)) for each in pc.extract_regex(column.text, f"^{pattern}").flatten()
        )
        if first <= last and len(column.values) > 1:
            column.refuse(~column.is_missing, f"may have its year first or last; {ISO}")


def _month_first(column: Column, text: pa.Array) -> pa.Array:
    """The dates that end in their year, in the one order that all of them allow, as pandas reads them."""
    is_year_last = matches(text, f"(?:{_YEAR_LAST}){_CLOCK}")
    found = pc.extract_regex(text.filter(pa.array(is_year_last)), r"^(?P<a>\d+).(?P<b>\d+)")
    first, second = (np.asarray(found.field(name).cast(pa.int64())) for name in "ab")
    day_first = bool((first > 12).any() or (matches(text, r"\d\d?\.\d.*").any() and (second <= 12).all()))
    if (first != second).any() and day_first == (second > 12).any():
        column.refuse(is_year_last, f"may have its day or its month first; {ISO}")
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
    column.refuse(matches(text, r".*:\d\d( ?[AP]M)? [A-Z]{3,5}\b.*"), f"has a zone that is in doubt; {ISO}")
    return text
