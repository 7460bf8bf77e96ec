"""Known answers where finite differences can't look: singular points, infinities, half precision, scale."""

import tracemalloc

import numpy as np
import pytest
from ml_dtypes import bfloat16
from scipy import special

import sparse_grad as sg
from rowtensor import COOTensor, RowTensor
from sparse_grad import ops
from tests.ops import references

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
INF = np.inf


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape)


def test_at_a_bound_of_clip_the_value_gets_the_gradient():
    # PyTorch is no oracle here: 2.13 agrees, and 2.16 does not.
    x = np.array([1.0, 2.0, 0.0, 5.0])
    np.testing.assert_array_equal(sg.grad(lambda x: np.clip(x, 1, 2).sum())(x), [1, 1, 0, 0])
    _, pullback = sg.vjp(np.clip, x, np.array([1.0, 0.0, 1.0, 0.0]), np.full(4, 2.0))
    np.testing.assert_array_equal(pullback(np.arange(1.0, 5.0)), [[1, 2, 0, 0], [0, 0, 3, 0], [0, 0, 0, 4]])


def slope(function):
    return sg.grad(lambda x: np.sum(function(x)))


@pytest.mark.parametrize("make_exponent", [int, float, np.float64, np.uint8, lambda n: np.array([n])])
def test_all_derivatives_of_a_power_at_zero(make_exponent):
    function, derivatives = (lambda x: x ** make_exponent(3)), []
    for _ in range(5):
        function = slope(function)
        derivatives.append(function(np.zeros(1)).item())
    assert derivatives == [0, 0, 6, 0, 0]


def test_mixed_derivative_of_a_power_at_exponent_zero():
    assert sg.grad(lambda y: sg.grad(np.power)(4.0, y))(0.0) == 0.25


@pytest.mark.parametrize("size", [3, 3000])
@pytest.mark.parametrize("dtype", [np.float16, bfloat16, np.float32, np.float64])
@pytest.mark.parametrize(
    "function",
    [ops.relu, lambda x: np.maximum(x, 0), lambda x: np.clip(x, 0, None), lambda x: np.where(x > 0, x, 0)],
)
def test_what_is_not_picked_gets_zero_from_an_infinite_gradient(function, dtype, size):
    x = np.resize([-1, 2], size).astype(dtype)
    out, pullback = sg.vjp(function, x)
    np.testing.assert_array_equal(out.astype(float), np.resize([0, 2], size))
    np.testing.assert_array_equal(
        pullback(np.full_like(out, INF))[0].astype(float), np.resize([0, INF], size)
    )


@pytest.mark.parametrize("size", [1, 5000])
def test_relu_keeps_nan(size):
    assert np.isnan(ops.relu(np.full(size, np.nan))).all()


@pytest.mark.parametrize(
    ("function", "x", "expected"),
    [
        (lambda x: ops.logsumexp(x, 1), [[-INF, -INF], [0, 0]], [[0, 0], [0.5, 0.5]]),
        (lambda x: ops.softmax(x) * [1, 2], [-INF, -INF], [0, 0]),
        (lambda x: ops.logcumsumexp(x)[2:], [-INF, -INF, 0, 0], [0, 0, 1.5, 0.5]),
        (lambda x: np.logaddexp(x, -INF), [-INF, 0], [0.5, 1]),
        (np.max, [1, np.nan, 2], [0, 1, 0]),
        (lambda x: np.fmax(x, [0, np.nan]), [np.nan, 1], [0, 1]),
        (np.nanmean, [1, np.nan, 2], [0.5, 0, 0.5]),
        (np.prod, [1e-200, 1e-200, 2], [2e-200, 2e-200, 0]),
        (lambda x: np.hypot(x, 0) + np.arctan2(x, 0), [0], [0]),
        (lambda x: special.xlogy(0, x) + special.xlog1py(0, x - 1), [0], [0]),
        (lambda x: ops.clip_by_norm(x, 1), [0, 0], [1, 1]),
        (lambda x: ops.clip_by_norm(x, 0), [3, 4], [0, 0]),
        (lambda x: ops.clip_by_norm(x, INF), [3, 4], [1, 1]),
        (np.linalg.det, [[1, 2], [2, 4]], [[4, -2], [-2, 1]]),
        (np.linalg.det, [[0]], [[1]]),
    ],
)
def test_known_gradients(function, x, expected):
    np.testing.assert_allclose(slope(function)(np.array(x, float)), expected)


def test_nothing_but_minus_infinity():
    x = np.full(2, -INF)
    assert ops.logsumexp(x) == ops.logsumexp(x[:0]) == -INF
    assert (ops.softmax(x).tolist(), ops.log_softmax(x).tolist()) == ([0, 0], [-INF, -INF])
    assert ops.logsumexp([INF, 1000]) == INF


