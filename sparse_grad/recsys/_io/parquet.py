"""Parquet files."""

from __future__ import annotations

import pyarrow as pa
import pyarrow.parquet

from .._notices import shown
from .limits import check_columns, check_expansion
from .rows import Rows
from .source import Source

MAGIC = b"PAR1"


def read(source: Source) -> Rows:
    """The columns with their own types."""
    data = b"".join(source.chunks())
    try:
        file = pyarrow.parquet.ParquetFile(pa.BufferReader(data))
        about = file.metadata
        check_columns(about.num_columns, source.name)
        unpacked = sum(about.row_group(k).total_byte_size for k in range(about.num_row_groups))
        check_expansion(len(data), max(unpacked, about.num_rows * about.num_columns), source.name)
        table = file.read(use_threads=False)
        table.validate(full=True)
        return Rows.of(pa.table(table.columns, table.column_names))  # without pandas's notes on its index
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise ValueError(
            f"{source.name}: the Parquet data is damaged or cut short ({shown(error, 200)})"
        ) from None
