"""What models of two tables of vectors spend their time in: solving for rows, and finding the best ones."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

from .. import _kernels
from .._base.checks import as_int64
from .._base.memory import zeros


class RowLists:
    """For each row a list of columns, as in a CSR matrix: `columns[offsets[row] : offsets[row + 1]]`.

    It holds checked copies. The functions that search a list need its columns to ascend.
    """

    def __init__(self, offsets: ArrayLike, columns: ArrayLike, n_columns: int) -> None:
        offsets, columns = np.array(offsets, np.int64), np.asarray(columns)
        if offsets.ndim != 1 or columns.ndim != 1 or not len(offsets):
            raise ValueError(
                f"offsets and columns must be vectors, got shapes {offsets.shape} and {columns.shape}"
            )
        if offsets[0] != 0 or offsets[-1] != len(columns) or (offsets[1:] < offsets[:-1]).any():
            raise ValueError(f"offsets must rise from 0 to the {len(columns)} columns, got {offsets}")
        if len(columns) and not 0 <= columns.min() <= columns.max() < min(n_columns, 2**31):
            raise IndexError(
                f"columns must be from 0 to {n_columns - 1}, got {columns.min()} to {columns.max()}"
            )
        self.offsets, self.columns = offsets, columns.astype(np.int32)
        self.shape = (len(offsets) - 1, n_columns)


def _floats(values: ArrayLike, name: str, *shape: int) -> np.ndarray:
    values = np.asarray(values, np.float32, order="C")
    if values.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, got {values.shape}")
    return values if values.flags.aligned else values.copy()


def _item_numbers(among: ArrayLike, n_items: int) -> np.ndarray:
    among = np.array(among, np.int64).ravel()
    if len(among) and not 0 <= among.min() <= among.max() < n_items:
        raise IndexError(f"among must be from 0 to {n_items - 1}, got {among.min()} to {among.max()}")
    return among


def _check_writable(array: np.ndarray, name: str, dtype: np.typing.DTypeLike, *shape: int) -> None:
    if array.dtype != dtype or array.shape != shape or not array.flags.carray:
        raise ValueError(
            f"{name} must be a contiguous, writable {np.dtype(dtype)} array of shape {shape}, "
            f"got {array.dtype} of shape {array.shape}"
        )


def solve_rows(
    solutions: np.ndarray,
    table: ArrayLike,
    lists: RowLists,
    *,
    weights: ArrayLike,
    targets: ArrayLike,
    diagonal: ArrayLike,
    ridges: ArrayLike,
    steps: int,
) -> np.ndarray:
    """Move each row x of `solutions` towards that of (diag(diagonal + ridge) + Σ weight y yᵀ) x = Σ target y.

    The sums run over the row's list, with y the row of `table` at each column; `weights` and `targets` have a
    number for each entry, and `ridges` for each row. It takes `steps` of conjugate gradients, so the matrix
    must be positive definite, and so must its first term. Returns each row's xᵀAx - 2 bᵀx, for Ax = b.
    """
    (n_rows, n_columns), n_entries, width = lists.shape, len(lists.columns), solutions.shape[-1]
    _check_writable(solutions, "solutions", np.float32, n_rows, width)
    return _kernels.solve_rows(
        solutions,
        _floats(table, "table", n_columns, width),
        _floats(diagonal, "diagonal", width),
        _floats(ridges, "ridges", n_rows),
        lists.offsets,
        lists.columns,
        _floats(weights, "weights", n_entries),
        _floats(targets, "targets", n_entries),
        as_int64(steps, "steps", minimum=0),
    )


def best_of_draws(
    queries: np.ndarray,
    rows: ArrayLike,
    items: ArrayLike,
    excluded: RowLists,
    draws: int,
    seed: int,
    *,
    sharing: int = 1,
) -> np.ndarray:
    """For each of `queries[rows]`, which of `draws` random `items` has the largest dot product with it.

    Items in the query's list don't count, and the result is -1 if that leaves none. Groups of `sharing`
    successive queries, or of 64 if that is fewer, get the same draws, which are read from memory once.
    """
    (n_queries, n_items), width, rows = excluded.shape, queries.shape[-1], np.array(rows, np.int64).ravel()
    if len(rows) and not 0 <= rows.min() <= rows.max() < n_queries:
        raise IndexError(f"rows must be from 0 to {n_queries - 1}, got {rows.min()} to {rows.max()}")
    return _kernels.best_of_draws(
        _floats(queries, "queries", n_queries, width),
        rows,
        _floats(items, "items", n_items, width),
        excluded.offsets,
        excluded.columns,
        as_int64(draws, "draws", minimum=0) if n_items else 0,
        as_int64(sharing, "sharing", minimum=1),
        seed,
    )


class BestItems:
    """The `k` best items for some queries, from their scores in blocks. `excluded` has a list for each.

    The scores are those of all items in order, or of the ascending items `among`.
    """

    def __init__(
        self, excluded: RowLists, k: int, dtype: np.typing.DTypeLike, among: ArrayLike | None = None
    ) -> None:
        if np.dtype(dtype) not in (np.float32, np.float64):
            raise TypeError(f"dtype must be float32 or float64, got {np.dtype(dtype)}")
        shape = (excluded.shape[0], as_int64(k, "k", minimum=1))
        self._items, self._scores = np.full(shape, -1, np.int64), np.full(shape, -np.inf, dtype)
        self._among = None if among is None else _item_numbers(among, excluded.shape[1])
        self._excluded, self._n_offered = excluded, 0

    def offer(self, scores: np.ndarray) -> bool:
        """Take the scores of the next items, a row for each query. Returns False if one is NaN."""
        _check_writable(scores, "scores", self._scores.dtype, len(self._scores), scores.shape[-1])
        first, lists, among = self._n_offered, self._excluded, self._among
        if among is not None and first + scores.shape[1] > len(among):
            raise ValueError(f"scores must be of the {len(among)} items, got {first + scores.shape[1]}")
        self._n_offered += scores.shape[1]
        return _kernels.keep_best(
            self._items, self._scores, scores, first, among, lists.offsets, lists.columns
        )

    def result(self) -> tuple[np.ndarray, np.ndarray]:
        """The items and their scores, best first. Ties go to the earlier item; -1 and -inf stand for none."""
        items, scores = self._items.copy(), self._scores.copy()
        _kernels.sort_best(items, scores)
        return items, scores


class Sketch:
    """Finite float32 vectors at a byte for each element, which bound their dot products from above.

    One query is limited by how fast memory is read, and this has a quarter as much to read.
    """

    def __init__(self, vectors: np.ndarray) -> None:
        self.shape = n_rows, width = vectors.shape
        self._codes = zeros((n_rows, -(-width // 32) * 32), np.dtype(np.int8))  # no row ends in a slow loop
        self._terms = np.empty((3, n_rows), np.float32)
        steps, errors, norms = self._terms
        for start in range(0, n_rows, 1024):
            rows = slice(start, start + 1024)
            steps[rows] = np.maximum(np.abs(vectors[rows]).max(axis=1) / 127, 1e-37)
            scaled = vectors[rows] / steps[rows, None]
            codes = self._codes[rows, :width] = np.rint(scaled)
            scaled -= codes
            norms[rows], errors[rows] = (steps[rows] * np.sqrt(np.vecdot(x, x)) for x in (codes, scaled))
        errors += 1e-4 * norms  # for float32's own rounding

    def upper_bounds(self, query: ArrayLike) -> np.ndarray:
        """For each vector, a number that its dot product with the finite `query` does not pass."""
        return _kernels.upper_bounds(self._codes, self._terms, _floats(query, "query", self.shape[1]))


def best_for_one(
    query: ArrayLike,
    items: np.ndarray,
    k: int,
    excluded: ArrayLike,
    *,
    among: ArrayLike | None = None,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    sketch: Sketch | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """As `BestItems` for one query, whose score for an item is their dot product * `scale` + `bias`.

    `excluded` and `among` are ascending items, and no scale is negative. Without `among`, a `sketch` of the
    items spares reading most of them, and changes no result.
    """
    n_items, width = items.shape
    query, bounds = _floats(query, "query", width), None
    if sketch is not None and among is None:
        if sketch.shape != items.shape:
            raise ValueError(f"sketch must have shape {items.shape}, got {sketch.shape}")
        bounds = sketch.upper_bounds(query)
    best = _kernels.best_for_one(
        query,
        _floats(items, "items", n_items, width),
        as_int64(k, "k", minimum=1),
        np.array(excluded, np.int32).ravel(),
        None if among is None else _item_numbers(among, n_items),
        None if scale is None else _floats(scale, "scale", n_items),
        None if bias is None else _floats(bias, "bias", n_items),
        bounds,
    )
    if best is None:
        raise ValueError("the score of an item is NaN")
    return best
