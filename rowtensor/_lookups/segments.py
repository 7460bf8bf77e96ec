"""Reductions of rows into segments."""

from __future__ import annotations

from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from .. import _kernels
from .._base.checks import as_ids, as_int64, as_values, first_refused, out_of_range
from .._base.dtypes import accumulator, cast, finfo, has_kernel, is_floating, is_inexact, native
from .._base.memory import empty
from .._kernels import Outside, Reduction, gather
from .._sparse.groups import group_by_row, per_row
from .lookup import checked_dout

_REDUCTIONS = {
    "sum": (Reduction.SUM, np.add),
    "mean": (Reduction.SUM, np.add),
    "prod": (Reduction.PROD, np.multiply),
    "max": (Reduction.MAX, np.maximum),
    "min": (Reduction.MIN, np.minimum),
}


def segment_sum(data: ArrayLike, segment_ids: ArrayLike, num_segments: int | None = None) -> np.ndarray:
    """Sum the rows of `data` that have the same segment id. An empty segment is 0.

    The shape of `segment_ids` is a prefix of that of `data`, and they need not be sorted. A negative id
    drops its row. `num_segments` is by default one more than the largest id. Bools are counted, in int64.

    >>> segment_sum([3.0, 8.0, 4.0, 1.0], [2, -1, 0, 2])
    array([4., 0., 4.])
    """
    return SegmentPlan.run("sum", data, segment_ids, num_segments)[0]


def segment_mean(data: ArrayLike, segment_ids: ArrayLike, num_segments: int | None = None) -> np.ndarray:
    """The mean of each segment, as in `segment_sum`. An empty segment is 0, and integers give float64."""
    return SegmentPlan.run("mean", data, segment_ids, num_segments)[0]


def segment_prod(data: ArrayLike, segment_ids: ArrayLike, num_segments: int | None = None) -> np.ndarray:
    """The product of each segment, as in `segment_sum`. An empty segment is 1."""
    return SegmentPlan.run("prod", data, segment_ids, num_segments)[0]


def segment_max(data: ArrayLike, segment_ids: ArrayLike, num_segments: int | None = None) -> np.ndarray:
    """The maximum of each segment, as in `segment_sum`. NaN propagates.

    An empty segment is the lowest finite value of the dtype.
    """
    return SegmentPlan.run("max", data, segment_ids, num_segments)[0]


def segment_min(data: ArrayLike, segment_ids: ArrayLike, num_segments: int | None = None) -> np.ndarray:
    """The minimum of each segment, as in `segment_sum`. NaN propagates.

    An empty segment is the highest finite value of the dtype.
    """
    return SegmentPlan.run("min", data, segment_ids, num_segments)[0]


