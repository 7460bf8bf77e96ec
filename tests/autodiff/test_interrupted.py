"""Ctrl-C during a differentiation leaves none in progress."""

import numpy as np
import pytest

import sparse_grad as sg
from tests.interrupts import outcomes

X = np.ones(2)


@pytest.mark.parametrize(
    "differentiate",
    [
        lambda w: sg.grad(lambda: w.sum(), wrt=w)(),
        lambda w: sg.grad(lambda: sg.grad(lambda: w @ w, wrt=w)()[0], wrt=w)(),
        lambda w: sg.jvp(lambda x: x * w, [X], [X]),
    ],
)
def test_afterwards_parameters_are_plain_and_hooks_run(differentiate):
    w = sg.Parameter(X)
    hooked = sg.grad(lambda x: sg.grad_hook(x, lambda g: 2 * g))

    def describe():
        return type(w + 1), hooked(1.0), np.geterr()["divide"]

    assert outcomes(lambda: (lambda: differentiate(w), describe)) == {(np.ndarray, 2.0, "warn")}
