"""Pooling bags of a table's rows."""

from __future__ import annotations

from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from .. import _kernels
from .._base.checks import as_ids, as_values
from .._base.dtypes import accumulator, cast, has_kernel, is_inexact, native, share_kernel
from .._base.memory import empty, packed
from .._kernels import gather
from .._sparse.entries import Entries
from .._sparse.groups import group_by_row, per_row, reduce_runs, sum_groups
from .._sparse.tensors import RowTensor
from .._table.store import RowStore
from .lookup import LookupPlan, checked_dout

MODES = ("sum", "mean", "max")
_GREATEST_EXPONENT = 32  # of two, in a total of weights that is used as it is


def embedding_bag(
    table: ArrayLike,
    ids: ArrayLike,
    offsets: ArrayLike | None = None,
    *,
    mode: str = "sum",
    weights: ArrayLike | None = None,
    padding_idx: int | None = None,
) -> np.ndarray:
    """Return the sum, mean or max of each bag of rows, with shape `(bags, *table.shape[1:])`.

    Bag b is `ids[offsets[b]:offsets[b + 1]]`, or row b of two-dimensional `ids` without `offsets`.
    `weights` has one number for each id; a weighted mean divides by their sum, and is 0 where that is 0.
    Ids equal to `padding_idx` are left out, and an empty bag is 0.

    >>> embedding_bag(np.array([2.0, 4.0, 10.0]), [0, 1, 2], [0, 2, 2, 3], mode="mean")
    array([ 3.,  0., 10.])
    """
    return BagPlan.run(table, ids, offsets, mode=mode, weights=weights, padding_idx=padding_idx)[0]


def _checked_offsets(offsets: ArrayLike | None, ids: np.ndarray) -> np.ndarray:
    if offsets is None:
        if ids.ndim != 2:
            raise ValueError(
                f"without offsets, ids must be two-dimensional, one bag a row, got shape {ids.shape}"
            )
        return np.arange(len(ids) + 1) * ids.shape[1]
    if ids.ndim != 1:
        raise ValueError(f"with offsets, ids must be one-dimensional, got shape {ids.shape}")
    starts = as_ids(offsets, "offsets").astype(np.int64)
    if starts.ndim != 1 or not starts.size:
        raise ValueError(f"offsets must be a vector of length bags + 1, got shape {starts.shape}")
    if _kernels.spans(starts, len(ids)):
        return starts
    if starts[0] != 0:
        raise ValueError(f"offsets must start at 0, got {starts[0]}")
    for i in np.flatnonzero(starts[1:] < starts[:-1]):
        raise ValueError(
            f"offsets must not decrease, got offsets[{i + 1}] = {starts[i + 1]} after {starts[i]}"
        )
    raise ValueError(f"offsets must end at len(ids) = {len(ids)}, got {starts[-1]}")


def _checked_weights(weights: ArrayLike, ids: np.ndarray) -> np.ndarray:
    array = as_values(weights, "weights")
    if array.dtype.kind == "c":
        raise TypeError(f"weights must be real, got dtype {array.dtype}")
    if array.shape != ids.shape:
        raise ValueError(f"weights must have the shape of ids, {ids.shape}, got {array.shape}")
    own = empty(array.shape, np.float64)
    own[...] = array
    return own.reshape(-1)


