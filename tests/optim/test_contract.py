"""What holds for every optimizer."""

import copy
import inspect
import json
import pickle

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import sparse_grad as sg
from rowtensor import COOTensor, RowTensor
from tests.optim.table import CASES, FORMULAS, PLAIN, STATEFUL, step_rows

every_case = pytest.mark.parametrize("case", CASES, ids=str)
every_optimizer = pytest.mark.parametrize("case", STATEFUL, ids=str)
SHAPE = (12, 5)


def weights(shape=SHAPE, dtype=np.float64):
    return np.asarray(np.random.default_rng(0).normal(size=shape), dtype)


def sparse_gradients(count, shape=SHAPE, dtype=np.float64):
    rng = np.random.default_rng(1)
    return [
        RowTensor(rng.integers(shape[0], size=7), rng.normal(size=(7, *shape[1:])).astype(dtype), shape)
        for _ in range(count)
    ]


def frozen(optimizer):
    return pickle.dumps([[param.data for param in optimizer.params], optimizer.state_dict()])


@every_case
@pytest.mark.parametrize("mode", ["dense", "eager", "lazy"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-9), (np.float32, 2e-4)])
def test_follows_its_oracle_for_50_steps(case, mode, dtype, tolerance):
    param = sg.Parameter(weights(dtype=dtype))
    optimizer, oracle = case.build([param], lazy=mode != "eager"), case.oracle(param.data.astype(np.float64))
    first = RowTensor(
        np.arange(SHAPE[0]), weights(dtype=dtype)[::-1], SHAPE
    )  # the oracle makes its state here
    for step, grad in enumerate([first, *sparse_gradients(49, dtype=dtype)]):
        dense = np.zeros(SHAPE)
        np.add.at(dense, grad.indices, grad.values)
        optimizer.step([dense.astype(dtype) if mode == "dense" else grad])
        if mode == "lazy" and step:
            step_rows(oracle, dense, grad.indices)
        else:
            oracle.step(dense)
        assert_allclose(param.data, oracle.weights, rtol=tolerance, atol=tolerance)


@every_case
def test_sparse_equals_dense_from_the_first_step_when_not_lazy(case):
    params = [sg.Parameter(weights()), sg.Parameter(weights())]
    optimizer = case.build(params, lazy=False)
    for grad in [RowTensor([], np.empty((0, 5)), SHAPE), *sparse_gradients(3)]:
        optimizer.step([grad, grad.to_dense()])
    assert_allclose(params[0].data, params[1].data, rtol=1e-12, atol=1e-14)


@pytest.mark.parametrize("case", [case for case in PLAIN if case.name not in FORMULAS], ids=str)
def test_defaults_and_positions_are_those_of_torch(case):
    torch = pytest.importorskip("torch")
    ours, theirs = (inspect.signature(getattr(home.optim, case.name)).parameters for home in (sg, torch))
    shared = [name for name in ours if name in theirs]
    assert [ours[name].default for name in shared] == [theirs[name].default for name in shared]
    positional = [name for name in ours if ours[name].kind is inspect.Parameter.POSITIONAL_OR_KEYWORD]
    assert positional == list(theirs)[: len(positional)]


@pytest.mark.parametrize("case", [case for case in STATEFUL if case.name not in FORMULAS], ids=str)
def test_complex_parameters_follow_torch(case):
    param = sg.Parameter(np.asfortranarray(weights() + 1j * weights()[::-1]))
    optimizer, oracle = case.build([param], lazy=False), case.oracle(param.data)
    for step, grad in enumerate(sparse_gradients(6)):
        grad = grad * (1 - 2j)
        optimizer.step([grad if step % 2 else grad.to_dense()])
        oracle.step(grad.to_dense())
    assert_allclose(param.data, oracle.weights, rtol=1e-9)


@every_optimizer
def test_lazily_unlisted_rows_and_their_state_are_untouched(case):
    param = sg.Parameter(weights())
    optimizer = case.build([param], lazy=True)
    optimizer.step([np.ones(SHAPE)])
    arrays = [param.data, *optimizer.state[0].values()]
    before = copy.deepcopy(arrays)
    optimizer.step([RowTensor([3, 3], np.ones((2, 5)), SHAPE)])
    for array, old in zip(arrays, before, strict=True):
        assert_array_equal(np.delete(array, 3, axis=0), np.delete(old, 3, axis=0))
    assert (param.data[3] != before[0][3]).any()


