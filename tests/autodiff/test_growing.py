"""A keyed table that gains rows while it is traced."""

import numpy as np
import pytest

import rowtensor as rt
import sparse_grad as sg

USES = {
    "lookup": lambda w, n: sg.embedding_lookup(w, [0, n - 1, 0]),
    "element": lambda w, n: w[n - 1, 1],
    "dense": lambda w, n: w[:n] * 2,
}


def loss_of(table, first, second):
    total = 0
    for n, use in ((2, first), (4, second), (6, first)):
        if isinstance(table, sg.nn.KeyedEmbedding):
            table.admit(np.arange(n))
        total += (USES[use](table.weight, n) ** 3).sum()
    return total


def gradient(table, first, second, nested):
    def inner():
        return sg.grad(loss_of, wrt=table)(table, first, second)[0]

    return sg.grad(lambda: inner().sum() ** 2, wrt=table)()[0] if nested else inner()


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("second", USES)
@pytest.mark.parametrize("first", USES)
def test_the_gradient_is_that_of_the_final_table(first, second, nested):
    keyed = sg.nn.KeyedEmbedding(2, init=1.0, dtype=np.float64, seed=0)
    grown = gradient(keyed, first, second, nested)
    whole = gradient(sg.nn.Embedding.from_weight(keyed.weight.data.copy()), first, second, nested)
    assert type(grown) is rt.RowTensor
    np.testing.assert_allclose(rt.to_dense(grown), rt.to_dense(whole), rtol=1e-12)
