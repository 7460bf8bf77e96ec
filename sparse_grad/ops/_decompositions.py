"""The Hermitian eigendecomposition, the SVD and QR, with leading batch axes.

Eigenvalues and singular values always have a gradient. Their vectors have none where values repeat, nor in a
direction that LAPACK chooses freely, and the backward pass refuses both.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from sparse_grad.autodiff._authoring import implements, plain, record_joint, rule_for

from ._solves import adjoint_of, solve_triangular
from ._support import divide_or_zero, masked


def rounding_level(values: np.ndarray, axis: int = -1) -> np.ndarray:
    """Return the size below which a decomposition cannot tell one of `values` from 0, or from another."""
    largest = np.abs(values).max(axis, keepdims=True, initial=0)
    # NumPy decomposes in double precision, so only that error grows with the size.
    error = max(float(np.finfo(values.dtype).eps), math.sqrt(values.shape[axis]) * math.ulp(1.0))
    return 4 * error * largest


def _undetermined(cause: str) -> Exception:
    return np.linalg.LinAlgError(
        f"{cause}, to within rounding, so the vectors have no derivative and the values no second one. "
        "Perturb the matrix, or use a higher precision"
    )


def _check_distinct(values: np.ndarray, kind: str) -> None:
    # Where the gradient of such vectors is 0 the answer may still not be: consider log(a) at the identity.
    repeats = np.abs(np.diff(values)) <= rounding_level(values)
    if repeats.any():
        raise _undetermined(f"the {kind} {values[..., 1:][repeats][0]:.4g} is repeated")


def _check_unaffected(slopes: np.ndarray, g: Any, choice: str) -> None:
    """Refuse a gradient `g` that has `slopes`, beyond rounding, along an arbitrary `choice`."""
    size = np.abs(plain(g)).max(initial=0)
    if np.abs(slopes).max(initial=0) > np.finfo(g.dtype).eps ** (1 / 3) * size:
        raise np.linalg.LinAlgError(f"the result depends on {choice}, which is arbitrary and has no gradient")


def _check_phases(turns: Any, g: Any) -> None:
    if turns.dtype.kind == "c":
        _check_unaffected(np.diagonal(plain(turns), 0, -2, -1), g, "the phase of a complex vector")


def _skew(a: Any) -> Any:
    return a - adjoint_of(a)


def _gaps(values: Any) -> Any:
    return values[..., None, :] - values[..., :, None]


def _or_zeros(g: Any, like: Any) -> Any:
    return np.zeros(like.shape, like.dtype) if g is None else g


def _leading_columns(q: Any, g: Any, k: int) -> tuple[Any, Any]:
    """Return `k` columns of the orthonormal `q` and their gradient, to which that of the others is moved."""
    if q.shape[-1] == k:
        return q, g
    first, rest, g_rest = q[..., :k], q[..., k:], g[..., k:]
    if plain(g_rest).any():
        turns = _skew(adjoint_of(plain(rest)) @ plain(g_rest))
        _check_unaffected(turns, g, f"the basis that completes the first {k} vectors")
    return first, g[..., :k] - rest @ (adjoint_of(g_rest) @ first)


def _through_values(g: Any, values: Any, left: Any, right: Any) -> Any:
    """Return the gradient of ``left @ diag(values) @ right``, given that of `values`. Ties share evenly."""
    values = plain(values)
    if not np.diff(values).all():
        tied = _gaps(values) == 0
        g = masked(g[..., None, :], tied).sum(-1) / tied.sum(-1, g.dtype)
    return (left * g[..., None, :]) @ right


def _halved_diagonal(a: Any) -> Any:
    return a * (1 - np.eye(a.shape[-1], dtype=np.float32) / 2)


def _onto_triangle(g: Any, uplo: str) -> Any:
    """Return the gradient of the one triangle from which a Hermitian matrix was read."""
    both = _halved_diagonal(g + adjoint_of(g))
    return np.tril(both) if uplo.upper() == "L" else np.triu(both)


@rule_for(np.linalg.eigvalsh)
def _eigvalsh(out: Any, a: Any, UPLO: Any = "L") -> Any:
    def pullback(g: Any) -> Any:
        v = np.linalg.eigh(a, UPLO).eigenvectors
        return _onto_triangle(_through_values(g, out, v, adjoint_of(v)), UPLO)

    return pullback


@implements(np.linalg.eigh)
def _eigh(a: Any, UPLO: Any = "L") -> Any:
    def pullback(w: Any, v: Any, gw: Any, gv: Any) -> Any:
        da = _through_values(_or_zeros(gw, w), w, v, adjoint_of(v))
        if gv is not None:
            _check_distinct(plain(w), "eigenvalue")
            turns = _skew(adjoint_of(v) @ gv)
            _check_phases(turns, gv)
            da = da + v @ divide_or_zero(turns, 2 * _gaps(w)) @ adjoint_of(v)
        return _onto_triangle(da, UPLO)

    return _recorded("eigh", np.linalg.eigh(plain(a), UPLO), a, pullback)


def _recorded(name: str, factors: Any, a: Any, pullback: Any) -> Any:
    """Record NumPy's named tuple of `factors`, given ``pullback(*factors, *their_gradients)``."""
    return factors._make(record_joint(name, factors, (a,), lambda out, _: lambda g: [pullback(*out, *g)]))


