import collections
import contextvars
import gc
import threading
import tracemalloc
import weakref

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import rowtensor as rt
import sparse_grad as sg

X = np.array([1.0, 2.0, 3.0])


def square_sum(x):
    return (x * x).sum()


def test_value_and_grad():
    value, gradient = sg.value_and_grad(square_sum)(X)
    assert type(value) is np.float64
    assert value == 14
    assert_array_equal(gradient, 2 * X)


def test_numbers_give_numbers_and_arrays_arrays():
    assert isinstance(sg.grad(lambda x: x * x)(3.0), float)
    assert sg.grad(lambda x: x * x)(np.float32(3)).dtype == np.float32
    assert type(sg.grad(lambda x: x * x)(np.array(3.0))) is np.ndarray


def test_wrt_positions_and_keywords():
    def f(x, y, *, scale):
        return (x * y).sum() * scale

    dy, dx = sg.grad(f, wrt=(1, 0))(X, X + 1, scale=2)
    assert_array_equal(dx, 2 * (X + 1))
    assert_array_equal(dy, 2 * X)
    assert_array_equal(sg.grad(f, wrt=-1)(X, X + 1, scale=1), X)


def test_containers_keep_their_structure():
    Pair = collections.namedtuple("Pair", "a b")
    tree = {"w": [X, 2.0], "pair": Pair(X, np.arange(3)), "name": "model"}
    gradient = sg.grad(lambda t: (t["w"][0] * t["pair"].b).sum() * t["w"][1])(tree)
    assert_array_equal(gradient["w"][0], [0, 2, 4])
    assert gradient["w"][1] == 8
    assert_array_equal(gradient["pair"].a, [0, 0, 0])
    assert gradient["pair"].b is None
    assert gradient["name"] is None


def test_aux_comes_back_plain():
    def f(x):
        return square_sum(x), {"double": 2 * x, "note": "hi"}

    (loss, aux), gradient = sg.value_and_grad(f, has_aux=True)(X)
    assert loss == 14
    assert type(aux["double"]) is np.ndarray
    assert_array_equal(gradient, 2 * X)
    assert sg.grad(f, has_aux=True)(X)[1]["note"] == "hi"


