"""An optimizer that a user writes in NumPy."""

import pickle

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import sparse_grad as sg
from rowtensor import RowTensor, to_dense


class Momentum(sg.optim.Optimizer):
    state_names = ("velocity",)

    def __init__(self, params, lr=0.1, alpha=-0.5, **shared):
        super().__init__(params, lr=lr, alpha=alpha, **shared)

    def update_rows(self, weights, gradient, state, settings, step):
        state["velocity"] = gradient - settings["alpha"] * state["velocity"]
        weights -= settings["lr"] * state["velocity"]


def table(dtype=np.float64):
    return sg.Parameter(np.linspace(-1, 1, 24).reshape(8, 3).astype(dtype))


def gradients(steps):
    rng = np.random.default_rng(0)
    for step in range(steps):
        rows = RowTensor(rng.integers(0, 8, 5), rng.integers(-4, 5, (5, 3)) / 4, (8, 3))
        yield rows.to_dense() if step == 2 else rows


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.float16, ml_dtypes.bfloat16, np.complex128])
@pytest.mark.parametrize(
    "shared",
    [{}, {"lazy": False}, {"weight_decay": 0.25, "maximize": True}, {"lr": lambda n: 2.0**-n}],
    ids="-".join,
)
def test_it_agrees_with_the_kernel_of_the_same_formula(dtype, shared):
    shared = {"lr": 0.125, "lazy": True, **shared}
    own, built_in = Momentum(table(dtype), **shared), sg.optim.SGD(table(dtype), momentum=0.5, **shared)
    for gradient in gradients(6):
        own.step(gradient)
        built_in.step(gradient)
    assert_array_equal(own.params[0].data, built_in.params[0].data)
    assert_array_equal(own.state[0]["velocity"], built_in.state[0]["momentum_buffer"])


def test_groups_checkpoints_and_pickles(tmp_path):
    def build():
        return Momentum([{"params": table(), "alpha": 0.0}, {"params": table(), "lr": 0.5}])

    first, resumed = build(), build()
    *before, last = gradients(5)
    for gradient in before:
        first.step([gradient, gradient])
    sg.save(tmp_path / "run", optimizer=first, tables={"all": first.params})
    sg.load(tmp_path / "run", optimizer=resumed, tables={"all": resumed.params})
    copied = pickle.loads(pickle.dumps(first))
    for optimizer in first, resumed, copied:
        optimizer.step([last, last])
        assert_array_equal(optimizer.params[1].data, first.params[1].data)
    assert_allclose(first.params[0].data, table().data - 0.1 * sum(map(to_dense, gradients(5))))
    with pytest.raises(ValueError, match="that of Momentum, not of SGD"):
        sg.optim.SGD(table()).load_state_dict(first.state_dict())


@pytest.mark.parametrize("spoil", [lambda state: 1 / 0, lambda state: state.update(velocity=np.ones(1))])
def test_a_formula_that_fails_changes_nothing(spoil):
    class Failing(Momentum):
        def update_rows(self, weights, gradient, state, settings, step):
            super().update_rows(weights, gradient, state, settings, step)
            if settings["lr"] == 7:
                spoil(state)

    optimizer = Failing([{"params": table()}, {"params": table(), "lr": 7}])
    with pytest.raises((ZeroDivisionError, ValueError)):
        optimizer.step([np.ones((8, 3))] * 2)
    assert optimizer.steps == 0
    assert_array_equal(optimizer.params[0].data, table().data)
    assert not optimizer.state[0]["velocity"].any()


def test_the_base_has_no_formula():
    with pytest.raises(TypeError, match="update_rows"):
        sg.optim.Optimizer(table())


def test_a_formula_from_a_mixin_replaces_the_kernels():
    class Halving:
        def update_rows(self, weights, gradient, state, settings, step):
            weights /= 2

    optimizer = type("HalvingAdam", (Halving, sg.optim.Adam), {})(table())
    optimizer.step(np.ones((8, 3)))
    assert_array_equal(optimizer.params[0].data, table().data / 2)


def test_a_name_that_the_state_dict_uses_is_refused():
    with pytest.raises(ValueError, match="'size'"):
        Momentum(table(), size=3)
