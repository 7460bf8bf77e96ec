"""Data-parallel and sharded training against one process on the joined batch, and their checkpoints."""

import tracemalloc
from functools import partial
from unittest import mock

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

import rowtensor as rt
import sparse_grad as sg
from sparse_grad import distributed as dist
from sparse_grad.distributed import _checkpoint
from tests.distributed.support import LAST, RANK, SIZE, assert_replicated, cases, normal, several_ranks

ROWS, DIM = 41, 3


class Model(sg.nn.Module):
    def __init__(self, sharded, rows=ROWS, seed=0):
        options = {"init": 0.5, "dtype": np.float64, "padding_idx": 7}
        self.items = (dist.ShardedEmbedding if sharded else sg.nn.Embedding)(rows, DIM, seed=seed, **options)
        bag = dist.ShardedEmbeddingBag if sharded else sg.nn.EmbeddingBag
        self.history = bag(rows, DIM, mode="mean", seed=seed + 1, **options)
        self.bias = sg.nn.Embedding(rows, 1, seed=seed + 2, **options)
        self.mix = sg.Parameter(normal(seed, DIM))

    def forward(self, item, history, target):
        score = (self.items(item) * self.history(history)) @ self.mix + self.bias(item)[:, 0]
        return np.mean((score - target) ** 2)


def batch(step, n):
    rng = np.random.default_rng(step)
    return rng.integers(0, ROWS, n), rng.integers(0, ROWS, (n, 4)), rng.standard_normal(n)


def own(arrays):
    return [dist.shard(array) for array in arrays]


def trainer(sharded, reducer, optimizer=sg.optim.Adam, seed=0, **options):
    model = Model(sharded, seed=seed)
    return model, sg.TrainStep(model, optimizer(model.parameters(), lr=0.05), reducer=reducer, **options)


def assert_same_model(ours, alone, tolerance=1e-9):
    for name in ("items", "history", "bias"):
        layer = getattr(ours, name)
        rows = layer.global_ids() if hasattr(layer, "global_ids") else slice(None)
        assert_allclose(layer.weight.data, getattr(alone, name).weight.data[rows], tolerance, tolerance)
    assert_allclose(ours.mix.data, alone.mix.data, tolerance)


SETTINGS = {
    "plain": {"optimizer": sg.optim.SGD},
    "everything": {"micro_batches": 2, "clip_norm": 0.4, "loss_scale": 1024.0},
    "row_wise": {"optimizer": sg.optim.RowWiseAdagrad},
}


@cases(f"{layout}-{setting}" for layout in ("replicated", "sharded") for setting in SETTINGS)
def check_training_matches_one_process(case):
    layout, setting = case.split("-")
    ours, step = trainer(layout == "sharded", dist.GradReducer(), **SETTINGS[setting])
    alone, reference = trainer(False, None, **{**SETTINGS[setting], "micro_batches": 1})
    for number, n in enumerate([24, 13, 5, 1, 24]):  # uneven, short, and empty on some ranks
        got, expected = step(*own(batch(number, n))), reference(*batch(number, n))
        assert not got.skipped
        assert_allclose([got.loss, got.grad_norm], [expected.loss, expected.grad_norm], 1e-9)
        assert_replicated([got.loss, got.grad_norm])
    assert_same_model(ours, alone)
    assert_replicated(*(param.data for param in ours.parameters() if param.placement == "replicated"))


def check_one_reduction_for_all_micro_batches():
    _, step = trainer(False, dist.GradReducer(), micro_batches=3)
    with mock.patch.object(
        dist.GradReducer, "__call__", autospec=True, side_effect=dist.GradReducer.__call__
    ) as spy:
        step(*own(batch(0, 24)))
    assert spy.call_count == 1