def test_constant_loss_has_zero_gradient():
    assert_array_equal(sg.grad(lambda x: 1.0)(X), [0, 0, 0])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: sg.grad(lambda x: x)(X), ValueError, r"scalar, got shape \(3,\)"),
        (lambda: sg.grad(lambda x: x.sum() * 1j)(X), TypeError, "real scalar"),
        (lambda: sg.grad(lambda x: (x.sum(), 1))(X), TypeError, "has_aux"),
        (lambda: sg.grad(lambda x: None)(X), TypeError, "NoneType"),
        (lambda: sg.grad(square_sum, has_aux=True)(X), TypeError, "pair"),
        (lambda: sg.grad(square_sum)(np.arange(3)), TypeError, "argument 0 .* int64"),
        (lambda: sg.grad(square_sum, wrt=1)(X), ValueError, "argument 1"),
        (lambda: sg.grad(square_sum, wrt=(0, -1))(X), ValueError, "twice"),
        (lambda: sg.grad(square_sum, wrt="x"), TypeError, "wrt .* str"),
        (lambda: sg.grad(square_sum, wrt=X), TypeError, "wrt"),
        (lambda: sg.vjp(lambda x: x, X)[1](np.ones(2)), ValueError, r"dout must have shape \(3,\)"),
        (lambda: sg.vjp(lambda x: x, X)[1](X * 1j), TypeError, "dout must be real"),
        (lambda: sg.vjp(lambda x: (x, x), X)[1](X), ValueError, "dout must be a tuple"),
        (lambda: sg.jvp(square_sum, (X,), (X, X)), ValueError, "tangents"),
        (lambda: sg.jvp(square_sum, (X,), (X[:2],)), ValueError, r"tangents\[0\]"),
        (lambda: sg.jvp(square_sum, X, X), TypeError, "args"),
    ],
)
def test_bad_calls(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_pullback_is_reusable_and_skips_integers():
    out, pullback = sg.vjp(lambda x, n: {"a": x * n, "b": x.sum(), "n": n}, X, 3)
    assert_array_equal(out["a"], 3 * X)
    for scale in (1, 2):
        dx, dn = pullback({"a": scale * X, "b": 1.0, "n": None})
        assert_array_equal(dx, 3 * scale * X + 1)
        assert dn is None


def test_gradients_are_writable_and_share_nothing():
    big = np.ones(10_000)
    dout = np.ones(10_000)
    results = [*sg.vjp(lambda a, b: a + b.reshape(-1), big, big)[1](dout), sg.grad(np.sum)(big)]
    results += sg.grad(lambda a, b: ((a + b) * big).sum(), wrt=(0, 1))(big, big)
    for i, gradient in enumerate(results):
        gradient += i
    assert [gradient[0] for gradient in results] == [1, 2, 3, 4, 5]
    assert dout[0] == big[0] == 1


def test_dense_gradient_does_not_alias_a_sparse_one():
    table, dense = sg.grad(lambda t, b: ((t[[0, 1, 1]] + b) * X).sum(), wrt=(0, 1))(X, X)
    dense[:] = 0
    assert_array_equal(table.to_dense(), [1, 5, 0])


def test_sparse_gradients_do_not_alias_each_other():
    ids = np.zeros(5000, int)
    first, second = sg.grad(lambda a, b: (a[ids] + b[ids]).sum(), wrt=(0, 1))(X, X)
    first.values[:] = 0
    assert_array_equal([first.to_dense(), second.to_dense()], [[0, 0, 0], [5000, 0, 0]])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", ">f8"])
def test_gradient_has_the_shape_and_dtype_of_its_input(dtype):
    x = np.ones((3, 1), dtype)
    gradient = sg.grad(lambda x: (x * np.ones((2, 3, 4))).sum())(x)
    assert gradient.dtype == x.dtype.newbyteorder("=")
    assert_array_equal(gradient.astype(float), np.full((3, 1), 8))


def test_complex_gradient_descends():
    gradient = sg.grad(lambda z: (z * z * (2 + 1j)).real)(1 + 2j)
    assert gradient == np.conj(2 * (1 + 2j) * (2 + 1j))


def test_higher_orders():
    f = lambda x: x * x * x * x  # noqa: E731
    assert sg.grad(sg.grad(sg.grad(f)))(2.0) == 48


def test_nested_traces_keep_their_perturbations_apart():
    assert sg.grad(lambda x: x * sg.grad(lambda y: x + y)(1.0))(1.0) == 1
    assert sg.grad(lambda x: x * sg.grad(lambda y: x * y)(x))(3.0) == 6
    assert sg.grad(lambda x: x * sg.grad(lambda y: x * x)(1.0))(3.0) == 0
    assert sg.grad(lambda x: sg.value_and_grad(lambda y: x * x)(1.0)[0])(3.0) == 6


def test_jvp():
    out, tangent = sg.jvp(lambda x, y, n: (x * x * y, x.sum(), n), (X, 2.0, 5), (np.ones(3), 1.0, None))
    assert_array_equal(out[0], 2 * X**2)
    assert_array_equal(tangent[0], 4 * X + X**2)
    assert tangent[1:] == (3, None)


def test_jvp_of_complex_and_constant_results():
    _, (tangent, constant) = sg.jvp(lambda z: (z * z, X), (1 + 2j,), (1j,))
    assert tangent == 2 * (1 + 2j) * 1j
    assert_array_equal(constant, [0, 0, 0])


def test_jvp_nests_with_grad():
    cube = lambda x: (x * x * x).sum()  # noqa: E731
    assert_allclose(sg.jvp(sg.grad(cube), (X,), (X,))[1], 6 * X**2)
    assert_allclose(sg.grad(lambda x: sg.jvp(cube, (x,), (X,))[1])(X), 6 * X**2)
    assert_allclose(sg.grad(lambda t: sg.jvp(cube, (X,), (t,))[1])(X), 3 * X**2)


def test_hessian_vector_product_of_a_lookup_stays_sparse():
    gradient, product = sg.jvp(sg.grad(lambda t: (t[[2, 2]] * t[[2, 0]]).sum()), (X,), (X + 1,))
    assert isinstance(product, rt.RowTensor)
    assert_array_equal(gradient.to_dense(), [3, 0, 7])
    assert_array_equal(product.to_dense(), [4, 0, 10])


def test_long_chain_is_differentiated_and_freed_without_recursion():
    def chain(x):
        for _ in range(100_000):
            x = x + 1.0
        return x

    assert sg.grad(chain)(0.0) == 1
    out, pullback = sg.vjp(chain, 0.0)
    del pullback
    assert out == 100_000


def test_tape_keeps_only_what_rules_need():
    def chain(x):
        for _ in range(50):
            x = (x + 1.0) * 0.5
        return x.sum()

    x = np.ones(100_000)
    tracemalloc.start()
    sg.grad(chain)(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 6 * x.nbytes


def test_used_values_are_freed_during_the_backward_pass():
    references, alive = [], []

    def f(x):
        x = sg.grad_hook(x, lambda g: alive.append(references[0]() is not None))
        factor = X + 1
        references.append(weakref.ref(factor))
        return (x * 2 * factor).sum()

    gc.disable()
    try:
        sg.grad(f)(X)
    finally:
        gc.enable()
    assert alive == [False]


def test_threads_differentiate_one_parameter_independently():
    w = sg.Parameter(X.copy())
    barrier = threading.Barrier(3, timeout=30)
    results = {}

    def loss(scale):
        barrier.wait()
        value = (w * scale).sum()
        barrier.wait()
        return value

    def work(scale):
        results[scale] = sg.grad(loss, wrt=w)(scale)

    threads = [threading.Thread(target=work, args=(scale,)) for scale in (2, 3)]
    for thread in threads:
        thread.start()
    assert type(loss(1)) is np.float64
    for thread in threads:
        thread.join()
    assert_array_equal([results[2], results[3]], [[2] * 3, [3] * 3])


def test_a_context_that_outlives_its_trace_sees_a_plain_parameter():
    w, contexts = sg.Parameter(X.copy()), []
    sg.grad(lambda: contexts.append(contextvars.copy_context()) or w.sum(), wrt=w)()
    assert type(contexts[0].run(lambda: w * 2)) is np.ndarray


def test_an_exception_ends_the_trace():
    w = sg.Parameter(X.copy())
    with pytest.raises(ZeroDivisionError):
        sg.grad(lambda: w.sum() + 1 / 0, wrt=w)()
    assert type(w * 2) is np.ndarray
