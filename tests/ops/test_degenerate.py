"""Repeated values, lost rank, ties and empty slices give the right gradient or a clear error."""

import warnings

import numpy as np
import pytest
from numpy.linalg import LinAlgError, eigh, eigvalsh, lstsq, norm, pinv, qr, svd, svdvals
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

import sparse_grad as sg

WAVE = np.sin(np.arange(1, 17.0) ** 2).reshape(4, 4)
TURN = np.linalg.qr(WAVE).Q
REPEATED = TURN * [1, 2, 2, 5] @ TURN.T  # equal but for rounding
RANK_TWO = WAVE[:, :2] @ WAVE[:2, :3]
COMPLEX = WAVE + 1j * WAVE[::-1].T
INF, NAN = np.inf, np.nan

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def logarithm(a):
    values, vectors = eigh(a)
    return vectors * np.log(values) @ vectors.T


KNOWN = {
    "largest of equal eigenvalues": (lambda a: eigvalsh(a)[-1], np.eye(2), np.eye(2) / 2),
    "sum of repeated eigenvalues": (lambda a: eigh(a).eigenvalues.sum(), REPEATED, np.eye(4)),
    "squares of repeated singular values": (lambda a: (svd(a).S ** 2).sum(), REPEATED, 2 * REPEATED),
    "squares of vanishing singular values": (lambda a: (svdvals(a) ** 2).sum(), RANK_TWO, 2 * RANK_TWO),
    "tiny singular values": (lambda a: np.log(svdvals(a)).sum(), np.diag([1, 1e-20]), np.diag([1, 1e20])),
    "nuclear norm of a rotation": (lambda a: norm(a, "nuc"), TURN, TURN),
    "nuclear norm at lost rank": (lambda a: norm(a, "nuc"), np.diag([-3.0, 0]), np.diag([-1.0, 0])),
    "spectral norm at a tie": (lambda a: norm(a, 2), np.diag([3.0, -3]), np.diag([0.5, -0.5])),
    "spectral norm at 0": (lambda a: norm(a, 2), np.zeros((2, 3)), np.zeros((2, 3))),
    "pinv at equal singular values": (lambda a: (pinv(a) * WAVE).sum(), np.eye(4), -WAVE),
    "pinv at 0": (lambda a: pinv(a).sum(), np.zeros((2, 3)), np.zeros((2, 3))),
    "lstsq at lost rank, in b": (lambda b: lstsq(RANK_TWO, b)[0].sum(), WAVE[0], pinv(RANK_TWO).sum(0)),
    "median of ties": (np.median, [2.0, 2, 2], [0, 1, 0]),
    "median beside infinities": (np.median, [INF, 1, -INF], [0, 1, 0]),
    "median of a NaN": (np.median, [NAN, 1, 2], [1, 0, 0]),
    "quantile at the end": (lambda x: np.quantile(x, 1), [3.0, 1, 2], [1, 0, 0]),
    "q at the end": (lambda q: np.quantile([0.0, 1, 5], q), 1.0, 8),
    "interp at knots": (lambda x: np.interp(x, [0, 1, 2], [0, 1, 4]).sum(), [0.0, 1, 2], [1, 3, 3]),
    "interp at infinity": (lambda x: np.interp(x, [0, 1], [0, 1]).sum(), [-INF, INF], [0, 0]),
    "interp at a jump": (lambda f: np.interp([1, 2], [0, 1, 1, 2, 2], f).sum(), np.ones(5), [0, 0, 1, 0, 1]),
    "rel_entr of a label": (lambda y: special.rel_entr([0, 0, 1], y).sum(), [0, 0.5, 0.5], [0, 0, -2]),
    "kl_div of a label": (lambda y: special.kl_div([0, 0, 1], y).sum(), [0, 0.5, 0.5], [1, 1, -1]),
    "reduceat at a tie": (lambda x: np.maximum.reduceat(x, [0, 2]).sum(), [1.0, 1, 0], [0.5, 0.5, 1]),
    "mean without the NaN": (lambda x: x.mean(where=np.isfinite(x)), [1, NAN, INF, 2], [0.5, 0, 0, 0.5]),
    "var without the NaN": (lambda x: x.var(where=np.isfinite(x)), [1, NAN, INF, 3], [-1, 0, 0, 1]),
    "std of a constant": (lambda x: x.std(where=x < 5), [2.0, 2, 7], [0, 0, 0]),
    "max of nothing": (lambda x: x.max(where=x > 5, initial=-INF), [1.0, 2], [0, 0]),
    "bincount of nothing": (lambda x: x.sum() + np.bincount([], x[:0], 2).sum(), [1.0], [1]),
    "gelu far out": (lambda x: sg.ops.gelu(x).sum(), [-1e4, 0, 1e4], [0, 0.5, 1]),
    "tanh gelu far out": (lambda x: sg.ops.gelu(x, "tanh").sum(), [-1e4, 0, 1e4], [0, 0.5, 1]),
    "attention to nothing": (lambda x: sg.ops.attention(x, x, x, [False]).sum(), WAVE, 0 * WAVE),
}


