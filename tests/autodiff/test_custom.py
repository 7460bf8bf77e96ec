import numpy as np
import pytest
from numpy.testing import assert_array_equal

import rowtensor as rt
import sparse_grad as sg
from sparse_grad.autodiff._authoring import plain, record_joint

X = np.array([1.0, 2.0, 3.0])


@pytest.mark.parametrize(
    "bprop",
    [
        lambda x, y, out, dout: (dout * y, dout * x),
        lambda *args, out, dout: (dout * args[1], dout * args[0]),
    ],
)
def test_custom_op_differentiates_in_every_mode(bprop):
    times = sg.custom_op(lambda x, y: np.asarray(x) * np.asarray(y), bprop)
    assert_array_equal(times(X, 2), 2 * X)
    sg.check_grads(lambda x, y: times(times(x, x), y), (X, 2.0), order=2)
    assert_array_equal(sg.jvp(times, (X, 2.0), (X, 1.0))[1], 3 * X)


def test_custom_op_with_a_sparse_gradient_keeps_its_ids():
    take = sg.custom_op(
        lambda t, ids: t[ids], lambda t, ids, out, dout: (rt.RowTensor(ids, dout, t.shape), None)
    )
    ids = np.array([2, 2])
    _, pullback = sg.vjp(take, X, ids)
    ids[:] = 0
    assert_array_equal(pullback(np.ones(2))[0].to_dense(), [0, 0, 2])


def test_custom_op_with_several_results_and_keywords():
    def forward(x, *, scale):
        return x * scale, x.sum(), x.argmax()

    op = sg.custom_op(forward, lambda x, out, dout, scale: dout[0] * scale + dout[1])
    assert_array_equal(sg.grad(lambda x: op(x, scale=3)[0].sum())(X), [3, 3, 3])
    assert_array_equal(sg.grad(lambda x: op(x, scale=3)[1] * op(x, scale=3)[2])(X), [2, 2, 2])


def test_user_code_may_overwrite_its_gradient_and_return_its_own_array():
    def double(gradient):
        gradient *= 2
        return gradient

    doubled = sg.custom_op(lambda x: x, lambda x, out, dout: double(dout))
    assert_array_equal(sg.grad(lambda x: (x + doubled(x) + sg.grad_hook(x, double)).sum())(X), [5, 5, 5])
    assert not np.shares_memory(sg.grad(lambda x: sg.grad_hook(x, lambda g: X).sum())(X), X)


def test_gradients_nobody_asked_for_are_not_computed():
    broken = sg.custom_op(lambda x: x, lambda x, out, dout: 1 / 0)
    assert_array_equal(sg.grad(lambda x, y: (broken(x), x * broken(y))[1].sum())(X, X), X)


@pytest.mark.parametrize(
    ("bprop", "message"),
    [
        (lambda x, out, dout: (dout, dout), "1 arguments, got 2"),
        (lambda x, out, dout: dout[:1], r"shape \(3,\)"),
    ],
)
def test_bad_bprop(bprop, message):
    with pytest.raises(ValueError, match=message):
        sg.grad(lambda x: sg.custom_op(np.negative, bprop)(x).sum())(X)


def test_custom_op_refuses_a_traced_value_that_is_not_an_argument():
    def f(x):
        return sg.custom_op(lambda y: y * x, lambda y, out, dout: dout)(x).sum()

    with pytest.raises(TypeError, match="positional argument"):
        sg.grad(f)(X)


def test_hook_sees_the_whole_gradient_once():
    seen = []

    def f(t):
        t = sg.grad_hook(t, seen.append)
        return t[[0]].sum() + t[[0, 2]].sum()

    gradient = sg.grad(f)(X)
    assert [type(g) for g in seen] == [rt.RowTensor]
    assert_array_equal([seen[0].to_dense(), gradient.to_dense()], [[2, 0, 1]] * 2)


def test_hook_is_checked_and_plays_no_part_in_jvp():
    def f(x):
        return sg.grad_hook(x, lambda g: g[:1]).sum()

    assert sg.jvp(f, (X,), (X,)) == (6, 6)
    with pytest.raises(ValueError, match=r"shape \(3,\)"):
        sg.grad(f)(X)


def test_stop_gradient_stops_every_level():
    f = lambda x: x * x * sg.stop_gradient({"x": x})["x"]  # noqa: E731
    assert sg.grad(sg.grad(f))(3.0) == 6


def test_dout_cast_keeps_each_kind():
    half = np.zeros(1, np.float16)
    rows = rt.RowTensor([0, 0], [70000.0, -69999.0], (2,))
    array, [number, sparse], coo, none = sg.dout_cast((X, [2.5, rows], rows.to_coo(), None), half)
    assert (type(array), type(number), type(sparse), type(coo)) == (
        np.ndarray,
        np.float16,
        rt.RowTensor,
        rt.COOTensor,
    )
    assert array.dtype == sparse.dtype == coo.dtype == np.float16
    assert_array_equal(sparse.to_dense(), [1, 0])
    assert none is None
    assert [g.dtype for g in sg.dout_cast([X, X * 1j], [half, sg.Parameter(X)])] == [np.float16, np.float64]


def test_check_grads_catches_small_errors_at_the_right_order():
    def square(bprop):
        return sg.custom_op(lambda x: x * x, bprop)

    with pytest.raises(AssertionError, match="order 1 in argument 1"):
        sg.check_grads(lambda y, x: y + square(lambda x, out, g: 2.002 * x * g)(x), (X, X))
    with pytest.raises(AssertionError, match="nan"):
        sg.check_grads(square(lambda x, out, g: g * np.nan), (X,))
    first_order_only = square(lambda x, out, g: 2 * sg.stop_gradient(x) * g)
    sg.check_grads(first_order_only, (X.astype(np.float32),))
    with pytest.raises(AssertionError, match="order 2"):
        sg.check_grads(first_order_only, (X,), order=2)


def test_check_grads_allows_for_single_precision_results():
    sg.check_grads(lambda x: (x * x).astype(np.float32), (X,), order=2)


def communicate(log, label, *args):
    def pullback(g):
        log.append((label, g is not None))
        return [g] * len(args)

    return record_joint(label, plain(args[0]) if args else X, args, lambda *_: pullback, always=True)


def test_communicating_ops_always_run_in_reverse_order():
    log = []

    def f(x):
        used = communicate(log, "used", x)
        communicate(log, "unused", x)
        return (used * communicate(log, "received")).sum()

    assert_array_equal(sg.grad(f)(X), X)
    assert log == [("received", True), ("unused", False), ("used", True)]
    log.clear()
    sg.grad(lambda x: (communicate(log, "sent", x), 0.0)[1])(X)
    assert log == [("sent", False)]


def test_communicating_ops_are_recorded_by_every_trace():
    log = []
    sg.grad(lambda x: sg.grad(lambda y: y * communicate(log, "outer only", x))(1.0))(1.0)
    assert log == [("outer only", True)] * 2
