import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

import rowtensor as rt
import sparse_grad as sg

RNG = np.random.default_rng(0)
TABLE = RNG.standard_normal((6, 3))
IDS = np.array([4, 0, 4, 1, 5, 0, 2])
OFFSETS = np.array([0, 3, 3, 6, 7])
WEIGHTS = RNG.uniform(0.5, 2, 7)


def cubed(f):
    def cube(*args):
        out = f(*args)
        return out * out * out

    return cube


def check_jvp(f, *args):
    tangents = [np.random.default_rng(1).standard_normal(np.shape(arg)) for arg in args]
    above, below = (f(*[a + h * t for a, t in zip(args, tangents, strict=True)]) for h in (1e-6, -1e-6))
    assert_allclose(sg.jvp(f, args, tangents)[1], (above - below) / 2e-6, rtol=1e-5, atol=1e-6)


def test_lookup_in_a_shard():
    table = np.arange(8.0).reshape(4, 2)
    out, pullback = sg.vjp(lambda t: sg.embedding_lookup(t, [[5, 2], [8, 5]], row_offset=4), table)
    gradient = pullback(np.ones_like(out))[0].coalesce()
    assert_array_equal(out, [[[2, 3], [0, 0]], [[0, 0], [2, 3]]])
    assert_array_equal(gradient.indices, [1])
    assert_array_equal(gradient.values, [[2, 2]])


@pytest.mark.parametrize("table", [TABLE, TABLE[:, 0], TABLE.reshape(6, 1, 3), TABLE * (1 + 2j)])
@pytest.mark.parametrize("ids", [IDS, IDS[:6].reshape(2, 3), 4, []])
@pytest.mark.parametrize("options", [{}, {"padding_idx": 0}, {"row_offset": 2}])
def test_lookup_to_second_order(table, ids, options):
    f = cubed(lambda t: sg.embedding_lookup(t, ids, **options))
    sg.check_grads(f, (table,), order=2)
    check_jvp(f, table)


@pytest.mark.parametrize("table", [TABLE, TABLE[:, 0]])
@pytest.mark.parametrize("padding_idx", [None, 0, 2])
@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_bag_to_second_order(table, padding_idx, mode):
    @cubed
    def f(t, w=None):
        return sg.embedding_bag(t, IDS, OFFSETS, mode=mode, weights=w, padding_idx=padding_idx)

    cases = [(f, table)]
    if mode != "max":
        cases += [(f, table, WEIGHTS), (lambda w: f(table, w), WEIGHTS), (lambda t: f(t, WEIGHTS), table)]
    for function, *args in cases:
        sg.check_grads(function, args, order=2)
        check_jvp(function, *args)


def test_weighted_mean_of_zero_weights_has_zero_gradients():
    def f(t, w):
        return sg.embedding_bag(t, [[0, 1]], mode="mean", weights=w).sum()

    args = (np.array([2.0, 4.0, 10.0]), np.zeros((1, 2)))
    table, weights = sg.grad(f, wrt=(0, 1))(*args)
    assert_array_equal(table.coalesce().indices, [0, 1])
    assert_array_equal([table.values, weights[0]], np.zeros((2, 2)))
    assert sg.jvp(f, args, (np.ones(3), np.ones((1, 2))))[1] == 0


def test_bag_gradient_is_not_expanded_even_through_a_reshape():
    ids = np.arange(1000).reshape(2, 500) % 10
    gradient = sg.grad(lambda t: sg.embedding_bag(2 * t.reshape(10, 256), ids).sum())(np.ones((10, 2, 128)))
    assert gradient.nbytes < ids.size * 256
    assert_array_equal(gradient.to_dense(), np.full((10, 2, 128), 200))


