"""The Cholesky factor, inverses, powers and determinants of `numpy.linalg`, with leading batch axes."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from sparse_grad.autodiff._authoring import (
    cast,
    conj,
    implements,
    is_traced,
    plain,
    record,
    record_joint,
    rule_for,
    select,
)

from ._decompositions import rounding_level
from ._reductions import product_of_others
from ._shape import as_operand
from ._solves import adjoint_of, outer_sum, solve_triangular
from ._support import as_inexact, divide_or_zero, masked, with_value

_PINV_CUTOFF = 1e-15  # NumPy's default


@rule_for(np.linalg.cholesky)
def _cholesky(out: Any, a: Any, *, upper: bool = False) -> Any:
    def pullback(g: Any) -> Any:
        factor, g = (adjoint_of(out), adjoint_of(g)) if upper else (out, g)
        n = factor.shape[-1]
        middle = np.tril(adjoint_of(factor) @ np.tril(g)) * (0.5 - 0.25 * np.eye(n, dtype=np.float32))
        half = solve_triangular(factor, middle + adjoint_of(middle), adjoint=True)
        return solve_triangular(factor, adjoint_of(half), adjoint=True)

    return pullback


@implements(np.linalg.solve)
def _solve(a: Any, b: Any) -> Any:
    a, b = as_operand(a), as_operand(b)
    if b.ndim == 1:
        return _solve(a, b[:, None])[..., 0]
    needs_matrix = is_traced(a)

    def rule(x: Any, a: Any, b: Any) -> Any:
        def pullback(g: Any) -> Any:
            db = np.linalg.solve(adjoint_of(a), g)
            return outer_sum(-db, x, a.ndim) if needs_matrix else None, db

        return pullback

    return record_joint("solve", np.linalg.solve(plain(a), plain(b)), (a, b), rule)


@rule_for(np.linalg.inv)
def _inv(out: Any, a: Any) -> Any:
    return lambda g: -(adjoint_of(out) @ g @ adjoint_of(out))


def _pseudo_inverse(a: Any, inverse: np.ndarray, s: np.ndarray, kept: np.ndarray) -> Any:
    """Give derivatives to `inverse`, which inverts those singular values `s` of `a` that are `kept`."""
    if np.any(~kept & (s > rounding_level(s))):  # what was cut off is no mere rounding, and has its effect
        u, values, vh = np.linalg.svd(a, full_matrices=False)
        scaled = divide_or_zero(adjoint_of(vh), masked(values, kept)[..., None, :])
        return with_value("pinv", inverse, scaled @ adjoint_of(u))
    rank = kept.sum(-1)

    def rule(out: Any, a: Any) -> Any:
        def pullback(g: Any) -> Any:
            back, gh = adjoint_of(out), adjoint_of(g)
            da = -_chain(back, g, back)
            if np.any(rank < a.shape[-2]):  # the range can turn
                term = _chain(gh, out, back)
                da = da + term - _chain(a, out, term)
            if np.any(rank < a.shape[-1]):  # and so can the null space
                term = _chain(back, out, gh)
                da = da + term - _chain(term, out, a)
            return da

        return pullback

    return record("pinv", inverse, (a,), rule)


def _chain(a: Any, b: Any, c: Any) -> Any:
    """Return ``a @ b @ c`` for shapes (m, n), (n, m) and (m, n), through the smaller square."""
    return a @ (b @ c) if a.shape[-2] >= a.shape[-1] else (a @ b) @ c


@implements(np.linalg.pinv)
def _pinv(a: Any, rcond: Any = None, *, rtol: Any = _PINV_CUTOFF) -> Any:
    if rcond is not None and rtol is not _PINV_CUTOFF:
        raise ValueError(f"give rcond or rtol, not both: got {rcond} and {rtol}")
    if a.size == 0:
        return np.linalg.pinv(plain(a))
    s = np.linalg.svdvals(plain(a))
    if rcond is None:
        rcond = max(a.shape[-2:]) * np.finfo(s.dtype).eps if rtol is None else rtol
    kept = s > np.asarray(rcond)[..., None] * s[..., :1]
    return _pseudo_inverse(a, np.linalg.pinv(plain(a), rcond), s, kept)


@implements(np.linalg.lstsq)
def _lstsq(a: Any, b: Any, rcond: float | None = None) -> Any:
    a, b = as_inexact(a, "a"), as_inexact(b, "b")
    solution, residuals, rank, s = np.linalg.lstsq(plain(a), plain(b), rcond)
    a = cast(a, solution.dtype)
    u, _, vh = np.linalg.svd(plain(a), full_matrices=False)
    inverse = (adjoint_of(vh[:rank]) / s[:rank]) @ adjoint_of(u[:, :rank])
    x = with_value("lstsq", solution, _pseudo_inverse(a, inverse, s, np.arange(len(s)) < rank) @ b)
    if residuals.size:
        error = b - a @ x
        residuals = with_value("lstsq", residuals, np.real(error * conj(error)).sum(0).reshape(-1))
    return x, residuals, rank, with_value("lstsq", s, np.linalg.svdvals(a))


@implements(np.linalg.matrix_power)
def _matrix_power(a: Any, n: int) -> Any:
    identity = np.linalg.matrix_power(plain(a), 0)  # also checks the shape
    n = operator.index(n)
    if n == 0:
        return identity
    a = np.linalg.inv(a) if n < 0 else a
    result = a
    for bit in f"{abs(n):b}"[1:]:
        result = result @ result @ a if bit == "1" else result @ result
    return result


def _cofactors(a: Any) -> Any:
    """Return the derivative of the determinant without an inverse, so that `a` may be singular."""
    if not is_traced(a):
        u, s, vh = np.linalg.svd(a)
        phase = np.linalg.det(u) * np.linalg.det(vh)
        return phase[..., None, None] * conj((u * product_of_others(s, -1)[..., None, :]) @ vh)
    # The SVD has no derivative where singular values repeat. Minors cost more, and always have one.
    n = a.shape[-1]
    others = np.nonzero(~np.eye(n, dtype=bool))[1].reshape(n, n - 1)
    minors = select(a, (..., others[:, None, :, None], others[None, :, None, :]))
    signs = (-1) ** np.arange(n).astype(np.float32)
    return np.outer(signs, signs) * np.linalg.det(minors)


@rule_for(np.linalg.det)
def _det(out: Any, a: Any) -> Any:
    def pullback(g: Any) -> Any:
        if np.any(out == 0):
            return g[..., None, None] * conj(_cofactors(a))
        return (g * conj(out))[..., None, None] * adjoint_of(np.linalg.inv(a))

    return pullback


@implements(np.linalg.slogdet)
def _slogdet(a: Any) -> Any:
    def through_log(g: Any, a: Any) -> Any:
        return g[..., None, None] * adjoint_of(np.linalg.inv(a))

    result = np.linalg.slogdet(plain(a))
    sign = result.sign
    if a.dtype.kind == "c":
        sign = record(
            "slogdet", sign, (a,), lambda out, a: lambda g: 1j * through_log(np.imag(g * conj(out)), a)
        )
    logabsdet = record("slogdet", result.logabsdet, (a,), lambda out, a: lambda g: through_log(g, a))
    return result._replace(sign=sign, logabsdet=logabsdet)
