"""What both sparse types do: f(sparse).to_dense() is f(dense)."""

import copy
import operator
import pickle

import numpy as np
import pytest
import scipy.sparse
import scipy.special

import rowtensor as rt
from tests.rowtensor import oracles
from tests.rowtensor.samples import (
    BFLOAT16,
    DTYPES,
    FLOATS,
    HALVES,
    LAYOUTS,
    allocating_less_than,
    assert_close,
    assert_same,
    values,
)

KINDS = [rt.RowTensor, rt.COOTensor]
pytestmark = pytest.mark.parametrize("kind", KINDS)
SHAPES = [(7,), (6, 3), (4, 2, 3), (1, 1), (0, 3), (5, 0)]


def sample(kind, rng, shape, dtype=np.float32, count=9):
    """A sparse value with duplicates, and its dense equivalent."""
    indexed = shape[:1] if kind is rt.RowTensor else shape
    count = count if all(indexed) else 0
    indices = np.stack([rng.integers(0, max(n, 1), count) for n in indexed], axis=1)
    indices[count // 2 :][:2] = indices[:1]
    if kind is rt.RowTensor:
        indices = indices[:, 0]
    entries = values(rng, (count, *shape[len(indexed) :]), dtype)
    return kind(indices, entries, shape), oracles.scatter(indices, entries, shape)


def samples(kind, dtype, seed=0):
    rng = np.random.default_rng(seed)
    return [sample(kind, rng, shape, dtype, count) for shape in SHAPES for count in (0, 1, 9)]


def repeated(kind, terms, dtype):
    """A vector of length 3 whose middle element is listed once for each term."""
    indices = np.ones(len(terms) if kind is rt.RowTensor else (len(terms), 1), int)
    return kind(indices, np.array(terms, dtype), (3,))


def listed(x):
    return np.unique(x.indices, axis=0).tolist()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_conversions_keep_the_value(kind, dtype):
    for x, dense in samples(kind, dtype):
        assert (x.shape, x.dense_shape, x.ndim, x.dtype) == (dense.shape, dense.shape, dense.ndim, dtype)
        assert_same(x.to_dense(), dense)
        assert_same(rt.to_dense(x), dense)
        assert_same(x.to_coo().to_dense(), dense)
        assert_same(x.to_row_tensor().to_dense(), dense)
        assert_same(kind.from_dense(dense).to_dense(), dense)
        for twin in (x.copy(), copy.deepcopy(x), pickle.loads(pickle.dumps(x))):
            assert type(twin) is kind
            assert_same(twin.indices, x.indices)
            assert_same(twin.to_dense(), dense)
            assert not np.shares_memory(twin.values, x.values)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_coalesce_sorts_and_sums(kind, dtype):
    for x, dense in samples(kind, dtype):
        summed = x.coalesce()
        assert summed.is_coalesced
        assert summed.indices.tolist() == listed(x)
        assert_same(oracles.scatter(summed.indices, summed.values, x.shape), dense)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [*FLOATS, np.dtype("int32"), np.dtype("complex64")], ids=str)
def test_layouts(kind, layout, dtype):
    for x, dense in samples(kind, dtype)[:9]:
        y = kind(LAYOUTS[layout](x.indices), LAYOUTS[layout](x.values), x.shape)
        assert_same(y.to_dense(), dense)
        assert_same((y + y * 2).coalesce().to_dense(), dense * 3)
        assert_same(kind.from_dense(LAYOUTS[layout](dense)).to_dense(), dense)
        assert_same(y + LAYOUTS[layout](dense), dense * 2)
        if layout != "read-only":
            total = LAYOUTS[layout](dense)
            total += y
            assert_same(total, dense * 2)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_scipy(kind, dtype):
    x, dense = sample(kind, np.random.default_rng(0), (6, 3), dtype)
    dense = dense.astype(np.float32) if dtype in HALVES else dense
    matrix = x.to_scipy()
    assert isinstance(matrix, scipy.sparse.sparray)
    assert_same(matrix.toarray(), dense)
    assert_same(rt.to_dense(matrix), dense)
    for layout in ("coo", "csr", "csc", "lil", "dok", "bsr", "dia"):
        for container in (matrix, scipy.sparse.coo_matrix(matrix)):
            assert_same(kind.from_scipy(container.asformat(layout)).to_dense(), dense)
    with pytest.raises(TypeError, match=r"SciPy.*ndarray"):
        kind.from_scipy(dense)


