"""The cells of one column as ids, numbers or labels, with errors that say where a bad one is."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cached_property

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from .._notices import notify, option, shown
from .vocabulary import Ids

MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "none", "<na>", "\\n", "?", "-")
"""What stands in the place of a missing number, in lower case."""

DISLIKES = ("dislike", "disliked", "thumbs down", "thumbs_down", "downvote")
"""Words for a negative, in lower case."""

_LABELS = dict.fromkeys(("true", "yes", "t", "y", "like", "liked", "thumbs up", "thumbs_up", "upvote"), 1)
_LABELS |= dict.fromkeys(("false", "no", "f", "n", *DISLIKES), 0)
_LIKE_THOUSANDS = r"[-+]?[1-9]\d{0,2}%s\d{3}"
_SPACES = " \u00a0\u202f'"


def matches(text: pa.Array, pattern: str) -> np.ndarray:
    """Which strings match `pattern` as a whole."""
    return np.asarray(pc.match_substring_regex(text, f"^(?:{pattern})$"), dtype=bool)


def _number_pattern(mark: str) -> str:
    grouping = ("," if mark == "." else ".") + _SPACES
    return rf"[-+]?((\d+|[1-9]\d{{0,2}}([{grouping}]\d{{3}})+)([{mark}]\d*)?|[{mark}]\d+)([eE][-+]?\d+)?"


def decimal_mark(text: pa.Array) -> str | None:
    """The decimal mark, if some numbers in `text` can be read with one mark only and none with the other."""
    text = text.filter(pa.array(matches(text, r".*[.,].*")))
    point, comma = (matches(text, _number_pattern(mark)) for mark in ".,")
    only_point, only_comma = (point & ~comma).any(), (comma & ~point).any()
    return None if only_point == only_comma else "." if only_point else ","


def as_text(values: pd.Index) -> pa.Array:
    """Distinct values as strings. Whole floats are written as integers."""
    if values.dtype.kind == "f":
        numbers = values.to_numpy(np.float64, na_value=np.nan)
        if (np.abs(numbers) < 2**63).all() and not (numbers % 1).any():
            values = pd.Index(numbers.astype(np.int64))
    if values.dtype.kind in "iu" or values.inferred_type == "string":
        try:
            text = pc.cast(pa.array(values), pa.large_string())
        except UnicodeError:
            raise ValueError("a string holds bytes that are not valid Unicode") from None
        return text.combine_chunks() if isinstance(text, pa.ChunkedArray) else text
    return pa.array([_spelled(value) for value in values], pa.large_string())


def _spelled(value: object) -> str:
    if isinstance(value, bytes):
        with suppress(UnicodeError):
            return value.decode()
    return str(int(value) if isinstance(value, float | np.floating) and value.is_integer() else value)


def _plain(values: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    """`values` in a type that all of Arrow's functions take, not as a dictionary or as views."""
    if pa.types.is_dictionary(values.type):
        chunks = values.chunks if isinstance(values, pa.ChunkedArray) else [values]
        kind = _plain(pa.array([], values.type.value_type)).type
        return pa.chunked_array([each.dictionary.cast(kind).take(each.indices) for each in chunks], kind)
    views = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}
    return values.cast(views[values.type]) if values.type in views else values


def as_frame(table: pa.Table) -> pd.DataFrame:
    """A frame of Arrow's own types, since NumPy's turn 64-bit ids into floats as soon as one is missing."""
    plain = pa.table(
        [_plain(column) for column in table.columns], table.column_names, metadata=table.schema.metadata
    )
    return plain.to_pandas(types_mapper=pd.ArrowDtype)


def _factorized(series: pd.Series) -> tuple[np.ndarray, pd.Index]:
    if not isinstance(series.dtype, pd.ArrowDtype) or series.empty:
        return pd.factorize(series)
    # Without pandas's 64-bit copies of the codes. All chunks end up with one dictionary.
    chunks = pa.chunked_array(_plain(pa.array(series.array))).dictionary_encode().chunks
    codes = np.concatenate([chunk.indices.fill_null(-1) for chunk in chunks])
    values = pd.Index(pd.arrays.ArrowExtensionArray(chunks[-1].dictionary))  # type: ignore[attr-defined]
    del chunks
    pa.default_memory_pool().release_unused()
    return codes, values


_skipped: ContextVar[list[tuple[np.ndarray, str]]] = ContextVar("skipped")


@contextmanager
def skipping_bad_cells() -> Iterator[list[tuple[np.ndarray, str]]]:
    """In this block a bad cell is no error. The list gains the positions of such rows, and the message."""
    token = _skipped.set(skipped := [])  # type: ignore[var-annotated]
    try:
        yield skipped
    finally:
        _skipped.reset(token)


