"""Ranks that have come apart are told so, and deferring does not part them."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import sparse_grad as sg
from sparse_grad import distributed as dist
from tests.distributed.support import LAST, RANK, SIZE, assert_replicated, cases, several_ranks


def step_of(params, loss=None):
    optimizer = sg.optim.Adam(params, lr=0.1)
    return sg.TrainStep(
        loss or (lambda x: sum(p.sum() for p in params)), optimizer, reducer=dist.GradReducer()
    )


@several_ranks
def check_unequal_replicas_are_refused_at_the_start_and_after_a_load():
    layer = sg.nn.Embedding(10, 2, seed=int(RANK == LAST))
    step = step_of([layer.weight])
    for _ in range(2):
        with pytest.raises(ValueError, match=f"other values on rank {LAST}.*broadcast_parameters"):
            step([0])
        dist.broadcast_parameters(layer)
        step([0])
        if RANK == LAST:
            layer.load_state_dict({"weight": np.zeros((10, 2))})
    assert step.steps == 2


@several_ranks
@cases(["values", "names", "neither", "later"])
def check_another_order_is_refused(told_by):
    params = [
        sg.Parameter(np.full(2, i * (told_by == "values"), float), "ab"[i] * (told_by == "names"))
        for i in (0, 1)
    ]
    if told_by == "later":
        step_of(params)([0])
    with pytest.raises(ValueError, match=f"another Parameter on rank {LAST}"):
        step_of(params[:: -1 if RANK == LAST else 1])([0])


@several_ranks
@cases(["nothing", "lookup", "whole", "held", "state held", "skipped"])
def check_replicas_keep_their_bits_whatever_one_rank_reads(event):
    layer, kept = sg.nn.Embedding(4096, 16, init=1.0, seed=0), []
    step = step_of([layer.weight], lambda ids, factor: (factor * np.sin(layer(ids))).sum())
    step.loss_scale = sg.DynamicLossScale()
    for number in range(30):
        ids = np.random.default_rng([number, RANK]).integers(300, size=8)
        step(ids, np.nan if event == "skipped" and number % 3 == 1 else 1.0)
        if RANK == 0 and number % 7 == 3:
            if event == "lookup":
                layer(np.arange(0, 300, 2))
            elif event == "whole":
                layer.weight.data.sum()
            elif "held" in event:
                kept[:] = [] if kept else [layer.weight.data if event == "held" else step.optimizer.state]
    assert not layer.weight._store.is_settled
    assert_replicated(layer.weight.data, *step.optimizer.state[0].values())


@several_ranks
@cases(["lookup", "whole", "held"])
def check_replicas_are_rejoined_after_a_read_between_reduction_and_step(event, folder):
    def trained(reader):
        layer, reducer = sg.nn.Embedding(4096, 16, init=1.0, seed=0), dist.GradReducer()
        optimizer = sg.optim.Adam(layer, lr=0.1)
        for number in range(32):
            ids = np.random.default_rng([number, RANK]).integers(300, size=8)
            grads, kept = reducer(sg.grad(lambda ids: np.sin(layer(ids)).sum(), wrt=layer)(ids)), []
            if reader == RANK and number % 7 == 3:  # the last step too
                kept.append(layer(np.arange(0, 300, 2)) if event == "lookup" else layer.weight.data)
                kept = kept if event == "held" else []
            optimizer.step(grads)
        dist.save(folder / "file", layer=layer, optimizer=optimizer)
        assert_replicated(layer.weight.data, *optimizer.state[0].values())
        return layer.weight.data

    assert_allclose(trained(LAST), trained(None), atol=1e-4)


def sharded_gradients(kind=dist.ShardedEmbedding):
    table, w = kind(12, 2, init=1.0, seed=0), sg.Parameter(np.ones(2, np.float32))
    return sg.grad(lambda: ((table([RANK, 5]) @ w) ** 2).mean(), wrt=[table, w])()


@several_ranks
def check_shards_are_clipped_and_checked_together():
    reducer = dist.GradReducer()
    grads = reducer(sharded_gradients())
    for given in grads, list(grads), {"all": grads}:
        for call in sg.all_finite, lambda g: sg.clip_by_global_norm(g, 0.1):
            with pytest.raises(ValueError, match=r"sharded Parameter.*reducer="):
                call(given)
    clipped, norm = sg.clip_by_global_norm(grads, 0.1, reducer=reducer)
    expected, expected_norm = sg.clip_by_global_norm(reducer(sharded_gradients(sg.nn.Embedding)), 0.1)
    assert_allclose([norm, *clipped[1]], [expected_norm, *expected[1]], rtol=1e-5)
    assert sg.all_finite(grads, reducer=reducer)
    broken = sg.Gradients([np.full(grads[0].shape, np.inf if RANK == LAST else 0), grads[1]], grads.params)
    assert not sg.all_finite(broken, reducer=reducer)


@several_ranks
@cases(["sharded", "local", "keyed"])
def check_gradients_that_lost_their_parameters_are_refused(kind):
    if kind == "sharded":
        grads = sharded_gradients()
    elif kind == "local":
        grads = sg.grad(lambda p: p.sum(), wrt=[0])(sg.Parameter(np.ones((7, 3)), placement="local"))
    else:
        table = sg.nn.KeyedEmbedding(2)
        grads = sg.grad(lambda: table([RANK]).sum(), wrt=table)()
    with pytest.raises(ValueError, match=f"shape of a {kind} Parameter"):
        dist.GradReducer()(list(grads))
    assert dist.GradReducer(mean=False)([np.ones(1)])[0] == SIZE


@several_ranks
def check_a_save_of_unequal_replicas_says_so_and_loses_none(folder):
    layer, loaded = (sg.nn.Embedding(10, 2, seed=seed) for seed in (RANK, 99))
    with pytest.warns(RuntimeWarning, match="replicas of layer.weight differ"):
        dist.save(folder / "file", layer=layer)
    dist.load(folder / "file", layer=loaded)
    assert_allclose(loaded.weight.data, layer.weight.data)


@several_ranks
def check_sharded_state_that_is_loaded_alone_notices_another_order(folder):
    a, b = (dist.ShardedEmbedding(8, 2, seed=seed) for seed in range(2))
    dist.save(folder / "file", optimizer=sg.optim.Adam([a, b]))
    with pytest.raises(sg.CheckpointError, match="in the order that it had"):
        dist.load(folder / "file", optimizer=sg.optim.Adam([b, a]))