@cases(["replicated", "sharded", "local"])
def check_overflow_on_one_rank_skips_everywhere(placement):
    shared, culprit = sg.Parameter(np.ones(2)), sg.Parameter(np.ones(2), placement=placement)
    scale = sg.DynamicLossScale(8)
    optimizer = sg.optim.SGD([shared, culprit], lr=1)
    step = sg.TrainStep(
        lambda x: shared.sum() + np.mean(culprit[0] * x),
        optimizer,
        loss_scale=scale,
        reducer=dist.GradReducer(),
    )
    for bad in (np.inf, np.nan):
        assert step(np.array([bad if RANK == LAST else 1.0])).skipped
    assert (scale.scale, shared.data.tolist(), culprit.data.tolist()) == (2, [1, 1], [1, 1])
    assert not step(np.ones(1)).skipped


@several_ranks
def check_overflow_of_the_wire_type_skips_everywhere():
    param = sg.Parameter(np.ones(2, np.float32))
    reducer = dist.GradReducer(wire_dtype=np.float16)
    step = sg.TrainStep(
        lambda x: np.mean(param * x), sg.optim.SGD([param], lr=1), loss_scale=1.0, reducer=reducer
    )
    assert step(np.full((1, 2), 1e6 if RANK == 0 else 1, np.float32)).skipped


