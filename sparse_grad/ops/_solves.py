"""Linear systems with structure: triangular, tridiagonal and least squares.

As in `numpy.linalg.solve`, leading axes are batch axes that broadcast, and `b` is a vector only if it has
one axis.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import scipy

from sparse_grad.autodiff._authoring import cast, conj, is_traced, plain, record_joint

from ._support import as_floating, as_inexact, widen


def adjoint_of(a: Any) -> Any:
    """Return the conjugate transpose of each matrix."""
    return conj(a).swapaxes(-1, -2)


def outer_sum(u: Any, v: Any, ndim: int) -> Any:
    """Return ``u @ adjoint_of(v)`` as the gradient of a matrix argument with `ndim` axes.

    An argument without batch axes gets the sum over the batch, without a matrix for each member.
    """
    if ndim == 2 and u.ndim > 2:
        u, v = _side_by_side(u), _side_by_side(v)
    return u @ adjoint_of(v)


def _side_by_side(b: Any) -> Any:
    """Join the columns of a batch of matrices into one matrix."""
    return np.moveaxis(b, -2, 0).reshape(b.shape[-2], math.prod(b.shape[:-2]) * b.shape[-1])


def _in_common_dtype(**arrays: Any) -> list[Any]:
    values = [widen(as_inexact(x, name)) for name, x in arrays.items()]
    dtype = np.result_type(*(x.dtype for x in values))
    if dtype.char not in "fdFD":
        raise TypeError(f"LAPACK has no routines for dtype {dtype}")
    return [cast(x, dtype) for x in values]


def _check_square(a: Any, name: str) -> None:
    if a.ndim < 2 or a.shape[-1] != a.shape[-2]:
        raise ValueError(f"{name} must be a square matrix or a batch of them, got shape {a.shape}")


def _as_columns(b: Any, rows: int) -> Any:
    columns = b[:, None] if b.ndim == 1 else b
    if columns.ndim < 2 or columns.shape[-2] != rows:
        raise ValueError(f"b must have shape ({rows},) or (..., {rows}, k), got {b.shape}")
    return columns


def _solve_each(solve: Callable[..., Any], parts: Sequence[np.ndarray], part_ndim: int, b: np.ndarray) -> Any:
    """Call ``solve(*parts, b)`` for each system of a batch; a part has `part_ndim` axes of its own."""
    batch = np.broadcast_shapes(b.shape[:-2], *(part.shape[:-part_ndim] for part in parts))
    x = np.empty(batch + b.shape[-2:], b.dtype)
    if x.size == 0:
        return x
    if all(part.ndim == part_ndim for part in parts):
        return np.moveaxis(solve(*parts, _side_by_side(b)).reshape(b.shape[-2], *batch, b.shape[-1]), 0, -2)
    arrays = [np.broadcast_to(part, batch + part.shape[-part_ndim:]) for part in parts]
    arrays.append(np.broadcast_to(b, x.shape))
    for index in np.ndindex(batch):
        x[index] = solve(*(array[index] for array in arrays))
    return x


def _checked(x: np.ndarray, info: int) -> np.ndarray:
    if info:
        raise np.linalg.LinAlgError(f"the matrix is singular: pivot {info - 1} is 0")
    return x


def solve_triangular(a: Any, b: Any, lower: bool = True, adjoint: bool = False) -> Any:
    """Solve ``a @ x = b`` for a triangular `a`, or with `adjoint` for its conjugate transpose.

    Only the lower, or else the upper, triangle of `a` is read, and only that has a gradient.
    """
    a, b = _in_common_dtype(a=a, b=b)
    _check_square(a, "a")
    columns = _as_columns(b, a.shape[-1])
    trtrs = scipy.linalg.get_lapack_funcs("trtrs", dtype=a.dtype)

    def solve(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return _checked(*trtrs(a, b, lower=bool(lower), trans=2 if adjoint else 0))

    needs_matrix = is_traced(a)

    def rule(x: Any, a: Any, b: Any) -> Any:
        def pullback(g: Any) -> Any:
            db = solve_triangular(a, g, lower, not adjoint)
            if not needs_matrix:
                return None, db
            da = outer_sum(x, -db, a.ndim) if adjoint else outer_sum(-db, x, a.ndim)
            return np.tril(da) if lower else np.triu(da), db

        return pullback

    x = record_joint(
        "solve_triangular", _solve_each(solve, [plain(a)], 2, plain(columns)), (a, columns), rule
    )
    return x[..., 0] if b.ndim == 1 else x


def cholesky_solve(lower: Any, b: Any) -> Any:
    """Solve ``a @ x = b``, given ``lower = numpy.linalg.cholesky(a)``. Only its lower triangle is read."""
    lower, b = _in_common_dtype(lower=lower, b=b)
    _check_square(lower, "lower")
    x = solve_triangular(lower, solve_triangular(lower, _as_columns(b, lower.shape[-1])), adjoint=True)
    return x[..., 0] if b.ndim == 1 else x


def solve_tridiagonal(below: Any, diagonal: Any, above: Any, b: Any) -> Any:
    """Solve a tridiagonal system in O(n), with pivoting. The three diagonals have lengths n-1, n and n-1."""
    below, diagonal, above, b = _in_common_dtype(below=below, diagonal=diagonal, above=above, b=b)
    if diagonal.ndim == 0:
        raise ValueError("diagonal must have at least one axis, got a number")
    n = diagonal.shape[-1]
    for name, band in (("below", below), ("above", above)):
        if band.shape[-1:] != (max(n - 1, 0),):
            raise ValueError(f"{name} must be one shorter than the diagonal of {n}, got shape {band.shape}")
    columns = _as_columns(b, n)
    gtsv = scipy.linalg.get_lapack_funcs("gtsv", dtype=b.dtype)

    def solve(below: np.ndarray, diagonal: np.ndarray, above: np.ndarray, b: np.ndarray) -> np.ndarray:
        if n == 1:  # SciPy's wrapper refuses empty diagonals
            return _checked(b, int(diagonal[0] == 0)) / diagonal
        return _checked(*gtsv(below, diagonal, above, b)[3:])

    def rule(x: Any, below: Any, diagonal: Any, above: Any, b: Any) -> Any:
        def pullback(g: Any) -> Any:
            db = solve_tridiagonal(conj(above), conj(diagonal), conj(below), g)
            right = -conj(x)
            return (
                (db[..., 1:, :] * right[..., :-1, :]).sum(-1),
                (db * right).sum(-1),
                (db[..., :-1, :] * right[..., 1:, :]).sum(-1),
                db,
            )

        return pullback

    x = _solve_each(solve, [plain(below), plain(diagonal), plain(above)], 1, plain(columns))
    x = record_joint("solve_tridiagonal", x, (below, diagonal, above, columns), rule)
    return x[..., 0] if b.ndim == 1 else x


def _ridge(a: np.ndarray, b: np.ndarray, l2: np.ndarray) -> np.ndarray:
    u, s, vh = np.linalg.svd(a, full_matrices=False)
    significant = s > (0 if l2 else np.finfo(s.dtype).eps * max(a.shape[-2:]) * s[..., :1])
    s = np.where(significant, s, 1)
    return adjoint_of(vh) @ ((significant / (s + l2 / s))[..., None] * (adjoint_of(u) @ b))


def _solve_normal(a: Any, right: Any, l2: Any) -> Any:
    """Solve ``(adjoint_of(a) @ a + l2 * I) @ z = right`` for a tall `a`."""
    if not is_traced(l2) and l2 == 0:
        return lstsq(a, lstsq(adjoint_of(a), right))
    return np.linalg.solve(adjoint_of(a) @ a + l2 * np.eye(a.shape[-1], dtype=a.dtype), right)


def lstsq(a: Any, b: Any, l2: Any = 0.0) -> Any:
    """Return the `x` that minimises ``|a @ x - b|² + l2 * |x|²``; the shortest, if there are several.

    `a` may be tall or wide, and `l2` is one number. All three are differentiable, though with ``l2=0``
    the gradient of `a` exists only at full rank.
    """
    a, b = _in_common_dtype(a=a, b=b)
    if a.ndim < 2:
        raise ValueError(f"a must be a matrix or a batch of them, got shape {a.shape}")
    columns = _as_columns(b, a.shape[-2])
    l2 = cast(as_floating(l2, "l2"), np.finfo(a.dtype).dtype)
    if l2.ndim or not l2 >= 0:
        raise ValueError(f"l2 must be one number that is not negative, got {plain(l2)}")
    needs_only_b = not (is_traced(a) or is_traced(l2))

    def rule(x: Any, a: Any, b: Any, l2: Any) -> Any:
        def pullback(g: Any) -> Any:
            db = lstsq(adjoint_of(a), g, l2)
            if needs_only_b:
                return None, db, None
            da = -outer_sum(db, x, a.ndim)
            if a.shape[-2] >= a.shape[-1]:
                z = _solve_normal(a, g, l2)
                return da + outer_sum(b - a @ x, z, a.ndim), db, -np.sum(conj(z) * x)
            y = _solve_normal(adjoint_of(a), b, l2)
            return da + outer_sum(y, g - adjoint_of(a) @ db, a.ndim), db, -np.sum(conj(db) * y)

        return pullback

    x = record_joint("lstsq", _ridge(plain(a), plain(columns), plain(l2)), (a, columns, l2), rule)
    return x[..., 0] if b.ndim == 1 else x
