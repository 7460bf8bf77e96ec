import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import rowtensor as rt
import sparse_grad as sg

X = np.random.default_rng(0).standard_normal((4, 3, 5))
POSITIONS = np.arange(X.size).reshape(X.shape)
IDS = np.array([[2, 0], [2, -1]])
DENSE, ROWS, COO = np.ndarray, rt.RowTensor, rt.COOTensor
s = np.s_


def check_selection(f, reference, kind):
    """`f` must pick what `reference` picks, and send each gradient back to where its value came from."""
    out, pullback = sg.vjp(f, X)
    assert_array_equal(out, reference(X), strict=True)
    dout = np.arange(1.0, np.size(out) + 1).reshape(np.shape(out))
    (gradient,) = pullback(dout)
    assert type(gradient) is kind
    expected = np.bincount(np.ravel(reference(POSITIONS)), dout.ravel(), X.size).reshape(X.shape)
    assert_array_equal(rt.to_dense(gradient), expected)
    assert_array_equal(sg.jvp(f, (X,), (POSITIONS,))[1], reference(POSITIONS))


@pytest.mark.parametrize(
    ("key", "kind"),
    [
        *[
            (key, DENSE)
            for key in [1, (), s[::-2], s[..., None, 1:4], s[1, 2, 3], X > 0, X[:, 0, 0] > 0, True]
        ],
        *[(key, DENSE) for key in [s[:, IDS], s[IDS, :, IDS], s[None, IDS], s[IDS, True], s[0, :, [1, 1]]]],
        *[(key, ROWS) for key in [IDS, [1, 1], [], range(2), np.array(1), IDS.astype(np.int8), s[IDS, :]]],
        *[(key, ROWS) for key in [s[IDS, ..., 1], s[IDS, 1:, None], np.array([3], np.uint64)]],
        *[
            (key, COO)
            for key in [s[IDS, IDS], s[IDS, -1], s[0, IDS], s[IDS, [0, 1], -2], s[IDS, 0, 1:], s[[], []]]
        ],
    ],
)
def test_getitem(key, kind):
    check_selection(lambda x: x[key], lambda x: x[key], kind)


@pytest.mark.parametrize(
    ("f", "kind"),
    [
        (lambda x: np.take(x, IDS, axis=0), ROWS),
        (lambda x: x.take(2, axis=-3), ROWS),
        (lambda x: np.take(x, IDS * 7, axis=0, mode="wrap"), ROWS),
        (lambda x: np.take(x, IDS * 7, axis=1, mode="clip"), DENSE),
        (lambda x: np.take(x, IDS), DENSE),
        (lambda x: np.take_along_axis(x, IDS.reshape(4, 1, 1), axis=-1), DENSE),
        (lambda x: np.take_along_axis(x, IDS.ravel(), axis=None), DENSE),
        (lambda x: x.reshape(5, -1, order="F"), DENSE),
        (lambda x: x.transpose(-1, 0, 1).flatten(), DENSE),
        (lambda x: np.moveaxis(x, (0, 1), (-1, 0)).mT, DENSE),
        (lambda x: np.concatenate([x, x[:, :1]], axis=-2), DENSE),
        (lambda x: np.concatenate([x, x[0]], axis=None), DENSE),
        (lambda x: np.stack(np.array_split(x, 3, axis=2)[:2], axis=-1), DENSE),
        (lambda x: np.hstack(np.split(x, [2, 1], axis=1)), DENSE),
        (lambda x: np.vstack([x[0, 0], x[1]]), DENSE),
        (lambda x: np.column_stack([x[0, :, 0], x[1]]), DENSE),
        (lambda x: np.broadcast_to(np.expand_dims(x, (0, -1)), (2, 4, 3, 5, 2)), DENSE),
    ],
)
def test_numpy_functions_that_select(f, kind):
    check_selection(f, f, kind)


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_gather(axis):
    ids = np.abs(IDS)
    check_selection(
        lambda x: sg.ops.gather(x, ids, axis), lambda x: x.take(ids, axis), DENSE if axis else ROWS
    )


@pytest.mark.parametrize(("axis", "batch_dims"), [(None, 1), (1, 1), (2, 1), (-1, -2)])
def test_gather_with_a_batch_axis(axis, batch_dims):
    ids = np.arange(16).reshape(4, 2, 2) % 3

    def reference(x):
        return np.stack([row.take(i, (axis or 1) % 3 - 1) for row, i in zip(x, ids, strict=True)])

    check_selection(lambda x: sg.ops.gather(x, ids, axis, batch_dims), reference, DENSE)


