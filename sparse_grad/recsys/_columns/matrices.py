"""Sparse matrices of users by items, whose ids are the row and column numbers."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse
from numpy.typing import ArrayLike

from .._notices import notify
from .table import Table, as_table

MATRIX = "the sparse matrix"


def table_for(target: str | None, data: Any, y: ArrayLike | None, *, as_stored: bool = False) -> Table:
    """`data` as a table for a model with that `target`. `as_stored` keeps each entry of a matrix as a row."""
    if target == "label" or not scipy.sparse.issparse(data):
        return as_table(data)
    if data.ndim != 2:
        raise ValueError(f"a sparse matrix must be users by items, got shape {data.shape}")
    if y is not None:
        raise ValueError("y must be None with a sparse matrix, whose entries are the targets")
    if as_stored:
        return Table(_entries(data), name=MATRIX)
    return Table(_ratings(data) if target else _likes_and_dislikes(_entries(data), data.shape), name=MATRIX)


def _entries(matrix: Any) -> pd.DataFrame:
    entries = matrix.tocoo()
    return pd.DataFrame({"user": entries.row, "item": entries.col, "rating": entries.data})


def _ratings(data: Any) -> pd.DataFrame:
    matrix = scipy.sparse.csr_array(data, copy=True)
    matrix.sum_duplicates()
    if data.format in ("coo", "csr", "csc") and matrix.nnz < data.nnz:
        notify(f"{data.nnz - matrix.nnz:,} entries of the matrix repeat a pair; their ratings are added up")
    return _entries(matrix)


def _likes_and_dislikes(entries: pd.DataFrame, shape: tuple[int, int]) -> pd.DataFrame:
    """A row for each pair with entries above 0, with their sum, and then one for each entry below 0."""
    users, items, values = (entries[name].to_numpy() for name in entries)
    if (is_nan := np.isnan(values)).any():
        place = int(users[is_nan.argmax()]), int(items[is_nan.argmax()])
        raise ValueError(f"the matrix holds NaN at {place}; remove such entries, or set them to 0")
    liked = values > 0
    likes = _entries(scipy.sparse.csr_array((values[liked], (users[liked], items[liked])), shape=shape))
    if not (values < 0).any():
        return likes
    dislikes = entries[values < 0].assign(rating=0, disliked=True)
    return pd.concat([likes.assign(disliked=False), dislikes], ignore_index=True)
