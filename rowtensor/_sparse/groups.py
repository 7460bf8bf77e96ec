"""Grouping entries by row, and summing the groups, for every value type."""

import numpy as np

from .. import _kernels
from .._base.dtypes import accumulator, has_kernel, share_kernel
from .._base.memory import empty, packed
from .._kernels import gather


def per_row(factors: np.ndarray, ndim: int) -> np.ndarray:
    """A vector shaped to broadcast against rows of an array with `ndim` dimensions."""
    return factors.reshape(-1, *(1,) * (ndim - 1))


def group_by_row(
    indices: np.ndarray,
    n_rows: int,
    source_rows: np.ndarray | None = None,
    n_source_rows: int = 0,
    weights: np.ndarray | None = None,
) -> _kernels.Groups:
    """Group checked int64 indices. The members of a group are source rows, in the order of their entries."""
    groups = _kernels.group_by_row(indices, n_rows, source_rows, n_source_rows, weights)
    if groups is None:  # The rows need too many bits for a sort key; their ranks do not.
        rows, ranks = np.unique(indices, return_inverse=True)
        ranked = _kernels.group_by_row(ranks, len(rows), source_rows, n_source_rows, weights)
        if ranked is None:
            raise ValueError(f"cannot group {len(indices)} entries at once; the limit is 2**31")
        rows.flags.writeable = False
        groups = _kernels.Groups(rows, ranked.starts, ranked.members, ranked.weights)
    return groups


def sum_groups(
    groups: _kernels.Groups,
    source: np.ndarray,
    out: np.ndarray,
    *,
    scale: float = 1.0,
    divisors: np.ndarray | None = None,
    scatters: bool = False,
) -> None:
    """Write each group's sum of source rows to `out`: in sequence or, with `scatters`, to the group's row.

    A sum is multiplied by `scale` and divided by its float64 divisor; a divisor of 0 gives 0.
    """
    if share_kernel(source.dtype, out.dtype):
        _kernels.sum_groups(groups, packed(source), scale, divisors, out, scatters)
        return
    if has_kernel(summed_in := accumulator(source.dtype)):
        sums = empty((len(groups.starts) - 1, *source.shape[1:]), summed_in)
        _kernels.sum_groups(groups, packed(source), scale, divisors, sums, False)
    else:
        terms = gather(source, groups.members)
        if groups.weights is not None:
            terms = terms * per_row(groups.weights, terms.ndim)
        sums = reduce_runs(np.add, terms, groups.starts)
        if scale != 1:
            sums = sums * scale
        if divisors is not None:
            divisors = per_row(divisors, sums.ndim)
            sums = np.where(divisors == 0, 0, sums / np.where(divisors == 0, 1, divisors))
    out[groups.rows if scatters else ...] = sums


def reduce_runs(ufunc: np.ufunc, terms: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Reduce `terms[starts[i]:starts[i + 1]]` for each i, with NumPy. An empty run gives 0."""
    result = np.zeros((len(starts) - 1, *terms.shape[1:]), terms.dtype)
    filled = starts[1:] > starts[:-1]
    if filled.any():
        result[filled] = ufunc.reduceat(terms, starts[:-1][filled], axis=0, dtype=terms.dtype)
    return result