class BagPlan:
    """The bags of one batch, without their padding. It owns its arrays, so the caller may refill its own."""

    def __init__(
        self,
        mode: str,
        table_shape: tuple[int, ...],
        ids_shape: tuple[int, ...],
        indices: np.ndarray,
        positions: np.ndarray | None,
        starts: np.ndarray,
        weights: np.ndarray | None,
    ) -> None:
        self.mode = mode
        self.table_shape = table_shape
        self.ids_shape = ids_shape
        self.indices = indices  # the table row of each id that counts
        self.positions = positions  # their flat places among the ids; None if all count
        self.starts = starts
        self.weights = weights
        self.n_bags = len(starts) - 1
        self.out_shape = (self.n_bags, *table_shape[1:])
        self.winners: np.ndarray | None = None  # for max: the place in `indices` of each output, or -1

    @staticmethod
    def run(
        table: ArrayLike | RowStore,
        ids: ArrayLike,
        offsets: ArrayLike | None = None,
        *,
        mode: str = "sum",
        weights: ArrayLike | None = None,
        padding_idx: int | None = None,
        fields: np.ndarray | None = None,
    ) -> tuple[np.ndarray, BagPlan]:
        """`embedding_bag`, and the plan for its gradients.

        With `fields`, the table is several tables stacked, starting at those rows, and the bags take turns.
        """
        store, ids = RowStore.of(table), as_ids(ids)
        table = store.unsettled
        starts, factors = BagPlan.check(ids, offsets, mode, weights)
        if mode == "max" and table.dtype.kind == "c":
            raise TypeError(f"mode='max' needs a real table, got dtype {table.dtype}")
        bags = None
        if fields is not None:
            n_bags, n_fields = len(starts) - 1, len(fields) - 1
            if n_bags % n_fields:
                raise ValueError(
                    f"each sample needs one bag for each of the {n_fields} fields, got {n_bags} bags"
                )
            bags = _kernels.bag_of_each(starts)
        _, indices, positions = LookupPlan.resolve(ids, len(table), padding_idx, fields, bags)
        if positions is not None:
            starts = np.searchsorted(positions, starts)
            factors = None if factors is None else gather(factors, positions)
        plan = BagPlan(mode, table.shape, ids.shape, indices, positions, starts, factors)
        if bags is not None and positions is None:
            plan.bags = bags
        with store.reading(indices):
            return plan.pool(table), plan

    @staticmethod
    def check(
        ids: np.ndarray, offsets: ArrayLike | None, mode: str, weights: ArrayLike | None
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """Check all that does not depend on the table, and return our own offsets and flat weights."""
        if not isinstance(mode, str) or mode not in MODES:
            raise ValueError(f"mode must be 'sum', 'mean' or 'max', got {mode!r}")
        if mode == "max" and weights is not None:
            raise ValueError("weights cannot be used with mode='max'")
        return _checked_offsets(offsets, ids), None if weights is None else _checked_weights(weights, ids)

    @cached_property
    def bags(self) -> np.ndarray:
        """The bag of each id that counts."""
        return _kernels.bag_of_each(self.starts)

    @cached_property
    def _totals(self) -> np.ndarray:
        """What the mean of each bag divides by."""
        if self.weights is None:
            return np.diff(self.starts).astype(np.float64)
        return reduce_runs(np.add, self.weights, self.starts)

    def _over_totals(self) -> np.ndarray:
        """For each id, one over its bag's total; 0 where that is 0."""
        totals = self._totals
        return gather(np.divide(1, totals, out=np.zeros_like(totals), where=totals != 0), self.bags)

    @property
    def coefficients(self) -> np.ndarray | None:
        """The factor with which each id's row enters its bag; None if all are 1."""
        return self._mean_coefficients if self.mode == "mean" else self.weights

    @cached_property
    def _mean_coefficients(self) -> np.ndarray:
        return self._over_totals() if self.weights is None else self.weights * self._over_totals()

    def _mean_terms(self) -> tuple[np.ndarray | None, np.ndarray]:
        """Weights and divisors for the means, scaled if need be so that float32 can hold them."""
        if self.weights is None:
            return None, self._totals
        fractions, exponents = np.frexp(self._totals)
        if np.abs(exponents).max(initial=0) <= _GREATEST_EXPONENT:
            return self.weights, self._totals
        return np.ldexp(self.weights, -exponents[self.bags]), fractions

    def pool(self, table: np.ndarray) -> np.ndarray:
        """The forward pass."""
        members, dtype = self.indices, native(table.dtype)
        if not is_inexact(dtype):
            if self.mode == "mean" or self.weights is not None:
                dtype = np.dtype(np.float64)
            elif self.mode == "sum" and dtype.kind == "b":
                dtype = np.dtype(np.int64)
        if dtype != table.dtype or not _kernels.is_packed(table):
            if len(members) < len(table):  # Convert the batch's rows, unless the table has no more.
                table, members = gather(table, members), np.arange(len(members))
            table = packed(cast(table, dtype))
        weights, divisors = self._mean_terms() if self.mode == "mean" else (self.weights, None)
        groups = _kernels.Groups(None, self.starts, members, weights)
        out = empty(self.out_shape, dtype)
        if self.mode != "max":
            sum_groups(groups, table, out, divisors=divisors)
        elif has_kernel(dtype):
            self.winners = empty(self.out_shape, np.int64)
            _kernels.max_bags(groups, table, out, self.winners, None)
        else:
            terms = gather(table, members)
            out = reduce_runs(np.maximum, terms, self.starts)
            places = per_row(np.arange(len(terms)), terms.ndim)
            wins = (terms == out[self.bags]) | (terms != terms)
            self.winners = reduce_runs(np.minimum, np.where(wins, places, len(terms)), self.starts)
            self.winners[self.starts[1:] == self.starts[:-1]] = -1
        return out

    def gradient(self, dout: ArrayLike) -> RowTensor:
        """The table's gradient. It borrows `dout`, and is not expanded to one row for each id."""
        source, n_rows = checked_dout(dout, self.out_shape).view(), self.table_shape[0]
        if not is_inexact(source.dtype):
            source = source.astype(np.float64)
        if self.winners is None:
            entries = Entries(self.indices, n_rows, source, source_rows=self.bags, weights=self.coefficients)
        elif has_kernel(source.dtype):
            groups = group_by_row(self.indices, n_rows)
            sums = empty((len(groups.rows), *self.table_shape[1:]), accumulator(source.dtype))
            _kernels.max_bags(groups, source, sums, self.winners, self.bags)
            entries = Entries(groups.rows, n_rows, sums, dtype=native(source.dtype), is_coalesced=True)
        else:
            won = self.winners[self.bags] == per_row(np.arange(len(self.indices)), source.ndim)
            entries = Entries(self.indices, n_rows, np.where(won, source[self.bags], 0))
        return RowTensor._wrap(entries)

    def weights_gradient(
        self, table: ArrayLike | RowStore, dout: ArrayLike, is_gathered: bool = False
    ) -> np.ndarray:
        """The gradient of the weights, in float64 and in their shape.

        With `is_gathered`, `table` holds just the rows at `indices`.
        """
        # The forward pass has read the same rows, so they are ready.
        table, dout = RowStore.of(table).unsettled, checked_dout(dout, self.out_shape)
        rows = np.arange(len(self.indices)) if is_gathered else self.indices
        least = len(rows) if is_gathered else self.table_shape[0]  # it may have grown
        if table.shape[1:] != self.table_shape[1:] or len(table) < least:
            raise ValueError(f"table must have the shape {self.table_shape} that it had, got {table.shape}")
        if share_kernel(table.dtype, dout.dtype):
            dots = _kernels.row_dots(table, rows, dout, self.bags)
        else:
            products = np.conj(gather(table, rows)) * gather(dout, self.bags)
            dots = products.real.sum(axis=tuple(range(1, products.ndim)), dtype=np.float64)
        if self.mode == "mean":
            pooled = reduce_runs(np.add, self.coefficients * dots, self.starts)
            dots = (dots - pooled[self.bags]) * self._over_totals()
        if self.positions is None:
            return dots.reshape(self.ids_shape)
        gradient = np.zeros(self.ids_shape)
        gradient.reshape(-1)[self.positions] = dots
        return gradient
