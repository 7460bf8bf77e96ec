import pickle

import numpy as np
import pytest

import rowtensor as rt
from tests.rowtensor import oracles
from tests.rowtensor.samples import BFLOAT16, DTYPES, LAYOUTS, allocating_less_than, assert_same, values

HUGE = (2**40, 2**40, 3)


def sample(shape, dtype=np.float32, count=12):
    rng = np.random.default_rng(0)
    count = count if all(shape) else 0
    indices = rng.integers(0, np.maximum(shape, 1), (count, len(shape)))
    entries = values(rng, count, dtype)
    return rt.COOTensor(indices, entries, shape), oracles.scatter(indices, entries, shape)


def as_dict(x):
    summed = x.coalesce()
    assert summed.indices.tolist() == sorted(summed.indices.tolist())
    return dict(zip(map(tuple, summed.indices.tolist()), summed.values.tolist(), strict=True))


@pytest.mark.parametrize("axes", [(), (None,), ((1, 2, 0),), (2, 0, 1), ([-1, 1, 0],)])
def test_transpose(axes):
    x, dense = sample((2, 3, 4))
    assert_same((x * 2).transpose(*axes).to_dense(), 2 * dense.transpose(*axes))
    assert_same(x.coalesce().transpose(*axes).coalesce().to_dense(), dense.transpose(*axes))


@pytest.mark.parametrize("shape", [(24,), (-1,), ((4, 6),), (2, -1, 2), ([1, 24, 1],)])
def test_reshape(shape):
    x, dense = sample((2, 3, 4))
    assert_same((-x).reshape(*shape).to_dense(), -dense.reshape(*shape))


