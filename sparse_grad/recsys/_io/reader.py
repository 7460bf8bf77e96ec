"""Users' files to data frames."""

from __future__ import annotations

import errno
import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pandas as pd
import pyarrow as pa

from .._columns.cells import as_frame, decimal_mark
from .._columns.table import SkippingFrame, Table
from .._columns.typed import with_types
from .._notices import BadRows, listed, notify, option, shown
from . import libsvm, lists, matrix_market, netflix, parquet, records
from .delimited import read_delimited
from .layout import find_layout
from .rows import Rows, joined
from .source import Source, is_data
from .text import Text

_READERS: dict[str, Callable[[Text], Rows]] = {
    "json": records.read_json,
    "jsonl": records.read_json_lines,
    "dicts": records.read_dicts,
    "mtx": matrix_market.read,
    "libsvm": libsvm.read,
    "libfm": libsvm.read,
    "netflix": netflix.read,
    "lists": lists.read,
}
_FORMATS = ("csv", "unquoted", "parquet", *_READERS)

_Read = tuple[Rows, dict[str, Any]]  # with what the models should know of the file, for `DataFrame.attrs`


def read_table(
    path: str | os.PathLike[str],
    *,
    separator: str | None = None,
    header: bool | None = None,
    encoding: str | None = None,
    decimal: str | None = None,
    format: str | None = None,
    typed: bool = False,
    skip_bad_rows: bool = False,
) -> pd.DataFrame:
    """Read a file of ratings, interactions or clicks, compressed or not, into a data frame for the models.

    `path` may also be a directory of parts, as Spark writes. `format` is "csv" for any delimited text,
    "unquoted" for such text in which quotes are ordinary characters, "parquet", "json", "jsonl", "dicts",
    "mtx", "libsvm", "libfm", "netflix" or "lists". It is found from the file unless given, and so are
    `separator`, `header` (whether there is one), `encoding` and `decimal` ("." or ",").

    The cells of a text file stay text, so ids keep their leading zeros and all their digits; the models
    convert the columns that they use as numbers. With `typed`, a column of numbers or dates is given as such,
    unless that would lose a digit or a leading zero. The index is the line number, by which the models report
    a bad value. Columns with no name are called "1", "2", ... by their position.

    Raises ValueError, naming the line, if the file is malformed or ambiguous. With `skip_bad_rows`, rows that
    can't be read are dropped with a DataWarning, as are those with a bad value in `fit` and `evaluate`.
    """
    if decimal not in (None, ".", ","):
        raise ValueError(f"decimal must be '.' or ',', got {decimal!r}")
    if separator is not None and (not separator or set(separator) & set('"\r\n\0')):
        raise ValueError(f"separator can't be {separator!r}")
    if format not in (None, *_FORMATS):
        raise ValueError(f"format must be one of {listed(_FORMATS)}, got {format!r}")
    name = os.fspath(path)
    read = partial(
        _read_file, format=format, separator=separator, header=header, encoding=encoding, skip=skip_bad_rows
    )
    (table, places), attrs = _read_parts(name, read) if os.path.isdir(name) else read(name)
    if not len(places) or not table.num_columns:
        raise ValueError(f"{name} has no rows")
    for column, count in Counter(table.column_names).items():
        if count > 1:
            raise ValueError(f"{name}: {count} columns are called {shown(column)}; rename all but one")
    frame = as_frame(table)
    frame.index = places
    frame.attrs.update(attrs, source=name, decimal=decimal)
    pa.default_memory_pool().release_unused()
    frame = with_types(frame) if typed else frame
    return SkippingFrame(frame).__finalize__(frame) if skip_bad_rows else frame


