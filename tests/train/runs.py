"""A small training run that has every kind of state, and a way to run code in a new process."""

import pickle
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np

import sparse_grad as sg

ROOT = Path(__file__).parents[2]


class Model(sg.nn.Module):
    def __init__(self, rows, seed):
        super().__init__()
        self.table = sg.nn.Embedding(rows, 4, dtype=ml_dtypes.bfloat16, seed=seed)
        self.dropout = sg.nn.Dropout(0.25, seed=seed)
        self.head = sg.nn.Linear(4, 1, seed=seed)

    def loss(self, ids, targets):
        hidden = self.dropout(self.table(ids).astype(np.float32))
        return np.mean((self.head(hidden)[:, 0] - targets) ** 2)


def new_run(seed=0, rows=10):
    model = Model(rows, seed)
    optimizer = sg.optim.Adam(model, lr=lambda step: 0.05 / (1 + step / 10), seed=seed)
    scale = sg.DynamicLossScale(window=3)
    step = sg.TrainStep(
        model.loss, optimizer, micro_batches=2, clip_norm=1, loss_scale=scale, guard=sg.SpikeGuard()
    )
    return {"model": model, "optimizer": optimizer, "step": step, "rng": np.random.default_rng(seed)}


def train(run, steps):
    for _ in range(steps):
        ids = run["rng"].integers(10, size=7)
        run["step"](ids, (ids / 10).astype(np.float32))
    return run


def frozen(parts):
    """All the state of some parts, in a form that can be compared."""

    def plain(value):
        if isinstance(value, sg.Parameter):
            return plain(value.data)
        if isinstance(value, np.random.Generator):
            return plain(value.bit_generator.state)
        if hasattr(value, "state_dict"):
            return plain(value.state_dict())
        if isinstance(value, dict):
            return {key: plain(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [plain(item) for item in value]
        if isinstance(value, np.ndarray):
            return str(value.dtype), value.shape, value.tobytes()
        return pickle.dumps(value)

    return plain(parts)


def python(code, *arguments):
    done = subprocess.run(
        [sys.executable, "-c", code, *map(str, arguments)],
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout
