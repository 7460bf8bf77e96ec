"""Reductions of rows into segments."""

from __future__ import annotations

from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from . import _kernels
from ._checks import as_ids, as_int64, as_values, first_refused, out_of_range
from ._dtypes import accumulator, cast, finfo, has_kernel, is_floating, is_inexact, native
from ._groups import group_by_row, per_row, reduce_runs, sum_groups
from ._kernels import Operation, Outside
from ._lookup import checked_dout
from ._memory import empty, gather, zeros

_OPERATIONS = {"prod": Operation.PROD, "max": Operation.MAX, "min": Operation.MIN}
_UFUNCS = {"prod": np.multiply, "max": np.maximum, "min": np.minimum}


def segment_sum(data: ArrayLike, segment_ids: ArrayLike, num_segments: int | None = None) -> np.ndarray:
    """Sum the rows of `data` that have the same segment id. An empty segment is 0.

    The shape of `segment_ids` is a prefix of that of `data`, and they need not be sorted. A negative id
    drops its row. `num_segments` is by default one more than the largest id. Bools are counted, in int64.

    >>> segment_sum([3.0, 8.0, 4.0, 1.0], [2, -1, 0, 2])
    array([4., 0., 4.])
    """
    return _reduce("sum", data, segment_ids, num_segments)


def segment_mean(data: ArrayLike, segment_ids: ArrayLike, num_segments: int | None = None) -> np.ndarray:
    """The mean of each segment, as in `segment_sum`. An empty segment is 0, and integers give float64."""
    return _reduce("mean", data, segment_ids, num_segments)


def segment_prod(data: ArrayLike, segment_ids: ArrayLike, num_segments: int | None = None) -> np.ndarray:
    """The product of each segment, as in `segment_sum`. An empty segment is 1."""
    return _reduce("prod", data, segment_ids, num_segments)


def segment_max(data: ArrayLike, segment_ids: ArrayLike, num_segments: int | None = None) -> np.ndarray:
    """The maximum of each segment, as in `segment_sum`. NaN propagates.

    An empty segment is the lowest finite value of the dtype.
    """
    return _reduce("max", data, segment_ids, num_segments)


def segment_min(data: ArrayLike, segment_ids: ArrayLike, num_segments: int | None = None) -> np.ndarray:
    """The minimum of each segment, as in `segment_sum`. NaN propagates.

    An empty segment is the highest finite value of the dtype.
    """
    return _reduce("min", data, segment_ids, num_segments)


def _reduce(kind: str, data: ArrayLike, segment_ids: ArrayLike, num_segments: int | None) -> np.ndarray:
    array = as_values(data, "data")
    return Segments(segment_ids, array.shape, num_segments).reduce(kind, array)


def _empty_segment(kind: str, dtype: np.dtype) -> object:
    if kind == "prod":
        return 1
    if dtype.kind == "b":
        return kind == "min"
    limits = finfo(dtype) if is_floating(dtype) else np.iinfo(dtype)
    return limits.min if kind == "max" else limits.max


class Segments:
    """Checked segment ids, grouped once for a reduction and its gradient."""

    def __init__(
        self, segment_ids: ArrayLike, data_shape: tuple[int, ...], num_segments: int | None = None
    ) -> None:
        ids = as_ids(segment_ids, "segment_ids")
        if data_shape[: ids.ndim] != ids.shape:
            raise ValueError(
                f"the shape of segment_ids, {ids.shape}, must be a prefix of that of data, {data_shape}"
            )
        if num_segments is None:
            num_segments = int(ids.max(initial=-1)) + 1
        self.num_segments = as_int64(num_segments, "num_segments", minimum=0)
        self.data_shape = data_shape
        self.row_shape = data_shape[ids.ndim :]
        # `ids` is flat, with -1 for a dropped row.
        self.ids, kept, self._positions = _kernels.resolve_ids(
            ids, self.num_segments, Outside.DROP_NEGATIVE, 0, None, None, None
        )
        if kept is None:
            raise out_of_range(ids, first_refused(self.ids), "segment_ids", f"num_segments = {num_segments}")
        self._kept = kept

    @cached_property
    def _groups(self) -> _kernels.Groups:
        return group_by_row(self._kept, self.num_segments, self._positions, len(self.ids))

    @cached_property
    def counts(self) -> np.ndarray:
        """How many rows each segment has."""
        counts = np.zeros(self.num_segments, np.int64)
        counts[self._groups.rows] = np.diff(self._groups.starts)
        return counts

    def _as_rows(self, data: ArrayLike) -> np.ndarray:
        array = as_values(data, "data")
        if array.shape != self.data_shape:
            raise ValueError(f"data must have shape {self.data_shape}, got {array.shape}")
        return array.reshape(len(self.ids), *self.row_shape)

    def reduce(self, kind: str, data: ArrayLike) -> np.ndarray:
        """The sum, mean, prod, max or min of each segment."""
        rows, groups = self._as_rows(data), self._groups
        if kind == "mean" and not is_inexact(rows.dtype):
            rows = rows.astype(np.float64)
        elif kind == "sum" and rows.dtype.kind == "b":
            rows = rows.astype(np.int64)
        if kind in ("max", "min") and rows.dtype.kind == "c":
            raise TypeError(f"segment_{kind} needs real data, got dtype {rows.dtype}")
        shape, dtype = (self.num_segments, *self.row_shape), native(rows.dtype)
        all_filled = len(groups.rows) == self.num_segments
        if kind in ("sum", "mean"):
            out = empty(shape, dtype) if all_filled else zeros(shape, dtype)
            divisors = np.diff(groups.starts).astype(np.float64) if kind == "mean" else None
            sum_groups(groups, rows, out, divisors=divisors, scatters=True)
            return out
        out = empty(shape, dtype)
        if not all_filled:
            out[...] = _empty_segment(kind, dtype)
        if has_kernel(dtype):
            _kernels.reduce_groups(_OPERATIONS[kind], groups, rows, out)
        else:
            out[groups.rows] = reduce_runs(_UFUNCS[kind], gather(rows, groups.members), groups.starts)
        return out

    def gradient(self, kind: str, data: ArrayLike, out: ArrayLike, dout: ArrayLike) -> np.ndarray:
        """The gradient of `out = reduce(kind, data)`. For a sum or a mean, `data` and `out` are not read."""
        shape = (self.num_segments, *self.row_shape)
        dout = checked_dout(dout, shape)
        if kind == "mean":
            dtype = native(dout.dtype) if is_inexact(dout.dtype) else np.dtype(np.float64)
            counts = per_row(np.maximum(self.counts, 1), dout.ndim).astype(accumulator(dtype))
            dout = cast(cast(dout, counts.dtype) / counts, dtype)
        if kind in ("sum", "mean"):
            return gather(dout, self.ids).reshape(self.data_shape)

        rows, out = self._as_rows(data), checked_dout(out, shape)
        if not has_kernel(rows.dtype):
            raise TypeError(
                f"the gradient of segment_{kind} needs float data of up to 64 bits, got dtype {rows.dtype}"
            )
        dtype = native(rows.dtype)
        gradient = empty(rows.shape, dtype)
        if self._positions is not None:
            gradient[self.ids < 0] = 0
        _kernels.pull_back_groups(
            _OPERATIONS[kind], self._groups, rows, cast(out, dtype), cast(dout, accumulator(dtype)), gradient
        )
        return gradient.reshape(self.data_shape)
