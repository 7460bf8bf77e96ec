"""Calls that NumPy users write without a thought give the gradient, or say what to write instead."""

import warnings

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import sparse_grad as sg

X = np.array([[1.0, 2.0, 4.0], [0.5, -1.0, 3.0]])


@pytest.mark.parametrize(
    "product", [lambda d, w: d @ w, np.matmul, lambda d, w: d.dot(w), lambda d, w: d.iloc[0] @ w]
)
def test_a_product_that_pandas_computes_advises_to_numpy(product):
    frame = pytest.importorskip("pandas").DataFrame(X)
    with pytest.raises(TypeError, match=r"\.to_numpy\(\)"):
        sg.grad(lambda w: product(frame, w).sum())(X[0])
    assert_array_equal(sg.grad(lambda w: (frame.to_numpy() @ w).sum())(X[0]), X.sum(0))


@pytest.mark.parametrize(
    ("spelled", "short"),
    [
        (lambda x: np.cross(x, X**2, axis=None), lambda x: np.cross(x, X**2)),
        (lambda x: np.cross(x, X**2, -1, -1, -1, None), lambda x: np.cross(x, X**2)),
        (lambda x: np.sum(x, axis=0, keepdims=np._NoValue), lambda x: np.sum(x, 0)),
        (lambda x: np.diff(x, prepend=np._NoValue), np.diff),
        (lambda x: np.var(x, axis=None, correction=np._NoValue), np.var),
    ],
)
def test_an_argument_at_numpys_default_is_as_if_left_out(spelled, short):
    (found, pullback), (expected, expected_pullback) = sg.vjp(spelled, X), sg.vjp(short, X)
    assert_array_equal(found, spelled(X), strict=True)
    assert_array_equal(pullback(found), expected_pullback(expected))


@pytest.mark.parametrize(
    "part",
    [
        lambda w: w[3],
        lambda w: w[np.int64(3), 2],
        lambda w: w[:100] + w[100:200],
        lambda w: w[:, [1]],
        lambda w: w.reshape(-1)[5],
        lambda w: np.take(w, [3]),
        lambda w: np.take_along_axis(w, np.zeros((1, 16), int), 0),
    ],
)
def test_a_dense_gradient_for_a_small_part_of_a_large_table_warns(part):
    w = sg.Parameter(np.zeros((2**20, 16), np.float32))
    with pytest.warns(sg.DensifyWarning, match="64 MiB") as caught:
        assert type(sg.grad(lambda: part(w).sum(), wrt=w)()) is np.ndarray
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize(
    "part", [lambda w: w[1:], lambda w: w.reshape(-1, 8)[:, 0], lambda w: w[3] + w.sum()]
)
def test_a_gradient_that_is_dense_by_nature_does_not_warn(part):
    w = sg.Parameter(np.zeros((2**20, 16), np.float32))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert sg.grad(lambda: part(w).sum(), wrt=w)().any()