class Column:
    """A column as its distinct `values`, and for each row a code among them, or -1 for a null.

    Everything is parsed and checked once per distinct value, however many rows there are.
    """

    def __init__(
        self,
        series: pd.Series,
        source: str | None = None,
        rejected: list[tuple[np.ndarray, str]] | None = None,
    ) -> None:
        self._source, self._rejected = source, rejected
        self.name, self._index, self._attrs = str(series.name), series.index, series.attrs
        try:
            codes, values = _factorized(series)
        except (TypeError, pa.ArrowException):
            raise ValueError(f"column {shown(self.name)} holds lists or records, not single values") from None
        self.codes: np.ndarray = codes.astype(np.int32 if len(values) < 2**31 else np.int64, copy=False)
        if isinstance(values.dtype, pd.CategoricalDtype):
            values = values.astype(values.dtype.categories.dtype)
        if values.dtype.kind == "m":
            values = pd.TimedeltaIndex(values).total_seconds()
        self.values: pd.Index = values.infer_objects() if values.inferred_type == "integer" else values

    @cached_property
    def text(self) -> pa.Array:
        """The distinct values as strings."""
        return as_text(self.values)

    @cached_property
    def counts(self) -> np.ndarray:
        """How many rows hold each distinct value."""
        return np.bincount(self.codes + 1, minlength=len(self.values) + 1)[1:]

    @cached_property
    def is_missing(self) -> np.ndarray:
        """Which distinct values stand for a missing number."""
        if self._is_numeric:
            return np.isnan(self.parsed)
        return np.asarray(
            pc.is_in(pc.utf8_lower(self.text), pa.array(MISSING, pa.large_string())), dtype=bool
        )

    @cached_property
    def parsed(self) -> np.ndarray:
        """The distinct values as numbers, NaN for those that are none."""
        if self._is_numeric:
            return self.values.to_numpy(np.float64, na_value=np.nan)
        text = pc.replace_substring(pc.utf8_trim_whitespace(self.text), "\u2212", "-")
        if len(text) < 20 and (matches(text, "(?i)true|false") | self.is_missing).all():
            return np.where(self.is_missing, np.nan, matches(text, "(?i)true"))
        mark = self._decimal or "."
        valid = matches(text, _number_pattern(mark))
        digits = pc.replace_substring_regex(text.filter(pa.array(valid)), f"[^-+0-9eE{mark}]|^\\+", "")
        numbers = np.full(len(text), np.nan)
        numbers[valid] = pc.cast(pc.replace_substring(digits, mark, "."), pa.float64())
        return numbers

    @property
    def looks_numeric(self) -> np.ndarray:
        """Which distinct values are numbers to a person, such as "$3", "(1)" or "12 kg", parsed or not."""
        if self._is_numeric:
            return ~self.is_missing
        unit = "| [a-zA-Z]+" if len(self.values) > 20 else ""  # a few, like "36 months", work as categories
        number = f"({_number_pattern('.')}|{_number_pattern(',')})"
        return ~np.isnan(self.parsed) | matches(
            self.text, rf"[-(]?(\p{{Sc}} ?)?{number}( ?[%\p{{Sc}}]|[-)]{unit})?"
        )

    @property
    def _is_numeric(self) -> bool:
        return self.values.dtype.kind in "biuf"

    @cached_property
    def _decimal(self) -> str | None:
        return self._attrs.get("decimal") or decimal_mark(self.text) or self._attrs.get("decimal_seen")

    def per_row(self, per_value: np.ndarray, null: float) -> np.ndarray:
        """Spread one result per distinct value over the rows."""
        return np.append(per_value, np.array(null, per_value.dtype))[self.codes]

    def refuse(self, bad: np.ndarray, problem: str, *, nulls: bool = False) -> None:
        """Raise ValueError for the first row with a `bad` value, or with a null if `nulls` are bad too."""
        if bad.any() or (nulls and self.codes.min(initial=0) < 0):
            raise ValueError(self._about(bad, problem, nulls))

    def reject(self, bad: np.ndarray, problem: str, *, nulls: bool = False) -> None:
        """As `refuse`, for a fault of single rows, which `skipping_bad_cells` can pass over."""
        try:
            self.refuse(bad, problem, nulls=nulls)
        except ValueError as error:
            if (skipped := _skipped.get(None)) is None:
                raise
            skipped.append((np.flatnonzero(self.per_row(bad, nulls)), str(error)))

    def _about(self, bad: np.ndarray, problem: str, nulls: bool = False) -> str:
        rows = np.flatnonzero(self.per_row(bad, nulls))
        code, label = self.codes[rows[0]], self._index[rows[0]]
        value = self.text[code].as_py() if code >= 0 else ""
        place = f"{'line' if self._index.name == 'line' else 'row'} {label}"
        if source := self._attrs.get("source"):
            place = f"{source}, {place}"
        others = f" ({len(rows):,} rows are like this)" if len(rows) > 1 else ""
        cell = shown(value) if value else "an empty cell"
        return f"{place}: {cell} in column {shown(self.name)} {problem}{others}"

    def categories(self) -> Ids:
        """Each row's value as an id, with -1 as the code of a missing one."""
        codes = np.where(self.is_missing, -1, np.arange(len(self.values))).astype(self.codes.dtype)
        return Ids(self.per_row(codes, -1), self.text, False)

    def ids(self) -> Ids:
        """Each row's id. Raises unless all have one that has kept its digits."""
        are_numbers = matches(self.text, r"-?\d+([.,]0+)?")
        # Among names, "NA" or "None" may be one too.
        among_numbers = are_numbers.any() and (are_numbers | self.is_missing).all()
        blank = matches(self.text, r"\s*|#(N/A|DIV/0!|REF!|VALUE!|NUM!|NAME\?)")
        self.reject(bad := blank | (self.is_missing & among_numbers), "is not an id", nulls=True)
        stands_out = ~are_numbers if are_numbers.sum() >= 0.95 * len(are_numbers) else self.is_missing
        if (stands_out := stands_out & ~bad).any():
            notify(self._about(stands_out, "is unlike the other ids, but is taken as one"))
        if not are_numbers.all() and (twins := self._twins_but_for_spaces()).any():
            notify(self._about(twins, "differs from another id only in its spaces, but is taken as its own"))
        if self.values.dtype.kind == "f":
            exact = 2.0 ** (np.finfo(self.values.to_numpy().dtype).nmant + 1)
            self.refuse(
                np.abs(self.parsed) >= exact, "is too large for a float; give ids as integers or text"
            )
        rounded = matches(self.text, r"\d([.,]\d+)?[eE]\+(1[1-9]|[2-9]\d)")  # spreadsheets, from 12 digits
        self.refuse(rounded, "is an id that was rounded as a number; export the column as text")
        return Ids(self.codes, self.text, self.values.dtype.kind in "iu")

    def _twins_but_for_spaces(self) -> np.ndarray:
        """Which distinct values become another one when their spaces are made plain and single."""
        plain = pc.utf8_trim(pc.replace_substring_regex(self.text, r"[\s\p{Z}\x{200b}\x{feff}]+", " "), " ")
        return np.asarray(pc.and_(pc.not_equal(plain, self.text), pc.is_in(plain, self.text)))

    def numbers(self, *, allow_missing: bool = False, advice: str = "") -> np.ndarray:
        """The distinct values as finite numbers, and NaN for missing ones if they are allowed."""
        if not self._is_numeric and self._decimal is None:
            # Semicolons are what spreadsheets write where the point groups thousands.
            marks = "[.,]" if self._attrs.get("separator") == ";" else ","
            advice_on_mark = f"may have a decimal mark or a thousands mark; give {option('decimal')}"
            self.refuse(matches(self.text, _LIKE_THOUSANDS % marks), advice_on_mark)
        bad = ~np.isfinite(self.parsed)
        if allow_missing:
            bad &= ~self.is_missing
        if bad.any():
            other_mark = matches(self.text, _number_pattern("." if self._decimal == "," else ","))
            self.refuse(
                bad & other_mark & np.isnan(self.parsed),
                f"has another decimal mark than other numbers; mend it or give {option('decimal')}",
            )
        self.reject(bad, "is not a finite number" + advice, nulls=not allow_missing)
        return self.parsed

    @cached_property
    def as_labels(self) -> np.ndarray:
        """The distinct values as numbers, with 1 and 0 for words such as "yes" and "no", and for 1 and -1."""
        numbers = self.parsed
        if not self._is_numeric and len(self.values) <= 100:
            words = np.array([_LABELS.get(word.strip().lower(), np.nan) for word in self.text.to_pylist()])
            numbers = np.where(np.isnan(words), numbers, words)
        return numbers if (numbers == 0).any() else np.where(numbers == -1, 0, numbers)

    @property
    def is_binary(self) -> bool:
        """Whether the column holds both labels, and nothing else."""
        return len(self.values) <= 100 and set(self.as_labels) == {0, 1}

    def labels(self) -> np.ndarray:
        """Each row's label, 0 or 1; true and false, yes and no, or 1 and -1 are understood."""
        is_label = np.isin(self.as_labels, (0, 1))
        self.reject(~is_label, "is not a label of 0 or 1", nulls=True)
        return self.per_row((self.as_labels == 1).astype(np.float32), 0)
