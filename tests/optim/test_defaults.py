"""By default an optimizer gives the dense result: deferred while nobody can see the rows, or else swept."""

import copy
import pickle
import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import sparse_grad as sg
from rowtensor import RowTensor
from tests.rowtensor.samples import run_python

SHAPE = (4096, 16)
NAMESAKES = {
    "SGD": {"momentum": 0.9},
    "Adagrad": {"weight_decay": 0.1},
    "Adam": {},
    "AdamW": {},
    "RMSprop": {"momentum": 0.5},
    "Adadelta": {"weight_decay": 0.1},
}


def gradients(shape=SHAPE):
    rng = np.random.default_rng(0)
    return [RowTensor(rng.integers(20, size=4), rng.normal(size=(4, shape[1])), shape) for _ in range(6)]


def decaying(table=None, **options):
    table = sg.Parameter(np.ones(SHAPE)) if table is None else table
    return table, sg.optim.AdamW(table, lr=0.1, weight_decay=1.0, **options)


def train(optimizer):
    for gradient in gradients(optimizer.params[0].shape):
        optimizer.step([gradient])
    return optimizer


def lags(table, start=1):
    """Whether a row that no step listed has yet to decay, seen by a way that holds nothing."""
    return bool(table._store.unsettled[-1, 0] == start)


