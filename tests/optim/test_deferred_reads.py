"""Every read through the library sees the deferred steps, and a step leaves the other rows alone."""

import copy
import os
import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import sparse_grad as sg
from rowtensor import RowTensor

IDS = np.array([3, 0, 17])


def trained(deferred, layer=None, steps=12, **options):
    layer = sg.nn.Embedding(20, 4, init=1.0, dtype=np.float64, seed=0) if layer is None else layer
    optimizer = sg.optim.AdamW(
        layer, lr=0.1, **({"deferred": True} if deferred else {"deferred": False}), **options
    )
    go_on(layer, optimizer, range(steps))
    return layer, optimizer


def go_on(layer, optimizer, steps):
    step = sg.TrainStep(lambda ids: np.sum(layer(ids).astype(np.float64) ** 2), optimizer)
    for number in steps:
        step(np.array([number % 7, 5]))


def assigned(layer, optimizer):
    layer.weight[3] = 0
    go_on(layer, optimizer, [0])
    return layer.weight.data


def replaced(layer, optimizer):
    layer.weight.data = np.ones((20, 4))
    go_on(layer, optimizer, [0])
    return layer.weight.data


def loaded(layer, optimizer):
    layer.load_state_dict({"weight": np.ones((20, 4))})
    go_on(layer, optimizer, [0])
    return layer.weight.data


def by_another_optimizer(layer, optimizer):
    go_on(layer, sg.optim.SGD(layer, lr=0.1), [1])
    go_on(layer, optimizer, [2])
    return layer.weight.data


def second_derivative(layer, _):
    slope = sg.grad(lambda: np.sum(layer(IDS) ** 4), wrt=layer.weight)
    return sg.grad(lambda: np.sum(slope().to_dense() ** 2), wrt=layer.weight)().to_dense()


READS = {
    "lookup": lambda layer, _: layer(IDS),
    "index": lambda layer, _: layer.weight[IDS - 20],
    "slice": lambda layer, _: layer.weight[:4],
    "take": lambda layer, _: np.take(layer.weight, IDS, axis=0),
    "bag": lambda layer, _: sg.embedding_bag(layer.weight, IDS[None], mode="max"),
    "weights of a bag": lambda layer, _: sg.grad(
        lambda w: sg.embedding_bag(layer.weight, IDS[None], weights=w).sum()
    )(np.ones((1, 3))),
    "data": lambda layer, _: layer.weight.data,
    "asarray": lambda layer, _: np.asarray(layer.weight),
    "dense op": lambda layer, _: np.ones(20) @ layer.weight,
    "dense gradient": lambda layer, _: sg.grad(lambda: np.sum(layer.weight**2), wrt=layer.weight)(),
    "as an argument": lambda layer, _: sg.grad(lambda w: np.sum(np.sin(w)))(layer.weight),
    "as a result": lambda layer, _: sg.vjp(lambda: layer.weight, wrt=[layer.weight])[0],
    "as an aux": lambda layer, _: sg.vjp(lambda: (1.0, layer.weight), wrt=[layer.weight])[0][1],
    "second derivative": second_derivative,
    "state_dict": lambda layer, _: layer.state_dict()["weight"],
    "state": lambda _, optimizer: optimizer.state[0]["exp_avg"],
    "optimizer's state_dict": lambda _, optimizer: optimizer.state_dict()["0.exp_avg_sq"],
    "copy": lambda layer, _: copy.copy(layer.weight).data,
    "deepcopy": lambda layer, _: copy.deepcopy(layer).weight.data,
    "pickled state": lambda _, optimizer: pickle.loads(pickle.dumps(optimizer)).state[0]["exp_avg"],
    "assigned": assigned,
    "replaced": replaced,
    "loaded": loaded,
    "another optimizer": by_another_optimizer,
}


