import numpy as np
import pytest

import rowtensor as rt
from tests.rowtensor import oracles
from tests.rowtensor.samples import FLOATS, ID_DTYPES, assert_same, threads, values


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_every_width(dtype):
    rng = np.random.default_rng(0)
    indices = rng.integers(0, 5, 12)
    for width in range(1, 301):
        entries = values(rng, (12, width), dtype)
        x, dense = rt.RowTensor(indices, entries, (6, width)), oracles.scatter(indices, entries, (6, width))
        assert_same(x.to_dense(), dense)
        assert_same((x * 2 - x).coalesce().values, dense[np.unique(indices)])


@pytest.mark.parametrize("dtype", ID_DTYPES)
def test_index_dtypes(dtype):
    x = rt.RowTensor(np.array([127, 0, 127], dtype), [1.0, 2.0, 4.0], (300,)).coalesce()
    assert_same(x.indices, np.array([0, 127], np.int64))
    assert x.values.tolist() == [2, 5]


@pytest.mark.parametrize("n_rows", [1, 2, 255, 256, 257, 2**16 + 1, 2**31, 2**32 + 5, 2**47, 2**63 - 1])
@pytest.mark.parametrize("count", [2, 50, 3000, 70_000])
def test_coalesce_at_any_number_of_rows(n_rows, count):
    rng = np.random.default_rng(0)
    pool = np.append(rng.integers(0, n_rows, count // 2), [0, n_rows - 1])
    indices, entries = rng.choice(pool, count), values(rng, count, np.float64)
    rows, inverse = np.unique(indices, return_inverse=True)
    with threads(3):
        summed = rt.RowTensor(indices, entries, (n_rows,)).coalesce()
    assert_same(summed.indices, rows)
    assert_same(summed.values, np.bincount(inverse, entries))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("count", [1, 2, 3])
def test_very_hot_rows(dtype, count):
    rng = np.random.default_rng(0)
    indices = rng.permutation(np.repeat([0, 3, 4, 7, 9], [30_000, 1, 4097, 2, 9000]))
    entries = values(rng, (len(indices), 19), dtype)
    expected = np.stack([oracles.wide(entries[indices == row]).sum(axis=0) for row in range(10)]).astype(
        dtype
    )
    with threads(count):
        x = rt.RowTensor(indices, entries, (10, 19))
        assert_same(x.to_dense(), expected)
        assert_same(x.coalesce().values, expected[[0, 3, 4, 7, 9]])


def test_duplicates_add_in_the_order_of_entry():
    x = rt.RowTensor([1, 0, 1, 0, 1, 0], np.float32([2**24, 1, 1, 1, 1, 2**24]), (2,))
    assert x.to_dense().tolist() == [2**24 + 2, 2**24]


def test_is_coalesced():
    cases = [([], True), ([0, 2], True), ([2, 0], False), ([1, 1], False)]
    for indices, expected in cases:
        assert rt.RowTensor(indices, np.ones(len(indices)), (3,)).is_coalesced == expected
    x = rt.RowTensor([0, 2], [1.0, 1.0], (3,))
    assert not (x + x).is_coalesced


def test_nbytes_follows_the_entries():
    assert rt.RowTensor([5, 2**40], np.ones((2, 4), np.float32), (2**41, 4)).nbytes == 2 * 8 + 8 * 4


def test_from_dense_lists_rows_that_are_not_zero():
    assert rt.RowTensor.from_dense([[0, 0], [0, np.nan], [-0.0, 0], [1, -1]]).indices.tolist() == [1, 3]
    with pytest.raises(ValueError, match="dimension"):
        rt.RowTensor.from_dense(1.0)


@pytest.mark.parametrize("first", [0, 1, 511, 1023, 1024, 1025])
def test_runs_that_end_near_the_edges_of_chunks(first):
    counts = [first, 1023, 1024, 1024, 1025, 1, 2047, 2048, 2049, 1024]
    indices = np.repeat(np.arange(10), counts)
    entries = np.arange(len(indices), dtype=float)
    with threads(3):
        assert_same(rt.RowTensor(indices, entries, (10,)).to_dense(), np.bincount(indices, entries))
        sums = rt.embedding_bag(entries, np.arange(len(entries)), np.cumsum([0, *counts]))
    assert_same(sums, np.bincount(indices, entries))


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_division_by_a_number_is_exact_where_dense_division_is(dtype):
    for n in range(1, 200):
        quotient = rt.RowTensor([1], np.array([n], dtype), (2,)) / n
        assert quotient.dtype == dtype
        assert quotient.to_dense().tolist() == [0, 1]


def test_nan_to_num_never_writes_to_borrowed_values():
    values = np.array([np.nan, 1.0])
    cleaned = np.nan_to_num(rt.RowTensor([0, 1], values, (2,)), copy=False)
    assert cleaned.to_dense().tolist() == [0, 1]
    assert np.isnan(values[0])