@every_optimizer
def test_one_step_mixes_all_kinds_of_gradient(case):
    coo = COOTensor([[1, 2], [1, 2], [4, 0]], [1.0, 2.0, 5.0], SHAPE)
    rows = RowTensor([1, 4], coo.to_dense()[[1, 4]], SHAPE)
    shapes = [SHAPE, SHAPE, SHAPE, (), (4,), (3, 2, 2), (0, 5)]
    params = [sg.Parameter(weights(shape)) for shape in shapes]
    case.build(params).step([coo, rows, None, 2.0, [1, 2, 3, 4], np.ones((3, 2, 2)), np.ones((0, 5))])
    assert_array_equal(params[0].data, params[1].data)
    assert_array_equal(params[2].data, weights())
    for param, grad in zip(params[3:6], [[2.0], [1.0, 2, 3, 4], np.ones((3, 2, 2))], strict=True):
        oracle = case.oracle(weights(np.shape(grad)))
        oracle.step(np.array(grad))
        assert_allclose(param.data.ravel(), oracle.weights.ravel(), rtol=1e-10)


@every_optimizer
def test_none_skips_the_step_count_too(case):
    waiting, busy, alone = (sg.Parameter(weights()) for _ in range(3))
    optimizer = case.build([waiting, busy])
    (grad,) = sparse_gradients(1)
    for grads in ([None, grad], [None, grad], [grad, grad]):
        optimizer.step(grads)
    case.build([alone]).step([grad])
    assert_array_equal(waiting.data, alone.data)


@every_optimizer
@pytest.mark.parametrize(
    "bad",
    [
        np.ones((12, 4)),
        np.ones(5),
        RowTensor([12], np.ones((1, 5)), (13, 5)),
        "text",
        np.ones(SHAPE, complex),
    ],
    ids=["width", "broadcast", "rows", "text", "complex"],
)
def test_a_bad_last_gradient_changes_nothing(case, bad):
    optimizer = case.build([sg.Parameter(weights()), sg.Parameter(weights(), name="items")])
    before = frozen(optimizer)
    with pytest.raises((ValueError, TypeError), match="items"):
        optimizer.step([np.ones(SHAPE), bad])
    assert frozen(optimizer) == before


@every_optimizer
@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_state_dict_resumes_with_the_same_bits(case, dtype):
    grads = sparse_gradients(8, dtype=dtype)
    param = sg.Parameter(weights(dtype=dtype))
    optimizer = case.build([param], seed=5)
    for grad in grads[:4]:
        optimizer.step([grad])
    optimizer.lr = 0.02
    twin = case.build([sg.Parameter(param.data.copy())])
    state = optimizer.state_dict()
    twin.load_state_dict(
        {k: v if isinstance(v, np.ndarray) else json.loads(json.dumps(v)) for k, v in state.items()}
    )
    for grad in grads[4:]:
        optimizer.step([grad])
        twin.step([grad])
    assert twin.params[0].data.tobytes() == param.data.tobytes()
    assert all(array.dtype == np.float32 for array in twin.state[0].values())


@every_optimizer
def test_tables_and_state_on_disk_give_the_same_bits(case, tmp_path):
    mapped = np.lib.format.open_memmap(tmp_path / "table.npy", "w+", np.float32, SHAPE)
    mapped[:] = weights()
    on_disk = case.build([sg.Parameter(mapped)], state_dir=tmp_path / "state")
    in_memory = case.build([sg.Parameter(weights(dtype=np.float32))])
    for grad in sparse_gradients(5, dtype=np.float32):
        on_disk.step([grad])
        in_memory.step([grad])
    mapped.flush()
    assert_array_equal(np.load(tmp_path / "table.npy"), in_memory.params[0].data)
    assert {type(array) for array in on_disk.state[0].values()} == {np.memmap}
    assert not list((tmp_path / "state").iterdir())


@every_optimizer
def test_layout_does_not_matter_and_gradients_are_not_modified(case):
    strided = np.repeat(weights(), 2, axis=1)[:, ::2]
    params = [sg.Parameter(array) for array in (weights(), np.asfortranarray(weights()), strided)]
    optimizer = case.build(params)
    for grad in [*sparse_gradients(2), weights()]:
        before = pickle.dumps(grad)
        optimizer.step([grad] * 3)
        assert pickle.dumps(grad) == before
    assert_allclose(params[1].data, params[0].data, rtol=1e-13)
    assert_allclose(strided, params[0].data, rtol=1e-13)
