"""What an op on the tape costs, counted in calls, objects and rows."""

import gc
import sys

import numpy as np
import pytest

import sparse_grad as sg
from rowtensor import lowlevel
from sparse_grad.train import _total

ROUNDS = 2000


def chain(x):
    for _ in range(ROUNDS):
        x = np.sin(x) + x
    return x.sum()


def test_an_op_takes_few_python_calls_forward_and_backward():
    events = []
    sys.setprofile(lambda frame, event, _: events.append(event))
    try:
        sg.grad(chain)(np.ones(4))
    finally:
        sys.setprofile(None)
    assert events.count("call") < 10 * 2 * ROUNDS


def test_a_long_tape_leaves_little_for_the_garbage_collector_to_visit():
    def tracked():
        gc.collect()
        gc.collect()  # nested tuples of numbers drop out one level at a time
        return len(gc.get_objects())

    before = tracked()
    _, pullback = sg.vjp(chain, np.ones(4))
    assert tracked() - before < 1.1 * ROUNDS
    assert pullback(1.0)[0].shape == (4,)


@pytest.fixture
def joined(monkeypatch):
    """The number of entries in each concatenation of sparse gradients."""
    sizes, concatenate = [], lowlevel.Entries.concatenate

    def counted(parts):
        sizes.append(sum(len(part.indices) for part in parts))
        return concatenate(parts)

    monkeypatch.setattr(lowlevel.Entries, "concatenate", staticmethod(counted))
    return sizes


def test_many_lookups_of_a_table_are_joined_once(joined):
    gradient = sg.grad(lambda t: sum(t[[i]].sum() for i in range(300)))(np.zeros((300, 2)))
    assert (gradient.to_dense() == 1).all()
    assert joined == [300]


def test_micro_batches_with_new_rows_add_up_in_linear_time(joined, monkeypatch):
    monkeypatch.setattr(_total, "_MIN_BYTES_TO_COALESCE", 64)
    table = sg.Parameter(np.zeros((300, 2)))
    sg.TrainStep(lambda ids: table[ids].sum(), sg.optim.SGD([table], lr=300), micro_batches=300)(
        np.arange(300)
    )
    np.testing.assert_allclose(table.data, -1)
    assert 300 <= sum(joined) <= 4 * 300