def test_scipy_costs_by_entries(kind):
    matrix = scipy.sparse.coo_array(([1.0, 2.0], ([2**40, 2**40], [1, 1])), shape=(2**41, 2))
    back = kind.from_scipy(matrix).to_scipy()
    back.eliminate_zeros()
    assert (back.shape, back.row.tolist(), back.data.tolist()) == (matrix.shape, [2**40], [3.0])


@pytest.mark.filterwarnings("ignore::numpy.exceptions.ComplexWarning")
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_astype(kind, dtype):
    x, dense = sample(kind, np.random.default_rng(0), (6, 3), dtype)
    for target in DTYPES:
        source, expected = (abs(x), abs(dense)) if target.kind == "u" else (x, dense)
        assert_same(source.astype(target).to_dense(), expected.astype(target))
        assert listed(source.astype(target)) == listed(x)


@pytest.mark.parametrize(
    ("terms", "dtype", "target", "total"),
    [
        ([1e5, -99999.0], "float32", "float16", 1),
        ([1e300, -1e300, 2], "float64", "float32", 2),
        ([0.5, 0.75], "float64", "int64", 1),
        ([0.5, 0.75], "float16", "int64", 1),
        ([257, -256], "float16", BFLOAT16, 1),
        ([2.0**17, -(2.0**17), 3], BFLOAT16, "float16", 3),
        ([2**40 + 1, -(2**40)], "int64", "float32", 1),
        ([200, 57], "uint8", "int64", 1),
        ([1, -1], "float32", "bool", 0),
        ([1] * 4096, "float16", "float16", 4096),
        ([1] * 4096, BFLOAT16, BFLOAT16, 4096),
        ([60000, 60000], "float16", "float32", 120000),
    ],
)
def test_casts_sum_duplicates_in_the_wider_type(kind, terms, dtype, target, total):
    assert_same(repeated(kind, terms, dtype).astype(target).to_dense(), np.array([0, total, 0], target))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("other_kind", KINDS)
@pytest.mark.parametrize("op", [operator.add, operator.sub, operator.mul, np.maximum, operator.ne])
def test_sparse_with_sparse(kind, other_kind, op, dtype):
    for (x, a), (y, b) in zip(samples(kind, dtype), samples(other_kind, dtype, seed=1), strict=True):
        result = op(x, y)
        assert type(result) is (kind if kind is other_kind else rt.RowTensor)
        assert_same(result.to_dense(), op(a, b))
        assert set(result.to_row_tensor().indices) == {*x.to_row_tensor().indices, *y.to_row_tensor().indices}


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_mixed_dtypes_promote_as_arrays_do(kind, dtype):
    rng = np.random.default_rng(0)
    x, a = sample(kind, rng, (6, 3), dtype)
    for other in DTYPES:
        y, b = sample(kind, rng, (6, 3), other)
        for op in (operator.add, operator.sub, operator.mul):
            assert_same(op(x, y).to_dense(), op(a, b))
            assert_same(rt.to_dense(op(x, b)), op(a, b))
            assert_same(rt.to_dense(op(b, x)), op(b, a))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    "number", [3, 0.25, -1.5, True, 2j, np.float32(3), np.float64(0.5), np.int64(2), np.array(2.0)], ids=repr
)
def test_scaling(kind, dtype, number):
    x, a = sample(kind, np.random.default_rng(0), (6, 3), dtype)
    # Older versions of ml_dtypes widen bfloat16 beside a Python float.
    factor = BFLOAT16.type(number) if dtype == BFLOAT16 and type(number) is float else number
    for result, expected in [(x * number, a * factor), (number * x, factor * a), (x / number, a / factor)]:
        assert_close(result.to_dense(), expected)
        assert_close(oracles.scatter(result.indices, result.values, x.shape), expected, scale=4)
        assert listed(result) == listed(x)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("dtype", [*FLOATS, np.dtype("int32")], ids=str)
def test_non_finite_factors_act_on_sums_and_spare_unlisted_entries(kind, dtype):
    x = repeated(kind, [3, -1, 0], dtype)
    for result, middle in [
        (x * np.inf, np.inf),
        (x * np.nan, np.nan),
        (x / 0, np.inf),
        (x / -0.0, -np.inf),
        (x / np.inf, 0),
        (x * 0, 0),
        (x * np.full(3, np.inf), np.inf),
        (x / np.zeros(3), np.inf),
    ]:
        assert_same(result.to_dense().astype(float), [0.0, middle, 0.0])
        assert listed(result) == listed(x)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_zero_times_a_listed_infinity_is_nan(kind):
    assert_same((repeated(kind, [np.inf, 1], float) * 0).to_dense(), [0, np.nan, 0])


