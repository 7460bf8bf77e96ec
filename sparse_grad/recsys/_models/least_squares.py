"""The weighted least squares of Hu, Koren and Volinsky (2008), solved for one table at a time.

The loss is Σ confidence · (preference - user · item)² over all pairs, plus l2 times the squared norms. A pair
that has met has a preference of 1 and a confidence of its own. Any other has 0, and a confidence of 1.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy

from rowtensor.lowlevel import empty, factors
from sparse_grad import distributed as dist

from .._blas import in_blocks, serial_blas

_BLOCK_ROWS = 1024
_STEPS = 2  # a row starts from its last solution, and the other table is about to change anyway


class Weighting(NamedTuple):
    """How strongly the loss holds to each pair that has met, and to small vectors."""

    alpha: float
    l2: float
    user_discount: float = 0.0
    item_discount: float = 0.0

    @classmethod
    def usual(cls, pairs: scipy.sparse.csr_array) -> Weighting:
        """A first guess for a matrix of users by items.

        The rarer the positives, the more each has to weigh. The penalty drops the patterns that are weaker
        than itself, so it follows the largest singular value of a random matrix of this density.
        """
        n_users, n_items = pairs.shape
        # Users and items count by their share of the pairs, so that a long tail of rare ones adds little.
        users, items = (
            1 / ((counts / pairs.nnz) ** 2).sum()
            for counts in (np.diff(pairs.indptr), np.bincount(pairs.indices))
        )
        alpha = float(1 + 0.25 * users * items / pairs.nnz)
        noise = math.sqrt(pairs.nnz / n_users) + math.sqrt(pairs.nnz / n_items)
        return cls(alpha, math.sqrt(alpha) * noise, 0.3, 0.2)

    def confidences(self, pairs: scipy.sparse.csr_array) -> scipy.sparse.csr_array:
        """The confidences for a matrix of weights."""
        per_user, per_item = np.diff(pairs.indptr), np.bincount(pairs.indices)
        values = pairs.data * np.repeat(self.for_users(per_user, typical_log(per_user)), per_user)
        values *= _discounts(per_item, typical_log(per_item), self.item_discount)[pairs.indices]
        return scipy.sparse.csr_array((values, pairs.indices, pairs.indptr), shape=pairs.shape)

    def crushing_l2(self, pairs: scipy.sparse.csr_array) -> float:
        """About the penalty at which all vectors become zero: the confidences' largest singular value."""
        confidences = self.confidences(pairs)
        vector = np.ones(pairs.shape[1])
        for _ in range(3):
            vector = confidences.T @ (confidences @ (vector / math.sqrt((vector**2).sum())))
        return float((vector**2).sum() ** 0.25)

    def for_users(self, counts: np.ndarray, typical: float) -> np.ndarray:
        """The confidence in a typical item, for users with `counts` items, given all users' `typical_log`."""
        return self.alpha * _discounts(counts, typical, self.user_discount)


def typical_log(counts: np.ndarray) -> float:
    """The mean log of the users' or the items' numbers of pairs, over all pairs."""
    return np.average(np.log(np.maximum(counts, 1)), weights=counts)


def _discounts(counts: np.ndarray, typical: float, power: float) -> np.ndarray:
    """Factors that fall with the `counts`, and whose geometric mean over all pairs is 1."""
    return np.exp(power * (typical - np.log(np.maximum(counts, 1)))).astype(np.float32)


def starting_rows(rng: np.random.Generator, shape: tuple[int, int]) -> np.ndarray:
    """Items' vectors for the first epoch."""
    return (rng.random(shape, np.float32) - np.float32(0.5)) * np.float32(0.3)