class TableReader:
    """A file as a `schema` and batches of rows. The options are those of `read_table`.

    `columns` names the columns that a model was trained on, for the formats whose lines name their features.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        skip_bad_rows: bool = False,
        columns: Sequence[str] | None = None,
        **dialect: Any,
    ) -> None:
        frame = read_table(path, skip_bad_rows=skip_bad_rows, **dialect)
        self.skipped_rows: int = frame.attrs.get("skipped_rows", 0)
        self.schema = pa.Schema.from_pandas(frame[:0], preserve_index=False).remove_metadata()
        self._table = Table(frame, name=os.fspath(path), skip_bad_rows=skip_bad_rows)

    def __iter__(self) -> Iterator[Table]:
        yield self._table

    def read(self) -> Table:
        """All the rows."""
        return self._table


def _read_file(
    name: str,
    format: str | None,
    separator: str | None,
    header: bool | None,
    encoding: str | None,
    skip: bool,
) -> _Read:
    source, bad_rows = Source(name), BadRows(name, skip)
    attrs: dict[str, Any] = {}
    if format == "parquet" or next(source.chunks(len(parquet.MAGIC)), b"") == parquet.MAGIC:
        rows = parquet.read(source)
    else:
        text = Text(source, encoding, bad_rows)
        is_given, format = format is not None, format or _format_of(text, separator)
        if format in _READERS:
            rows, attrs["decimal_seen"] = _READERS[format](text), "."
            if _READERS[format] is libsvm.read:
                attrs["zero_if_absent"] = libsvm.AMOUNT
        else:
            layout = find_layout(text, separator, header, quoted=format == "csv")
            rows = read_delimited(text, layout, quoted=format == "csv", trusts_quotes=is_given)
            head = [chunk for column in rows.table[:1000].columns for chunk in column.chunks]
            attrs.update(
                separator=layout.separator, decimal_seen=decimal_mark(pa.chunked_array(head, pa.string()))
            )
    bad_rows.report()
    return rows, attrs | ({"skipped_rows": bad_rows.count} if skip else {})


def _format_of(text: Text, separator: str | None) -> str:
    # From the start alone, since a JSON document may be one line of any length.
    if kind := records.format_of(next(text.chunks())):
        return kind
    lines = pa.array([line.strip(" ") for line in text.head if line.strip() and not line.startswith("#")])
    if not len(lines) or separator:
        return "csv"
    for kind, fits in (("mtx", matrix_market.fits), ("libsvm", libsvm.fits), ("netflix", netflix.fits)):
        if fits(lines):
            return kind
    if lists.fits(lines):
        notify(f"{text.name}: taking each line as a user and their items; if not, give {option('format')}")
        return "lists"
    return "csv"


def _read_parts(name: str, read: Callable[[str], _Read]) -> _Read:
    """The files of a directory as one table. Folders such as `day=3` add a column."""
    parts: list[Rows] = []
    attrs: dict[str, Any] = {}
    skipped = 0
    for file in _part_files(name):
        (table, _), attrs = read(os.path.join(name, file))
        skipped += attrs.get("skipped_rows", 0)
        for key, is_pair, value in (folder.partition("=") for folder in file.parts[:-1]):
            if is_pair and key not in table.column_names:
                cell = None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value)
                table = table.append_column(key, pa.repeat(pa.scalar(cell, pa.string()), len(table)))
        if parts and len(table) and set(table.column_names) != set(parts[0].table.column_names):
            raise ValueError(f"{name}: {shown(file)} has other columns than the parts before it")
        parts += [Rows.of(table)] if len(table) else []
    try:
        return Rows.of(joined(parts).table), attrs | ({"skipped_rows": skipped} if skipped else {})
    except pa.ArrowException as error:
        raise ValueError(f"{name}: the parts have columns of different types: {shown(error, 200)}") from None


def _part_files(name: str) -> list[Path]:
    files = []
    for folder, below, names in os.walk(name):
        below[:] = filter(is_data, below)
        for file in (
            Path(folder, each) for each in names if is_data(each) and os.path.getsize(Path(folder, each))
        ):
            if not file.name.startswith("part") and not {".parquet", ".pq"} & set(file.suffixes):
                problem = f"Is a directory, and {shown(file.name)} in it is not Parquet or named as a part"
                raise IsADirectoryError(errno.EISDIR, problem, name)
            files.append(file.relative_to(name))
    return sorted(files)