@pytest.mark.parametrize(("depth", "kind"), [(0, DENSE), (1, ROWS), (2, COO), (3, COO)])
def test_gather_nd(depth, kind):
    ids = np.array([[3, 1, 4], [0, 2, 0], [3, 1, 4]])[:, :depth]
    check_selection(lambda x: sg.ops.gather_nd(x, ids), lambda x: np.stack([x[tuple(i)] for i in ids]), kind)


@pytest.mark.parametrize(
    ("f", "error"),
    [
        (lambda x: x[[4]], IndexError),
        (lambda x: x[[-5]], IndexError),
        (lambda x: x[np.array([2**64 - 1], np.uint64), 0], IndexError),
        (lambda x: x[np.array([1.0])], IndexError),
        (lambda x: sg.ops.gather(x, [-1]), IndexError),
        (lambda x: sg.ops.gather(x, [3], axis=1), IndexError),
        (lambda x: sg.ops.gather(x, [1.0], axis=1), TypeError),
        (lambda x: sg.ops.gather(x, [[0]], batch_dims=1), ValueError),
        (lambda x: sg.ops.gather(x, [[0]] * 4, axis=0, batch_dims=1), ValueError),
        (lambda x: sg.ops.gather_nd(x, [[0, 3]]), IndexError),
        (lambda x: sg.ops.gather_nd(x, [[0] * 4]), ValueError),
        (lambda x: sg.ops.index_add(x, [0, 1], x), ValueError),
        (lambda x: np.split(x, 3), ValueError),
    ],
)
def test_bad_indices(f, error):
    with pytest.raises(error):
        sg.vjp(f, X)


@pytest.mark.parametrize("updates", [X[:3], X[0, 0]])
def test_index_add(updates):
    expected = X.copy()
    np.add.at(expected, [2, 0, 2], updates)
    assert_allclose(sg.ops.index_add(X, [2, 0, 2], updates), expected)
    sg.check_grads(lambda x, u: sg.ops.index_add(x * x, [2, 0, 2], u * u), (X, updates), order=2)


@pytest.mark.parametrize(("key", "value"), [(s[1:, 0], X[0]), ([1, 1, 0], X[:3]), (X > 0, 2.0), (0, X[:1])])
def test_set_slice(key, value):
    expected = X.copy()
    expected[key] = value
    assert_array_equal(sg.ops.set_slice(X, key, value), expected)
    sg.check_grads(lambda x, v: sg.ops.set_slice(x * x, key, v * v), (X, value), order=2)


def test_floats_written_into_integers_keep_their_gradient():
    assert sg.grad(lambda v: sg.ops.set_slice(np.arange(3), 0, v).sum())(0.5) == 1
    assert sg.ops.index_add(np.zeros(2, np.float32), [0], [1.0]).dtype == np.float32


@pytest.mark.parametrize("product", [np.matmul, np.dot])
@pytest.mark.parametrize("left", [(3,), (2, 3), (4, 1, 2, 3), (0, 3)])
@pytest.mark.parametrize("right", [(3,), (3, 1), (3, 2), (5, 3, 2)])
def test_products(product, left, right):
    rng = np.random.default_rng(0)
    a, b = (rng.standard_normal(shape) + 1j * rng.standard_normal(shape) for shape in (left, right))
    assert_allclose(sg.vjp(product, a, b)[0], product(a, b))
    sg.check_grads(product, (a, b), order=2)


@pytest.mark.parametrize("axis", [1, 2])
@pytest.mark.parametrize("indices", [[5, -1, 0, 2], [5, -1, 0, 7], [3]], ids=["distinct", "repeated", "few"])
def test_a_large_take_on_a_later_axis(axis, indices):
    rng = np.random.default_rng(0)
    x = rng.random((900, 8, 8))
    out, pullback = sg.vjp(lambda x: np.take(x, indices, axis) + np.take(2 * x, indices, axis), x)
    dout, expected = rng.random(out.shape), np.zeros_like(x)
    np.add.at(expected, (slice(None),) * axis + (indices,), 3 * dout)
    np.testing.assert_allclose(pullback(dout)[0], expected)