@pytest.mark.parametrize("name", KNOWN)
def test_known_gradient(name):
    function, x, expected = KNOWN[name]
    value, gradient = sg.value_and_grad(function)(np.array(x))
    assert_allclose(value, function(np.array(x)), rtol=1e-12)
    assert_allclose(gradient, expected, atol=1e-12)


def slope_along_wave(function):
    return lambda a: (sg.grad(function)(a) * WAVE[: len(a), : a.shape[1]]).sum()


@pytest.mark.parametrize(
    ("function", "a", "message"),
    [
        (lambda a: logarithm(a)[1, 0], np.eye(2), "eigenvalue 1 is repeated"),
        (lambda a: logarithm(a).sum(), REPEATED, "eigenvalue 2 is repeated"),
        (lambda a: logarithm(a).sum(), REPEATED.astype(np.float32), "eigenvalue 2 is repeated"),
        (lambda a: svd(a).U.sum(), np.stack([WAVE, REPEATED]), "singular value 2 is repeated"),
        (lambda a: svd(a, False).Vh.sum(), RANK_TWO, "is 0"),
        (slope_along_wave(lambda a: ((eigvalsh(a) - 1) ** 2).sum()), np.eye(2), "no second"),
        (slope_along_wave(lambda a: (svdvals(a) ** 2).sum()), np.diag([1.0, 0]), "no second"),
        (lambda a: eigh(a).eigenvectors.real.sum(), COMPLEX, "phase"),
        (lambda a: svd(a).U.imag.sum(), COMPLEX, "phase"),
        (lambda a: svd(a).U.sum(), WAVE[:, :2], "basis that completes"),
        (lambda a: qr(a, "complete").Q.sum(), WAVE[:, :2], "basis that completes"),
        (lambda a: qr(a).Q.sum(), RANK_TWO, "linearly dependent"),
    ],
)
def test_a_derivative_that_the_factors_do_not_determine_is_refused(function, a, message):
    with pytest.raises(LinAlgError, match=message):
        sg.grad(function)(a)


def test_columns_of_very_different_size_are_not_dependent():
    scales = np.array([1, 1e-30, 1e30, 1])
    gradient = sg.grad(lambda a: (qr(a).Q * WAVE).sum())
    assert_allclose(gradient(WAVE * scales) * scales, gradient(WAVE), atol=1e-10)


def test_lstsq_at_lost_rank_has_the_derivative_among_matrices_of_that_rank():
    sg.check_grads(lambda p, q, b: lstsq(p @ q, b, 1e-9)[0], (WAVE[:, :2], WAVE[:2, :3], WAVE[3]), order=2)


def test_a_perfect_correlation_keeps_its_second_derivative():
    for x in WAVE:
        sg.check_grads(lambda y, x=x: np.corrcoef(x, y)[0, 1], (3 * x,), order=2)


def test_an_empty_slice_spoils_no_other():
    mask = np.array([[True, True], [False, False]])
    for function, expected in [(np.mean, [0.5, 0.5]), (np.var, [-1, 1]), (np.std, [-0.5, 0.5])]:
        with np.errstate(all="ignore"):
            out, pullback = sg.vjp(lambda x, f=function: f(x, 1, where=mask), np.array([[1.0, 3], [5, 6]]))
            assert_allclose(pullback(np.ones(2))[0], [expected, [0, 0]])
        assert np.isnan(out[1])


@pytest.mark.parametrize("function", [np.cov, np.corrcoef, np.median])
@pytest.mark.parametrize("shape", [(0,), (3, 0), (0, 3), (3, 1)])
def test_too_few_observations_give_numpys_result(function, shape):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)
        assert_array_equal(sg.vjp(function, np.ones(shape))[0], function(np.ones(shape)), strict=True)


def test_masks_and_indices_may_be_refilled_before_the_backward_pass():
    mask, ids = np.array([True, False, True]), np.array([0, 2, 2])

    def total(x):
        return x.sum(where=mask) + np.bincount(ids, x)[2] + np.add.reduceat(x, ids)[0]

    _, pullback = sg.vjp(total, np.ones(3))
    mask[:], ids[:] = False, 1
    assert_array_equal(pullback(1.0)[0], [2, 2, 2])
