"""The machinery around the update formulas: which rows change, layouts, and all or nothing."""

import numpy as np
import pytest

import rowtensor as rt
from rowtensor import _rules, lowlevel
from rowtensor._kernels import apply_updates
from rowtensor._table.updates import prepare_update
from rowtensor.lowlevel import BagPlan
from tests.rowtensor import oracles
from tests.rowtensor.rules import RULES, new_state, updated
from tests.rowtensor.samples import (
    FLOATS,
    HALVES,
    LAYOUTS,
    WRITABLE_LAYOUTS,
    assert_close,
    assert_same,
    threads,
    values,
)

SGD = RULES["sgd"]
INDICES = np.array([5, 1, 5, 2, 5])
every_rule = pytest.mark.parametrize("rule", RULES.values(), ids=RULES)


def sample(row_shape=(19,), dtype=np.float32):
    rng = np.random.default_rng(0)
    table = values(rng, (7, *row_shape), dtype)
    return table, rt.RowTensor(INDICES, values(rng, (len(INDICES), *row_shape), dtype), table.shape)


def assert_all_same(actual, expected):
    for a, b in zip(actual, expected, strict=True):
        assert_same(a, b)


@every_rule
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("row_shape", [(), (19,), (2, 3), (0,)])
def test_lazy_and_sweeping_updates_agree_with_the_dense_one(rule, dtype, row_shape):
    table, gradient = sample(row_shape, dtype)
    before = [table, *new_state(rule, table)]
    dense = updated(rule, table, gradient.to_dense())
    for result, old, new in zip(updated(rule, table, gradient), before, dense, strict=True):
        expected = old.copy()
        expected[INDICES] = new[INDICES]
        assert_same(result, expected)
    assert_all_same(updated(rule, table, gradient, lazy=False), dense)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_every_width(dtype):
    for width in range(1, 301):
        table, gradient = sample((width,), dtype)
        dense = oracles.scatter(INDICES, gradient.values, table.shape)
        assert_same(updated(SGD, table, gradient)[0], table - dense / dtype.type(4))
        full = oracles.wide(dense) + 0.1 * oracles.wide(table)
        sums = updated(RULES["row_wise_adagrad"], table, gradient)[1]
        assert_close(sums[INDICES], (0.5 + np.mean(full**2, axis=1))[INDICES].astype(sums.dtype))


@pytest.mark.parametrize("name", ["sgd", "row_wise_adagrad", "amsgrad"])
@pytest.mark.parametrize("layout", WRITABLE_LAYOUTS)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_layouts(name, layout, dtype):
    rule, arrange = RULES[name], LAYOUTS[layout]
    for row_shape in [(), (19,), (2, 3)]:
        table, sparse = sample(row_shape, dtype)
        for gradient, arranged, lazy in [
            (sparse, rt.RowTensor(INDICES, arrange(sparse.values), table.shape), True),
            (sparse, sparse, False),
            (sparse.to_dense(), arrange(sparse.to_dense()), True),
        ]:
            expected = updated(rule, table, gradient, lazy=lazy)
            assert_all_same(updated(rule, table, arranged, arrange, lazy=lazy), expected)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("gradient_dtype", FLOATS, ids=str)
def test_a_gradient_of_another_dtype(dtype, gradient_dtype):
    table, gradient = sample(dtype=dtype)
    other = rt.RowTensor(INDICES, gradient.values.astype(gradient_dtype), table.shape)
    for given in (other, other.to_dense()):
        assert_same(updated(SGD, table, given)[0], table - gradient.to_dense() / dtype.type(4))


@every_rule
def test_factored_gradients(rule):
    rng = np.random.default_rng(0)
    table, extra = sample()
    ids, weights, dout = rng.integers(0, 5, (4, 3)), values(rng, (4, 3)), values(rng, (4, 19))
    gradient = (BagPlan.run(table, ids, weights=weights)[1].gradient(dout) * 2 - extra) / 4
    expanded = rt.RowTensor(gradient.indices, gradient.values.copy(), table.shape)
    assert_all_same(updated(rule, table, gradient), updated(rule, table, expanded))


@every_rule
def test_a_gradient_with_no_rows_changes_nothing(rule):
    table, _ = sample()
    assert_all_same(updated(rule, table, rt.RowTensor([], [], table.shape)), [table, *new_state(rule, table)])


@every_rule
def test_a_scalar_parameter(rule):
    scalar, vector = (
        updated(rule, np.array(2.0), np.array(3.0)),
        updated(rule, np.array([2.0]), np.array([3.0])),
    )
    assert_all_same(scalar, [a.reshape(()) for a in vector])


def test_a_new_axis_is_no_broadcast():
    table = np.ones(3)[None]
    apply_updates([prepare_update(SGD, table, np.ones((1, 3)), [])])
    assert table.tolist() == [[0.75] * 3]


def test_adagrad_squares_the_sum_of_duplicates():
    rule = _rules.ADAGRAD.rule({"lr": 0.1, "eps": 0.0}, 1)
    table, sums = np.zeros(2), np.zeros(2)
    apply_updates([prepare_update(rule, table, rt.RowTensor([1, 1], [1.0, 2.0], (2,)), [sums])])
    assert sums.tolist() == [0, 9]
    assert table.tolist() == [0, pytest.approx(-0.1)]


