import numpy as np
import pytest

import rowtensor as rt
from rowtensor.lowlevel import SegmentPlan
from tests.rowtensor import oracles
from tests.rowtensor.samples import FLOATS, HALVES, ID_DTYPES, LAYOUTS, assert_close, assert_same, values

KINDS = ["sum", "mean", "prod", "max", "min"]
every_kind = pytest.mark.parametrize("kind", KINDS)


def reduce(kind, *args):
    return getattr(rt, f"segment_{kind}")(*args)


def gradient(kind, data, ids, num_segments=None, dout=None):
    out, plan = SegmentPlan.run(kind, data, ids, num_segments)
    return plan.gradient(np.ones_like(out) if dout is None else dout)


def check(rng, kind, data, ids, count, arrange=np.asarray):
    expected = oracles.segment(kind, data, ids, count)
    assert_close(reduce(kind, arrange(data), arrange(ids), count), expected)
    dout = values(rng, expected.shape, data.dtype)
    assert_close(
        gradient(kind, arrange(data), arrange(ids), count, arrange(dout)),
        oracles.segment_gradient(kind, data, ids, dout),
    )


@every_kind
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("ids_shape", [(), (0,), (14,), (3, 4)])
def test_reductions_and_their_gradients(kind, dtype, ids_shape):
    rng = np.random.default_rng(0)
    for row_shape in [(), (5,), (2, 3), (0,)]:
        check(rng, kind, values(rng, ids_shape + row_shape, dtype), rng.integers(-2, 4, ids_shape), 6)