def test_numpy_functions():
    x, dense = sample((2, 3, 4))
    for f in (np.transpose, lambda a: a.T, lambda a: np.reshape(a, (6, 4)), lambda a: np.sum(a, axis=1)):
        assert_same(f(x).to_dense(), f(dense))
    with pytest.raises(TypeError, match="to_coo"):
        np.sum(x.to_row_tensor())


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("axis", [None, 0, -1, (0, 2), (0, 1, 2), ()])
@pytest.mark.parametrize("keepdims", [False, True])
def test_sum(dtype, axis, keepdims):
    for shape in [(2, 3, 4), (2, 0, 4)]:
        x, dense = sample(shape, dtype)
        total, expected = x.sum(axis, keepdims=keepdims), dense.sum(axis, keepdims=keepdims)
        assert isinstance(total, rt.COOTensor if expected.ndim else np.generic)
        assert_same(rt.to_dense(total), expected)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("left", "right"),
    [((5, 4), (4, 3)), ((5, 4), (4,)), ((4,), (4, 3)), ((4,), (4,)), ((2, 5, 4), (4, 3)), ((5, 0), (0, 3))],
)
def test_matmul(dtype, left, right):
    (x, a), (y, b) = sample(left, dtype), sample(right, dtype)
    expected = (oracles.wide(a) @ oracles.wide(b)).astype(dtype)
    assert_same(x @ b, expected)
    assert_same(a @ y, expected)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_matmul_promotes_without_copying_the_matrix(layout):
    table = LAYOUTS[layout](values(np.random.default_rng(1), (50_000, 8)))
    for dtype in (np.float32, np.float64, np.int8, BFLOAT16):
        x, dense = sample((3, len(table)), dtype)
        with allocating_less_than(table.nbytes // 8):
            product = x @ table
        assert_same(product, dense @ table)


def test_no_dimensions():
    x = rt.COOTensor(np.zeros((2, 0), int), [1.0, 2.0], ())
    assert_same(x.to_dense(), 3.0)
    assert_same(x + np.array(1.0), 4.0)
    assert_same((x * x).reshape(1, 1).to_dense(), [[9.0]])
    assert_same(rt.COOTensor.from_dense(5.0).sum(), 5.0)
    assert rt.COOTensor.from_dense(0.0).nnz == 0
    with pytest.raises(ValueError, match="no rows"):
        x.to_row_tensor()


def test_more_elements_than_int64_counts():
    # Flat positions modulo 2**64 would make the first two one element.
    a, b, c = (2**24, 5, 1), (0, 5, 1), (2**40 - 1, 2**40 - 1, 2)
    x = rt.COOTensor([a, b, c, a], [1.0, 2.0, 4.0, 8.0], HUGE)
    y = rt.COOTensor([c, (1, 1, 1)], [16.0, 32.0], HUGE)
    assert as_dict(x) == as_dict(pickle.loads(pickle.dumps(x))) == {a: 9, b: 2, c: 4}
    assert as_dict(x + x * 2) == {a: 27, b: 6, c: 12}
    assert as_dict(x - y) == {a: 9, b: 2, c: -12, (1, 1, 1): -32}
    assert as_dict(x * y) == {a: 0, b: 0, c: 64, (1, 1, 1): 0}
    assert as_dict(np.square(x) * np.array([0, 1, 2])) == {a: 81, b: 4, c: 32}
    assert as_dict(x.T) == {a[::-1]: 9, b[::-1]: 2, c[::-1]: 4}
    assert as_dict(x.sum(0)) == {(5, 1): 11, c[1:]: 4}
    assert as_dict(x.reshape(2**40, -1)) == {(2**24, 16): 9, (0, 16): 2, (c[0], 3 * 2**40 - 1): 4}
    assert as_dict(np.concatenate([y, y], axis=2)) == {c: 16, (*c[:2], 5): 16, (1, 1, 1): 32, (1, 1, 4): 32}
    assert as_dict(rt.COOTensor([], [], HUGE) + y) == as_dict(y)
    with pytest.raises(ValueError, match="too many elements"):
        x.to_dense()


def test_the_most_elements_that_int64_counts():
    last = (6, (2**63 - 1) // 7 - 1)
    x = rt.COOTensor([last, (0, 0), last], [1.0, 2.0, 4.0], (7, last[1] + 1))
    assert as_dict(x) == {(0, 0): 2, last: 5}


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: x.reshape(5, 5), ValueError, "6 elements"),
        (lambda x: x.reshape(-1, -1), ValueError, "6 elements"),
        (lambda x: x.reshape(-1, 4), ValueError, "6 elements"),
        (lambda x: x.reshape(-1, 0), ValueError, "6 elements"),
        (lambda x: x.reshape(2.0, 3), TypeError, "shape"),
        (lambda x: x.transpose(0, 0), ValueError, "repeated"),
        (lambda x: x.transpose(0), ValueError, "axes"),
        (lambda x: x.sum(2), np.exceptions.AxisError, "axis"),
        (lambda x: x @ np.ones((2, 3)), ValueError, r"\(2, 3\) and \(2, 3\)"),
        (lambda x: x @ 2, ValueError, r"\(2, 3\) and \(\)"),
        (lambda x: rt.COOTensor([[0, 0], [1, 3]], [1, 2], x.shape), IndexError, r"indices\[1, 1\] is 3"),
        (lambda x: rt.COOTensor([[0, 0, 0]], [1], x.shape), ValueError, r"\(nnz, 2\)"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call(sample((2, 3))[0])


def test_indices_with_a_row_for_each_axis_get_a_hint():
    with pytest.raises(ValueError, match="transpose"):
        rt.COOTensor(np.nonzero(np.eye(3)), np.ones(3), (3, 3))


def test_adding_huge_tensors_rounds_no_single_entry():
    shape = (2**40, 2**40)
    x = rt.COOTensor([[1, 2], [1, 2]], np.array([4e4, -4e4], np.float16), shape) * 2.0
    y = rt.COOTensor([[0, 5]], np.ones(1, np.float16), shape)
    assert (x + y).coalesce().values.tolist() == [1, 0]
