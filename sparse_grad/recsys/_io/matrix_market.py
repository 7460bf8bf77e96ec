"""Matrix Market files, of users by items."""

from __future__ import annotations

import inspect
import io

import numpy as np
import pyarrow as pa
import scipy.io
import scipy.sparse

from .._notices import shown
from .limits import check_expansion
from .rows import Rows
from .text import Text

# SciPy 1.13 lacks this keyword, and 1.18 warns without it.
_AS_ARRAY = {"spmatrix": False} if "spmatrix" in inspect.signature(scipy.io.mmread).parameters else {}


def fits(lines: pa.Array) -> bool:
    """Whether the file starts with the format's banner."""
    return lines[0].as_py().lower().startswith("%%matrixmarket")


def read(text: Text) -> Rows:
    """Rows of `user` and `item`, counted from 1 as in the file, and of `rating` unless it is a pattern."""
    data = b"".join(block.data for block in text.blocks())
    try:
        _, _, entries, _, kind, _ = scipy.io.mminfo(io.BytesIO(data))
        check_expansion(len(data), 16 * entries, "it")
        if kind == "complex":
            raise ValueError("complex numbers are no ratings")
        # As real numbers, since SciPy would cut 4.5 to 4 if the banner says "integer".
        banner, _, body = data.partition(b"\n")
        matrix = scipy.io.mmread(io.BytesIO(banner.replace(b"integer", b"real") + b"\n" + body), **_AS_ARRAY)
    except (ValueError, OverflowError) as error:
        raise ValueError(f"{text.name} can't be read as Matrix Market: {shown(error, 200)}") from None
    matrix = scipy.sparse.coo_array(matrix)
    columns = {"user": matrix.row.astype(np.int64) + 1, "item": matrix.col.astype(np.int64) + 1}
    return Rows.of(pa.table(columns if kind == "pattern" else columns | {"rating": matrix.data}))
