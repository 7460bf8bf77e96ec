"""sparse_matmul reuses its work on a matrix, but never once the matrix has changed."""

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

import rowtensor as rt
import sparse_grad as sg
from tests.costs import tracing_memory
from tests.rowtensor.samples import allocating_less_than

DENSE = np.array([[1.0, 2, 0], [0, 3, 4], [5, 0, 6]])
TABLE = np.sin(np.arange(6.0)).reshape(3, 2)
FORMATS = ["csr", "csc", "coo", "lil", "dok", "dia"]


def assert_products(a):
    dense = a.toarray() if scipy.sparse.issparse(a) else a.to_dense()
    for product, matrix in [(lambda x: sg.sparse_matmul(a, x), dense), (lambda x: (x.T @ a).T, dense.T)]:
        for table in (TABLE, TABLE[:, 0], TABLE.astype(np.float32)):
            out, pullback = sg.vjp(product, table)
            assert_allclose(out, matrix @ table, rtol=1e-5)
            assert_allclose(rt.to_dense(pullback(out)[0]), matrix.T @ out, rtol=1e-5)


@pytest.mark.parametrize(
    ("layout", "change"),
    [
        *((layout, lambda a: a.setdiag([7, 8, 9])) for layout in FORMATS),
        *((layout, lambda a: a.data.put(3, -1)) for layout in ("csr", "csc", "coo", "bsr")),
        *((layout, lambda a: a.indices.put(0, 1 if a.format == "csc" else 2)) for layout in ("csr", "csc")),
        ("csr", lambda a: a.indptr.put(1, 1)),
        ("coo", lambda a: a.row.put(0, 1)),
        ("coo", lambda a: setattr(a, "data", a.data.view(np.int64) >> 50)),
    ],
)
def test_a_change_in_place_is_seen(layout, change):
    a = scipy.sparse.coo_array(DENSE).asformat(layout)
    assert_products(a)
    change(a)
    assert not np.array_equal(a.toarray(), DENSE)
    assert_products(a)


def test_a_change_to_the_values_that_a_tensor_borrows_is_seen():
    values = np.arange(4.0)
    a = rt.COOTensor([[2, 0], [0, 1], [2, 0], [1, 1]], values, (3, 3))
    assert_products(a)
    values[0] = 5
    assert_products(a)


def test_the_backward_pass_uses_the_matrix_of_its_forward_pass():
    a = scipy.sparse.csr_array(DENSE)
    _, pullback = sg.vjp(lambda x: sg.sparse_matmul(a, x), TABLE)
    a.data *= 2
    assert_products(a)
    assert_allclose(pullback(TABLE)[0].to_dense(), DENSE.T @ TABLE)


def test_second_order_through_a_kept_plan():
    a = scipy.sparse.csr_array(DENSE)
    sg.check_grads(lambda x: np.tanh(sg.sparse_matmul(a, x) / 9), (TABLE,), order=2)


def test_half_precision_sums_are_rounded_once():
    a = scipy.sparse.csr_array([[2048.0], [1.0]])
    table = np.ones((1, 1), np.float16)
    gradient = sg.grad(lambda x: sg.sparse_matmul(a, x).sum() - 2048 * x[[0]].sum())(table)
    assert_array_equal(gradient.to_dense(), table, strict=True)


def test_a_later_product_allocates_nothing_for_each_entry():
    a, table = scipy.sparse.csr_array(np.ones((60, 60))), np.ones((60, 1))
    gradient = sg.grad(lambda x: np.sin(sg.sparse_matmul(a, x)).sum())
    first = gradient(table).to_dense()
    with allocating_less_than(4 * a.nnz):
        later = gradient(table).to_dense()
    assert_array_equal(later, first)


def test_plans_are_few_and_go_with_their_matrices():
    matrices = [scipy.sparse.csr_array(np.ones((1000, 3))) for _ in range(40)]
    with tracing_memory() as held:
        sg.sparse_matmul(matrices[0], TABLE)
        one = held()
        for i in range(40):
            sg.sparse_matmul(matrices[i], TABLE)
        assert 2 * one < held() < 9 * one
        matrices.clear()
        assert held() < one / 2