def _through_singular_values(g: Any, u: Any, s: Any, vh: Any) -> Any:
    return _through_values(masked(g, plain(s) != 0), s, u, vh)  # at 0 they have the kink of abs


@rule_for(np.linalg.svdvals)
def _svdvals(out: Any, x: Any) -> Any:
    def pullback(g: Any) -> Any:
        u, _, vh = np.linalg.svd(x, full_matrices=False)
        return _through_singular_values(g, u, out, vh)

    return pullback


def _through_singular_vectors(u: Any, s: Any, v: Any, gu: Any, gv: Any) -> Any:
    if (plain(s) <= rounding_level(plain(s))).any():
        raise _undetermined("a singular value is 0")
    _check_distinct(plain(s), "singular value")
    (u, gu), (v, gv) = (_leading_columns(q, _or_zeros(g, q), s.shape[-1]) for q, g in [(u, gu), (v, gv)])
    along_u, along_v = adjoint_of(u) @ gu, adjoint_of(v) @ gv
    together, apart = _skew(along_u + along_v), _skew(along_u - along_v)
    _check_phases(together, np.concatenate([plain(gu), plain(gv)], -2))
    s_row = s[..., None, :]
    da = u @ (divide_or_zero(together, 2 * _gaps(s)) + apart / (2 * (s_row + s[..., None]))) @ adjoint_of(v)
    if u.shape[-2] > v.shape[-2]:
        return da + ((gu - u @ along_u) / s_row) @ adjoint_of(v)
    if u.shape[-2] < v.shape[-2]:
        return da + u @ adjoint_of((gv - v @ along_v) / s_row)
    return da


@implements(np.linalg.svd)
def _svd(a: Any, full_matrices: bool = True, compute_uv: bool = True) -> Any:
    if not compute_uv:
        return _svdvals(a)

    def pullback(u: Any, s: Any, vh: Any, gu: Any, gs: Any, gvh: Any) -> Any:
        k = s.shape[-1]
        da = _through_singular_values(_or_zeros(gs, s), u[..., :k], s, vh[..., :k, :])
        if not k or (gu is None and gvh is None):
            return da
        return da + _through_singular_vectors(u, s, adjoint_of(vh), gu, adjoint_of(_or_zeros(gvh, vh)))

    return _recorded("svd", np.linalg.svd(plain(a), full_matrices), a, pullback)


def _through_qr(q: Any, r: Any, gq: Any, gr: Any) -> Any:
    k = min(q.shape[-2], r.shape[-1])
    q, gq = _leading_columns(q, _or_zeros(gq, q), k)
    r, gr = r[..., :k, :], np.triu(_or_zeros(gr, r)[..., :k, :])
    square = plain(r)[..., :k]
    if (np.abs(np.diagonal(square, 0, -2, -1)) <= rounding_level(square, -2)[..., 0, :]).any():
        raise np.linalg.LinAlgError(f"qr has no derivative: the first {k} columns are linearly dependent")
    # The first k columns fix q. Any others are only multiplied by its adjoint.
    gq = gq + q @ (r[..., k:] @ adjoint_of(gr[..., k:]))
    lower = _halved_diagonal(np.tril(r[..., :k] @ adjoint_of(gr[..., :k]) - adjoint_of(gq) @ q))
    first = solve_triangular(r[..., :k], adjoint_of(gq + q @ (lower + adjoint_of(lower))), lower=False)
    return np.concatenate([adjoint_of(first), q @ gr[..., k:]], -1)


@implements(np.linalg.qr)
def _qr(a: Any, mode: str = "reduced") -> Any:
    if mode == "r":
        return _qr(a).R
    if mode not in ("reduced", "complete"):
        raise TypeError(f"numpy.linalg.qr does not support mode={mode!r} with traced values")
    return _recorded("qr", np.linalg.qr(plain(a), mode), a, _through_qr)  # type: ignore[call-overload]
