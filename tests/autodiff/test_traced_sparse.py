"""Sparse values inside a differentiation: built by the user, as tangents, and combined with each other."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import rowtensor as rt
import sparse_grad as sg

TABLE = np.random.default_rng(0).standard_normal((5, 2))
IDS, COLUMNS = np.array([3, 1, 3]), np.array([0, 1, 0])
KEYS = pytest.mark.parametrize("key", [IDS, (IDS, COLUMNS)], ids=["rows", "elements"])
DIRECTIONS = {
    "rows": lambda shape: rt.RowTensor([3, 0, 3], [[1.0, 2], [3, 4], [5, 6]], shape),
    "elements": lambda shape: rt.COOTensor([[3, 0], [1, 1], [3, 0], [4, 1]], [1.0, 2, 3, 4], shape),
    "none": lambda shape: rt.RowTensor([], np.empty((0, 2)), shape),
}


def cubes(key):
    return lambda table: np.sum(table[key] ** 3)


@pytest.mark.parametrize(
    ("forward", "bprop"),
    [
        (lambda t: t[IDS], lambda t, out, dout: rt.RowTensor(IDS, dout, t.shape)),
        (
            lambda t: t[IDS, COLUMNS],
            lambda t, out, dout: rt.COOTensor(np.c_[IDS, COLUMNS], values=dout, shape=t.shape),
        ),
    ],
)
def test_a_custom_op_with_a_sparse_gradient_nests(forward, bprop):
    op = sg.custom_op(forward, bprop)
    sg.check_grads(lambda t: op(t) ** 3, (TABLE,), order=3)
    assert_array_equal(sg.jvp(op, (TABLE,), (2 * TABLE,))[1], forward(2 * TABLE))


def test_constructors_check_their_arguments_beside_traced_values():
    with pytest.raises(IndexError, match=r"indices\[0\] is 3"):
        sg.vjp(lambda values: rt.RowTensor(IDS, values, (2,)), np.ones(3))
    assert type(rt.RowTensor(IDS, sg.Parameter(np.ones(3)), (4,))) is rt.RowTensor


def test_the_values_of_a_sparse_matrix_can_be_learned():
    def products(values, table):
        a = rt.COOTensor(np.c_[COLUMNS, IDS], values, (2, 5))
        return sg.sparse_matmul(a, table), a @ TABLE, table @ a

    values = np.array([1.0, 2, 4])
    dense = rt.COOTensor(np.c_[COLUMNS, IDS], values, (2, 5)).to_dense()
    found, _ = sg.vjp(products, values, TABLE)
    for product, expected in zip(found, (dense @ TABLE, dense @ TABLE, TABLE @ dense), strict=True):
        assert_allclose(product, expected)
    sg.check_grads(products, (values, TABLE), order=2)


HESSIAN_TIMES = [
    lambda f, table, v: sg.jvp(sg.grad(f), (table,), (v,))[1],
    lambda f, table, v: sg.vjp(sg.grad(f), table)[1](v)[0],
    lambda f, table, v: sg.grad(lambda t: (sg.grad(f)(t) * v).sum())(table),
    lambda f, table, v: sg.grad(lambda t: (v * sum([sg.grad(f)(t)])).sum())(table),
]


@KEYS
@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("hessian_times", HESSIAN_TIMES)
def test_a_sparse_direction_is_never_made_dense(hessian_times, direction, key):
    table = np.zeros((2**19, 2))
    table[:5] = TABLE
    v = DIRECTIONS[direction](table.shape)
    tracemalloc.start()
    try:
        product = hessian_times(cubes(key), table, v)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < table.nbytes / 8
    uses = np.zeros_like(TABLE)
    np.add.at(uses, key, 1)
    assert_allclose(product.to_dense()[:5], 6 * uses * TABLE * v.to_dense()[:5])


@KEYS
def test_adding_a_number_would_make_it_dense(key):
    with pytest.raises(TypeError, match="to_dense"):
        sg.vjp(lambda t: sg.grad(cubes(key))(t) + 1, TABLE)


@KEYS
def test_division_by_an_array(key):
    def preconditioned(table):
        return sg.grad(cubes(key))(table) / (1 + table**2)

    assert_allclose(sg.vjp(preconditioned, TABLE)[0].to_dense(), preconditioned(TABLE).to_dense())
    sg.check_grads(preconditioned, (TABLE,))


def test_a_hook_may_overwrite_a_sparse_gradient():
    def erase(gradient):
        gradient.values[...] = 0

    def f(a, b):
        return np.sum(2 * (b[IDS] + sg.grad_hook(a, erase)[IDS]))

    of_a, of_b = sg.grad(f, wrt=(0, 1))(TABLE, TABLE)
    assert_array_equal(of_a.values, 0)
    assert_array_equal(of_b.values, 2)


def test_the_total_weight_of_a_half_precision_bag_does_not_overflow():
    table, weights = np.float16([[0], [1024]]), np.full((1, 2), 2**15, np.float16)

    def mean(weights):
        return sg.embedding_bag(table, [[0, 1]], weights=weights, mode="mean")

    assert sg.jvp(mean, (weights,), (np.float16([[0, 128]]),))[1] == 1