@pytest.mark.parametrize("scale", [1, 1 + 2j])
def test_det_of_singular_matrices_to_second_order(scale):
    batch = np.array([[[1, 2, 3], [2, 4, 6], [0, 1, 5]], np.zeros((3, 3)), normal(3, 3)])
    sg.check_grads(np.linalg.det, (scale * batch,), order=2)


@pytest.mark.parametrize(
    "function",
    [
        np.prod,
        np.cumprod,
        np.linalg.norm,
        np.std,
        ops.logcumsumexp,
        ops.softplus,
        special.gammaln,
        np.fft.rfft,
    ],
)
def test_third_order(function):
    sg.check_grads(function, (np.array([0.5, 1.5, 2.0]),), order=3)


@pytest.mark.parametrize("dtype", [np.float16, bfloat16])
@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: np.cumsum(x, 0)[-1], 4096),
        (lambda x: np.einsum("ij->j", x), 4096),
        (lambda x: np.vecdot(x, x, axis=0), 4096),
        (lambda x: np.nansum(x, 0), 4096),
        (lambda x: np.linalg.norm(x, axis=0), 64),
        (lambda x: np.linalg.norm(x, 1, axis=0), 4096),
        (lambda x: np.var(np.concatenate([x, -x]), 0), 1),
        (lambda x: ops.softmax(x, 0)[0], 1 / 4096),
        (lambda x: ops.normalize(x, 0)[0], 1 / 64),
    ],
)
def test_half_precision_sums_in_float32(function, expected, dtype):
    out, _ = sg.vjp(function, np.ones((4096, 2), dtype))
    assert out.tolist() == [expected] * 2


def test_einsum_keeps_bfloat16():
    out, _ = sg.vjp(lambda x: np.einsum("ij,kj", x, x), np.ones((2, 3), bfloat16))
    assert out.dtype == bfloat16


def test_a_number_normalizes_to_its_sign():
    assert sg.value_and_grad(ops.normalize)(-2.0) == (-1, 0)


@pytest.mark.parametrize("dtype", [np.float16, bfloat16])
@pytest.mark.parametrize(
    "function",
    [
        lambda x: np.tile(x, (4096, 1)),
        lambda x: np.repeat(x, 4096, 0),
        lambda x: np.repeat(np.concatenate([x, x]), [4096, 0], 0),
        lambda x: np.pad(x, [(0, 4095), (0, 0)], "edge"),
        lambda x: np.cumsum(np.pad(x, [(0, 4095), (0, 0)]), 0),
        lambda x: np.outer(np.ones(4096, x.dtype), x),
        lambda x: ops.resize_nearest(x[None, None], (4096, 2)),
        lambda x: ops.resize_bilinear(x[None, None], (4096, 2)),
    ],
)
def test_half_precision_gradients_sum_in_float32(function, dtype):
    out, pullback = sg.vjp(function, np.ones((1, 2), dtype))
    assert out.dtype == dtype
    assert pullback(np.ones_like(out))[0].tolist() == [[4096, 4096]]


@pytest.mark.parametrize("axis", [None, 0, 1, -1])
def test_clip_by_norm_of_a_row_tensor_is_that_of_its_dense_equivalent(axis):
    sparse = RowTensor([3, 1, 3, 0], normal(4, 2) * [[1], [1], [1], [0]], (5, 2))
    clipped = ops.clip_by_norm(sparse, 0.5, axis)
    assert clipped.indices.tolist() == [0, 1, 3]
    np.testing.assert_allclose(clipped.to_dense(), references.clip_by_norm(sparse.to_dense(), 0.5, axis))


def test_clip_by_norm_sums_duplicates_first_and_does_not_overflow():
    assert ops.clip_by_norm(RowTensor([0, 0], [3.0, 4.0], (2,)), 3.5).values.tolist() == [3.5]
    assert ops.clip_by_norm(COOTensor([[0, 1], [0, 1]], [3.0, 4.0], (2, 2)), 3.5).values.tolist() == [3.5]
    assert ops.clip_by_norm(RowTensor([0, 0], np.float16([6e4, 6e4]), (1,)), 2).values.tolist() == [2]
    np.testing.assert_allclose(ops.clip_by_norm(np.float32([3e30, 4e30]), 5), [3, 4], rtol=1e-6)


def test_clip_by_norm_of_a_sparse_gradient_is_differentiable():
    gradient = sg.grad(lambda table: np.sum(table[[2, 0, 2]] ** 3))
    sg.check_grads(lambda table: ops.clip_by_norm(gradient(table), 0.1).to_dense(), (normal(4, 2),))