@every_kind
def test_every_width(kind):
    rng = np.random.default_rng(0)
    ids = np.array([2, 0, 2, -1, 2])
    for width in range(1, 301):
        for dtype in FLOATS if width <= 33 else [FLOATS[width // 3 % 4]]:
            check(rng, kind, values(rng, (5, width), dtype), ids, 3)


@every_kind
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(kind, layout):
    rng = np.random.default_rng(0)
    for dtype in FLOATS:
        for ids_shape, row_shape in [
            ((8,), ()),
            ((8,), (9,)),
            ((8,), (16,)),
            ((8,), (2, 3)),
            ((8,), (2, 11)),
            ((2, 4), (3,)),
        ]:
            data = values(rng, ids_shape + row_shape, dtype)
            check(rng, kind, data, rng.integers(-1, 3, ids_shape), 4, LAYOUTS[layout])


@pytest.mark.parametrize(
    ("dtype", "kinds"),
    [(dtype, ["sum", "prod", "max", "min"]) for dtype in ("int8", "uint8", "int64")]
    + [(dtype, ["sum", "mean"]) for dtype in ("complex64", "complex128")],
)
def test_integer_and_complex_data(dtype, kinds):
    rng = np.random.default_rng(0)
    data, ids = values(rng, (14, 3), dtype), rng.integers(-1, 4, 14)
    for kind in kinds:
        assert_close(reduce(kind, data, ids, 6), oracles.segment(kind, data, ids, 6))


def test_integers_are_exact():
    assert rt.segment_sum([2**60, 1], [0, 0]).tolist() == [2**60 + 1]
    assert rt.segment_mean(np.int8([100, 101]), [0, 0]).tolist() == [100.5]


@pytest.mark.parametrize("dtype", ID_DTYPES)
def test_id_dtypes(dtype):
    assert rt.segment_sum([1.0, 2.0, 4.0], np.array([127, 0, 127], dtype))[[0, -1]].tolist() == [2, 5]


@pytest.mark.parametrize(("ids", "count"), [([0, 4], 5), ([-1, -3], 0), ([], 0)])
def test_the_default_number_of_segments(ids, count):
    assert rt.segment_sum(np.ones((len(ids), 2)), ids).shape == (count, 2)


@pytest.mark.parametrize(
    ("kind", "data", "ids", "out", "expected"),
    [
        ("prod", [3, 0, 5], [0, 0, 0], [0], [0, 15, 0]),
        ("prod", [3, 0, 0], [0, 0, 0], [0], [0, 0, 0]),
        ("max", [4, 4, 1], [0, 0, 0], [4], [0.5, 0.5, 0]),
        ("min", [4, 1, 1], [0, 0, 0], [1], [0, 0.5, 0.5]),
        ("max", [-np.inf, -np.inf], [0, 0], [-np.inf], [0.5, 0.5]),
        ("min", [np.inf], [0], [np.inf], [1]),
        ("sum", [3, 8], [0, -1], [3], [1, 0]),
        ("mean", [3, np.nan, 5], [0, -1, 0], [4], [0.5, 0, 0.5]),
    ],
)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_known_answers(kind, data, ids, out, expected, dtype):
    assert_same(reduce(kind, np.array(data, dtype), ids), np.array(out, dtype))
    assert_same(gradient(kind, np.array(data, dtype), ids), np.array(expected, dtype))


def test_known_answers_with_an_empty_segment():
    data, ids = [[1.0, 0], [2, 3], [0, 0], [4, 5]], [0, 0, 1, -1]
    assert rt.segment_sum(data, ids, 3).tolist() == [[3, 3], [0, 0], [0, 0]]
    assert rt.segment_prod(data, ids, 3).tolist() == [[2, 0], [0, 0], [1, 1]]
    assert gradient("prod", data, ids, 3).tolist() == [[2, 3], [1, 0], [1, 1], [0, 0]]


@pytest.mark.parametrize(("dtype", "tiny"), [(np.float32, 2.0**-100), (np.float64, 2.0**-800)])
def test_the_gradient_of_a_product_that_underflows(dtype, tiny):
    data = np.array([tiny, 3, tiny], dtype)
    assert rt.segment_prod(data, [0, 0, 0]).tolist() == [0]
    assert gradient("prod", data, [0, 0, 0]).tolist() == [3 * tiny, 0, 3 * tiny]


@every_kind
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("place", [0, 1, 2])
def test_nan_propagates(kind, dtype, place):
    data = np.ones((4, 19), dtype)
    data[place] = np.nan
    assert np.isnan(reduce(kind, data, [0, 0, 0, 1])).tolist() == [[True] * 19, [False] * 19]


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_half_precision_sums_in_float32(dtype):
    assert_same(rt.segment_sum(np.ones(4096, dtype), np.zeros(4096, int)), np.array([4096], dtype))
    assert_same(rt.segment_mean(np.full(4096, 512, dtype), np.zeros(4096, int)), np.array([512], dtype))


@every_kind
def test_a_very_long_segment(kind):
    rng = np.random.default_rng(0)
    ids = (rng.random(30_000) < 0.01).astype(int)
    data = rng.choice([-1.0, 1.0], (len(ids), 9))
    out = oracles.segment(kind, data, ids, 2)
    ties = data == out[ids]
    expected = {
        "sum": np.ones_like(data),
        "mean": np.ones_like(data) / np.bincount(ids)[ids, None],
        "prod": out[ids] / data,
    }.get(kind, ties / np.maximum(oracles.segment("sum", ties * 1.0, ids, 2), 1)[ids])
    assert_close(reduce(kind, data, ids), out)
    assert_close(gradient(kind, data, ids), expected)


def test_the_id_buffer_may_be_refilled():
    ids = np.array([1, 0, 1])
    _, plan = SegmentPlan.run("sum", [1.0, 2.0, 4.0], ids)
    ids[:] = 10**9
    assert plan.gradient(np.array([2.0, 5.0])).tolist() == [5, 2, 5]


@every_kind
@pytest.mark.parametrize(
    ("data", "ids", "count", "error", "message"),
    [
        ([1.0, 2.0], [0, 33], 33, IndexError, "33"),
        ([1.0], [0], 0, IndexError, "0"),
        ([1.0], np.array([2**63], np.uint64), 2, IndexError, str(2**63)),
        ([1.0, 2.0], [0.0, 1.0], 2, TypeError, "segment_ids"),
        ([1.0, 2.0], [True, False], 2, TypeError, "segment_ids"),
        ([1.0, 2.0], [0], 2, ValueError, "shape"),
        ([1.0, 2.0], [[0, 1]], 2, ValueError, "shape"),
        ([1.0], [0], -1, ValueError, "num_segments"),
        ([1.0], [0], 1.5, TypeError, "num_segments"),
        (["a"], [0], 1, TypeError, "data"),
    ],
)
def test_bad_arguments(kind, data, ids, count, error, message):
    with pytest.raises(error, match=message):
        reduce(kind, data, ids, count)


@pytest.mark.parametrize("kind", ["max", "min"])
def test_complex_numbers_have_no_order(kind):
    with pytest.raises(TypeError, match="complex"):
        reduce(kind, [1j], [0])


@pytest.mark.parametrize(("dtype", "limit"), [(np.float32, 100), (np.float64, 800)])
def test_products_whose_partial_products_leave_the_range(dtype, limit):
    rng = np.random.default_rng(0)
    exponents = rng.choice([-limit, 0, limit], (6, 200))
    with np.errstate(over="ignore"):
        expected = np.ldexp(dtype(1), exponents.sum(axis=0) - exponents)
    assert_same(gradient("prod", np.ldexp(dtype(1), exponents), np.zeros(6, int)), expected)


def test_a_sum_of_bools_counts():
    assert_same(rt.segment_sum([True, True, False, True], [0, 0, 0, 2]), np.array([2, 0, 1], np.int64))
