"""What the tape costs, in work and memory."""

import gc

import numpy as np
import pytest

import sparse_grad as sg
from tests.costs import bytes_allocated_by, work_of

ROUNDS = 2000


def chain(x, rounds=ROUNDS):
    for _ in range(rounds):
        x = np.sin(x) + x
    return x.sum()


@pytest.mark.parametrize("cost_of", [work_of, bytes_allocated_by])
def test_an_op_costs_no_more_on_a_long_tape(cost_of):
    def cost(rounds):
        return cost_of(lambda: sg.grad(chain)(np.ones(4), rounds))

    assert cost(2000) < 4.5 * cost(500)


def test_a_long_tape_leaves_little_for_the_garbage_collector_to_visit():
    def tracked():
        gc.collect()
        gc.collect()  # nested tuples of numbers drop out one level at a time
        return len(gc.get_objects())

    before = tracked()
    _, pullback = sg.vjp(chain, np.ones(4))
    assert tracked() - before < 1.1 * ROUNDS
    assert pullback(1.0)[0].shape == (4,)


def test_the_memory_for_many_lookups_of_a_table_follows_their_number():
    ids, found = np.arange(400_000).reshape(400, -1), []
    table, gradient_of = np.zeros(ids.size), sg.grad(lambda t: sum(t[batch].sum() for batch in ids))
    nbytes = bytes_allocated_by(lambda: found.append(gradient_of(table).to_dense()))
    assert (found[0] == 1).all()
    assert nbytes < 300 * ids.size  # Copying the total for each lookup would take ten times as much.


def test_the_memory_for_micro_batches_with_new_rows_follows_their_number():
    def allocated(batches):
        ids = np.arange(batches * 8192)
        table = sg.Parameter(np.zeros(len(ids)))
        optimizer = sg.optim.SGD([table], lr=batches)
        step = sg.TrainStep(lambda ids: table[ids].sum(), optimizer, micro_batches=batches)
        nbytes = bytes_allocated_by(lambda: step(ids))
        np.testing.assert_allclose(table.data, -1)
        return nbytes

    assert allocated(400) < 6 * allocated(100)
