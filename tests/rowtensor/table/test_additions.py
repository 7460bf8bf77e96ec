"""The short way to add rows to a table."""

import numpy as np
import pytest

import rowtensor as rt
from rowtensor.lowlevel import RowState, RowStore, Step, rules, short_addition

TABLE, IDS, VALUES = np.ones((5, 2), np.float32), np.array([4, 0, 4]), np.ones((3, 2), np.float32)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("row_shape", [(), (7,), (2, 16)])
@pytest.mark.parametrize(("rows", "count"), [(1, 1023), (40, 1), (40, 200), (5000, 1023)])
def test_it_gives_numpys_sums_and_the_bits_of_an_update(dtype, row_shape, rows, count):
    rng = np.random.default_rng(count)
    table, values = (rng.standard_normal((size, *row_shape)).astype(dtype) for size in (rows, count))
    ids, expected, updated = rng.integers(rows, size=count), table.astype(np.float64), table.copy()
    np.add.at(expected, ids, -0.3 * values)
    step, rule = Step(), rules.SGD.rule({"lr": 0.3}, 1)
    step.add(RowStore(updated), rule, rt.RowTensor(ids, values, table.shape), RowState({}))
    step.apply()
    short_addition(table, ids[None], values, -0.3).apply()
    np.testing.assert_allclose(table, expected, atol=1e-4)
    np.testing.assert_array_equal(table, updated)


def test_it_reads_the_gradient_at_once_and_writes_only_when_applied():
    table, ids = np.arange(8.0).reshape(4, 2), np.array([1, 0])
    addition = short_addition(table[::2], ids, table[:2], 1)
    ids.fill(99)
    assert table.sum() == 28
    addition.apply()
    assert table.tolist() == [[2, 4], [2, 3], [4, 6], [6, 7]]


@pytest.mark.parametrize(
    "operands",
    [
        (TABLE, IDS + 1, VALUES),
        (TABLE, IDS - 1, VALUES),
        (TABLE, IDS[:2], VALUES),
        (TABLE, IDS[::-1], VALUES),
        (TABLE, IDS.astype(np.int32), VALUES),
        (TABLE, IDS, VALUES[:, :1]),
        (TABLE, IDS, VALUES.astype(np.float64)),
        (TABLE, IDS, np.asfortranarray(VALUES)),
        (TABLE.astype(np.float16), IDS, VALUES.astype(np.float16)),
        (np.broadcast_to(TABLE, TABLE.shape), IDS, VALUES),
        (TABLE[0, 0, ...], IDS, VALUES),
        (TABLE, np.zeros(1024, np.int64), np.ones((1024, 2), np.float32)),
    ],
)
def test_it_declines_what_is_bad_unusual_or_large(operands):
    assert short_addition(TABLE, IDS, VALUES, 1) is not None
    assert short_addition(*operands, 1) is None