@pytest.mark.parametrize(
    "use",
    [
        lambda t, ids, offsets, w: sg.embedding_lookup(t, ids),
        lambda t, ids, offsets, w: sg.embedding_bag(t, ids, offsets, weights=w, mode="mean"),
        lambda t, ids, offsets, w: t[ids],
        lambda t, ids, offsets, w: t[ids, ids % 3],
        lambda t, ids, offsets, w: t.T[:, ids],
        lambda t, ids, offsets, w: np.take(t.T, ids, axis=1),
        lambda t, ids, offsets, w: np.take_along_axis(t, ids[:, None], axis=0),
        lambda t, ids, offsets, w: sg.ops.gather(t.T, ids, axis=1),
        lambda t, ids, offsets, w: sg.ops.index_add(t, ids[:6], t),
        lambda t, ids, offsets, w: sg.ops.set_slice(t, ids, 0.0),
        lambda t, ids, offsets, w: sg.segment_max(t, ids[:6]),
    ],
)
def test_buffers_may_be_refilled_after_the_forward_pass(use):
    buffers = IDS.copy(), OFFSETS.copy(), WEIGHTS.copy()
    out, pullback = sg.vjp(lambda t: use(t, *buffers), TABLE)
    dout = np.arange(out.size, dtype=float).reshape(out.shape)
    (expected,) = sg.vjp(lambda t: use(t, IDS, OFFSETS, WEIGHTS), TABLE)[1](dout)
    for buffer in buffers:
        buffer[:] = 0
    assert_array_equal(rt.to_dense(pullback(dout)[0]), rt.to_dense(expected))


@pytest.mark.parametrize("factor", [1, 1 + 2j])
@pytest.mark.parametrize(
    "convert",
    [scipy.sparse.csr_array, scipy.sparse.csc_matrix, scipy.sparse.coo_array, rt.COOTensor.from_dense],
)
def test_sparse_matmul(convert, factor):
    a = np.array([[0, 2, 0, 0, 1, 0], [0] * 6, [0, 3, 0, 0, 0, 0]]) * factor
    out, pullback = sg.vjp(lambda t: sg.sparse_matmul(convert(a), t), TABLE)
    (gradient,) = pullback(out)
    assert_allclose(out, a @ TABLE)
    assert_array_equal(gradient.coalesce().indices, [1, 4])
    assert_allclose(gradient.to_dense(), (a.conj().T @ out).real)


def test_sparse_matmul_checks_its_operands():
    with pytest.raises(ValueError, match="table of 5 rows"):
        sg.sparse_matmul(scipy.sparse.eye_array(5), TABLE)
    with pytest.raises(TypeError, match="got ndarray"):
        sg.sparse_matmul(np.eye(6), TABLE)


@pytest.mark.parametrize(
    ("reduce", "data", "ids", "expected"),
    [
        (sg.segment_prod, [3, 0, 5], [0, 0, 0], [0, 15, 0]),
        (sg.segment_prod, [3, 0, 0], [0, 0, 0], [0, 0, 0]),
        (sg.segment_prod, [1e-200, 1e-200], [0, 0], [1e-200, 1e-200]),
        (sg.segment_prod, [[1, 0], [2, 3], [0, 0], [4, 5]], [0, 0, 1, -1], [[2, 3], [1, 0], [1, 1], [0, 0]]),
        (sg.segment_max, [4, 4, 1], [0, 0, 0], [0.5, 0.5, 0]),
        (sg.segment_sum, [3, 8], [0, -1], [1, 0]),
    ],
)
def test_known_segment_gradients_plain_and_nested(reduce, data, ids, expected):
    data = np.array(data, float)
    gradient_of = sg.grad(lambda x: reduce(x, ids, 3).sum())
    with np.errstate(over="ignore"):  # empty segments of a maximum
        assert_array_equal(gradient_of(data), expected)
        assert_array_equal(sg.vjp(gradient_of, data)[0], expected)


@pytest.mark.parametrize("kind", ["sum", "mean", "prod", "max", "min"])
@pytest.mark.parametrize("ids", [[1, 0, 1, -1, 1, 0], [0] * 6, np.arange(18).reshape(6, 3) % 2])
def test_segments_to_third_order(kind, ids):
    f = cubed(lambda x: getattr(sg, f"segment_{kind}")(x, ids))
    sg.check_grads(f, (TABLE,), order=3)
    check_jvp(f, TABLE)


def test_hessian_of_a_product_is_exact_at_zeros():
    gradient_of = sg.grad(lambda x: sg.segment_prod(x, [0, 0, 0]).sum())
    _, pullback = sg.vjp(gradient_of, np.array([0.0, 0.0, 5.0]))
    assert_array_equal([pullback(row)[0] for row in np.eye(3)], [[0, 5, 0], [5, 0, 0], [0, 0, 0]])


@pytest.mark.parametrize("reduce", [sg.segment_prod, sg.segment_max, sg.segment_min])
def test_complex_segments_are_refused(reduce):
    with pytest.raises(TypeError, match="complex"):
        sg.vjp(lambda x: reduce(x, [0]), np.array([1j]))
