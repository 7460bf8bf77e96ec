"""Released files must load for good. Never write version_1.safetensors again; add a file for a new version.

It holds the run below, with seed 0 and the table [[0, 1], [2, 3], [4, 5]], after one step on ids [1, 1].
"""

from pathlib import Path

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

import sparse_grad as sg


class Model(sg.nn.Module):
    def __init__(self, table, seed):
        self.table = sg.nn.Embedding.from_weight(table.astype(np.float32))
        self.rng = np.random.Generator(np.random.PCG64(seed))


def build(table, seed, lr):
    model = Model(table, seed)
    optimizer = sg.optim.Adam(model, lr=lr)
    scale, guard = sg.DynamicLossScale(8, window=2), sg.SpikeGuard()
    step = sg.TrainStep(lambda ids: model.table(ids).sum(), optimizer, loss_scale=scale, guard=guard)
    return {
        "model": model,
        "optimizer": optimizer,
        "step": step,
        "rng": np.random.Generator(np.random.PCG64(seed)),
    }


def test_a_stored_version_1_checkpoint_loads_and_trains_on():
    run, meta = build(np.zeros((3, 2)), seed=1, lr=99), {}
    sg.load(Path(__file__).with_name("version_1.safetensors"), **run, meta=meta)
    model, optimizer, step, rng = run.values()

    assert_allclose(model.table.weight.data, [[0, 1], [1.5, 2.5], [4, 5]], rtol=1e-6)
    assert_allclose(optimizer.state[0]["exp_avg"], [[0, 0], [0.2, 0.2], [0, 0]], rtol=1e-6)
    assert_allclose(optimizer.state[0]["exp_avg_sq"], [[0, 0], [0.004, 0.004], [0, 0]], rtol=1e-6)
    assert (optimizer.lr, optimizer.steps, step.steps, step.loss_scale.scale) == (0.5, 1, 1, 8)
    assert_allclose(step.guard.level, np.sqrt(8))
    assert model.rng.bit_generator.state == rng.bit_generator.state == np.random.PCG64(0).state
    assert_array_equal(meta.pop("items"), ["tea", "rye", "café"])
    assert meta == {"epoch": 3}

    step([1, 1])
    assert_allclose(model.table.weight.data[1], [1, 2], rtol=1e-5)
    assert step.loss_scale.scale == 16
