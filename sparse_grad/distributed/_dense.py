"""Reductions of dense arrays.

They are folded here, in rank order, because MPI's own reductions lose NaN in MAX, have no half types,
and don't promise every rank the same bits.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rowtensor import lowlevel
from rowtensor.lowlevel import dtypes

from ._group import Group
from ._rounds import Plan, complete, even_counts, split, stacked, trade

FOLDS = {"sum": np.add, "mean": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}

# Up to this many bytes from all ranks together, saving a round is worth more than saving traffic.
_ONE_ROUND_BYTES = 2**16


class Reduction(NamedTuple):
    """An op and the dtypes that values pass through."""

    op: str
    dtype: np.dtype
    """Of the result."""
    wire: np.dtype | None = None
    """If given, each rank's part is rounded to it, and so is the result."""

    @classmethod
    def of(cls, op: str, dtype: np.dtype, wire: np.dtype | None = None) -> "Reduction":
        """Return the reduction of values of `dtype`."""
        if dtype.kind == "c" and op in ("max", "min"):
            raise TypeError(f"op {op!r} isn't defined for dtype {dtype}")
        if op == "mean" and not dtypes.is_inexact(dtype):
            return cls(op, np.dtype(np.float64))
        if dtype.kind == "b" and op in ("sum", "prod"):
            return cls(op, np.dtype(np.int64))
        if wire is None or not dtypes.is_floating(dtype):
            return cls(op, dtype)
        return cls(op, dtype, dtype if dtypes.is_half(dtype) else wire)

    @property
    def accumulator(self) -> np.dtype:
        """The dtype of the arithmetic."""
        return dtypes.accumulator(self.dtype)

    @property
    def sent(self) -> np.dtype:
        """The dtype in which dense parts, and all results, travel."""
        return self.dtype if self.wire is None else self.wire


def contiguous(array: np.ndarray, dtype: np.dtype | None = None) -> np.ndarray:
    """Return `array` in C order and native byte order, copied only if need be."""
    with np.errstate(over="ignore"):
        return np.asarray(
            dtypes.cast(array, np.dtype(array.dtype.name) if dtype is None else dtype), order="C"
        )


def fold(parts: Sequence[np.ndarray], reduction: Reduction, out: np.ndarray) -> np.ndarray:
    """Reduce the ranks' parts into `out`."""
    wide = reduction.accumulator
    total = out if out.dtype == wide else np.empty(out.shape, wide)
    # Overflow and NaN are results here; a warning turned into an error would stop only some ranks.
    with np.errstate(all="ignore"):
        so_far = dtypes.cast(parts[0], wide)
        for part in parts[1:]:
            so_far = FOLDS[reduction.op](so_far, dtypes.cast(part, wide), out=total)
        if reduction.op == "mean":
            so_far = np.divide(so_far, len(parts), out=total)
        if so_far is not out:
            out[...] = dtypes.cast(so_far, out.dtype)
    return out


def reduce_pieces(
    group: Group, pieces: Sequence[np.ndarray], reduction: Reduction, out: np.ndarray
) -> Plan[np.ndarray]:
    """Reduce-scatter: fill `out` on rank r with the reduction of all ranks' `pieces[r]`."""
    own = pieces[group.rank]
    parts = split(lowlevel.empty((group.size * len(own), *own.shape[1:]), own.dtype), [len(own)] * group.size)
    parts[group.rank] = own
    yield trade(group, (pieces, parts))
    return fold(parts, reduction, out)


def allreduce_array(group: Group, array: np.ndarray, reduction: Reduction) -> Plan[np.ndarray]:
    """Reduce an array over the ranks, into a new one."""
    flat = contiguous(array, reduction.sent).reshape(-1)
    result = lowlevel.empty(flat.shape, flat.dtype)
    if flat.nbytes * group.size <= _ONE_ROUND_BYTES:
        fold(list((yield from stacked(group, flat))), reduction, result)
    else:
        counts = even_counts(len(flat), group.size)
        shares = split(result, counts)
        yield from reduce_pieces(group, split(flat, counts), reduction, shares[group.rank])
        yield complete(group, shares)
    return dtypes.cast(result, reduction.dtype).reshape(array.shape)
