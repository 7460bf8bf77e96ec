import collections

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import sparse_grad as sg
from rowtensor import COOTensor, RowTensor, to_dense


def mixed(dtype=np.float64):
    rng = np.random.default_rng(0)
    values = [rng.integers(-4, 5, shape).astype(dtype) for shape in [(3, 4), (20, 3), 9, ()]]
    return [
        values[0],
        RowTensor(rng.integers(6, size=20), values[1], (8, 3)),
        COOTensor(rng.integers(2, size=(9, 2)), values[2], (5, 5)),
        np.asarray(values[3]),
    ]


def flat(grads):
    return np.concatenate([to_dense(grad).ravel().astype(complex) for grad in grads])


def test_duplicates_are_summed_first():
    grad = RowTensor([1, 1], [[3.0], [4.0]], (3, 1))
    assert sg.clip_by_global_norm([grad], 100)[1] == 7
    assert_array_equal(sg.clip_by_value([grad], -5, 5)[0].to_dense(), [[0], [5], [0]])


@pytest.mark.parametrize(
    ("dtype", "rtol"),
    [
        (np.float64, 1e-14),
        (np.float32, 1e-6),
        (np.float16, 2e-3),
        (ml_dtypes.bfloat16, 2e-2),
        (complex, 1e-14),
    ],
)
def test_global_norm_of_mixed_gradients(dtype, rtol):
    grads = mixed(dtype)
    before = flat(grads)
    (*clipped, none), norm = sg.clip_by_global_norm([*grads, None], 2.0)
    assert_allclose(norm, np.linalg.norm(before), rtol=1e-6)
    assert_allclose(flat(clipped), before * 2 / norm, rtol=rtol, atol=rtol)
    assert [(type(grad), grad.dtype) for grad in clipped] == [(type(grad), grad.dtype) for grad in grads]
    assert none is None
    assert_array_equal(flat(grads), before)
    assert_array_equal(flat(sg.clip_by_global_norm(grads, norm)[0]), before)


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.float16, ml_dtypes.bfloat16])
def test_clip_by_value_of_mixed_gradients(dtype):
    grads = mixed(dtype)
    clipped = sg.clip_by_value(grads, -1, 2.5)
    assert_array_equal(flat(clipped), np.clip(flat(grads).real, -1, 2.5))
    assert [(type(grad), grad.dtype) for grad in clipped] == [(type(grad), grad.dtype) for grad in grads]
    assert_array_equal(clipped[1].indices, np.unique(grads[1].indices))


@pytest.mark.parametrize(("dtype", "large"), [(np.float16, 6e4), (np.float32, 3e38), (np.float64, 1e300)])
def test_the_norm_does_not_overflow(dtype, large):
    values = np.full((2, 4), large, dtype)
    clipped, norm = sg.clip_by_global_norm([values, RowTensor([0, 1], values, (2, 4))], 0.01)
    assert_allclose(norm, 4 * large, rtol=1e-6)
    assert_allclose(flat(clipped), 0.0025, rtol=2e-3)


@pytest.mark.parametrize("bad", [np.inf, -np.inf, np.nan])
@pytest.mark.parametrize("kind", [np.array, RowTensor.from_dense, COOTensor.from_dense])
def test_non_finite_gradients_come_back_unscaled(bad, kind):
    grads = [np.full(2, 9.0), kind([[1.0, bad]])]
    clipped, norm = sg.clip_by_global_norm(grads, 1)
    assert not np.isfinite(norm)
    assert_array_equal(clipped[0], [9, 9])
    assert not sg.all_finite(grads)
    assert sg.all_finite([grads[0], None])


@pytest.mark.parametrize(("dtype", "large"), [(np.float16, 6e4), (np.float32, 3e38)])
def test_finite_duplicates_may_sum_to_infinity(dtype, large):
    values = np.full(2, large, dtype)
    assert sg.all_finite([RowTensor([0, 1], values, (2,))])
    assert not sg.all_finite([RowTensor([1, 1], values, (2,))])


def test_clipping_keeps_the_parameters_and_does_not_expand_a_bag():
    bag = sg.nn.EmbeddingBag(1000, 64, seed=0)
    grads = sg.grad(lambda: np.sum(bag(np.arange(1000).reshape(2, 500)) ** 2), wrt=bag)()
    clipped, norm = sg.clip_by_global_norm(grads, 1e-3)
    assert norm > 1e-3
    assert clipped[0].nbytes == grads[0].nbytes < 1000 * 64
    assert clipped.params[0] is sg.clip_by_value(grads, -1, 1).params[0] is bag.weight


def test_containers_keep_their_kind():
    one = np.array([3.0, 4.0])
    assert_allclose(sg.clip_by_global_norm(one, 1)[0], [0.6, 0.8])
    assert_allclose(sg.clip_by_global_norm({"w": (one,)}, 1)[0]["w"][0], [0.6, 0.8])
    assert_allclose(sg.clip_by_global_norm(iter([one]), 1)[0], [[0.6, 0.8]])
    assert sg.all_finite({"w": one}.values())
    assert sg.clip_by_global_norm([], 1) == ([], 0)


def test_bad_bounds():
    with pytest.raises(ValueError, match="max_norm"):
        sg.clip_by_global_norm(mixed(), -1)
    with pytest.raises(ValueError, match="low must not exceed high"):
        sg.clip_by_value(mixed(), 1, -1)
    with pytest.raises(ValueError, match="would turn dense"):
        sg.clip_by_value(mixed(), 1, 2)
    with pytest.raises(TypeError, match="complex"):
        sg.clip_by_value(mixed(complex), -1, 1)


def test_none_is_no_bound():
    grads = [np.array([-4.0, 3.0]), RowTensor([0, 1], [-4.0, 3.0], (2,))]
    assert [to_dense(g).tolist() for g in sg.clip_by_value(grads, None, 1)] == [[-4, 1]] * 2
    assert [to_dense(g).tolist() for g in sg.clip_by_value(grads, -1, None)] == [[-1, 3]] * 2


def test_a_named_tuple_keeps_its_names():
    Pair = collections.namedtuple("Pair", "first second")
    assert sg.clip_by_value(Pair(np.array([3.0]), None), -1, 1).first.tolist() == [1]
