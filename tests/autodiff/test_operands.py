import collections
import copy
import operator
import pickle

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_array_equal

import rowtensor as rt
import sparse_grad as sg

X = np.array([1.0, 2.0, 3.0])


@pytest.mark.parametrize("as_parameter", [False, True])
@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (np.asarray, "lose the gradient"),
        (lambda x: np.array([x[0], x[1]]), "lose the gradient"),
        (lambda x: float(x[0]), "lose the gradient"),
        (lambda x: x[0].item(), "lose the gradient"),
        (lambda x: x.tolist(), "lose the gradient"),
        (lambda x: x * [x[0], 1.0, 1.0], "lose the gradient"),
        (lambda x: operator.setitem(x, 0, 1.0), "in-place"),
        (lambda x: operator.setitem(np.zeros(3), slice(None), x), "lose the gradient"),
        (lambda x: operator.iadd(x, 1.0), "a = a \\+ b"),
        (lambda x: operator.iadd(np.zeros(3), x), "in place"),
        (lambda x: x.fill(0), "fill"),
        (lambda x: np.multiply(x, 2, out=np.zeros(3)), "out="),
        (lambda x: np.multiply(X, 2, out=x), "out="),
        (lambda x: np.add(x, 1, where=X > 1), "where="),
        (lambda x: x.sum(initial=1), "initial=1"),
        (lambda x: np.sum(x, 0, None, np.zeros(())), "out="),
        (lambda x: np.sum(x, 0, None, None, False, 1), "initial=1"),
        (lambda x: x.astype(float, "F"), "positional"),
        (lambda x: x * np.ma.array(X, mask=X > 1), "masked array"),
        (lambda x: operator.imod(x, 2.0), "in place"),
        (lambda x: np.add.at(np.zeros(3), [0, 1, 2], x), "numpy.add.at"),
        (lambda x: np.copyto(np.zeros(3), x), "numpy.copyto has no gradient rule"),
        (lambda x: rt.RowTensor.from_dense(np.eye(3)) @ x, "or a COOTensor"),
        (np.histogram, "numpy.histogram has no gradient rule"),
        (np.spacing, "numpy.spacing has no gradient rule"),
    ],
)
def test_what_would_lose_the_gradient_raises(misuse, message, as_parameter):
    data = X.copy()
    w = sg.Parameter(data)
    call = (lambda: sg.vjp(lambda: misuse(w), wrt=w)) if as_parameter else (lambda: sg.vjp(misuse, data))
    with pytest.raises(TypeError, match=message):
        call()
    assert_array_equal(data, X)


def test_a_running_total_of_scalars_may_use_augmented_assignment():
    def f(x):
        total = 0.0
        for item in x:
            total += item * item
        return total

    assert_array_equal(sg.grad(f)(X), 2 * X)


def test_traced_values_can_be_inspected():
    def f(x):
        assert (x.shape, x.ndim, x.size, len(x), x.dtype) == ((3,), 1, 3, 3, np.float64)
        assert f"{x[1]:.1f}" == "2.0"
        assert_array_equal(x > 1, [False, True, True])
        return np.sum(a=[1, 2, 3] * x) if x[0] else 0.0

    assert_array_equal(sg.grad(f)(X), [1, 2, 3])


def test_data_frame_columns_are_constants():
    column = pytest.importorskip("pandas").Series(X)
    assert_array_equal(sg.grad(lambda x: (column * x + x * column).sum())(X), 2 * X)


@pytest.mark.parametrize(
    ("f", "expected"),
    [
        (lambda x: np.sum(x, 0, None, None, True)[0], [1, 1, 1]),
        (lambda x: x.max(0, None, True)[0], [0, 0, 1]),
        (lambda x: np.var(x, None, None, None, 1), [-1, 0, 1]),
        (lambda x: np.add(x, x, dtype=None, where=True).sum(out=None, where=True), [2, 2, 2]),
        (lambda x: np.average(x, returned=False) * 3, [1, 1, 1]),
        (lambda x: divmod(x, 2)[1].sum(), [1, 1, 1]),
    ],
)
def test_arguments_may_be_positional_or_spell_out_their_defaults(f, expected):
    assert_array_equal(sg.grad(f)(X), expected)


def test_another_kind_of_array_gets_its_turn():
    class Other:
        def __array_ufunc__(self, ufunc, method, *inputs, **kwargs):
            return ufunc.__name__

        def __array_function__(self, function, types, args, kwargs):
            return function.__name__

    def f(x):
        return x * Other(), np.dot(x, Other())

    assert sg.vjp(f, X)[0] == f(sg.Parameter(X)) == ("multiply", "dot")


def test_a_parameter_defers_to_scipy_as_its_array_does():
    matrix = scipy.sparse.csr_array(np.arange(9.0).reshape(3, 3))
    assert_array_equal(sg.Parameter(X) @ matrix, X @ matrix)
    assert_array_equal(matrix @ sg.Parameter(X), matrix @ X)


