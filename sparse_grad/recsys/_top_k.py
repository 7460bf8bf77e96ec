"""The best items for each query, without a queries-by-items matrix."""

from __future__ import annotations

import operator
from collections.abc import Collection, Sequence
from typing import TypeAlias

import numpy as np
import scipy.sparse
from numpy.typing import ArrayLike

from rowtensor.lowlevel import factors

from ._blas import in_blocks

ItemSets: TypeAlias = "scipy.sparse.sparray | scipy.sparse.spmatrix | Sequence[Collection[int]]"

_BLOCK_SCORES = 1 << 20
_BLOCK_QUERIES = 512  # enough for a fast matrix product


def pairs_matrix(rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]) -> scipy.sparse.csr_array:
    """A boolean matrix with sorted indices that holds each pair once."""
    matrix = scipy.sparse.csr_array((np.ones(len(rows), bool), (rows, columns)), shape=shape)
    matrix.sum_duplicates()  # SciPy 1.13.0 leaves this undone
    return matrix


def rows_in(matrix: scipy.sparse.csr_array, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The offsets of `matrix[rows]`, and the places of its entries in `matrix`.

    For a few rows, SciPy's indexing takes longer than all the rest of a request.
    """
    ends, offsets = matrix.indptr[1:][rows], np.zeros(len(rows) + 1, np.int64)
    counts = ends - matrix.indptr[rows]
    offsets[1:] = counts.cumsum()
    return offsets, (ends - offsets[1:]).repeat(counts) + np.arange(offsets[-1])


def as_item_sets(sets: ItemSets, n_rows: int, n_items: int | None, name: str) -> scipy.sparse.csr_array:
    """The nonzero entries of a sparse matrix, or one list of item numbers per row, as a `pairs_matrix`."""
    if scipy.sparse.issparse(sets):
        matrix = scipy.sparse.csr_array(sets, copy=True)
        if matrix.ndim != 2 or matrix.shape[0] != n_rows or n_items not in (None, matrix.shape[1]):
            raise ValueError(f"{name} must have shape ({n_rows}, {n_items or 'items'}), got {matrix.shape}")
        matrix.sum_duplicates()
        matrix.eliminate_zeros()
        return matrix.astype(bool)
    if len(sets) != n_rows:
        raise ValueError(f"{name} must hold {n_rows} lists of items, got {len(sets)}")
    items = np.array([item for row in sets for item in row])
    if len(items) and items.dtype.kind not in "iu":
        raise TypeError(f"{name} must hold item numbers or be a sparse matrix, got values of {items.dtype}")
    items = items.astype(np.int64)
    width = len(items) // max(n_rows, 1)
    if width > 2 and (isinstance(sets, np.ndarray) or width == n_items) and np.isin(items, (0, 1)).all():
        raise TypeError(f"{name} looks like a dense matrix of 0 and 1; pass scipy.sparse.csr_array({name})")
    n_items = int(items.max(initial=0)) + 1 if n_items is None else n_items
    if (outside := (items < 0) | (items >= n_items)).any():
        raise IndexError(f"{name} holds item {items[outside.argmax()]}, outside the {n_items} items")
    return pairs_matrix(np.repeat(np.arange(n_rows), [len(row) for row in sets]), items, (n_rows, n_items))


def top_k(
    queries: ArrayLike, items: ArrayLike, k: int, exclude: ItemSets | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """The `k` items with the largest dot product for each query: their numbers and scores, best first.

    `queries` is (n, dim) and `items` (m, dim); both results are (n, k). `exclude` is an (n, m) SciPy sparse
    matrix or n lists of item numbers. Ties go to the lower number. Where fewer than `k` items remain, the
    rest is -1 with a score of -inf. Scores are computed in blocks of a fixed size.
    """
    queries, items, k = np.asarray(queries), np.asarray(items), operator.index(k)
    if queries.ndim != 2 or items.ndim != 2 or queries.shape[1] != items.shape[1]:
        raise ValueError(
            f"queries and items must be (n, dim) and (m, dim), got {queries.shape} and {items.shape}"
        )
    if k < 1:
        raise ValueError(f"k must be at least 1, got {k}")
    dtype = np.result_type(*(np.promote_types(array.dtype, np.float32) for array in (queries, items)))
    if dtype.kind != "f":
        raise TypeError(f"queries and items must be real numbers, got {queries.dtype} and {items.dtype}")
    excluded = None if exclude is None else as_item_sets(exclude, len(queries), len(items), "exclude")
    return best_items(queries.astype(dtype, copy=False), items, k, excluded)


def best_items(
    queries: np.ndarray,
    items: np.ndarray,
    k: int,
    excluded: scipy.sparse.csr_array | None = None,
    *,
    rows: np.ndarray | None = None,
    among: np.ndarray | None = None,
    scale: np.ndarray | None = None,
    bias: np.ndarray | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """`top_k` of checked arguments, in the type of `queries`. Each item's scores take its `scale` and `bias`.

    `rows` says which row of `excluded` belongs to each query, if they are not in order. `among` are the only
    items to choose from, in ascending order.
    """
    n_items = len(items)
    if among is not None:
        items = items[among]
        scale, bias = (None if each is None else each[among] for each in (scale, bias))
    best, best_scores = np.empty((len(queries), k), np.int64), np.empty((len(queries), k), queries.dtype)
    owners = np.arange(len(queries)) if rows is None else rows

    def rank(block: slice) -> None:
        some = queries[block]
        kept = factors.BestItems(_lists(excluded, owners[block], n_items), k, queries.dtype, among)
        width = _BLOCK_SCORES // max(len(some), 1 if items.dtype == queries.dtype else items.shape[1])
        for first in range(0, len(items), width):
            part = slice(first, first + width)
            scores = some @ items[part].astype(queries.dtype, copy=False).T
            if scale is not None:
                scores *= scale[part]
            if bias is not None:
                scores += bias[part]
            if not kept.offer(scores):
                query, item = np.argwhere(np.isnan(scores))[0]
                raise ValueError(f"the score of query {block.start + query} and item {first + item} is NaN")
        best[block], best_scores[block] = kept.result()

    height = max(1, min(_BLOCK_QUERIES, _BLOCK_SCORES // k))
    if len(queries) > height:
        in_blocks(rank, len(queries), height)
    elif len(queries):  # BLAS's own threads share this one
        rank(slice(0, height))
    return best, best_scores


def _lists(matrix: scipy.sparse.csr_array | None, rows: np.ndarray, n_items: int) -> factors.RowLists:
    if matrix is None:
        return factors.RowLists(np.zeros(len(rows) + 1, np.int64), [], n_items)
    offsets, places = rows_in(matrix, rows)
    return factors.RowLists(offsets, matrix.indices[places], n_items)
