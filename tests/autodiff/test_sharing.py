"""No gradient changes when its maker reuses a buffer, or when another gradient is written to."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import rowtensor as rt
import sparse_grad as sg

TABLE = np.arange(12.0).reshape(4, 3)
IDS = np.array([1, 3])


def stored(gradient):
    return gradient if isinstance(gradient, np.ndarray) else gradient.values


@pytest.mark.parametrize("view", [lambda d: d, lambda d: d[...], lambda d: np.asarray(memoryview(d))])
@pytest.mark.parametrize("f", [lambda t: t + 1, lambda t: t.reshape(-1), lambda t: t.T])
def test_a_dense_gradient_is_no_view_of_the_dout(f, view):
    out, pullback = sg.vjp(f, TABLE)
    dout = np.ones(out.shape)
    (gradient,) = pullback(view(dout))
    dout[...] = 0
    assert_array_equal(gradient, np.ones_like(TABLE))


@pytest.mark.parametrize("is_writable", [False, True])
def test_a_sparse_gradient_borrows_only_a_read_only_dout(is_writable):
    dout = np.ones(6).reshape(2, 3)
    dout.flags.writeable = is_writable
    (gradient,) = sg.vjp(lambda t: t[IDS], TABLE)[1](dout)
    assert np.shares_memory(gradient.values, dout) != is_writable
    assert not np.shares_memory(gradient.copy().values, dout)


@pytest.mark.parametrize(
    "f",
    [
        lambda a, b, c: a[IDS] + b[IDS] + c[:2],
        lambda a, b, c: a[[0, 1, 2, 3]] + np.concatenate([b[IDS], c[IDS]]),
        lambda a, b, c: np.concatenate([a[[0]], b[[0, 1, 2]]]) + np.concatenate([c[IDS], TABLE[:2]]),
        lambda a, b, c: np.stack([a[IDS], b[IDS]], axis=1) + c[[[0, 1], [2, 3]]],
        lambda a, b, c: a + b + c[[0, 1, 2, 3]],
    ],
)
def test_gradients_do_not_overlap(f):
    gradients = sg.grad(lambda *tables: (f(*tables) ** 2).sum(), wrt=(0, 1, 2))(TABLE, TABLE, TABLE)
    for first, second in itertools.combinations(gradients, 2):
        assert not np.shares_memory(stored(first), stored(second))


@pytest.mark.parametrize("kind", ["hook", "custom_op", "sparse custom_op"])
def test_the_users_rule_may_reuse_one_buffer(kind):
    buffer = np.empty((2, 3))

    def doubled(g):
        return np.multiply(g, 2, out=buffer)

    op = {
        "hook": lambda t: sg.grad_hook(t[IDS], doubled),
        "custom_op": lambda t: sg.custom_op(np.copy, lambda x, out, g: doubled(g))(t[IDS]),
        "sparse custom_op": sg.custom_op(
            lambda t: t[IDS], lambda t, out, g: rt.RowTensor(IDS, doubled(g), t.shape)
        ),
    }[kind]
    first, second = sg.grad(lambda a, b: op(a).sum() + 5 * op(b).sum(), wrt=(0, 1))(TABLE, TABLE)
    buffer[...] = 0
    assert (first.to_dense().sum(), second.to_dense().sum()) == (12, 60)


@pytest.mark.parametrize("key", [IDS, slice(None)])
def test_a_hook_may_keep_what_it_was_shown(key):
    kept = []
    gradient = sg.grad(lambda t: sg.grad_hook(t, kept.append)[key].sum())(TABLE)
    assert not np.shares_memory(stored(gradient), stored(kept[0]))


PICK = sg.custom_op(lambda t, ids: t[ids], lambda t, ids, out, g: (rt.RowTensor(ids, g, t.shape), None))
PICK_BY_KEYWORD = sg.custom_op(lambda t, ids: t[ids], lambda t, out, g, ids: rt.RowTensor(ids, g, t.shape))


@pytest.mark.parametrize("make_ids", [np.array, list])
@pytest.mark.parametrize(
    "f",
    [
        PICK,
        lambda t, ids: PICK_BY_KEYWORD(t, ids=ids),
        lambda t, ids: t[:, ids],
        lambda t, ids: np.take(t, ids, axis=1),
        lambda t, ids: np.repeat(t[:2], ids, axis=0),
        lambda t, ids: np.roll(t, ids, (0, 1)),
        lambda t, ids: sg.segment_sum(t[:2], ids, 3),
        lambda t, ids: sg.embedding_bag(t, ids, [0, 2], weights=ids),
        lambda t, ids: sg.losses.softmax_cross_entropy(t[:2], ids, reduction="none"),
    ],
)
def test_ids_may_be_refilled_before_the_backward_pass(f, make_ids):
    ids = make_ids([1, 2])
    out, pullback = sg.vjp(lambda t: f(t, ids), TABLE)
    dout = np.arange(1.0, out.size + 1).reshape(out.shape)
    before = rt.to_dense(pullback(dout)[0])
    ids[:] = [0, 0]
    assert_array_equal(rt.to_dense(pullback(dout)[0]), before)
