"""The paths that only large inputs take: the parallel sort, chunked tallies and streamed outputs."""

import numpy as np
import pytest

import rowtensor as rt
from rowtensor._sparse.groups import group_by_row
from rowtensor.lowlevel import SegmentPlan
from tests.rowtensor.samples import threads

ORDERS = {
    "uniform": lambda rng, n, rows: rng.integers(0, rows, n),
    "small ids first": lambda rng, n, rows: np.minimum(rng.zipf(1.1, n), rows) - 1,
    "two clusters": lambda rng, n, rows: (
        (rng.integers(0, 700, n) + rng.integers(0, 2, n) * (rows // 2)) % rows
    ),
    "sorted": lambda rng, n, rows: np.sort(rng.integers(0, rows, n)),
    "two sorted halves": lambda rng, n, rows: np.tile(np.sort(rng.integers(0, rows, n // 2)), 2),
}


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("rows", [1, 5, 3000, 4_000_000, 2**40, 2**62])
def test_grouping_is_a_stable_sort(order, rows):
    rng = np.random.default_rng(0)
    for n in (4096, 4099, 16_387, 90_001):
        indices = ORDERS[order](rng, n, rows)
        expected_rows, counts = np.unique(indices, return_counts=True)
        expected_members = np.argsort(indices, kind="stable")
        for count in (1, 2, 3, 16):
            with threads(count):
                groups = group_by_row(indices, rows)
            assert np.array_equal(groups.rows, expected_rows)
            assert np.array_equal(np.diff(groups.starts), counts)
            assert np.array_equal(groups.members, expected_members)


@pytest.mark.parametrize("width", [3, 4, 8, 12, 64])
def test_a_lookup_too_large_for_the_cache(width):
    rng = np.random.default_rng(0)
    table = rng.random((100, width), np.float32)
    ids = rng.integers(-1, 100, 2**21 // width + 7)
    expected = np.where(ids[:, None] < 0, 0, table[ids])
    assert np.array_equal(rt.embedding_lookup(table, ids, padding_idx=-1), expected)


@pytest.mark.parametrize("kind", ["sum", "prod", "max", "min"])
@pytest.mark.parametrize(
    ("n", "width", "count"),
    [
        (200_000, 1, 3),
        (50_000, 5, 900),
        (9000, 16, 700),
        (70_000, 32, 40),
        (180_000, 12, 30_000),
        (110_000, 20, 30_000),
    ],
)
def test_segments_in_many_chunks(kind, n, width, count):
    rng = np.random.default_rng(0)
    ids = rng.integers(-1, count, n)
    data = rng.choice(np.float32([-1, 1, 0]), (n, width), p=[0.4999, 0.4999, 0.0002])
    dout = rng.integers(1, 9, (count, width)).astype(np.float32)
    kept, x = ids[ids >= 0], data[ids >= 0]

    def folded(ufunc, start, terms):
        result = np.full((count, width), start, np.float32)
        ufunc.at(result, kept, terms)
        return result

    highest = np.finfo(np.float32).max
    starts = {
        "sum": (np.add, 0),
        "prod": (np.multiply, 1),
        "max": (np.maximum, -highest),
        "min": (np.minimum, highest),
    }
    expected, slopes = folded(*starts[kind], x), np.zeros_like(data)
    if kind == "sum":
        slopes[ids >= 0] = dout[kept]
    elif kind == "prod":
        ones = np.where(x == 0, 1, x)
        others_nonzero = folded(np.add, 0, x == 0)[kept] == (x == 0)
        slopes[ids >= 0] = dout[kept] * others_nonzero * folded(np.multiply, 1, ones)[kept] / ones
    else:
        ties = x == expected[kept]
        slopes[ids >= 0] = ties * (dout[kept] / folded(np.add, 0, ties)[kept])
    for thread_count in (1, 3):
        with threads(thread_count):
            out, plan = SegmentPlan.run(kind, data, ids, count)
            assert np.array_equal(out, expected)
            assert np.array_equal(plan.gradient(dout), slopes)
