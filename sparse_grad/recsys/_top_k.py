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
    scale: np.ndarray | None = None,
    bias: np.ndarray | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """`top_k` of checked arguments, in the type of `queries`. Each item's scores take its `scale` and `bias`.

    `rows` says which row of `excluded` belongs to each query, if they are not in order.
    """
    best, best_scores = np.empty((len(queries), k), np.int64), np.empty((len(queries), k), queries.dtype)
    owners = np.arange(len(queries)) if rows is None else rows

    def rank(block: slice) -> None:
        some = queries[block]
        kept = factors.BestItems(_lists(excluded, owners[block], len(items)), k, queries.dtype)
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


def best_for_one(
    query: np.ndarray,
    items: np.ndarray,
    sketch: factors.Sketch,
    k: int,
    excluded: scipy.sparse.csr_array | None,
    rows: np.ndarray,
    scale: np.ndarray | None,
    bias: np.ndarray | None,
) -> tuple[np.ndarray, np.ndarray]:
    """`best_items` for one query, scoring only the items that their `sketch` can't rule out."""

    def adjusted(scores: np.ndarray, part: slice | np.ndarray) -> np.ndarray:
        scores = scores if scale is None else scores * scale[part]
        return scores if bias is None else scores + bias[part]

    bounds, met = adjusted(sketch.upper_bounds(query[0]), slice(None)), _lists(excluded, rows, len(items))
    likely = factors.BestItems(met, 4 * k + 32, np.float32)
    if likely.offer(bounds[None]):
        (found,), (their_bounds,) = likely.result()
        found = np.sort(found[found >= 0])
        scores = adjusted(items[found] @ query[0], found)
        order = np.argsort(-scores, kind="stable")[:k]
        if len(order) == k and scores[order[-1]] > their_bounds[-1]:
            return found[order][None], scores[order][None]
    return best_items(query, items, k, excluded, rows=rows, scale=scale, bias=bias)


def lists_among(
    matrix: scipy.sparse.csr_array, rows: np.ndarray, among: np.ndarray
) -> scipy.sparse.csr_array:
    """`matrix[rows][:, among]` for ascending columns, for which SciPy would go through all columns."""
    lists = _lists(matrix, rows, matrix.shape[1])
    places = np.searchsorted(among, lists.columns)
    kept = np.append(among, -1)[places] == lists.columns
    offsets = np.append(0, np.cumsum(kept))[lists.offsets]
    return scipy.sparse.csr_array((kept[kept], places[kept], offsets), shape=(len(rows), len(among)))


def _lists(matrix: scipy.sparse.csr_array | None, rows: np.ndarray, n_items: int) -> factors.RowLists:
    if matrix is None:
        return factors.RowLists(np.zeros(len(rows) + 1, np.int64), [], n_items)
    if len(rows) == 1:  # SciPy's indexing would take a tenth of the whole query
        items = matrix.indices[matrix.indptr[rows[0]] : matrix.indptr[rows[0] + 1]]
        return factors.RowLists([0, len(items)], items, n_items)
    part = matrix[rows]
    return factors.RowLists(part.indptr, part.indices, n_items)
