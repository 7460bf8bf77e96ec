"""The best items for each query, without a queries-by-items matrix."""

from __future__ import annotations

import operator
from collections.abc import Collection, Sequence
from typing import TypeAlias

import numpy as np
import scipy.sparse
from numpy.typing import ArrayLike

ItemSets: TypeAlias = "scipy.sparse.sparray | scipy.sparse.spmatrix | Sequence[Collection[int]]"

_BLOCK_SCORES = 1 << 22
_BLOCK_ITEMS = 1 << 16  # so that a block has enough queries for a fast matrix product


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

    best = np.full((len(queries), k), -1, np.int64)
    best_scores = np.full((len(queries), k), -np.inf, dtype)
    height = max(1, _BLOCK_SCORES // max(k, min(len(items), _BLOCK_ITEMS)))
    for first in range(0, len(items), _BLOCK_ITEMS):
        block = items[first : first + _BLOCK_ITEMS].astype(dtype, copy=False)
        for top in range(0, len(queries), height):
            rows = slice(top, top + height)
            scores = queries[rows].astype(dtype, copy=False) @ block.T
            if np.isnan(scores.max()):
                query, item = np.argwhere(np.isnan(scores))[0]
                raise ValueError(f"the score of query {top + query} and item {first + item} is NaN")
            if excluded is not None:
                scores[excluded[rows, first : first + len(block)].nonzero()] = -np.inf
            _merge(best[rows], best_scores[rows], scores, first)
    return best, best_scores


def _merge(best: np.ndarray, best_scores: np.ndarray, scores: np.ndarray, first_item: int) -> None:
    """Update the best items so far with a block of later ones."""
    (height, k), width = best.shape, scores.shape[1]
    # The k-th best of a part of the block is a bar that few scores pass, and is cheaper than that of all.
    part = scores[:, : max(width // 8, 32 * k)]
    kth = max(part.shape[1] - k, 0)
    bar = np.maximum(np.partition(part, kth, axis=1)[:, kth], best_scores[:, -1])
    passes = scores > bar[:, None]
    passes[:, : part.shape[1]] |= part == bar[:, None]
    rows, columns = np.divmod(np.flatnonzero(passes), width)

    # The sort is stable, so earlier items win ties and the padding stays ahead of excluded items.
    all_rows = np.concatenate([np.repeat(np.arange(height), k), rows])
    all_items = np.concatenate([best.ravel(), columns + first_item])
    all_scores = np.concatenate([best_scores.ravel(), scores[rows, columns]])
    order = np.lexsort((-all_scores, all_rows))
    kept = order[np.searchsorted(all_rows[order], np.arange(height))[:, None] + np.arange(k)]
    best[:], best_scores[:] = all_items[kept], all_scores[kept]