@pytest.mark.parametrize("read", READS)
def test_a_read_is_settled(read):
    assert_allclose(READS[read](*trained(True)), READS[read](*trained(False)), rtol=1e-7, atol=1e-8)


def test_steps_and_lookups_touch_only_their_own_rows_until_a_flush():
    layer, optimizer = trained(True, steps=0)
    memory = layer.weight.data
    before = memory.copy()
    go_on(layer, optimizer, range(12))
    frozen = sg.optim.SGD(other := sg.Parameter(np.ones(4)))
    sg.TrainStep(lambda: np.sum((layer([8]) + layer.weight[np.array([9])]) * other), frozen)()
    assert (layer.weight.shape, len(layer.weight), layer.weight.dtype) == ((20, 4), 20, np.float64)
    assert repr(layer) and repr(layer.weight) and repr(optimizer)  # noqa: PT018
    assert_array_equal((memory != before).any(axis=1), np.arange(20) < 10 - (np.arange(20) == 7) * 10)
    optimizer.flush()
    assert_allclose(memory, trained(False)[0].weight.data, rtol=1e-7, atol=1e-8)


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_a_resumed_run_has_the_bits_of_the_one_that_saved(tmp_path, dtype):
    def layer(seed):
        return sg.nn.Embedding(20, 4, dtype=dtype, seed=seed)

    first, resumed = trained(True, layer(0)), trained(True, layer(1), steps=3, state_dir=tmp_path)
    sg.save(tmp_path / "run", model=first[0], optimizer=first[1])
    sg.load(tmp_path / "run", model=resumed[0], optimizer=resumed[1])
    for run in first, resumed:
        go_on(*run, range(3, 9))
    assert resumed[1].param_groups[0]["deferred"]
    assert first[0].weight.data.tobytes() == resumed[0].weight.data.tobytes()


def test_any_optimizer_goes_on_with_the_dense_algorithm():
    layer, optimizer = trained(True)
    twin = sg.nn.Embedding.from_weight(layer.weight.data.copy())
    plain = sg.optim.AdamW(twin)
    plain.load_state_dict(optimizer.state_dict())
    go_on(twin, plain, range(12, 20))
    assert_allclose(twin.weight.data, trained(False, steps=20)[0].weight.data, rtol=1e-7, atol=1e-8)


def test_state_that_the_user_sets_before_the_first_step_counts():
    def run(deferred):
        layer, optimizer = trained(deferred, steps=0)
        optimizer.state[0]["exp_avg"][:] = optimizer.state[0]["exp_avg_sq"][:] = 1
        go_on(layer, optimizer, range(5))
        return layer.weight.data

    assert_allclose(run(True), run(False), rtol=1e-7, atol=1e-8)


def test_a_train_step_with_collections_micro_batches_and_skipped_steps():
    def run(**mode):
        fields = sg.nn.EmbeddingCollection([9, 30], 3, dtype=np.float64, seed=0)
        bags = sg.nn.EmbeddingBagCollection([9, 30], 3, mode="mean", dtype=np.float64, seed=1)
        optimizer = sg.optim.Adam(
            [{"params": fields, "lr": 0.1}, {"params": bags}], lambda n: 0.1 / (n + 1), **mode
        )

        def loss(ids, scale):
            return scale * np.mean((fields(ids[..., 0]) - bags(ids) - 1) ** 2)

        step, rng = (
            sg.TrainStep(loss, optimizer, micro_batches=2, clip_norm=0.5, loss_scale=4),
            np.random.default_rng(0),
        )
        losses = [
            step(rng.integers(0, [[9], [30]], (4, 2, 2)), np.inf if n % 9 == 4 else 1.0).loss
            for n in range(40)
        ]
        assert step.skipped_steps == 4
        return np.concatenate([losses, fields.weight.data.ravel(), bags.weight.data.ravel()])

    assert_allclose(run(deferred=True), run(deferred=False), rtol=1e-6, atol=1e-7)


