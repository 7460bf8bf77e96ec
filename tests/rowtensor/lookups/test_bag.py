import numpy as np
import pytest

import rowtensor as rt
from rowtensor.lowlevel import BagPlan
from tests.rowtensor import oracles
from tests.rowtensor.samples import (
    FLOATS,
    HALVES,
    ID_DTYPES,
    LAYOUTS,
    allocating_less_than,
    assert_close,
    assert_same,
    offsets_for,
    values,
)

W = np.array([[2.0], [4.0], [10.0]])
MODES = [("sum", False), ("sum", True), ("mean", False), ("mean", True), ("max", False)]
every_mode = pytest.mark.parametrize(("mode", "weighted"), MODES)


def check(rng, table, ids, offsets, mode, weighted, padding_idx=None, arrange=np.asarray):
    """Compare a bag and its gradients with the oracle's."""
    weights = values(rng, ids.shape, table.dtype) if weighted else None
    options = {"mode": mode, "weights": weights, "padding_idx": padding_idx}
    expected = oracles.bag(table, ids, offsets, **options)
    dout = values(rng, expected.shape, table.dtype)
    table_gradient, weights_gradient = oracles.bag_gradients(table, ids, offsets, dout, **options)

    table, ids, offsets, options["weights"], dout = (
        None if a is None else arrange(a) for a in (table, ids, offsets, weights, dout)
    )
    compare = assert_close if mode == "mean" else assert_same
    out, plan = BagPlan.run(table, ids, offsets, **options)
    compare(out, expected)
    assert_same(rt.embedding_bag(table, ids, offsets, **options), out)
    gradient = plan.gradient(dout)
    compare(gradient.to_dense(), table_gradient)
    assert set(gradient.indices.tolist()) == set(ids.ravel().tolist()) - {padding_idx}
    if weighted:
        assert_close(
            plan.weights_gradient(table, dout).astype(table.dtype), weights_gradient.astype(table.dtype), 30
        )


@every_mode
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("padding_idx", [None, 2, -1])
def test_bags_and_their_gradients(mode, weighted, dtype, padding_idx):
    rng = np.random.default_rng(0)
    for row_shape in [(), (5,), (2, 3), (0,)]:
        table = values(rng, (6, *row_shape), dtype)
        ids = rng.integers(-1 if padding_idx == -1 else 0, 6, 24)
        for some_ids, offsets in [
            (ids, offsets_for(rng, 24, 12)),
            (ids.reshape(8, 3), None),
            (ids[:0], np.array([0, 0, 0])),
            (ids[:0], np.array([0])),
            (ids[:0].reshape(3, 0), None),
            (ids[:0].reshape(0, 3), None),
        ]:
            check(rng, table, some_ids, offsets, mode, weighted, padding_idx)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_every_width(dtype):
    rng = np.random.default_rng(0)
    ids, offsets = np.array([0, 3, 1, 1, 2]), np.array([0, 3, 3, 5])
    for width in range(1, 301):
        for mode, weighted in MODES if width <= 33 else [MODES[width % 4], MODES[4]]:
            check(rng, values(rng, (4, width), dtype), ids, offsets, mode, weighted)


@every_mode
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(mode, weighted, layout):
    rng = np.random.default_rng(0)
    for dtype in FLOATS:
        for shape in [(6,), (6, 9), (6, 2, 3)]:
            table, ids = values(rng, shape, dtype), rng.integers(0, 6, 12)
            check(rng, table, ids, offsets_for(rng, 12, 5), mode, weighted, arrange=LAYOUTS[layout])
        check(rng, table, ids.reshape(4, 3), None, mode, weighted, arrange=LAYOUTS[layout])


@pytest.mark.parametrize("dtype", ID_DTYPES)
def test_id_dtypes(dtype):
    assert rt.embedding_bag(W, np.array([2, 0, 1], dtype), np.array([0, 2, 3], dtype)).tolist() == [[12], [4]]


