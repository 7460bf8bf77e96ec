"""Adding up many sparse values: the dense result, at a cost that follows the terms."""

import pickle
import tracemalloc

import numpy as np
import pytest

import rowtensor as rt
from tests.costs import bytes_allocated_by
from tests.rowtensor.samples import DTYPES

HUGE = 2**40
KINDS = {
    "rows": lambda ids, values: rt.RowTensor(ids, values, (8,)),
    "elements": lambda ids, values: rt.COOTensor(np.c_[ids // 4, ids % 4], values, (2, 4)),
    "beyond int64": lambda ids, values: rt.COOTensor(np.c_[ids, HUGE - 1 - ids], values, (HUGE, HUGE)),
}
STEPS = {
    "append": lambda total, g: total + g,
    "prepend": lambda total, g: g + total,
    "subtract": lambda total, g: total - g,
    "alternate": lambda total, g: g - total,
    "scaled term": lambda total, g: total + 0.3 * g,
    "moving average": lambda total, g: 0.9 * total + g / 10,
    "builtin": lambda total, g: sum([total, g]),
    "ufunc": np.add,
}


@pytest.fixture(params=KINDS)
def make(request):
    return KINDS[request.param]


def dense(x):
    """The eight elements that any of the kinds can list."""
    if x.shape[0] != HUGE:
        return x.to_dense().ravel()
    summed, result = x.coalesce(), np.zeros(8, x.dtype)
    assert (summed.indices.sum(axis=1) == HUGE - 1).all()
    result[summed.indices[:, 0]] = summed.values
    return result


def terms(make, count, size=4):
    rng = np.random.default_rng(0)
    return [make(rng.integers(8, size=size), rng.normal(size=size)) for _ in range(count)]


def accumulated(parts, step=STEPS["append"]):
    total, *others = parts
    for part in others:
        total = step(total, part)
    return total


@pytest.mark.parametrize("step", STEPS)
def test_each_value_is_copied_a_few_times_however_many_terms_follow(make, step):
    def watched(total, g):
        assert (total.shape, total.dtype, total.nbytes > 0) == (g.shape, g.dtype, True)
        return STEPS[step](total, g)

    def allocated(count):
        parts, found = terms(make, count, size=500), []
        nbytes = bytes_allocated_by(lambda: found.append(dense(accumulated(parts, watched))))
        np.testing.assert_allclose(found[0], accumulated(map(dense, parts), STEPS[step]), atol=1e-10)
        return nbytes

    # The second run of each finds the blocks of the first to recycle, whatever earlier tests have left.
    many, few = (min(allocated(count), allocated(count)) for count in (120, 30))
    assert many < 5 * few


def test_keeping_every_total_takes_memory_by_the_terms(make):
    totals, parts = [0], terms(make, 200, size=500)
    tracemalloc.start()
    try:
        for part in parts:
            totals.append(totals[-1] + part)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert 200 * 500 * 4 < peak < 2 * sum(part.nbytes for part in parts)


def test_a_long_sum_is_read_pickled_and_freed_without_recursion(make):
    term = make(np.array([3]), np.ones(1))
    total = sum([term] * 5000)
    unread = total + term
    assert dense(pickle.loads(pickle.dumps(total)))[3] == 5000
    del total, unread


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_buffer_can_be_refilled_once_it_is_added(make, dtype):
    buffer, totals = np.empty(1, dtype), [0]
    for i in range(16):
        buffer[:] = i
        totals.append(totals[-1] + make(np.array([i % 8]), buffer))
    buffer[:] = 99
    for n, total in enumerate(totals[1:], 1):
        assert total.dtype == dtype
        np.testing.assert_array_equal(dense(total), np.bincount(np.arange(n) % 8, np.arange(n), 8))


def test_no_sum_shares_the_values_of_a_lone_term(make):
    values = np.array([1.0, 2.0])
    g, empty = make(np.array([1, 6]), values), make(np.zeros(0, int), np.zeros(0))
    sums = [g + empty, empty + g, g - empty, -(empty - g), 0 + g, g - 0, -(0 - g), sum([g]), +g]
    values[:] = 9
    assert [dense(total).tolist() for total in sums] == [[0, 1, 0, 0, 0, 0, 2, 0]] * len(sums)


def test_a_sum_over_an_axis_has_its_own_values_even_if_nothing_adds_up():
    values = np.array([1.0, 2.0])
    total = rt.COOTensor([[0, 1], [1, 0]], values, (2, 2)).sum(axis=1)
    values[:] = 9
    assert total.to_dense().tolist() == [1, 2]


def test_writing_to_one_total_changes_no_other(make):
    *parts, last = terms(make, 12)
    total = accumulated(parts)
    later, twin, before = total + last, total.copy(), sum(map(dense, parts))
    total.values[:] = 0
    after = total + last
    total.values[:] = 7
    np.testing.assert_allclose(dense(later), before + dense(last))
    np.testing.assert_allclose(dense(twin), before)
    np.testing.assert_allclose(dense(after), dense(last))


def test_random_expressions_give_the_dense_result(make):
    rng = np.random.default_rng(1)
    pool = [(x, dense(x)) for size in (0, 1, 3, 40) for x in terms(make, 2, size)]
    steps = [*STEPS.values(), lambda a, b: a * 1e-40 * 1e40 - b * 2.0, lambda a, b: (a + b) * 0.0 + b]
    steps += [np.maximum, lambda a, b: a.astype(np.longdouble) / 3 + b]
    for _ in range(150):
        (a, dense_a), (b, dense_b) = pool[rng.integers(len(pool))], pool[rng.integers(min(len(pool), 30))]
        step = steps[rng.integers(len(steps))]
        pool.append((step(a, b), step(dense_a, dense_b)))
    for x, expected in reversed(pool):
        np.testing.assert_allclose(dense(x), expected, atol=1e-9)