def gram(vectors: np.ndarray) -> np.ndarray:
    """`vectors.T @ vectors`, in float64."""

    def of_part(rows: slice) -> np.ndarray:
        return (vectors[rows].T @ vectors[rows]).astype(np.float64)

    parts = in_blocks(of_part, len(vectors), max(_BLOCK_ROWS, -(-len(vectors) // 16)))
    return sum(parts, np.zeros((vectors.shape[1],) * 2))


def fold_in(met: np.ndarray, confidences: np.ndarray, all_items: np.ndarray, l2: float) -> np.ndarray:
    """The best vector for a user who has `met` the items with these vectors. `all_items` is their `gram`."""
    matrix = all_items + met.T * (confidences - 1) @ met
    matrix[np.diag_indices(len(matrix))] += max(l2, _least_ridge(np.trace(all_items)))
    return np.linalg.solve(matrix, confidences @ met).astype(np.float32)


def _least_ridge(trace: float) -> float:
    """Without any penalty, float32's rounding would be fitted in the directions that no vector uses."""
    return 1e-6 * trace + 1e-12


class _Side:
    """This rank's share of the users or of the items: their vectors, and whom they have met."""

    def __init__(
        self, vectors: np.ndarray, confidences: scipy.sparse.csr_array, rank: int, ranks: int
    ) -> None:
        if ranks > 1:
            # A row costs about as much as 20 of its entries do.
            work = confidences.indptr + 20 * np.arange(len(vectors) + 1)
            mine = slice(*np.searchsorted(work, work[-1] * np.array([rank, rank + 1]) // ranks))
            vectors, confidences = vectors[mine], confidences[mine]
        self.vectors = empty(vectors.shape, np.dtype(np.float32))
        self.vectors[:] = vectors
        self.lists = factors.RowLists(confidences.indptr, confidences.indices, confidences.shape[1])
        self.targets, self.weights = confidences.data, confidences.data - 1

    def rotate(self, basis: np.ndarray) -> None:
        def rotate_block(rows: slice) -> None:
            self.vectors[rows] = self.vectors[rows] @ basis

        in_blocks(rotate_block, len(self.vectors), _BLOCK_ROWS)


class Alternation:
    """Solves for the users and the items in turn. Distributed ranks each take a share of both."""

    def __init__(
        self,
        users: np.ndarray,
        items: np.ndarray,
        confidences: scipy.sparse.csr_array,
        l2: float,
        distributed: bool,
    ) -> None:
        rank, ranks = (dist.rank(), dist.size()) if distributed else (0, 1)
        self._users, self._items = (
            _Side(users, confidences, rank, ranks),
            _Side(items, confidences.T.tocsr(), rank, ranks),
        )
        self._l2, self._loss_of_zeros = l2, confidences.data.sum(dtype=np.float64)
        self._summed: Callable[..., np.ndarray] = dist.allreduce if ranks > 1 else np.asarray
        self._joined: Callable[..., np.ndarray] = dist.allgather if ranks > 1 else np.asarray
        self._agreed: Callable[..., np.ndarray] = dist.broadcast if ranks > 1 else np.asarray

    def epoch(self) -> float:
        """Solve for both tables, and return the loss as a share of that of all zeros."""
        with serial_blas():
            self._solve(self._users, self._items)
            return float(1 + self._solve(self._items, self._users) / self._loss_of_zeros)

    def tables(self) -> tuple[np.ndarray, np.ndarray]:
        """All the users' vectors, and all the items'."""
        return self._joined(self._users.vectors), self._joined(self._items.vectors)

    def _solve(self, side: _Side, other: _Side) -> float:
        # The pairs that have not met enter through the other table's Gram matrix. Turning both tables to its
        # eigenvectors changes no score but makes it diagonal, so that a step costs dim for a row, not dim².
        products = self._summed(gram(other.vectors))
        if not np.isfinite(products).all():
            return math.nan
        spectrum, basis = map(self._agreed, np.linalg.eigh(products))
        for each in (side, other):
            each.rotate(basis.astype(np.float32))
        objectives = factors.solve_rows(
            side.vectors,
            self._joined(other.vectors),
            side.lists,
            weights=side.weights,
            targets=side.targets,
            diagonal=np.maximum(spectrum, _least_ridge(spectrum.sum())),
            ridges=np.full(len(side.vectors), self._l2),
            steps=_STEPS,
        )
        return float(self._summed(objectives.sum()) + self._l2 * spectrum.sum())
