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

_TEXT = pa.large_string()


def frame_of(columns: dict[str, Any]) -> pd.DataFrame:
    """A frame that takes over these columns of one length. NumPy's objects and Arrow's arrays must be text.

    The usual constructor takes longer than ranking some thousand items does.
    """
    if create_dataframe_from_blocks is None:
        return _constructed(columns)
    names, places, text = _layout(*columns)
    blocks: list[Any] = []
    for cells in columns.values():
        if type(cells) is np.ndarray and not cells.dtype.hasobject:
            blocks.append(cells[None])
        elif type(cells) is np.ndarray or isinstance(cells, pa.Array):
            strings = pa.array(cells, _TEXT) if type(cells) is np.ndarray else cells
            blocks.append(pd.arrays.ArrowStringArray(strings, dtype=text))  # type: ignore[call-arg]
        else:
            return _constructed(columns)
    rows = pd.RangeIndex.from_range(range(len(cells)))
    return create_dataframe_from_blocks(list(zip(blocks, places, strict=True)), rows, names.view())


def _constructed(columns: dict[str, Any]) -> pd.DataFrame:
    held = {
        name: np.array(cells) if isinstance(cells, pa.Array) else cells for name, cells in columns.items()
    }
    return pd.DataFrame(held, copy=False)


@cache
def _layout(*names: str) -> tuple[pd.Index, list[np.ndarray], Any]:
    places = [np.array([place]) for place in range(len(names))]
    return pd.Index(names), places, pd.StringDtype("pyarrow", np.nan)  # type: ignore[call-arg]