@pytest.mark.parametrize(
    ("dtype", "mode"),
    [
        ("int8", "sum"),
        ("int64", "sum"),
        ("uint8", "max"),
        ("int64", "max"),
        ("complex64", "sum"),
        ("complex128", "mean"),
    ],
)
def test_integer_and_complex_tables(dtype, mode):
    rng = np.random.default_rng(0)
    table, ids, offsets = values(rng, (6, 3), dtype), rng.integers(-1, 6, 20), offsets_for(rng, 20, 9)
    for weights in [None, values(rng, 20)] if table.dtype.kind == "c" else [None]:
        options = {"mode": mode, "weights": weights, "padding_idx": -1}
        assert_close(
            rt.embedding_bag(table, ids, offsets, **options), oracles.bag(table, ids, offsets, **options)
        )


def test_an_integer_table_loses_no_fractions():
    table = np.array([1, 2])
    assert rt.embedding_bag(table, [[0, 1]], mode="mean").tolist() == [1.5]
    assert rt.embedding_bag(table, [[0, 1]], weights=[[0.5, 1]]).tolist() == [2.5]


def test_weights_do_not_widen_a_float_table():
    assert_same(rt.embedding_bag(W.astype(np.float32), [[0, 1]], weights=[[0.5, 2]]), np.float32([[9]]))


def test_the_mean_of_an_empty_bag_is_zero():
    assert rt.embedding_bag(W, [1], [0, 0, 1, 1], mode="mean").ravel().tolist() == [0, 4, 0]


@pytest.mark.parametrize("weights", [[0.0, 0.0], [1.0, -1.0]])
def test_a_mean_whose_weights_sum_to_zero(weights):
    out, plan = BagPlan.run(W, [0, 1], [0, 2], mode="mean", weights=weights)
    gradient = plan.gradient(np.ones_like(out)).coalesce()
    assert out.tolist() == [[0]]
    assert (gradient.indices.tolist(), gradient.values.tolist()) == ([0, 1], [[0], [0]])
    assert plan.weights_gradient(W, np.ones_like(out)).tolist() == [0, 0]


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("width", [1, 19])
def test_max_of_special_values(dtype, width):
    table = np.repeat(np.array([[1], [np.nan], [-np.inf], [1]], dtype), width, axis=1)
    out, plan = BagPlan.run(table, [[0, 1], [1, 0], [2, 2], [3, 0]], mode="max")
    assert_same(out, table[[1, 1, 2, 3]])
    assert plan.gradient(np.ones_like(out)).to_dense()[:, -1].tolist() == [0, 2, 1, 1]


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_half_precision_sums_in_float32(dtype):
    ids = np.zeros((1, 4096), int)
    out, plan = BagPlan.run(np.ones((1, 3), dtype), ids)
    assert_same(out, np.full((1, 3), 4096, dtype))
    assert_same(plan.gradient(np.ones_like(out)).to_dense(), out)
    large = np.full((1, 3), 2**15, dtype)
    assert_same(rt.embedding_bag(large, ids, mode="mean"), large)