@pytest.mark.parametrize("solve", [ops.solve_triangular, ops.cholesky_solve])
def test_the_other_triangle_is_not_read(solve):
    lower, b = np.tril(normal(3, 3)) + 3 * np.eye(3), normal(3)
    dirty = lower + np.triu(np.full((3, 3), np.nan), 1)
    loss = sg.value_and_grad(lambda a: np.sum(solve(a, b)))
    np.testing.assert_equal(loss(dirty), loss(lower))


def test_tridiagonal_solve_pivots_and_takes_linear_memory():
    assert ops.solve_tridiagonal([1], [0, 0], [1], [2, 3]).tolist() == [3, 2]
    n = 20_000
    arrays = np.ones(n - 1), np.full(n, 4.0), np.ones(n - 1), np.ones(n)
    tracemalloc.start()
    gradients = sg.grad(lambda *xs: ops.solve_tridiagonal(*xs).sum(), wrt=range(4))(*arrays)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 40 * 8 * n
    np.testing.assert_allclose([g[n // 2] for g in gradients], [-1 / 36, -1 / 36, -1 / 36, 1 / 6])


def test_lstsq_is_accurate_when_ill_conditioned_and_shortest_when_singular():
    a, x = np.vander(np.linspace(0, 1, 30), 12), normal(12)
    np.testing.assert_allclose(ops.lstsq(a, a @ x), x, atol=1e-6)
    np.testing.assert_allclose(ops.lstsq(np.ones((3, 2)), [2, 2, 2]), [1, 1])


def test_lstsq_has_a_gradient_in_l2_at_zero():
    assert sg.grad(lambda l2: ops.lstsq([[2.0]], [6.0], l2).sum())(0.0) == pytest.approx(-12 / 16)


def test_a_large_einsum_equals_matmul():
    x = normal(40, 20, 16)
    found, expected = (
        sg.value_and_grad(lambda x, f=f: np.sin(f(x)).sum())(x)
        for f in (lambda x: np.einsum("bfd,bgd->bfg", x, x), lambda x: x @ x.mT)
    )
    assert found[0] == pytest.approx(expected[0])
    np.testing.assert_allclose(found[1], expected[1], atol=1e-11)


@pytest.mark.parametrize("axis", [1, 2])
@pytest.mark.parametrize("order", ["C", "F"])
def test_a_large_take_on_a_later_axis(axis, order):
    x, indices = np.asarray(normal(30, 7, 9), order=order), np.int32([[6, -1, 0], [3, -7, 3]])
    out, pullback = sg.vjp(lambda x: np.take(x, indices, axis), x)
    expected = np.zeros_like(x)
    np.add.at(expected, (*[slice(None)] * axis, indices), np.sin(out))
    np.testing.assert_array_equal(out, np.take(x, indices, axis))
    np.testing.assert_allclose(pullback(np.sin(out))[0], expected)


def test_ps_roi_pool_reads_one_channel_for_each_bin():
    features = np.arange(16.0).reshape(1, 1, 4, 4) + 100 * np.arange(4).reshape(1, 4, 1, 1)
    assert ops.ps_roi_pool(features, [[0, 0, 0, 3, 3]], 2).tolist() == [[[[2.5, 104.5], [210.5, 312.5]]]]


def test_a_mask_may_be_refilled_before_the_backward_pass():
    mask = np.array([True, False])
    _, pullback = sg.vjp(lambda x: np.where(mask, x, 0), np.ones(2))
    mask[:] = False
    assert pullback(np.ones(2))[0].tolist() == [1, 0]


IMAGES = np.ones((1, 4, 2, 2))


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda x: np.exp(x, where=x > 0), TypeError, "where"),
        (lambda x: np.max(x, where=x > 0), ValueError, "needs initial"),
        (lambda x: np.var(x, where=[1, 0]), TypeError, "where must hold booleans"),
        (lambda x: np.sum(x, where=[True] * 3), ValueError, "where of shape"),
        (lambda x: np.var(x, ddof=1, correction=1), ValueError, "not both"),
        (lambda x: np.cumsum(x, out=np.empty(4)), TypeError, "in place"),
        (lambda x: np.clip(x, 0, 1, out=np.empty((2, 2))), TypeError, "in place"),
        (lambda x: np.nan_to_num(x, copy=False), TypeError, "copy=False"),
        (lambda x: np.sort(x, order="a"), TypeError, "order"),
        (lambda x: np.pad(x, 1, "median"), TypeError, "median"),
        (lambda x: np.pad(x, 1, "reflect", reflect_type="odd"), TypeError, "reflect_type"),
        (lambda x: np.pad(x, 1, "edge", constant_values=1), ValueError, "constant_values"),
        (lambda x: np.pad(x, 1, constant_values=x[0, 0]), TypeError, "gradient|not differentiable"),
        (lambda x: np.pad(x, 0.5), TypeError, "pad_width"),
        (lambda x: np.linalg.norm(x, 3), ValueError, "ord=3"),
        (lambda x: np.linalg.qr(x, "raw"), TypeError, "raw"),
        (lambda x: np.linalg.svd(x, hermitian=True), TypeError, "hermitian"),
        (lambda x: np.linalg.multi_dot([x]), ValueError, "two or more"),
        (lambda x: np.subtract.reduce(x), TypeError, "subtract.reduce has no gradient rule"),
        (lambda x: np.add.reduceat(x, [0, 2]), IndexError, "holds 2"),
        (lambda x: np.dsplit(x, 2), ValueError, "3 or more axes"),
        (lambda x: np.interp(x, [1, 0], [0, 1]), ValueError, "xp must not decrease"),
        (lambda x: np.quantile(x, 0 * x[0], method="lower"), TypeError, "q is differentiable only"),
        (lambda x: np.cov(x, aweights=[1, -1]), ValueError, "negative"),
        (lambda x: ops.gelu(x, "erf"), ValueError, "approximate"),
        (lambda x: ops.attention(x, x, x[:1]), ValueError, "must have shapes"),
        (lambda x: ops.attention(x, x, x, np.ones(2)), TypeError, "mask must hold booleans"),
        (lambda x: ops.attention(x, x, x, [True] * 3), ValueError, "mask of shape"),
        (lambda x: np.linalg.eig(x), TypeError, "eig has no gradient rule"),
        (lambda x: np.einsum("ij,jk", x), ValueError, "2 operands, got 1"),
        (lambda x: np.einsum("ijk", x), ValueError, "subscripts"),
        (lambda x: np.einsum("ij", x, dtype=float), TypeError, "dtype"),
        (lambda x: np.tensordot(x, np.ones((4, 1))), ValueError, "don't match"),
        (lambda x: np.average(x, 0, [1, 2, 3]), ValueError, "weights"),
        (lambda x: np.fft.fftn(x, (2,), (0, 1)), ValueError, "s and axes"),
        (lambda x: ops.zeta(x + 2, 1.0), TypeError, "zeta is not differentiable"),
        (lambda x: ops.polygamma(-1, x), ValueError, "n must not be negative"),
        (lambda x: ops.polygamma(0.5, x), TypeError, "n must be an integer"),
        (lambda x: ops.relu(1j * x), TypeError, "must be real"),
        (lambda x: ops.softmax(1j * x), TypeError, "must be real"),
        (lambda x: ops.polar(1j * x, 1), TypeError, "magnitude must be real"),
        (lambda x: ops.normalize(x, eps=-1), ValueError, "eps"),
        (lambda x: ops.clip_by_norm(x, -1), ValueError, "max_norm"),
        (lambda x: ops.solve_triangular(x[:1], [1]), ValueError, "a must be a square"),
        (lambda x: ops.solve_triangular(0 * x, [1, 1]), np.linalg.LinAlgError, "singular"),
        (lambda x: ops.cholesky_solve(x, [1, 1, 1]), ValueError, r"b must .* got \(3,\)"),
        (lambda x: ops.solve_tridiagonal(x, x, [1], [1, 1]), ValueError, "below must be one shorter"),
        (lambda x: ops.solve_tridiagonal([1], x[0], [1], [1, 1]), np.linalg.LinAlgError, "singular"),
        (lambda x: ops.lstsq(x, [1, 1], -1), ValueError, "l2"),
        (lambda x: ops.resize_bilinear(x, 2), ValueError, "x must have shape"),
        (lambda x: ops.resize_nearest(IMAGES * x, (0, 2)), ValueError, "size"),
        (lambda x: ops.resize_nearest(IMAGES * x, (1, 2, 3)), ValueError, "size"),
        (lambda x: ops.ps_roi_pool(IMAGES * x, [[0, 0, 0, 1, 1]], 3), ValueError, "4 channels"),
        (lambda x: ops.ps_roi_pool(IMAGES * x, [[1, 0, 0, 1, 1]], 2), IndexError, "image 1 of a batch of 1"),
        (lambda x: ops.ps_roi_pool(IMAGES * x, [[0, 0, 0, INF, 1]], 2), ValueError, "finite"),
        (lambda x: ops.ps_roi_pool(IMAGES * x, [[0, 0, 1, 1]], 2), ValueError, "rois must have shape"),
    ],
)
def test_what_is_not_supported_raises(function, error, message):
    with pytest.raises(error, match=message):
        sg.vjp(function, np.ones((2, 2)))
