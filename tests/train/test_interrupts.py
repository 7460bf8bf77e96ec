"""After Ctrl-C, weights, state and counters are those of a whole number of steps."""

import pickle
import signal

import numpy as np
import pytest

import sparse_grad as sg
from rowtensor import RowTensor
from tests.interrupts import before_and_after, outcomes


def adam():
    return sg.optim.Adam([sg.Parameter(np.ones((4, 2))), sg.Parameter(np.ones(3))])


def described(optimizer, *more):
    states = [part.state_dict() for part in (optimizer, *more)]
    return pickle.dumps([states, [param.data for param in optimizer.params]])


def test_an_optimizers_step():
    def build():
        optimizer = adam()
        grads = [RowTensor([1], [[1.0, 2.0]], (4, 2)), np.ones(3)]
        return lambda: optimizer.step(grads), lambda: described(optimizer)

    assert outcomes(build) == before_and_after(build)


def test_a_train_step():
    def build():
        optimizer = adam()
        table, bias = optimizer.params
        step = sg.TrainStep(
            lambda ids: table[ids].sum() + bias.sum(),
            optimizer,
            loss_scale=sg.DynamicLossScale(),
            guard=sg.SpikeGuard(),
        )
        return lambda: step(np.array([1, 2])), lambda: described(optimizer, step)

    assert outcomes(build, stride=3) == before_and_after(build)


def test_a_load_that_has_begun_to_write_is_finished(tmp_path):
    class Interrupting(sg.nn.Embedding):
        def load_state_dict(self, state):
            if self.weight.data.all():  # the table has been read
                signal.raise_signal(signal.SIGINT)

    sg.save(tmp_path / "run", model=sg.nn.Embedding.from_weight(np.ones((999, 4))), progress={"epoch": 3})
    model, progress = Interrupting(999, 4, init=0.0, dtype=np.float64), {"epoch": 0}
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            sg.load(tmp_path / "run", model=model, progress=progress)
    finally:
        signal.signal(signal.SIGINT, handler)
    assert progress == {"epoch": 3}