def test_factors_whose_product_leaves_the_range_of_the_dtype(kind):
    small, large = repeated(kind, [2.0**-100] * 2, np.float32), repeated(kind, [2.0**100] * 2, np.float32)
    assert (small * 2.0**100 * 2.0**100).to_dense()[1] == 2.0**101
    assert (large * 2.0**-100 * 2.0**-100).to_dense()[1] == 2.0**-99
    assert (repeated(kind, [2.0**-1070], float) / 2.0**-1072).to_dense()[1] == 4


def test_half_precision_is_scaled_in_float32(kind):
    x = repeated(kind, [60000, 60000], np.float16)
    assert_same((x / 4).to_dense(), np.array([0, 30000, 0], np.float16))
    assert_same((x * 4).astype(np.float32).to_dense(), np.array([0, 480000, 0], np.float32))


def test_linear_steps_copy_no_values(kind):
    x, _ = sample(kind, np.random.default_rng(0), (50, 4), np.float16, count=100_000)
    with allocating_less_than(50_000):
        y = (-x * 3 / 2).astype(np.float32)
    assert_same(y.values, x.values.astype(np.float32) * -1.5)


@pytest.mark.parametrize(
    "function",
    [
        abs,
        operator.neg,
        operator.pos,
        np.square,
        np.tanh,
        np.sign,
        np.conjugate,
        np.expm1,
        np.isnan,
        np.real,
        np.imag,
        np.round,
        np.copy,
        lambda x: np.sqrt(np.abs(x)),
        lambda x: x**2,
        lambda x: x > 1,
        lambda x: x == 2,
        lambda x: np.maximum(0, x),
        lambda x: np.clip(x, 0, 2),
        lambda x: np.clip(x, a_min=None, a_max=1),
        lambda x: np.multiply(x, 2, dtype=np.complex128),
        lambda x: sum([x, x, x]),
        lambda x: 0 - x,
    ],
)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_functions_that_keep_zero(kind, function, dtype):
    for x, dense in samples(kind, dtype)[3:9]:
        result = function(x)
        assert type(result) is kind
        assert listed(result) == listed(x)
        assert_same(result.to_dense(), function(dense))