def test_the_gradient_is_not_expanded():
    rng = np.random.default_rng(0)
    table, ids = np.ones((10, 256), np.float32), rng.integers(0, 10, (20, 500))
    out, plan = BagPlan.run(table, ids)
    expanded = ids.size * table[0].nbytes
    with allocating_less_than(expanded // 4):
        gradient = plan.gradient(np.ones_like(out))
        total = (gradient * 3 - gradient).copy()
        dense = total.to_dense()
    assert total.nbytes < expanded // 4
    assert dense[:, 0].tolist() == (2 * np.bincount(ids.ravel())).tolist()
    assert gradient.values.nbytes == expanded


def test_buffers_may_be_refilled():
    ids, offsets, weights = np.array([2, 0, 1]), np.array([0, 2, 3]), np.array([1.0, 2.0, 3.0])
    out, plan = BagPlan.run(W, ids, offsets, weights=weights)
    ids[:], offsets[:], weights[:] = 10**9, 10**9, np.nan
    assert plan.gradient(np.array([[1.0], [10.0]])).to_dense().ravel().tolist() == [2, 30, 1]
    assert plan.weights_gradient(W, np.ones_like(out)).tolist() == [10, 2, 4]


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_each_field_has_its_own_rows(mode):
    table, fields = np.arange(1.0, 11.0).reshape(5, 2), np.array([0, 2, 5])
    offsets = np.array([0, 2, 4, 4, 6])
    out, plan = BagPlan.run(table, [1, 0, 2, -1, 0, 1], offsets, mode=mode, fields=fields, padding_idx=-1)
    assert_close(out, oracles.bag(table, np.array([1, 0, 4, -1, 2, 3]), offsets, mode, padding_idx=-1))
    assert (plan.indices.tolist(), plan.bags.tolist()) == ([1, 0, 4, 2, 3], [0, 0, 1, 3, 3])
    with pytest.raises(IndexError, match="2"):
        BagPlan.run(table, [2, 0], [0, 1, 2], mode=mode, fields=fields)


@pytest.mark.parametrize(
    ("ids", "offsets", "options", "error", "message"),
    [
        ([0, 1, 2], [0, 2], {}, ValueError, "offsets"),
        ([0, 1, 2], [0, 4], {}, ValueError, "offsets"),
        ([0, 1, 2], [1, 3], {}, ValueError, "offsets"),
        ([0, 1, 2], [0, 2, 1, 3], {}, ValueError, "offsets"),
        ([0, 1, 2], [0, -1, 3], {}, ValueError, "offsets"),
        ([0, 1, 2], [0, 2**63 - 1, -(2**63), -1, 3], {}, ValueError, "offsets"),
        ([0, 1, 2], [[0, 3]], {}, ValueError, "offsets"),
        ([], [], {}, ValueError, "offsets"),
        ([0, 1, 2], [0.0, 3.0], {}, TypeError, "offsets"),
        ([0, 1, 2], None, {}, ValueError, "offsets"),
        ([[0, 1]], [0, 2], {}, ValueError, "ids"),
        ([[0, 33]], None, {}, IndexError, "33"),
        ([[0, 33]], None, {"mode": "max"}, IndexError, "33"),
        ([[0, -1]], None, {"weights": [[1, 0]]}, IndexError, "-1"),
        ([[0.0]], None, {}, TypeError, "ids"),
        ([[True]], None, {}, TypeError, "ids"),
        ([[0]], None, {"mode": "median"}, ValueError, "median"),
        ([[0]], None, {"weights": [[1, 2]]}, ValueError, "weights"),
        ([[0]], None, {"weights": [["a"]]}, TypeError, "weights"),
        ([[0]], None, {"weights": [[1]], "mode": "max"}, ValueError, "weights"),
    ],
)
def test_bad_arguments(ids, offsets, options, error, message):
    with pytest.raises(error, match=message):
        rt.embedding_bag(W, ids, offsets, **options)


def test_gradients_check_shapes():
    out, plan = BagPlan.run(W, [[0, 2]], weights=[[1.0, 1.0]])
    for call in (
        lambda: plan.gradient(out[:0]),
        lambda: plan.weights_gradient(W, out[:0]),
        lambda: plan.weights_gradient(W[:1], out),
    ):
        with pytest.raises(ValueError, match="shape"):
            call()


def test_a_sum_of_bools_counts():
    table = np.array([True, False, True])
    assert_same(rt.embedding_bag(table, [[0, 2], [1, 2]]), np.array([2, 1], np.int64))
    assert_same(rt.embedding_bag(table, [[0, 1]], mode="max"), np.array([True]))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("size", [2.0**-200, 2.0**-140, 2.0**126, 2.0**200])
def test_a_weighted_mean_does_not_depend_on_the_size_of_the_weights(dtype, size):
    table, weights = np.array([2, 6, 10], dtype), [[3 * size, size], [1, 1], [size, -size]]
    out, plan = BagPlan.run(table, [[0, 1], [1, 2], [0, 2]], mode="mean", weights=weights)
    assert_same(out, np.array([3, 8, 0], dtype))
    assert_same(plan.gradient(np.ones(3, dtype)).to_dense(), np.array([0.75, 0.75, 0.5], dtype))


def test_a_small_fortran_table_is_not_expanded_to_a_row_for_each_id():
    table, ids = np.ones((50, 400), order="F"), np.zeros((2, 5000), np.int64)
    with allocating_less_than(2**22):
        assert_same(rt.embedding_bag(table, ids), np.full((2, 400), 5000.0))