class SegmentPlan:
    """What the gradient of a segment reduction needs. It owns its ids, and borrows the data if need be."""

    def __init__(
        self,
        kind: str,
        ids: np.ndarray,
        kept_ids: np.ndarray,
        data_shape: tuple[int, ...],
        out_shape: tuple[int, ...],
    ) -> None:
        self.kind = kind
        self.ids = ids  # flat, with -1 for a dropped row
        self.data_shape = data_shape
        self.out_shape = out_shape
        self._kept_ids = kept_ids
        self._tallies: tuple[np.ndarray, np.ndarray, np.ndarray] | None = None  # rows, values, counts
        self._unsafe: np.ndarray | None = None  # the segments whose product needs more range

    @cached_property
    def counts(self) -> np.ndarray:
        """How many rows each segment has."""
        return np.bincount(self._kept_ids, minlength=self.out_shape[0])

    def _divided_by_counts(self, x: np.ndarray) -> np.ndarray:
        return x / per_row(np.maximum(self.counts, 1), x.ndim).astype(x.dtype)

    @staticmethod
    def run(
        kind: str, data: ArrayLike, segment_ids: ArrayLike, num_segments: int | None = None
    ) -> tuple[np.ndarray, SegmentPlan]:
        """The sum, mean, prod, max or min of each segment, and the plan for its gradient."""
        data, ids = as_values(data, "data"), as_ids(segment_ids, "segment_ids")
        if data.shape[: ids.ndim] != ids.shape:
            raise ValueError(
                f"segment_ids must have a prefix of the shape of data, {data.shape}, got {ids.shape}"
            )
        if kind in ("max", "min") and data.dtype.kind == "c":
            raise TypeError(f"segment_{kind} needs real data, got dtype {data.dtype}")
        if num_segments is None:
            num_segments = int(ids.max(initial=-1)) + 1
        count = as_int64(num_segments, "num_segments", minimum=0)
        resolved, kept, _ = _kernels.resolve_ids(ids, count, Outside.DROP_NEGATIVE, 0, None, None, None)
        if kept is None:
            raise out_of_range(ids, first_refused(resolved), "segment_ids", f"num_segments = {count}")
        if kind == "mean" and not is_inexact(data.dtype):
            data = data.astype(np.float64)
        elif kind == "sum" and data.dtype.kind == "b":
            data = data.astype(np.int64)
        plan = SegmentPlan(kind, resolved, kept, data.shape, (count, *data.shape[ids.ndim :]))
        return plan.reduce(data.reshape(ids.size, *plan.out_shape[1:])), plan

    def reduce(self, rows: np.ndarray) -> np.ndarray:
        """The forward pass, on data with one row for each id."""
        dtype, (reduction, ufunc) = native(rows.dtype), _REDUCTIONS[self.kind]
        out, if_empty = empty(self.out_shape, accumulator(dtype)), _empty_segment(self.kind, dtype)
        if not has_kernel(dtype):
            out[...] = if_empty
            terms = rows if len(self._kept_ids) == len(rows) else rows[self.ids >= 0]
            if self.kind in ("max", "min"):
                out[self._kept_ids] = terms  # an infinity is beyond what an empty segment gets
            with np.errstate(invalid="ignore"):
                ufunc.at(out, self._kept_ids, terms)
        else:
            values, counts, unsafe = _kernels.reduce_segments(reduction, rows, self.ids, out, if_empty)
            if reduction != Reduction.SUM:
                self._tallies = rows, values, counts
            if unsafe:
                self._unsafe = ~np.isfinite(values).reshape(len(out), -1).all(axis=1)
                _, groups, factors = self._unsafe_factors(rows, self._unsafe)
                with np.errstate(over="ignore"):
                    out[groups.rows] = _kernels.careful_products(groups, factors, None)
        return cast(self._divided_by_counts(out) if self.kind == "mean" else out, dtype)

    def _unsafe_factors(
        self, rows: np.ndarray, unsafe: np.ndarray
    ) -> tuple[np.ndarray, _kernels.Groups, np.ndarray]:
        """The places of the rows of the unsafe segments, their groups, and the rows in float64."""
        places = np.flatnonzero(gather(unsafe, self.ids))
        return places, group_by_row(self.ids[places], len(unsafe)), cast(gather(rows, places), np.float64)

    def gradient(self, dout: ArrayLike) -> np.ndarray:
        """The gradient of the data."""
        dout = checked_dout(dout, self.out_shape)
        if self.kind == "mean":
            dtype = native(dout.dtype) if is_inexact(dout.dtype) else np.dtype(np.float64)
            dout = cast(self._divided_by_counts(cast(dout, accumulator(dtype))), dtype)
        if self.kind in ("sum", "mean"):
            return gather(dout, self.ids).reshape(self.data_shape)
        if self._tallies is None:
            raise TypeError(
                f"the gradient of segment_{self.kind} needs data of a real float type, up to float64"
            )
        rows, values, counts = self._tallies
        dout, reduction = cast(dout, values.dtype), _REDUCTIONS[self.kind][0]
        gradient = _kernels.pull_back_segments(
            reduction, rows, self.ids, values, counts, dout, native(rows.dtype)
        )
        if self._unsafe is not None:
            places, groups, factors = self._unsafe_factors(rows, self._unsafe)
            with np.errstate(over="ignore"):
                gradient[places] = _kernels.careful_products(
                    groups, factors, cast(gather(dout, groups.rows), np.float64)
                )
        return gradient.reshape(self.data_shape)


def _empty_segment(kind: str, dtype: np.dtype) -> float:
    if kind not in ("max", "min"):
        return int(kind == "prod")
    if dtype.kind == "b":
        return kind == "min"
    limits = finfo(dtype) if is_floating(dtype) else np.iinfo(dtype)
    return limits.min if kind == "max" else limits.max
