"""Factorisations, inverses and determinants of `numpy.linalg`, with leading batch axes."""

from __future__ import annotations

from typing import Any

import numpy as np

from sparse_grad.autodiff._authoring import (
    conj,
    implements,
    is_traced,
    plain,
    record,
    record_joint,
    rule_for,
    select,
)

from ._reductions import product_of_others
from ._shape import as_operand
from ._solves import adjoint_of, outer_sum, solve_triangular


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