def test_half_precision_keeps_small_decay_on_average():
    table = sg.Parameter(np.ones((64, 64), np.float16))
    optimizer = sg.optim.SGD(table, lr=1e-3, weight_decay=1e-2, deferred=True)
    for _ in range(100):
        optimizer.step(RowTensor([], [], (64, 64)))
        table[np.arange(32)]
    for half in table.data.astype(np.float64).reshape(2, -1):
        assert 1 - half.mean() == pytest.approx(1e-3, rel=0.1)


def test_threads_may_look_up_at_once():
    def run(deferred):
        optimizer = sg.optim.AdamW(
            layer := sg.nn.Embedding(20_000, 16, seed=0), deferred=deferred, lazy=False
        )
        for row in range(5):
            optimizer.step(RowTensor(np.arange(row, 20_000, 5), np.ones((4000, 16)), (20_000, 16)))
        batches = np.random.default_rng(0).integers(0, 20_000, (24, 3000))
        with ThreadPoolExecutor(4) as pool:
            return list(
                pool.map(lambda n: layer.weight.data[batches[n]] if n == 15 else layer(batches[n]), range(24))
            )

    assert_allclose(run(True), run(False), atol=1e-7)


def test_a_step_that_raises_is_not_deferred():
    def run(deferred):
        params = [sg.Parameter(np.ones((4, 2))) for _ in range(2)]
        optimizer, gradient = (
            sg.optim.AdamW(params, deferred=deferred, lazy=False),
            RowTensor([0], [[1.0, 1.0]], (4, 2)),
        )
        optimizer.step([gradient] * 2)
        with pytest.raises(ValueError, match="shape"):
            optimizer.step([gradient, RowTensor([7], [[1.0, 1.0]], (8, 2))])
        return [param.data for param in params]

    assert_allclose(run(True), run(False), rtol=1e-12)


def test_an_array_that_was_reshaped_behind_our_back_is_refused():
    memory = np.ones((4, 2))
    sg.optim.AdamW(table := sg.Parameter(memory), deferred=True).step(RowTensor([], [], (4, 2)))
    memory.resize((2, 4))
    with pytest.raises(ValueError, match="changed its shape"):
        table.sum()
    memory.resize((4, 2))  # so that it can take its steps when the table is dropped


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_does_not_settle_its_parents_file_again(tmp_path):
    mapped = np.memmap(tmp_path / "table", np.float64, "w+", shape=(20, 4))
    mapped[:] = trained(False, steps=0)[0].weight.data
    layer, optimizer = trained(True, sg.nn.Embedding.from_weight(mapped))
    if not (child := os.fork()):
        try:
            os._exit(not np.allclose(layer(IDS), trained(False)[0](IDS)))
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    optimizer.flush()
    assert_allclose(mapped, trained(False)[0].weight.data, rtol=1e-7, atol=1e-8)


def test_the_bookkeeping_is_small_and_bounded():
    rows = 100_000
    optimizer = sg.optim.Adam(sg.Parameter(np.ones((rows, 2), np.float32)), deferred=True)
    gradient = RowTensor([0], np.ones((1, 2), np.float32), (rows, 2))
    tracemalloc.start()
    try:
        for _ in range(3500):
            optimizer.step(gradient)
        held = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert held < 2 * rows + 1_400_000  # stamps; one history, and the buffers of a flush


def test_a_step_made_while_another_thread_reads_the_table_is_kept(monkeypatch):
    layer, optimizer = trained(True)
    backlog = layer.weight._store.backlog
    settle = backlog.settle

    def settle_and_be_overtaken(table, rows):
        settle(table, rows)
        if rows is None:
            monkeypatch.undo()
            go_on(layer, optimizer, [12])

    monkeypatch.setattr(backlog, "settle", settle_and_be_overtaken)
    layer.weight.sum()
    assert_allclose(layer.weight.data, trained(False, steps=13)[0].weight.data, rtol=1e-7, atol=1e-8)
