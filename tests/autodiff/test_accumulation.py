import tracemalloc
import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import rowtensor as rt
import sparse_grad as sg
from tests.costs import bytes_allocated_by

TABLE = np.arange(12.0).reshape(4, 3)


def test_dense_plus_sparse_is_dense():
    assert_array_equal(sg.grad(lambda w: w.sum() + 2 * w[[1]].sum())(np.zeros(3)), [1, 3, 1])


def test_accumulation_does_not_write_into_dout():
    dout = np.ones(3)
    (gradient,) = sg.vjp(lambda x: x + x + x + x[::-1] + x[[0, 0, 0]], np.zeros(3))[1](dout)
    assert_array_equal(gradient, [7, 4, 4])
    assert_array_equal(dout, [1, 1, 1])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize(
    "loss",
    [
        lambda w: w[np.zeros(4096, int)].sum(),
        lambda w: np.broadcast_to(w, (4096, 1)).sum(),
        lambda w: sum(w.sum() for _ in range(4096)),
        lambda w: sum(w[0] for _ in range(4096)),
    ],
)
def test_half_precision_accumulates_in_float32(dtype, loss):
    gradient = sg.grad(loss)(np.zeros(1, dtype))
    assert gradient.dtype == dtype
    assert float(rt.to_dense(gradient)[0]) == 4096


def test_half_precision_mean_of_many_elements():
    x = np.ones(2**17, np.float16)
    assert sg.jvp(np.mean, (x,), (x,)) == (1, 1)
    assert_array_equal(sg.grad(np.mean)(x), x * 2.0**-17)


