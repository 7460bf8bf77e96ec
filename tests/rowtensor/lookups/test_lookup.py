import numpy as np
import pytest

import rowtensor as rt
from rowtensor.lowlevel import LookupPlan
from tests.rowtensor import oracles
from tests.rowtensor.samples import DTYPES, FLOATS, ID_DTYPES, LAYOUTS, assert_same, values

TABLE = np.arange(8.0).reshape(4, 2)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("row_shape", [(), (5,), (2, 3), (0,)])
@pytest.mark.parametrize("ids_shape", [(), (0,), (11,), (3, 4), (2, 0, 3)])
def test_lookup_and_its_gradient(dtype, row_shape, ids_shape):
    rng = np.random.default_rng(0)
    table, ids = values(rng, (6, *row_shape), dtype), rng.integers(0, 6, ids_shape)
    assert_same(rt.embedding_lookup(table, ids), table[ids])
    out, plan = LookupPlan.run(table, ids)
    assert_same(out, table[ids])
    dout = values(rng, out.shape, dtype)
    expected = oracles.scatter(ids.ravel(), dout.reshape(ids.size, *row_shape), table.shape)
    assert_same(plan.gradient(dout).to_dense(), expected)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_every_width(dtype):
    rng = np.random.default_rng(0)
    ids = rng.integers(-1, 5, 20)
    for width in range(1, 301):
        table = values(rng, (5, width), dtype, limit=100)
        assert_same(rt.embedding_lookup(table, ids, padding_idx=-1), oracles.lookup(table, ids, None, -1))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_layouts(layout, dtype):
    rng = np.random.default_rng(0)
    arrange = LAYOUTS[layout]
    for shape in [(6,), (6, 5), (6, 2, 3)]:
        table, ids = values(rng, shape, dtype), rng.integers(0, 6, (3, 4))
        out, plan = LookupPlan.run(arrange(table), arrange(ids))
        assert_same(out, table[ids])
        expected = oracles.scatter(ids.ravel(), out.reshape(-1, *shape[1:]), shape)
        assert_same(plan.gradient(arrange(out)).to_dense(), expected)


@pytest.mark.parametrize("dtype", ID_DTYPES)
def test_id_dtypes(dtype):
    assert_same(rt.embedding_lookup(TABLE, np.array([3, 0, 3], dtype)), TABLE[[3, 0, 3]])


def test_lists():
    assert rt.embedding_lookup([[1, 2], [3, 4]], [[1], [0]]).tolist() == [[[3, 4]], [[1, 2]]]
    assert rt.embedding_lookup(TABLE, []).shape == (0, 2)


def test_the_result_is_no_view_of_the_table():
    assert not np.shares_memory(rt.embedding_lookup(TABLE, 1), TABLE)


@pytest.mark.parametrize("row_offset", [None, 0, 4, 2**40])
@pytest.mark.parametrize("padding", [None, -1, 2])
def test_shards_and_padding(row_offset, padding):
    rng = np.random.default_rng(0)
    start = row_offset or 0
    ids = rng.integers(0, 4, 40) if row_offset is None else rng.integers(max(start - 3, 0), start + 7, 40)
    padding_idx = start + padding if padding == 2 else padding
    if padding is not None:
        ids[::5] = padding_idx
    options = {"row_offset": row_offset, "padding_idx": padding_idx}
    assert_same(rt.embedding_lookup(TABLE, ids, **options), oracles.lookup(TABLE, ids, **options))

    counts = (ids >= start) & (ids < start + 4) & (ids != padding_idx)
    dout = values(rng, (40, 2), np.float64)
    dout[~counts] = np.nan
    gradient = LookupPlan.run(TABLE, ids, **options)[1].gradient(dout)
    assert_same(gradient.indices, ids[counts] - start)
    assert_same(gradient.values, dout[counts])


def test_a_shard_with_known_answers():
    out, plan = LookupPlan.run(TABLE, [[5, 2], [8, 5]], row_offset=4)
    assert out.tolist() == [[[2, 3], [0, 0]], [[0, 0], [2, 3]]]
    gradient = plan.gradient(np.ones_like(out)).coalesce()
    assert (gradient.indices.tolist(), gradient.values.tolist()) == ([1], [[2, 2]])


def test_only_padding_gives_a_gradient_with_no_rows():
    out, plan = LookupPlan.run(TABLE + 1, [0, 0], padding_idx=0)
    assert not out.any()
    assert plan.gradient(np.ones_like(out)).values.shape == (0, 2)


def test_negative_ids_wrap_on_request():
    out, plan = LookupPlan.run(TABLE, [-1, 0, -4], wrap=True)
    assert_same(out, TABLE[[3, 0, 0]])
    assert plan.indices.tolist() == [3, 0, 0]
    with pytest.raises(IndexError, match="-5"):
        LookupPlan.run(TABLE, [-5], wrap=True)


