"""What models of two tables of vectors spend their time in: solving for rows, and finding the best ones."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

from .. import _kernels
from .._base.checks import as_int64
from .._base.memory import empty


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
    values = np.require(values, np.float32, ["C", "A"])
    if values.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, got {values.shape}")
    return values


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
    """The `k` best items for some queries, from their scores in blocks. `excluded` has a list for each."""

    def __init__(self, excluded: RowLists, k: int, dtype: np.typing.DTypeLike) -> None:
        if np.dtype(dtype) not in (np.float32, np.float64):
            raise TypeError(f"dtype must be float32 or float64, got {np.dtype(dtype)}")
        shape = (excluded.shape[0], as_int64(k, "k", minimum=1))
        self._items, self._scores = np.full(shape, -1, np.int64), np.full(shape, -np.inf, dtype)
        self._excluded, self._n_offered = excluded, 0

    def offer(self, scores: np.ndarray) -> bool:
        """Take the scores of the next items, a row for each query. Returns False if one is NaN."""
        _check_writable(scores, "scores", self._scores.dtype, len(self._scores), scores.shape[-1])
        first, lists = self._n_offered, self._excluded
        self._n_offered += scores.shape[1]
        return _kernels.keep_best(self._items, self._scores, scores, first, lists.offsets, lists.columns)

    def result(self) -> tuple[np.ndarray, np.ndarray]:
        """The items and their scores, best first. Ties go to the earlier item; -1 and -inf stand for none."""
        order = np.arange(len(self._items))[:, None], np.lexsort((self._items, -self._scores))
        return self._items[order], self._scores[order]


class Sketch:
    """Finite float32 vectors at a byte for each element, which bound their dot products from above.

    One query is limited by how fast memory is read, and this has a quarter as much to read.
    """

    def __init__(self, vectors: np.ndarray) -> None:
        self._codes = empty(vectors.shape, np.dtype(np.int8))
        self._steps, self._errors, self._norms = np.empty((3, len(vectors)), np.float32)
        for start in range(0, len(vectors), 1024):
            rows = slice(start, start + 1024)
            steps = self._steps[rows] = np.maximum(np.abs(vectors[rows]).max(axis=1) / 127, 1e-37)
            scaled = vectors[rows] / steps[:, None]
            codes = self._codes[rows] = np.rint(scaled)
            self._norms[rows] = steps * np.linalg.norm(codes, axis=1)
            self._errors[rows] = steps * np.linalg.norm(scaled - codes, axis=1)
        self._errors += 1e-4 * self._norms  # for float32's own rounding

    def upper_bounds(self, query: ArrayLike) -> np.ndarray:
        """For each vector, a number that its dot product with the finite `query` does not pass."""
        query = _floats(query, "query", self._codes.shape[1])
        step = max(float(np.abs(query).max()) / min(2**15 - 1, 2**24 // len(query)), 1e-37)
        scaled, bounds = query / np.float32(step), np.empty(len(self._codes), np.float32)
        codes = np.rint(scaled)
        _kernels.code_dots(self._codes, codes.astype(np.int16), bounds)
        bounds *= self._steps
        # By Cauchy and Schwarz, for what rounding took from the vectors and from the query.
        bounds += self._errors * np.linalg.norm(scaled) + self._norms * np.linalg.norm(scaled - codes)
        bounds *= step
        return bounds