@pytest.mark.parametrize("shape", [(20, 2), SHAPE])
@pytest.mark.parametrize("name", NAMESAKES)
def test_the_result_is_that_of_the_pytorch_namesake(name, shape):
    torch = pytest.importorskip("torch")
    ours, theirs = sg.Parameter(np.ones(shape)), torch.ones(shape, dtype=torch.float64)
    train(getattr(sg.optim, name)(ours, lr=0.1, **NAMESAKES[name]))
    optimizer = getattr(torch.optim, name)([theirs], lr=0.1, **NAMESAKES[name])
    for gradient in gradients(shape):
        theirs.grad = torch.from_numpy(gradient.to_dense())
        optimizer.step()
    assert_allclose(ours.data, theirs, rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("name", ["RowWiseAdagrad", "Ftrl", "ProximalAdagrad"])
def test_the_others_are_lazy(name):
    table = sg.Parameter(np.ones(SHAPE))
    train(getattr(sg.optim, name)(table, weight_decay=1.0))
    assert (table.data[20:] == 1).all()


def keyed():
    table = sg.nn.KeyedEmbedding(SHAPE[1], init=lambda rng, shape: np.ones(shape))
    table.admit(np.arange(SHAPE[0]))
    return table.weight


TABLES = {
    "array": lambda: sg.Parameter(np.ones(SHAPE)),
    "view": lambda: sg.Parameter(np.ones(np.prod(SHAPE) + 1)[1:].reshape(SHAPE)),
    "layer": lambda: sg.nn.Embedding(*SHAPE, init=lambda rng, shape: np.ones(shape)).weight,
    "deepcopy": lambda: copy.deepcopy(TABLES["layer"]()),
    "pickle 4": lambda: pickle.loads(pickle.dumps(TABLES["layer"](), 4)),
    "pickle 5": lambda: pickle.loads(pickle.dumps(TABLES["layer"](), 5)),
    "keyed": keyed,
}
HOLDS = {
    "data": lambda table: table.data,
    "row": lambda table: table.data[-1],
    "memoryview": lambda table: memoryview(table.data[-1]),
    "asarray": np.asarray,
    "transpose": lambda table: table.T[::-1].T[:, ::-1],
    "copy": lambda table: copy.copy(table) if type(table.shape[0]) is int else table.data,
    "second layer": lambda table: sg.nn.Embedding.from_weight(table.data).weight,
}


@pytest.mark.parametrize("hold", HOLDS)
@pytest.mark.parametrize("kind", TABLES)
def test_it_defers_until_the_memory_is_held_and_again_afterwards(kind, hold):
    table, optimizer = decaying(TABLES[kind]())
    train(optimizer)
    assert lags(table)
    held = HOLDS[hold](table)
    train(optimizer)
    assert_allclose(np.asarray(held).flat[-1], 0.9**12, rtol=1e-5)
    del held
    table[-1] = 1
    assert lags(train(optimizer).params[0])
    assert_allclose(table.data[-1], 0.9**6, rtol=1e-5)


@pytest.mark.parametrize("on_disk", [False, True])
@pytest.mark.parametrize(
    "hold",
    [
        lambda o: o.state[0],
        lambda o: {"exp_avg": o.state[0]["exp_avg"][:]},
        lambda o: {"exp_avg": o.state_dict()["0.exp_avg"]},
    ],
)
def test_state_that_is_held_never_lags(hold, on_disk, tmp_path):
    table, optimizer = decaying(state_dir=tmp_path if on_disk else None)
    assert lags(train(optimizer).params[0])
    held = hold(optimizer)
    train(optimizer)
    assert_allclose(held["exp_avg"], train(train(decaying(deferred=False)[1])).state[0]["exp_avg"], 1e-6)
    assert not lags(table)


def test_a_large_keyed_table_defers_as_it_grows():
    table = sg.nn.KeyedEmbedding(64, init=1.0, seed=0)
    step = sg.TrainStep(lambda keys: table(keys).sum(), sg.optim.AdamW(table))
    for start in range(0, 50_000, 5000):
        step(np.arange(start, start + 5000))
        assert not table.weight._store.is_settled


@pytest.mark.parametrize("wrap", [lambda f: f, sg.fuse], ids=["plain", "fused"])
def test_training_and_saving_hold_nothing(wrap, tmp_path):
    layer = sg.nn.EmbeddingBag.from_weight(np.ones((4096, 64)))
    weights, ids = sg.Parameter(np.ones((4096, 2))), np.arange(8192).reshape(-1, 2) % 50

    def loss():
        return (layer(ids[:100], weights=weights[:100]) ** 2).sum() + (layer.weight[ids] ** 2).sum()

    optimizer = sg.optim.AdamW([layer, weights])
    for _ in range(2):
        unlisted = float(layer.weight.data[-1, 0])
        _, pullback = sg.vjp(wrap(loss), wrt=optimizer.params)
        optimizer.step(pullback(1.0))
        sg.TrainStep(wrap(loss), optimizer)()
        assert lags(layer.weight, unlisted)
        sg.save(tmp_path / "file", layer=layer, optimizer=optimizer)
        sg.load(tmp_path / "file", layer=layer, optimizer=optimizer)


def test_a_large_sweep_warns_once_and_names_the_ways_out():
    array = np.zeros((2**20, 16), np.float32)
    optimizer = sg.optim.SGD(sg.Parameter(array), weight_decay=0.1)
    with pytest.warns(sg.DensifyWarning, match=r"64 MiB.*lazy=True.*deferred=True") as seen:
        train(optimizer)
    assert [warning.filename for warning in seen] == [__file__]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for options in {"lazy": True}, {"deferred": True}, {"deferred": False}, {"weight_decay": 0}:
            train(sg.optim.SGD(sg.Parameter(array), **{"weight_decay": 0.1, **options}))


def test_a_saved_state_keeps_its_own_setting():
    table, optimizer = decaying()
    optimizer.load_state_dict(decaying(lazy=True)[1].state_dict())
    train(optimizer)
    assert (table.data[20:] == 1).all()


def mapped_ones(path):
    mapped = np.lib.format.open_memmap(path, "w+", np.float64, SHAPE)
    mapped[:] = 1
    return mapped


def test_a_file_never_lags(tmp_path):
    optimizer = train(decaying(sg.Parameter(mapped_ones(tmp_path / "t.npy")))[1])
    assert_allclose(np.load(tmp_path / "t.npy")[-1], 0.9**optimizer.steps)


@pytest.mark.parametrize("in_file", [False, True])
def test_memory_that_outlasts_a_deferred_table_gets_its_steps(in_file, tmp_path):
    array = mapped_ones(tmp_path / "t.npy") if in_file else np.ones(SHAPE)
    optimizer = train(decaying(sg.Parameter(array), deferred=True)[1])
    assert_array_equal(array[-1], 1)
    del optimizer
    assert_allclose(array[-1], 0.9**6)


def test_a_deferred_file_gets_its_steps_at_exit(tmp_path):
    mapped_ones(path := tmp_path / "t.npy")
    code = f"""
import numpy as np, sparse_grad as sg
table = sg.Parameter(np.load({str(path)!r}, "r+"))
sg.TrainStep(lambda: table[[0]].sum(), sg.optim.SGD(table, 0.5, weight_decay=1, deferred=True))()
"""
    run_python(code)
    assert_array_equal(np.load(path)[-1], 0.5)
