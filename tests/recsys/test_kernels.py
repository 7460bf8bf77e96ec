"""The recommenders' own kernels, against plain Python and NumPy."""

from itertools import pairwise

import numpy as np
import pytest

from sparse_grad.recsys._cutting import cut_lines, short_cells
from sparse_grad.recsys._gathering import number_keys, spread_to_fields, sum_fields
from sparse_grad.recsys._numbers import find_places, parse_plain


@pytest.mark.parametrize("seed", range(40))
def test_lines_are_cut_as_split_does_it(seed):
    rng = np.random.default_rng(seed)
    width, height = rng.choice([2, 3, 40, 300]), rng.choice([1, 2, 17, 150])
    sizes = rng.choice([0, 1, 15, 16, 17, 70], (height, width), p=[0.3, 0.3, 0.1, 0.1, 0.1, 0.1])
    rows = [[rng.integers(11, 256, size, np.uint8).tobytes() for size in row] for row in sizes]
    text = b"".join(b"\t".join(row) + b"\n" for row in rows)
    columns = cut_lines(text, 9, width, height)
    cells = [[bytes(data[a:b]) for a, b in pairwise(ends)] for ends, data in columns]
    assert cells == [list(column) for column in zip(*rows, strict=True)]
    for other in (
        text + b"\n",
        text + b"x",
        b"\t" * 200 + text,
        text.replace(b"\t", b"", 1),
        b"\n" + text + b"\t" * (2 * width - 2) + b"\n",
    ):
        assert cut_lines(other, 9, width, other.count(b"\n")) is None


@pytest.mark.parametrize("length", [0, 1, 7, 1000])
@pytest.mark.parametrize("width", [1, 3, 8])
def test_a_batch_is_gathered_and_summed(length, width):
    rng = np.random.default_rng(length)
    keys = rng.choice(rng.integers(-(2**63), 2**63, 300), (4, 2 * length))[:, ::2]
    distinct, uses, ids, counts = number_keys(keys, 5)
    assert list(distinct) == [key for field in keys for key in dict.fromkeys(field)]
    assert np.array_equal(distinct[ids - 5], keys)
    assert np.array_equal(uses, np.bincount(ids.ravel() - 5))
    assert list(counts) == [len(set(field)) for field in keys]

    table, sums = (rng.integers(-9, 9, (n, width)).astype(np.float32) for n in (len(distinct) + 5, length))
    assert np.array_equal(sum_fields(table, ids), table[ids].sum(axis=0))
    expected = np.zeros_like(table)
    np.add.at(expected, ids, sums)
    assert np.array_equal(spread_to_fields(sums, ids, len(table)), expected)


@pytest.mark.parametrize("cell", ["-", ".", "-.", "1.2.3", "1-", "1e3", " 1", "1234567890123456", "٣"])
def test_only_plain_numbers_are_parsed(cell):
    text = np.frombuffer(cell.encode(), np.uint8)
    assert not parse_plain(np.array([0, len(text)]), text, np.empty(1))


def test_nothing_out_of_bounds_is_touched():
    for bad in (-1, 2):
        with pytest.raises(IndexError, match="not among the 2 rows"):
            spread_to_fields(np.ones((1, 1), np.float32), np.array([[bad]], np.int32), 2)
        assert not parse_plain(np.array([0, bad]), np.frombuffer(b"1", np.uint8), np.empty(1))
        with pytest.raises(ValueError, match="field 0 has no knots"):
            find_places(np.ones((1, 1)), np.ones(1), np.array([0, bad]), np.empty((1, 1), np.int64))


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_short_cells_are_found(dtype):
    assert list(short_cells(np.cumsum([7, 0, 1, 5, 4, 0, 3], dtype=dtype), 4)) == [1, 3, 5]