def test_each_field_has_its_own_rows():
    table, fields = np.arange(1.0, 10.0), np.array([0, 2, 5, 9])
    out, plan = LookupPlan.run(table, [[1, 2, 3], [0, -1, 0]], fields=fields, padding_idx=-1)
    assert out.tolist() == [[2, 5, 9], [1, 0, 6]]
    assert (plan.indices.tolist(), plan.positions.tolist()) == ([1, 4, 8, 0, 5], [0, 1, 2, 3, 5])
    with pytest.raises(IndexError, match="3"):
        LookupPlan.run(table, [[0, 3, 0]], fields=fields)
    with pytest.raises(ValueError, match="field"):
        LookupPlan.run(table, [[0, 0]], fields=fields)


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_the_id_buffer_may_be_refilled(dtype):
    ids = np.array([3, 1], dtype)
    out, plan = LookupPlan.run(TABLE, ids)
    ids[:] = 10**9
    assert plan.gradient(out).to_dense().tolist() == [[0, 0], [2, 3], [0, 0], [6, 7]]


@pytest.mark.parametrize(
    ("table", "ids", "options", "error", "message"),
    [
        (TABLE, [0, 1, 77], {}, IndexError, r"77.*\b2\b|\b2\b.*77"),
        (TABLE, [[0, 1], [77, 0]], {}, IndexError, "1, 0"),
        (TABLE, [4], {}, IndexError, "4"),
        (TABLE, [-1], {}, IndexError, "-1"),
        (TABLE, [-2], {"padding_idx": -1}, IndexError, "-2"),
        (TABLE, [2**32], {}, IndexError, str(2**32)),
        (TABLE, [2**70], {}, IndexError, str(2**70)),
        (TABLE, np.array([2**64 - 1], np.uint64), {"padding_idx": -1}, IndexError, str(2**64 - 1)),
        (TABLE[:0], [0], {}, IndexError, "0"),
        (TABLE[:, :0], [9], {}, IndexError, "9"),
        (TABLE, [1.0], {}, TypeError, "ids"),
        (TABLE, [True], {}, TypeError, "ids"),
        (TABLE, ["1"], {}, TypeError, "ids"),
        (TABLE, None, {}, TypeError, "ids"),
        (TABLE, [0], {"padding_idx": 0.5}, TypeError, "padding_idx"),
        (TABLE, [0], {"row_offset": 1.5}, TypeError, "row_offset"),
        (TABLE, [0], {"row_offset": -1}, ValueError, "row_offset"),
        (np.float32(1), [0], {}, ValueError, "table"),
        (TABLE.astype(object), [0], {}, TypeError, "table"),
    ],
)
def test_bad_arguments(table, ids, options, error, message):
    with pytest.raises(error, match=message):
        rt.embedding_lookup(table, ids, **options)


def test_the_first_bad_id_of_a_large_batch_is_named():
    ids = np.zeros(200_000, np.int64)
    ids[[70_001, 199_999]] = 55, 66
    with pytest.raises(IndexError, match=r"55.*70001|70001.*55"):
        rt.embedding_lookup(TABLE, ids)


def test_an_upstream_gradient_of_the_wrong_shape():
    with pytest.raises(ValueError, match="shape"):
        LookupPlan.run(TABLE, [0, 1, 2])[1].gradient(np.ones((2, 2)))


@pytest.mark.parametrize("width", [64, 68, 67])
@pytest.mark.parametrize("layout", ["contiguous", "padded rows", "unaligned", "byte-swapped"])
def test_an_output_larger_than_the_caches(width, layout):
    rng = np.random.default_rng(0)
    table, ids = values(rng, (50, width), limit=1000), rng.integers(0, 50, 70_000)
    out = rt.embedding_lookup(LAYOUTS[layout](table), ids, padding_idx=0)
    table[0] = 0
    assert_same(out, table[ids])


def test_a_shard_at_the_end_of_int64():
    table, ids = np.array([2.0, 4.0]), [-(2**63), 2**63 - 1]
    assert rt.embedding_lookup(table, ids, row_offset=2**63 - 2).tolist() == [0, 4]
    with pytest.raises(ValueError, match=f"row_offset is {2**63 - 1}"):
        rt.embedding_lookup(table, ids, row_offset=2**63 - 1)


def test_what_is_no_array_is_refused_by_its_type():
    with pytest.raises(TypeError, match="ids must be integers, got set"):
        rt.embedding_lookup(np.ones(3), {1})
    with pytest.raises(TypeError, match="table must hold numbers, got NoneType"):
        rt.embedding_lookup(None, [1])
