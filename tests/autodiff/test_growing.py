"""A Parameter that gains rows while it is traced, as a keyed table does."""

import numpy as np
import pytest

import rowtensor as rt
import sparse_grad as sg

ROWS = np.arange(12.0).reshape(6, 2) / 7
USES = {
    "lookup": lambda w, n: sg.embedding_lookup(w, [0, n - 1, 0]),
    "element": lambda w, n: w[n - 1, 1],
    "dense": lambda w, n: w[:n] * 2,
}


def loss_of(w, first, second, grows):
    total = 0
    for n, use in ((2, first), (4, second), (6, first)):
        if grows:
            w._store.unsettled = ROWS[:n]
            total += sg.embedding_lookup(w, []).sum()
        total += (USES[use](w, n) ** 3).sum()
    return total


def gradient(first, second, grows, nested):
    w = sg.Parameter(ROWS[:0] if grows else ROWS)

    def inner():
        return sg.grad(loss_of, wrt=[w])(w, first, second, grows)[0]

    return sg.grad(lambda: inner().sum() ** 2, wrt=[w])()[0] if nested else inner()


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("second", USES)
@pytest.mark.parametrize("first", USES)
def test_the_gradient_is_that_of_the_final_table(first, second, nested):
    grown, whole = (gradient(first, second, grows, nested) for grows in (True, False))
    assert type(grown) is type(whole)
    np.testing.assert_allclose(rt.to_dense(grown), rt.to_dense(whole), rtol=1e-12)