def test_a_table_used_three_times_gives_one_sparse_gradient_at_sparse_cost():
    table = np.zeros((200_000, 16), np.float16)

    def f(t):
        return t[[1, 2]].sum() + sg.embedding_bag(t, [[2, 3]]).sum() + t.astype(np.float32)[[3, 3]].sum()

    _, pullback = sg.vjp(f, table)
    tracemalloc.start()
    (gradient,) = pullback(1.0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < table.nbytes / 20
    gradient = gradient.coalesce()
    assert gradient.dtype == np.float16
    assert_array_equal(gradient.indices, [1, 2, 3])
    assert_array_equal(gradient.values[:, 0], [1, 2, 3])


@pytest.mark.parametrize(
    ("through", "factor"),
    [
        (lambda t: t.astype(np.float32), 1),
        (lambda t: t.copy(), 1),
        (lambda t: -t, -1),
        (lambda t: 3 * t, 3),
        (lambda t: t * np.float32(3), 3),
        (lambda t: t / 4, 0.25),
        (lambda t: 1 - t, -1),
        (lambda t: t.reshape(4, 1, 3).squeeze(1), 1),
        (lambda t: sg.grad_hook(t, lambda g: g * 2), 2),
    ],
)
@pytest.mark.parametrize(("key", "kind"), [([1, 1, 3], rt.RowTensor), (([1, 1], [2, 2]), rt.COOTensor)])
def test_sparse_gradients_pass_through(through, factor, key, kind):
    expected = np.zeros_like(TABLE)
    np.add.at(expected, key, factor)
    gradient = sg.grad(lambda t: through(t)[key].sum())(TABLE)
    assert type(gradient) is kind
    assert gradient.dtype == TABLE.dtype
    assert_array_equal(gradient.to_dense(), expected)


def test_a_learned_scale_of_a_table_keeps_it_sparse():
    def f(t, scale, shift):
        return ((scale * t / (scale + 1) + shift)[[1, 1, 3]] * TABLE[:3]).sum()

    assert isinstance(sg.grad(f)(TABLE, 2.0, TABLE[0]), rt.RowTensor)
    sg.check_grads(f, (TABLE, 2.0, TABLE[0]), order=2)


def test_rows_and_elements_of_one_table_stay_sparse():
    def f(t):
        return (t[[0, 1]] * t[[1, 2], [0, 2]][:, None]).sum() * t[[1], [0]].sum()

    assert isinstance(sg.grad(f)(TABLE), rt.RowTensor)
    assert isinstance(sg.grad(lambda t: (t[[0], [1]] * t[[2], [1]]).sum())(TABLE), rt.COOTensor)
    sg.check_grads(f, (TABLE,), order=3)


@pytest.mark.parametrize(
    ("loss", "op"),
    [(lambda t: t.T.T[[0]].sum(), "transpose"), (lambda t: t[0].sum() + t[[0]].sum(), "getitem")],
)
def test_densifying_warns_from_64_mib(loss, op):
    with pytest.warns(sg.DensifyWarning, match=f"64 MiB.*{op}") as caught:
        sg.grad(loss)(np.zeros((2**20, 16), np.float32))
    assert [warning.filename for warning in caught] == [__file__]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        sg.grad(loss)(np.zeros((2**20 - 1, 16), np.float32))


@pytest.mark.parametrize("nested", [False, True])
def test_many_slices_cost_a_few_copies_of_the_whole(nested):
    x, found = np.ones((100, 5000)), []
    inner = sg.grad(lambda x: sum((row * row).sum() for row in x))
    gradient_of = sg.grad(lambda x: inner(x).sum()) if nested else inner
    assert x.nbytes < bytes_allocated_by(lambda: found.append(gradient_of(x))) < 25 * x.nbytes
    assert_array_equal(found[0], 2 * x)


@pytest.mark.parametrize("key", [[1, 1, 3], ([1, 1, 3], [2, 2, 0])])
@pytest.mark.parametrize(
    "penalty",
    [
        lambda g, t: (g.coalesce().values * g.coalesce().values).sum(),
        lambda g, t: (g.to_dense() * rt.to_dense(g)).sum(),
        lambda g, t: np.sum(g * g),
        lambda g, t: np.sum(g**2),
        lambda g, t: np.sum(np.square(2 * g - g / 1)),
        lambda g, t: np.sum(g * (t + g - t)),
        lambda g, t: np.sum(g.astype(np.float32) * g),
    ],
)
def test_penalties_on_a_sparse_gradient_sum_duplicates_first(key, penalty):
    inner = sg.grad(lambda t: (t[key] * t[key]).sum())
    counts = np.zeros_like(TABLE)
    np.add.at(counts, key, 1)
    gradient = sg.grad(lambda t: penalty(inner(t), t))(TABLE)
    assert_allclose(rt.to_dense(gradient), 8 * counts**2 * TABLE, rtol=1e-6)


def test_a_learned_rate_on_a_constant_sparse_gradient():
    gradient = rt.RowTensor([1, 1], np.ones((2, 3)), TABLE.shape)
    assert sg.grad(lambda lr: (TABLE - lr * gradient).sum())(0.5) == -6


def test_a_traced_sparse_value_does_not_turn_dense_silently():
    inner = sg.grad(lambda t: (t[[1]] * t[[1]]).sum())
    for misuse in (np.asarray, np.exp, np.mean):
        with pytest.raises(TypeError, match="to_dense"):
            sg.vjp(lambda t, misuse=misuse: misuse(inner(t)), TABLE)


@pytest.mark.filterwarnings("error::sparse_grad.DensifyWarning")
@pytest.mark.parametrize(
    "rows",
    [
        lambda t, w: t[[5, 5, 9]] * w[0],
        lambda t, w: t[[5, 5], [0, 1]] * w[0],
        lambda t, w: (w[0] * t)[[5]],
        lambda t, w: sg.embedding_bag(t, [5, 5, 9], [0, 1, 3], mode="mean", weights=w),
        lambda t, w: sg.embedding_bag(t, [[5, 9]], mode="max"),
    ],
)
def test_second_derivatives_of_a_large_table_stay_sparse(rows):
    args = (np.zeros((2**20, 16), np.float32), np.ones(3, np.float32))
    gradient_of = sg.grad(lambda t, w: ((rows(t, w) + 1) ** 3).sum(), wrt=(0, 1))
    penalty = sg.grad(lambda t, w: sum(np.sum(g * g) for g in gradient_of(t, w)))(*args)
    assert isinstance(penalty, rt.RowTensor | rt.COOTensor)
    assert penalty.values.any()


STEPS = [
    lambda a, b: a + b,
    lambda a, b: np.tanh(a * b),
    lambda a, b: -a / 2,
    lambda a, b: a[[3, 3, 0, -2]],
    lambda a, b: a[::-1] - b[1],
    lambda a, b: a * b[[0, 0, 2], [1, 1, -1]],
    lambda a, b: a * b[2, 1],
    lambda a, b: np.concatenate([a[:1], b[[1, 1, 2]]]),
    lambda a, b: sg.embedding_bag(a, [0, 1, 1, 3], [0, 1, 1, 3, 4], weights=b[:, 0]),
    lambda a, b: sg.segment_prod(a, [0, 0, 2, -1], 4),
    lambda a, b: sg.ops.index_add(a, [1, 1], b[:2]),
    lambda a, b: a.reshape(4, 3, 1)[[1, 2, 2, 0], :, 0],
]


@pytest.mark.parametrize("seed", range(40))
def test_random_programs_that_mix_every_kind_of_gradient(seed):
    def program(*args):
        rng, values = np.random.default_rng(seed), list(args)
        for step in rng.choice(STEPS, 7):
            values.append(step(*(values[i] for i in rng.integers(len(values), size=2))))
        return values[-4:]

    sg.check_grads(program, (np.sin(TABLE), np.cos(TABLE)), order=2)
