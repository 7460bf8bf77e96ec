"""Columns whose cells hold several categories: lists, or text such as "Drama|War"."""

from __future__ import annotations

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from .cells import Column, matches
from .vocabulary import Ids

_SEPARATOR = "|"
_BRACKETED = r"(?s)\[.*\]"  # as pandas writes a list to CSV
_LEAST_SHARE = 0.05  # of rows with a separator; in fewer it is more likely a part of some names


def has_list_cells(cells: pd.Series) -> bool:
    """Whether the cells are lists themselves, as they can be in a data frame, in Parquet and in JSON."""
    if isinstance(cells.dtype, pd.ArrowDtype):
        return hasattr(cells.dtype.pyarrow_dtype, "value_field")
    if cells.dtype != object or pd.api.types.infer_dtype(cells) == "string":
        return False
    return any(isinstance(cell, list | tuple | set | np.ndarray) for cell in cells)


def has_list_text(cells: Column) -> bool:
    """Whether the cells are text that lists several values."""
    if cells.values.dtype.kind in "biufmM":
        return False
    if cells.name.endswith(":token_seq"):  # RecBole's, with spaces between them
        return True
    is_list = matches(cells.text, rf"(?s).*\|.*|{_BRACKETED}")
    return bool(cells.counts[is_list].sum() >= max(_LEAST_SHARE * cells.counts[~cells.is_missing].sum(), 1))


def lists_as_text(cells: pd.Series) -> Ids:
    """Each row's list as one text, which `split_lists` takes apart."""
    if has_list_cells(cells):
        cells = pd.Series([_joined(cell) for cell in cells.tolist()], name=cells.name, dtype=object)
    lists = Column(cells).categories()
    between = pc.replace_substring_regex(lists.text, r"""^\[\s*['"]?|['"]?\s*\]$""", "")
    between = pc.replace_substring_regex(between, r"""['"]?,\s*['"]?|['"]\s+['"]""", _SEPARATOR)
    text = pc.if_else(pa.array(matches(lists.text, _BRACKETED)), between, lists.text)
    if str(cells.name).endswith(":token_seq"):
        text = pc.replace_substring(text, " ", _SEPARATOR)
    return Ids(lists.codes, text, False)


def _joined(cell: object) -> object:
    if not isinstance(cell, list | tuple | set | np.ndarray):
        return cell
    return _SEPARATOR.join(sorted(str(each) for each in cell if each is not None))


def split_lists(lists: Ids) -> tuple[Ids, np.ndarray]:
    """The values in the distinct lists, and for each value the code of its list."""
    parts = pc.split_pattern(lists.text, _SEPARATOR)
    values, owners = (
        pc.utf8_trim_whitespace(pc.list_flatten(parts)),
        np.asarray(pc.list_parent_indices(parts)),
    )
    present = np.asarray(pc.binary_length(values)) > 0
    encoded = values.filter(pa.array(present)).dictionary_encode()
    return Ids(np.asarray(encoded.indices), encoded.dictionary, False), owners[present]