def check_shards_hold_the_seeded_table():
    for rows in (0, 1, 50, 9000):
        layer = dist.ShardedEmbedding(rows, 20, seed=3, padding_idx=0)
        ids = layer.global_ids()
        assert (layer.weight.placement, len(ids)) in (
            ("sharded", rows // SIZE),
            ("sharded", -(-rows // SIZE)),
        )
        assert_array_equal(np.sort(dist.allgather(ids)), np.arange(rows))
        assert_array_equal(
            layer.weight.data, sg.nn.Embedding(rows, 20, seed=3, padding_idx=0).weight.data[ids]
        )


@cases(["lookup", "sum", "mean", "max"])
def check_sharded_layers_match_whole_ones(mode):
    options = {"seed": 0, "init": 1.0, "padding_idx": -1, "dtype": np.float64}
    if mode == "lookup":
        ours, whole = dist.ShardedEmbedding(ROWS, DIM, **options), sg.nn.Embedding(ROWS, DIM, **options)
    else:
        ours, whole = (
            kind(ROWS, DIM, mode=mode, **options) for kind in (dist.ShardedEmbeddingBag, sg.nn.EmbeddingBag)
        )

    def loss(layer, rank):
        n = 0 if rank == 1 else 12
        ids = np.random.default_rng(rank).integers(-1, 9, n).astype(np.int32)
        if mode == "lookup":
            return np.sum(layer(ids.reshape(-1, 2)) ** 3)
        weights = None if mode == "max" else 1 + normal(rank, n) ** 2
        return np.sum(layer(ids, [0, 0, n // 3, n], weights) ** 3)

    def joined():
        return sum(loss(whole, rank) for rank in range(SIZE))

    value, gradient = sg.value_and_grad(lambda: loss(ours, RANK), wrt=ours.weight)()
    expected = sg.grad(joined, wrt=whole.weight)()
    assert value == loss(whole, RANK) == loss(ours, RANK)
    assert type(gradient) is rt.RowTensor
    assert_allclose(gradient.to_dense(), expected.to_dense()[ours.global_ids()])
    assert_array_equal(
        np.unique(dist.allgather(ours.global_ids()[gradient.indices])), np.unique(expected.indices)
    )

    def second(f, weight):
        return sg.grad(lambda: np.sum(sg.grad(f, wrt=weight)().to_dense() ** 2), wrt=weight)().to_dense()

    assert_allclose(
        second(lambda: loss(ours, RANK), ours.weight), second(joined, whole.weight)[ours.global_ids()]
    )


def check_unused_lookup_lists_no_rows():
    layer = dist.ShardedEmbedding(ROWS, DIM)
    gradient, _ = sg.grad(lambda: (0.0, layer(np.arange(ROWS))), wrt=layer.weight, has_aux=True)()
    assert len(gradient.indices) == 0


@cases(["allgather", "reduce_scatter", "allreduce", "alltoall", "broadcast", "gather", "scatter", "mirror"])
def check_a_result_that_no_rank_uses_lists_no_rows(name):
    table = sg.Parameter(np.ones((ROWS, DIM)))

    def loss():
        getattr(dist, name)(table[np.arange(8)])
        return table[[9]].sum()

    assert sg.grad(loss, wrt=table)().indices.tolist() == [9]


def check_a_rank_that_ignores_its_lookup_lists_none_of_its_ids():
    layer = dist.ShardedEmbedding(ROWS, DIM)

    def loss():
        vectors = layer([RANK, RANK + 20])
        return vectors.sum() if RANK == LAST else 0.0

    gradient = sg.grad(loss, wrt=layer.weight)()
    assert sorted(dist.allgather(layer.global_ids()[gradient.indices])) == [LAST, LAST + 20]
    assert_array_equal(gradient.values, 1)


def check_a_rank_without_examples_passes_on_the_gradients_of_the_others():
    weight = sg.Parameter(np.ones(2))
    step = sg.TrainStep(
        lambda x: np.mean(x @ dist.allreduce(weight, "mean")),
        sg.optim.SGD([weight], lr=1),
        reducer=dist.GradReducer(),
    )
    step(dist.shard(np.array([[3.0, 4.0]])))
    assert_allclose(weight.data, [-2, -3])


@cases(["before_a_lookup", "in_a_lookup", "after_the_lookups", "on_all"])
def check_a_bad_id_in_a_step_raises_everywhere_and_training_goes_on(case):
    def build(sharded, reducer):
        model = Model(sharded)
        return model, sg.TrainStep(
            lambda first, last, *rest: model.bias(first).mean() + model(*rest) + model.bias(last).mean(),
            sg.optim.Adam(model, lr=0.05),
            reducer=reducer,
        )

    (ours, step), (alone, reference) = build(True, dist.GradReducer()), build(False, None)
    good = (np.arange(8), np.arange(8), *batch(0, 8))
    bad = [ids.copy() for ids in own(good)]
    if RANK == LAST or case == "on_all":
        bad[{"after_the_lookups": 1, "in_a_lookup": 2}.get(case, 0)][0] = 99
    with pytest.raises(IndexError, match="99"):
        step(*bad)
    step(*own(good))
    reference(*good)
    assert_same_model(ours, alone)


def check_a_sparse_matrix_is_sharded_like_an_array():
    matrix = np.arange(15.0).reshape(5, 3)
    assert_array_equal(dist.shard(scipy.sparse.coo_array(matrix)).toarray(), dist.shard(matrix))


def check_skewed_ids_stay_balanced():
    layer = dist.ShardedEmbedding(100_000, 1, init=0)
    for ids in (np.arange(2000), np.arange(2000) * 12, np.r_[np.arange(2000), np.zeros(50_000, int)]):
        gradient = sg.grad(lambda ids=ids: layer(ids).sum(), wrt=layer.weight)()
        assert_allclose(len(gradient.indices), 2000, 0.15)  # each of its 1/P of the ids, once from each rank


def check_checkpoint_resumes_and_loads_anywhere(folder):
    path, alone_path = folder / "run.safetensors", folder / "alone.safetensors"

    def parts(model, step):
        return {"model": model, "optimizer": step.optimizer, "step": step}

    ours, step = trainer(True, dist.GradReducer())
    step(*own(batch(0, 24)))
    with mock.patch.object(_checkpoint, "BLOCK_BYTES", 5 * DIM * 8):
        dist.save(path, **parts(ours, step))

    resumed, resumed_step = trainer(True, dist.GradReducer(), seed=5)
    dist.load(path, **parts(resumed, resumed_step))
    alone, alone_step = trainer(False, None, seed=5)
    sg.load(path, **parts(alone, alone_step))
    assert_same_model(ours, alone, 0)
    if RANK == 0:
        sg.save(alone_path, **parts(alone, alone_step))
        files = [{name: {} for name in parts(alone, alone_step)} for _ in range(2)]
        sg.load(path, **files[0]), sg.load(alone_path, **files[1])
        for file in files:
            del file["optimizer"]["tables"]  # each rank has the fingerprints of its own rows
        np.testing.assert_equal(*files)

    step(*own(batch(1, 24))), resumed_step(*own(batch(1, 24))), alone_step(*batch(1, 24))
    for name, array in ours.state_dict().items():
        assert_array_equal(resumed.state_dict()[name], array)
    assert_same_model(ours, alone)

    larger = Model(True, rows=60, seed=5)
    before, ids = larger.items.weight.data.copy(), larger.items.global_ids()
    dist.load(path, model=larger, grow=True)
    saved = {}
    sg.load(path, model=saved)
    assert_array_equal(larger.items.weight.data[ids < ROWS], saved["items.weight"][ids[ids < ROWS]])
    assert_array_equal(larger.items.weight.data[ids >= ROWS], before[ids >= ROWS])


@several_ranks
def check_checkpoint_loads_at_another_world_size(folder):
    from mpi4py import MPI

    def table(seed, comm=None):
        layer = dist.ShardedEmbedding(ROWS, DIM, seed=seed, comm=comm)
        return layer, sg.optim.RowWiseAdagrad(layer.parameters(), lr=0.1)

    layer, optimizer = table(0)
    optimizer.state[0]["sum"][:] = layer.global_ids()
    dist.save(folder / "file", layer=layer, optimizer=optimizer, rng=np.random.default_rng(RANK))
    fewer = MPI.COMM_WORLD.Split(RANK == 0)
    layer, optimizer = table(1, fewer)
    rng = np.random.default_rng()
    dist.load(folder / "file", layer=layer, optimizer=optimizer, rng=rng, comm=fewer)
    assert_array_equal(layer.weight.data, sg.nn.Embedding(ROWS, DIM, seed=0).weight.data[layer.global_ids()])
    assert_array_equal(optimizer.state[0]["sum"], layer.global_ids())
    assert rng.random() == np.random.default_rng(0).random()
    with pytest.raises(ValueError, match="pass the comm that it was made with"):
        dist.save(folder / "file", layer=layer)


def check_each_rank_gets_its_own_state_back(folder):
    def state(salt):
        model = sg.nn.Module()
        model.slab = sg.Parameter(normal(RANK, RANK, 2, salt=salt), placement="sharded")
        model.rng = np.random.default_rng([RANK, salt])
        setattr(model, f"stage{RANK}", sg.Parameter(normal(RANK, 2, RANK + 1, salt=salt), placement="local"))
        model.gain = sg.Parameter(normal(RANK, salt=salt), placement="local")
        return model

    model, names = state(0), np.array(["a", "bc"])
    dist.save(folder / "file", model=model, notes={"seen": RANK, "names": names, "mine": names[:RANK]})
    other, notes = state(1), {}
    dist.load(folder / "file", model=other, notes=notes)
    for name, array in model.state_dict().items():
        assert_array_equal(other.state_dict()[name], array)
    assert (notes["seen"], notes["names"].tolist(), len(notes["mine"])) == (RANK, ["a", "bc"], min(RANK, 2))
    saved = {}
    sg.load(folder / "file", model=saved)
    assert_array_equal(saved["slab"], dist.allgather(model.slab))


def check_no_rank_holds_the_whole_table(folder):
    layer = dist.ShardedEmbedding(160_000, 64, init=0)
    tracemalloc.start()
    try:
        dist.save(folder / "file", layer=layer)
        dist.load(folder / "file", layer=layer)
        assert tracemalloc.get_traced_memory()[1] < 160_000 * 64 * 4 / 2
    finally:
        tracemalloc.stop()


def check_failed_save_raises_everywhere_and_keeps_the_old_file(folder):
    layer = dist.ShardedEmbedding(ROWS, DIM, seed=0)
    dist.save(folder / "file", layer=layer)
    before = (folder / "file").read_bytes()
    layer.weight.data[:] = 1
    with pytest.raises(OSError, match="missing"):
        dist.save(folder / "missing" / "file", layer=layer)
    with (
        mock.patch.object(_checkpoint, "BLOCK_BYTES", 5 * DIM * 4),
        mock.patch("sparse_grad.train._snapshot.blocks", side_effect=[[], OSError("the disk is full")]),
        pytest.raises(OSError, match="the disk is full"),
    ):
        dist.save(folder / "file", layer=layer)
    assert (folder / "file").read_bytes() == before
    assert [file.name for file in folder.iterdir()] == ["file"]


def check_failed_load_changes_nothing_anywhere(folder):
    class Picky:
        def state_dict(self):
            return {}

        def load_state_dict(self, state):
            if RANK == LAST:
                raise ValueError("not this")

    layer = dist.ShardedEmbedding(ROWS, DIM, seed=0)
    dist.save(folder / "file", layer=layer, picky=Picky())
    layer.weight.data[:] = 1
    with pytest.raises(FileNotFoundError):
        dist.load(folder / ("missing" if RANK == LAST else "file"), layer=layer)
    with pytest.raises(sg.CheckpointError, match="not this"):
        dist.load(folder / "file", layer=layer, picky=Picky())
    assert_array_equal(layer.weight.data, 1)


@several_ranks
def check_calls_for_one_process_refuse_a_shard(folder):
    layer = dist.ShardedEmbedding(ROWS, DIM, seed=0)
    with pytest.raises(ValueError, match=r"call dist\.save"):
        sg.save(folder / "file", layer=layer)
    with pytest.raises(ValueError, match=r"call dist\.load"):
        sg.load(folder / "file", layer=layer.state_dict())
    with pytest.raises(ValueError, match="GradReducer"):
        sg.TrainStep(layer, sg.optim.SGD(layer))


@several_ranks
def check_tables_of_one_shape_are_not_mixed_up():
    tables = [dist.ShardedEmbedding(ROWS, DIM, seed=seed) for seed in (0, 1)]
    with pytest.raises(ValueError, match="the table, numbered in order of creation"):
        tables[RANK == LAST]([1, 2])


def check_shard_splits_each_array_of_a_container():
    import pandas as pd

    rows = np.arange(10)
    mine = np.array_split(rows, SIZE)[RANK]
    pieces = dist.shard({"pair": (rows, rows / 2), "frame": pd.DataFrame({"id": rows, "name": "x"})})
    assert_array_equal(pieces["pair"], [mine, mine / 2])
    assert_array_equal(pieces["frame"]["id"], mine)
    nested, listed, nothing = dist.shard(({"ids": rows, "rate": 0.1}, rows.tolist(), None))
    assert_array_equal([nested["ids"], listed], [mine, mine])
    assert (nested["rate"], nothing) == (0.1, None)


@cases(["replicated", "sharded"])
def check_deferred_training_is_dense_training(layout, folder):
    def build(sharded, reducer, seed=0, **options):
        return trainer(sharded, reducer, partial(sg.optim.AdamW, **options), seed)

    ours, step = build(layout == "sharded", dist.GradReducer(), deferred=True)
    alone, reference = build(False, None, lazy=False)
    for number in range(12):
        got, expected = step(*own(batch(number, 3))), reference(*batch(number, 3))
        assert_allclose(got.loss, expected.loss, 1e-6)
        if number == 5:
            dist.save(folder / "file", model=ours, optimizer=step.optimizer)
            ours, step = build(layout == "sharded", dist.GradReducer(), seed=5, deferred=True)
            dist.load(folder / "file", model=ours, optimizer=step.optimizer)
    assert not ours.items.weight._store.is_settled
    assert_same_model(ours, alone, 1e-6)
