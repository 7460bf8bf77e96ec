"""Users' files to data frames."""

from __future__ import annotations

import os
from collections import Counter
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from ._cells import decimal_mark
from ._decoding import as_utf8, decompressed
from ._delimited import parse_rows, without_heading
from ._layout import find_layout
from ._notices import shown


def read_table(
    path: str | os.PathLike[str],
    *,
    separator: str | None = None,
    header: bool | None = None,
    encoding: str | None = None,
    decimal: str | None = None,
) -> pd.DataFrame:
    """Read delimited text or Parquet, gzipped or not, into a data frame for the models.

    The cells of a text file stay text, so ids keep their leading zeros and all their digits; the models
    convert the columns that they use as numbers. The index is the line number, by which they report a
    bad value. Columns with no name are called "1", "2", ... by their position.

    `separator`, `header` (whether there is one), `encoding` and `decimal` ("." or ",") are found from the
    file unless given. Raises ValueError, naming the line, if the file is malformed or ambiguous.
    """
    if decimal not in (None, ".", ","):
        raise ValueError(f"decimal must be '.' or ',', got {decimal!r}")
    if separator is not None and (not separator or set(separator) & set('"\r\n\0')):
        raise ValueError(f"separator can't be {separator!r}")
    source = os.fspath(path)
    data = decompressed(Path(source).read_bytes(), source)
    if data.startswith(b"PAR1"):
        frame = _read_parquet(data, source)
        frame.attrs.update(source=source, decimal=decimal)
        return frame

    data = as_utf8(data, source, encoding)
    layout = find_layout(data, source, separator, header)
    data = without_heading(data, layout)
    columns, lines = parse_rows(data, layout, source)
    del data
    names = [name or str(position) for position, name in enumerate(layout.names, 1)]
    if not layout.names[-1] and not pc.max(pc.binary_length(columns[-1])).as_py():
        del columns[-1], names[-1]  # every line ends in a separator
    frame = _as_frame(pa.table(columns, names), pd.Index(lines, name="line"), source)
    head = pa.chunked_array([chunk for column in columns for chunk in column[:1000].chunks], pa.string())
    frame.attrs.update(
        source=source, separator=layout.separator, decimal=decimal, decimal_seen=decimal_mark(head)
    )
    pa.default_memory_pool().release_unused()
    return frame


def _read_parquet(data: bytes, source: str) -> pd.DataFrame:
    try:
        table = pyarrow.parquet.ParquetFile(pa.BufferReader(data)).read(use_threads=False)
        table.validate(full=True)
        columns = [
            column.cast(column.type.value_type) if pa.types.is_dictionary(column.type) else column
            for column in table.columns
        ]
        table = pa.table(columns, table.column_names)
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise ValueError(f"{source}: the Parquet data is damaged or cut short ({error})") from None
    if not len(table):
        raise ValueError(f"{source} has no rows")
    return _as_frame(table, pd.RangeIndex(1, len(table) + 1, name="row"), source)


def _as_frame(table: pa.Table, index: pd.Index, source: str) -> pd.DataFrame:
    for name, count in Counter(table.column_names).items():
        if count > 1:
            raise ValueError(f"{source}: {count} columns are called {shown(name)}; rename all but one")
    # Arrow's own types, since NumPy's turn 64-bit ids into floats as soon as one is missing.
    return table.to_pandas(types_mapper=pd.ArrowDtype).set_axis(index)
