"""The data frames that requests get back."""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

try:
    from pandas.api.internals import create_dataframe_from_blocks  # type: ignore[import-not-found]
except ImportError:  # before pandas 3
    create_dataframe_from_blocks = None


def frame_of(columns: dict[str, Any]) -> pd.DataFrame:
    """A frame that takes over columns of one length: numbers from NumPy, text from Arrow, or pandas's arrays.

    The usual constructor takes longer than ranking some thousand items does.
    """
    arrays = columns.values()
    if create_dataframe_from_blocks is None or not all(isinstance(a, (np.ndarray, pa.Array)) for a in arrays):
        held = {name: np.array(a) if isinstance(a, pa.Array) else a for name, a in columns.items()}
        return pd.DataFrame(held, copy=False)
    names, places, text = _layout(tuple(columns))
    blocks = [
        (a[None] if isinstance(a, np.ndarray) else pd.arrays.ArrowStringArray(a, dtype=text), place)  # type: ignore[call-arg]
        for a, place in zip(arrays, places, strict=True)
    ]
    rows = pd.RangeIndex.from_range(range(len(next(iter(arrays)))))
    return create_dataframe_from_blocks(blocks, rows, names.view())


@cache
def _layout(names: tuple[str, ...]) -> tuple[pd.Index, list[np.ndarray], Any]:
    places = [np.array([place]) for place in range(len(names))]
    return pd.Index(names), places, pd.StringDtype("pyarrow", np.nan)  # type: ignore[call-arg]
