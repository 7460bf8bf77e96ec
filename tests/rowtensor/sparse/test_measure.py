import math

import ml_dtypes
import numpy as np
import pytest

import rowtensor as rt
from rowtensor._sparse.measure import measure
from rowtensor.lowlevel import BagPlan
from tests.rowtensor import oracles
from tests.rowtensor.samples import DTYPES, FLOATS, LAYOUTS, values


def norm(a):
    return pytest.approx(math.hypot(*np.abs(oracles.wide(a)).ravel()), rel=1e-6, abs=0)


def as_rows(a):
    return rt.RowTensor(np.arange(len(a))[::-1], a, a.shape)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_norms(dtype, layout):
    rng = np.random.default_rng(0)
    for shape in [(0, 3), (9,), (9, 0), (9, 21), (9, 2, 3)]:
        a, indices = values(rng, shape, dtype), rng.integers(0, 4, shape[0])
        sparse = rt.RowTensor(indices, LAYOUTS[layout](a), (4, *shape[1:]))
        assert measure(LAYOUTS[layout](a)) == (norm(a), True)
        assert measure(sparse * 2) == (norm(2 * oracles.scatter(indices, a, sparse.shape)), True)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_every_width(dtype):
    rng = np.random.default_rng(0)
    for width in range(1, 301):
        a = values(rng, (3, width), dtype)
        assert measure(a).norm == norm(a)
        assert measure(rt.RowTensor([1, 0, 1], a, (2, width))).norm == norm([a[1], a[0] + a[2]])


def test_duplicates_are_summed_first():
    assert measure(rt.RowTensor([1, 1], [3.0, 4.0], (2,))).norm == 7
    assert measure(rt.RowTensor(np.zeros(50_000, int), np.ones(50_000, np.float16), (2,))).norm == 50_000
    assert not measure(rt.RowTensor([1, 1], np.float32([3e38, 3e38]), (2,))).finite


def test_a_scalar():
    assert measure(np.array(-2.0)) == (2, True)


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_the_gradient_of_a_bag(mode):
    rng = np.random.default_rng(0)
    table, ids, dout = values(rng, (6, 5)), rng.integers(0, 6, (7, 3)), values(rng, (7, 5))
    expected, _ = oracles.bag_gradients(table, ids, None, dout, mode)
    assert measure(BagPlan.run(table, ids, mode=mode)[1].gradient(dout)).norm == norm(expected)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("wrap", [np.asarray, as_rows])
def test_squares_neither_overflow_nor_vanish(dtype, wrap):
    limits = ml_dtypes.finfo(dtype)
    for value in (float(limits.max) / 16, float(limits.tiny)):
        a = np.full((3, 19), value, dtype)
        assert measure(wrap(a)) == (norm(a), True)
    assert measure(wrap(np.full((3, 19), limits.max, dtype))).finite


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("wrap", [np.asarray, as_rows])
@pytest.mark.parametrize("bad", [np.inf, -np.inf, np.nan])
def test_one_bad_value_anywhere_is_found(dtype, wrap, bad):
    for place in range(3 * 19):
        a = np.ones((3, 19), dtype)
        a.flat[place] = bad
        result = measure(wrap(a))
        assert not result.finite
        assert math.isnan(result.norm) if math.isnan(bad) else not math.isfinite(result.norm)


def test_a_long_sum_stays_accurate():
    assert measure(np.full(4_000_000, 0.1, np.float32)).norm == pytest.approx(200, rel=1e-6)


def test_a_complex_magnitude_does_not_overflow():
    assert measure(np.array([3e38 + 3e38j], np.complex64)) == (pytest.approx(3e38 * math.sqrt(2)), True)