def test_a_tied_parameter_may_be_named_beside_its_module():
    layer = sg.nn.Embedding(3, 2, seed=0)
    for wrt in ([layer, layer.weight], [layer.weight, layer]):
        (gradient,) = sg.grad(lambda: layer([1]).sum(), wrt=wrt)()
        assert_array_equal(gradient.indices, [1])


def test_a_leaked_value_is_a_constant():
    leaked = []
    sg.grad(lambda x: leaked.append(2 * x) or x.sum())(X)
    assert type(leaked[0] + 1) is np.ndarray
    assert_array_equal(np.asarray(leaked[0]), 2 * X)
    assert np.median(leaked[0]) == 4
    assert_array_equal(pickle.loads(pickle.dumps(leaked[0])), 2 * X)
    assert_array_equal(sg.grad(lambda x: (x * leaked[0]).sum())(X), 2 * X)


def test_a_value_leaked_from_an_inner_trace_still_belongs_to_the_outer():
    def outer(x):
        leaked = []
        sg.grad(lambda y: leaked.append(x * y) or y)(2.0)
        return leaked[0]

    assert sg.grad(outer)(5.0) == 2


def test_parameter_computes_as_its_array():
    data = X.copy()
    w = sg.Parameter(data, name="w")
    assert w.data is data
    assert np.asarray(w) is data
    for result, expected in [
        (w * w, X * X),
        (1 - w, 1 - X),
        (X @ w, 14),
        (np.median(w), 2),
        (np.add.reduce(w), 6),
        (np.concatenate([w, X]), [*X, *X]),
        (np.stack(collections.deque([w, X])), [X, X]),
        (w[[0, -1]], [1, 3]),
        (w.reshape(3, 1).T, [X]),
        (w.astype(int), X),
        (w - rt.RowTensor([1], [2.0], (3,)), [1, 0, 3]),
    ]:
        assert isinstance(result, np.ndarray | np.generic)
        assert_array_equal(result, expected)


def test_parameter_is_updated_in_place():
    data = X.copy()
    w = same = sg.Parameter(data)
    w -= 1
    w[0] = 5
    w += rt.RowTensor([1], [2.0], (3,))
    assert w is same
    assert_array_equal(data, [5, 3, 2])


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_parameters_and_gradients_can_be_cloned(clone):
    w = sg.Parameter(X.copy(), name="w", placement="local")
    other, grads = clone((w, sg.grad(lambda: w.sum(), wrt=[w])()))
    assert (other.name, other.placement) == ("w", "local")
    assert not np.shares_memory(other.data, w.data)
    assert grads.params[0] is other
    assert_array_equal(sg.grad(lambda: (other * w).sum(), wrt=other)(), X)


def test_bad_parameters():
    with pytest.raises(TypeError, match="int64"):
        sg.Parameter(np.arange(3))
    with pytest.raises(ValueError, match="'everywhere'"):
        sg.Parameter(X, placement="everywhere")
    with pytest.raises(ValueError, match="1 gradients for 0 params"):
        sg.Gradients([X], [])


def test_gradients_of_parameters():
    used, unused, scalar = sg.Parameter(X.copy()), sg.Parameter(np.ones((4, 2), "f4")), sg.Parameter(1.0)
    grads = sg.grad(lambda: (used * used.data).sum(), wrt=iter([used, unused, scalar]))()
    assert isinstance(grads, sg.Gradients)
    assert [id(p) for p in grads.params] == [id(used), id(unused), id(scalar)]
    assert_array_equal(grads[0], X)
    assert (grads[1].shape, grads[1].dtype, len(grads[1].indices)) == ((4, 2), np.float32, 0)
    assert grads[2] == 0


def test_parameters_as_arguments_and_beside_them():
    a, b = sg.Parameter(X.copy()), sg.Parameter(X + 1)
    grads = sg.grad(lambda params: (params[0] * params[1]).sum())([a, b])
    assert grads.params[1] is b
    assert_array_equal(grads, [X + 1, X])
    assert_array_equal(sg.grad(lambda x: (x * a * b).sum(), wrt=(0, a))(np.ones(3)), [X * (X + 1), X + 1])


def test_one_parameter_in_nested_traces():
    w = sg.Parameter(X.copy())
    inner = sg.grad(lambda: (w * w * w).sum(), wrt=w)
    assert_array_equal(sg.grad(lambda: (inner() * w).sum(), wrt=w)(), 9 * X**2)


@pytest.mark.parametrize("updated", [0, 1])
@pytest.mark.parametrize(
    "update",
    [
        lambda p: operator.isub(p, 1),
        lambda p: operator.setitem(p, 0, 1),
        lambda p: setattr(p, "data", X),
        lambda p: np.add(X, 1, out=p),
        lambda p: np.copyto(p, X),
        lambda p: sg.optim.SGD([p], lr=1).step([X]),
    ],
)
def test_pullback_refuses_once_a_parameter_it_read_is_updated(update, updated):
    params = [sg.Parameter(X.copy()), sg.Parameter(X.copy())]
    _, pullback = sg.vjp(lambda: params[0] * params[1], wrt=params[0])
    assert_array_equal(pullback(X)[0], X * X)
    update(params[updated])
    with pytest.raises(RuntimeError, match="updated"):
        pullback(X)