def test_other_ufuncs(kind):
    x, dense = sample(kind, np.random.default_rng(0), (6, 3))
    assert_same(scipy.special.erf(x).to_dense(), scipy.special.erf(dense))
    for part, expected in zip(np.modf(x / 2), np.modf(dense / 2), strict=True):
        assert_same(part.to_dense(), expected)
    assert_same((x // 2).to_dense(), dense // 2)
    assert_same((x % 2).to_dense(), dense % 2)
    assert (np.shape(x), np.ndim(x), np.size(x), np.size(x, 1)) == ((6, 3), 2, 18, 3)
    assert (np.result_type(x, np.int64), np.iscomplexobj(x)) == (np.float64, False)


def test_one_row_listed_with_3_and_4_is_clipped_as_7(kind):
    assert np.clip(repeated(kind, [3, 4], float), -5, 5).to_dense().tolist() == [0, 5, 0]


def test_an_entry_that_sums_to_zero_stays_listed(kind):
    x = repeated(kind, [2, -2], float)
    for y in (x.coalesce(), x.to_coo().to_row_tensor(), x.astype(np.float16), (x - x).coalesce()):
        assert (y.indices.ravel().tolist(), y.values.tolist()) == ([1], [0])


@pytest.mark.parametrize("shape", [(4, 2, 3), (3,), (4, 1, 1), (2, 1), (1, 1, 1)])
def test_dense_operands_broadcast(kind, shape):
    rng = np.random.default_rng(0)
    x, a = sample(kind, rng, (4, 2, 3))
    b = abs(values(rng, shape)) + 1
    for op in (operator.add, operator.sub):
        assert_same(op(x, b), op(a, b))
        assert_same(op(b, x), op(b, a))
    for result, expected in [
        (x * b, a * b),
        (b * x, a * b),
        (x / b, a / b),
        (x * b.tolist(), a * b.tolist()),
    ]:
        assert listed(result) == listed(x)
        assert_same(result.to_dense(), expected)


def test_dense_ones_plus_a_sparse_row(kind):
    ones = np.ones(3)
    assert (ones + repeated(kind, [2], float)).tolist() == [1, 3, 1]
    assert ones.tolist() == [1, 1, 1]


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("table_dtype", FLOATS, ids=str)
def test_adding_in_place_costs_by_entries(kind, dtype, table_dtype):
    x, dense = sample(kind, np.random.default_rng(0), (100_000, 4), dtype)
    total = table = np.ones(x.shape, table_dtype)
    with allocating_less_than(100_000):
        total += x
        total -= x * 3
    assert total is table
    assert_same(table, (1 - 2 * dense).astype(table_dtype))


def test_adding_in_place_values_that_are_a_view_of_the_target(kind):
    table = np.arange(4.0)
    indices = np.array([1, 2, 3, 0])
    table += kind(indices if kind is rt.RowTensor else indices[:, None], table, (4,))
    assert table.tolist() == [3, 1, 3, 5]


def test_a_refused_addition_in_place_changes_nothing(kind):
    x = repeated(kind, [0.5], float)
    for table, error, message in [
        (np.ones(3, int), TypeError, "float64.*int64"),
        (np.ones(4), ValueError, r"\(4,\)"),
        (np.ones(1), ValueError, r"\(1,\)"),
        (np.broadcast_to(1.0, 3), ValueError, "read-only"),
    ]:
        with pytest.raises(error, match=message):
            table += x
        assert (table == 1).all()


def test_augmented_assignment_leaves_the_original(kind):
    x = y = repeated(kind, [1, 2], float)
    y *= 2
    y += x
    assert (x.to_dense()[1], y.to_dense()[1]) == (3, 9)


@pytest.mark.parametrize("axis", [0, 1, 2, -1])
@pytest.mark.parametrize("other_kind", KINDS)
def test_concatenate(kind, other_kind, axis):
    rng = np.random.default_rng(0)
    parts = []
    for part_kind, length, dtype in [
        (kind, 2, "float32"),
        (other_kind, 0, "int8"),
        (other_kind, 5, "float64"),
    ]:
        shape = [4, 2, 3]
        shape[axis] = length
        parts.append(sample(part_kind, rng, tuple(shape), dtype))
    sparse, dense = zip(*parts, strict=True)
    joined = np.concatenate(sparse, axis=axis)
    assert type(joined) is (kind if kind is other_kind else rt.RowTensor)
    assert_same(joined.to_dense(), np.concatenate(dense, axis=axis))


def test_indices_are_copied_and_values_borrowed(kind):
    indices, entries = np.array([2, 0] if kind is rt.RowTensor else [[2], [0]]), np.array([1.0, 2.0])
    x = kind(indices, entries, (3,))
    detached = x.copy()
    indices[:] = 10**9
    entries[0] = 5
    assert (x.to_dense().tolist(), detached.to_dense().tolist()) == ([2, 0, 5], [2, 0, 1])
    for y in (x, x.coalesce(), x + x, x.to_coo(), x.to_row_tensor()):
        with pytest.raises(ValueError, match="read-only"):
            y.indices[0] = 99
        with pytest.raises(ValueError, match="WRITEABLE"):
            y.indices.flags.writeable = True


@pytest.mark.parametrize(
    "function",
    [
        np.asarray,
        np.exp,
        np.cos,
        np.isfinite,
        np.mean,
        np.cumsum,
        np.add.reduce,
        bool,
        lambda x: np.array([x, x]),
        lambda x: np.array(x, dtype=object),
        lambda x: np.stack([x, x]),
        lambda x: np.reshape(x, (3,), order="F"),
        lambda x: np.sum(x, dtype=int),
        lambda x: np.concatenate([x, np.ones(3)]),
        lambda x: np.multiply.outer(x, x),
        lambda x: np.add.at(np.ones(3), [0, 1, 2], x),
        lambda x: np.abs(x, where=True),
        lambda x: np.abs(x, out=np.ones(3)),
        lambda x: np.add(x, x, out=x),
        lambda x: np.clip(x, 1, 2),
        lambda x: np.maximum(x, np.zeros(3)),
        lambda x: operator.imul(np.ones(3), x),
        lambda x: x + 1,
        lambda x: 1.5 - x,
        lambda x: 1 / x,
        lambda x: x / x,
        lambda x: x**0,
        lambda x: x == x,
        lambda x: x @ x,
    ],
)
def test_nothing_turns_dense_silently(kind, function):
    with pytest.raises(TypeError, match="to_dense"):
        function(repeated(kind, [1, 2], float))


@pytest.mark.parametrize("other", ["2", None, object(), np.array(["a"] * 3), np.array([None] * 3), {}])
def test_operands_that_are_not_numbers(kind, other):
    x = repeated(kind, [1, 2], float)
    for op in (operator.add, operator.mul, np.multiply):
        with pytest.raises(TypeError):
            op(x, other)
        with pytest.raises(TypeError):
            op(other, x)


def test_types_with_their_own_dispatch_get_their_turn(kind):
    class Other:
        def __rmul__(self, _):
            return "operator"

        def __array_ufunc__(self, *args):
            return "ufunc"

        def __array_function__(self, *args):
            return "function"

    x = repeated(kind, [1], float)
    results = x * Other(), np.add(x, Other()), np.concatenate([x, Other()])
    assert results == ("operator", "ufunc", "function")


def test_shapes_that_do_not_match(kind):
    rng = np.random.default_rng(0)
    (x, _), (y, dense) = sample(kind, rng, (6, 3)), sample(kind, rng, (5, 2))
    for function in (operator.add, operator.mul, np.maximum, lambda *both: np.concatenate(both)):
        with pytest.raises(ValueError, match=r"\(6, 3\) and \(5, 2\)"):
            function(x, y)
    for function in (operator.add, operator.mul):
        with pytest.raises(ValueError, match=r"\(5, 2\).*\(6, 3\)"):
            function(x, dense)


@pytest.mark.parametrize(
    ("indices", "entries", "shape", "error", "message"),
    [
        ([0, 7], [1, 2], (5,), IndexError, "7"),
        ([0, -1], [1, 2], (5,), IndexError, "-1"),
        (np.array([2**63 + 1], np.uint64), [1], (5,), IndexError, str(2**63 + 1)),
        ([0], [1], (0,), IndexError, "indices"),
        ([0.0], [1], (5,), TypeError, "indices"),
        ([True], [1], (5,), TypeError, "indices"),
        ([[0]], [1], (5,), ValueError, "indices"),
        ([0, 1], [1], (5,), ValueError, "values"),
        ([0], [[1]], (5,), ValueError, "values"),
        ([0], 1, (5,), ValueError, "values"),
        ([0], ["a"], (5,), TypeError, "values"),
        ([0], [None], (5,), TypeError, "values"),
        ([0], [1], (-5,), ValueError, "shape"),
        ([0], [1], (5.0,), TypeError, "shape"),
        ([0], [1], None, TypeError, "shape"),
        ([0], [1], (2**63,), ValueError, "shape"),
        ([0], [1], (), ValueError, "shape"),
    ],
)
def test_bad_arguments(kind, indices, entries, shape, error, message):
    with pytest.raises(error, match=message):
        kind(indices if kind is rt.RowTensor else np.asarray(indices)[:, None], entries, shape)


def test_bad_dtype(kind):
    for dtype in (object, str, "datetime64[s]"):
        with pytest.raises(TypeError, match="dtype"):
            repeated(kind, [1], float).astype(dtype)


def test_empty_lists(kind):
    assert_same(kind([], [], (2, 3)).to_dense(), np.zeros((2, 3)))


def test_repr(kind):
    text = repr(repeated(kind, [1.5, 2], np.float32))
    assert text.startswith(f"{kind.__name__}(indices=[")
    assert "values=[1.5, 2. ]" in text
    assert text.endswith("shape=(3,), dtype=float32)")
    assert len(repr(repeated(kind, [1] * 10_000, float))) < 400


def test_to_dense_passes_an_array_through(kind):
    dense = repeated(kind, [1], float).to_dense()
    assert rt.to_dense(dense) is dense
    with pytest.raises(TypeError, match="object"):
        rt.to_dense(dense.astype(object))


def test_pickling_rounds_no_single_entry(kind):
    x = kind([0, 0] if kind is rt.RowTensor else [[0], [0]], np.array([4e4, -3.2e4], np.float16), (1,)) * 2.0
    assert pickle.loads(pickle.dumps(x)).to_dense().tolist() == [16000]


def test_scipy_gets_canonical_entries_and_the_narrowest_indices(kind):
    x, _ = sample(kind, np.random.default_rng(0), (6, 3))
    m = x.to_scipy()
    assert m.has_canonical_format
    assert (np.diff(np.ravel_multi_index(m.coords, m.shape)) > 0).all()
    assert m.tocsr().indices.dtype == np.int32
    tall = kind.from_scipy(scipy.sparse.coo_array(([1.0], ([2**31], [0])), shape=(2**31 + 1, 1)))
    assert tall.to_scipy().coords[0].tolist() == [2**31]


def test_out_must_be_an_array(kind):
    with pytest.raises(TypeError, match="out must be an array, got list"):
        np.add(np.ones(1), kind.from_dense([1.0]), out=[0.0])