@pytest.mark.parametrize("count", [1, 2, 3])
@pytest.mark.parametrize("lazy", [True, False])
def test_very_hot_rows_are_updated_once(count, lazy):
    rng = np.random.default_rng(0)
    indices = rng.permutation(np.repeat(np.arange(5), [30_000, 1, 4097, 2, 9000]))
    table, entries = values(rng, (5, 19)), values(rng, (len(indices), 19))
    dense = np.stack([entries[indices == row].sum(axis=0) for row in range(5)])
    with threads(count):
        result = updated(RULES["adam"], table, rt.RowTensor(indices, entries, table.shape), lazy=lazy)
    assert_all_same(result, updated(RULES["adam"], table, dense))


def test_gradients_that_are_views_of_the_tables():
    first, second = np.arange(12.0).reshape(4, 3), np.ones((4, 3))
    expected = first - np.roll(first, 1, axis=0) / 4, second - first[::-1] / 4
    apply_updates(
        [
            prepare_update(SGD, first, rt.RowTensor([1, 2, 3, 0], first, first.shape), []),
            prepare_update(SGD, second, first[::-1], []),
        ]
    )
    assert_all_same((first, second), expected)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_stochastic_rounding_is_unbiased_and_keyed(dtype):
    table, gradient = np.full((500, 100), 1.5, dtype), np.full((500, 100), 2.0**-11, np.float32)
    (result,) = updated(SGD, table, gradient, rounding=(1, 2, 3))
    assert np.mean(1.5 - oracles.wide(result)) == pytest.approx(2.0**-13, rel=0.15)
    assert_same(updated(SGD, table, gradient)[0], table)
    assert_same(updated(SGD, table, gradient, LAYOUTS["fortran"], rounding=(1, 2, 3))[0], result)
    for key in [(0, 2, 3), (1, 0, 3), (1, 2, 0)]:
        assert (updated(SGD, table, gradient, rounding=key)[0] != result).any()


@every_rule
def test_preparing_writes_nothing(rule):
    table, gradient = sample()
    state = new_state(rule, table)
    prepare_update(rule, table, gradient, state, lazy=False)
    assert_all_same([table, *state], [sample()[0], *new_state(rule, table)])


@pytest.mark.parametrize(
    ("change", "error"),
    [
        ({"table": LAYOUTS["read-only"](np.ones((7, 19), np.float32))}, ValueError),
        ({"table": np.ndarray((7, 19), np.float32, np.ones(19, np.float32), strides=(0, 4))}, ValueError),
        ({"table": np.ones((7, 19), np.int32)}, TypeError),
        ({"gradient": np.ones((7, 18), np.float32)}, ValueError),
        ({"gradient": np.ones(19, np.float32)}, ValueError),
        ({"gradient": np.ones((7, 19), np.complex64)}, TypeError),
        ({"gradient": rt.RowTensor([7], np.ones((1, 19)), (8, 19))}, ValueError),
        ({"state": []}, ValueError),
        ({"state": [np.ones((6, 19), np.float32)]}, ValueError),
        ({"state": [np.ones((7, 19), np.float16)]}, (TypeError, ValueError)),
        ({"state": [LAYOUTS["read-only"](np.ones((7, 19), np.float32))]}, ValueError),
    ],
)
def test_bad_arguments_are_refused_by_name(change, error):
    table, gradient = sample()
    arguments = {"table": table, "gradient": gradient, "state": [np.ones_like(table)], **change}
    with pytest.raises(error, match="users"):
        prepare_update(RULES["adagrad"], **arguments, name="users")


def test_maximizing_leaves_an_infinite_weight_infinite():
    table = np.array([np.inf, 1.0])
    apply_updates([prepare_update(_rules.SGD.rule({"lr": 0.5, "maximize": True}, 1), table, np.ones(2), [])])
    assert table.tolist() == [np.inf, 1.5]


@pytest.mark.parametrize("shape", [(1, 3), (5, 0), (7, 1), (40_000, 9)])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_recorded_sweep_keeps_the_old_table_and_measures_the_new(shape, dtype):
    rng = np.random.default_rng(0)
    table = rng.normal(size=shape).astype(dtype)
    rows = rng.integers(shape[0], size=min(shape[0], 50))
    gradient = rt.RowTensor(rows, rng.normal(size=(len(rows), shape[1])).astype(dtype), shape)
    old, before, step = table.copy(), np.empty_like(table), lowlevel.Step()
    rule = lowlevel.rules.SGD.rule({"lr": 0.5, "weight_decay": 0.2}, 1)
    step.add(lowlevel.RowStore(table), rule, gradient, lowlevel.RowState({}), lazy=False)
    with pytest.raises(ValueError, match="an array like it"):
        step.record_last(np.empty((shape[0] + 1, shape[1]), dtype))
    squares = step.record_last(before)
    step.apply()
    np.testing.assert_array_equal(before, old)
    np.testing.assert_allclose(table, 0.9 * old - 0.5 * gradient.to_dense(), atol=1e-5)
    np.testing.assert_allclose(squares.sum(), np.square(table, dtype=np.float64).sum(), rtol=1e-6)
