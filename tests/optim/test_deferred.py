"""`deferred=True` against the dense optimizers: PyTorch's, or `lazy=False` where it has none."""

import functools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import rowtensor as rt
import sparse_grad as sg
from rowtensor import RowTensor
from tests.optim.table import CASES, FORMULAS, Case

ROWS, WIDTH = 200, 11


def start(dtype=np.float64, shape=(ROWS, WIDTH)):
    return np.random.default_rng(1).normal(0, 0.1, shape).astype(np.float32).astype(dtype)


@functools.cache
def gradients(steps):
    """Zipf ids, with gradients from 1 down to far below eps. Some rows come once, and some only late."""
    rng = np.random.default_rng(0)
    sizes = 10.0 ** -np.linspace(0, 12, WIDTH)
    found = []
    for step in range(steps):
        ids = np.minimum(rng.zipf(1.3, 8), ROWS - 41) - 1
        if step < 20 or (step % 50 == 0 and step > steps // 2):
            ids[0] = ROWS - 1 - (step if step < 20 else 19 + step // 50)
        values = (rng.normal(size=(8, WIDTH)) * sizes).astype(np.float32)
        found.append(RowTensor(ids, values, (ROWS, WIDTH)).coalesce())
    return found


def rate(step):
    """Warm-up from zero, then a step schedule."""
    return 0.01 * min(step / 50, 1) * 0.3 ** (step // 300)


def cycled_betas(step):
    return {"betas": (0.9 + 0.05 * np.sin(step / 40), 0.99 if step < 500 else 0.999)}


def train(case, dtype, changes, reference=False, steps=1000):
    """The weights after the steps, and some that were looked up on the way."""
    if reference:
        oracle = case.oracle(start(dtype))
        group, step, table = oracle.optimizer.param_groups[0], oracle.step, oracle.weights
    else:
        table = sg.Parameter(start(dtype))
        optimizer = case.build([table], deferred=True)
        group, step = optimizer.param_groups[0], optimizer.step
    seen = []
    for number, gradient in enumerate(gradients(steps)):
        group.update(lr=rate(number), **(changes(number) if changes else {}))
        gradient = gradient.astype(dtype)
        step(gradient.to_dense() if reference else gradient)
        if number % 97 == 0:
            seen.append(table[np.arange(number % 7, ROWS, 23)[:8]])
    return np.concatenate([np.asarray(table), *seen]).astype(np.float64)


def adam(beta1, beta2, **more):
    return Case("Adam", {"betas": (beta1, beta2), **more})


LONG_RUNS = [
    (adam(0.9, 0.999), None),
    (adam(0.5, 0.9), None),
    (adam(0.9, 0.95), None),
    (adam(0.9, 0.9), None),
    (adam(0.9, 0.8), None),
    (adam(0.0, 0.99), None),
    (adam(0.99, 0.999), None),
    (adam(0.99, 0.9999), None),
    (adam(0.9, 0.99, amsgrad=True), None),
    (adam(0.9, 0.999, weight_decay=1e-3), None),
    (Case("AdamW", {"weight_decay": 0.1}), None),
    (Case("AdamW", {"weight_decay": 0.1, "amsgrad": True}), cycled_betas),
    (Case("AdamW", {}), cycled_betas),
    (Case("Adam", {}), lambda step: {"eps": 10.0 ** -(4 + step // 100 % 3 * 3)}),
    (Case("SGD", {"momentum": 0.9}), None),
    (Case("SGD", {"weight_decay": 0.1}), None),
    (Case("SGD", {"momentum": 0.9, "dampening": 0.5, "weight_decay": 0.01}), None),
    (
        Case("SGD", {"momentum": 0.9, "nesterov": True, "weight_decay": 0.01}),
        lambda n: {"momentum": 0.9 - n / 5e3},
    ),
    (Case("RMSprop", {"momentum": 0.9, "centered": True}), None),
    (Case("Adadelta", {}), None),
    (Case("Adagrad", {"weight_decay": 0.01}), None),
]


@pytest.mark.parametrize(
    ("case", "changes"), LONG_RUNS, ids=lambda x: str(x.settings) if type(x) is Case else ""
)
def test_a_thousand_steps_give_pytorchs_dense_result(case, changes):
    exact = train(case, np.float64, changes, reference=True)
    moved = np.abs(exact[:ROWS] - start()).max(axis=0)  # by column, so that small gradients count too
    assert (np.abs(train(case, np.float64, changes) - exact) <= 1e-6 * moved + 1e-14).all()
    ours, theirs = (train(case, np.float32, changes, reference) - exact for reference in (False, True))
    assert np.linalg.norm(ours) <= 2 * np.linalg.norm(theirs)


def pair(case, dtype=np.float64, shape=(ROWS, WIDTH), **options):
    ours = case.build([sg.Parameter(start(dtype, shape))], deferred=True, **options)
    return ours, case.build([sg.Parameter(start(dtype, shape))], lazy=False, deferred=False, **options)


def assert_agree(ours, dense, rtol=1e-6):
    assert_allclose(ours.params[0].data, dense.params[0].data, rtol, rtol / 10)
    for name, array in dense.state[0].items():
        assert_allclose(ours.state[0][name], array, rtol, rtol * np.abs(array).max(initial=0))


CHANGES = {
    "lr": [0.001, 0.02, 0.05],
    "weight_decay": [0.0, 0.0, 0.1],
    "betas": [(0.9, 0.999), (0.5, 0.9), (0.9, 0.5), (0.0, 0.0)],
    "eps": [1e-8, 1e-3],
    "maximize": [False, True],
    "alpha": [0.5, 0.99],
    "rho": [0.5, 0.9],
    "l1": [0.0, 0.01],
    "l2_shrinkage": [0.0, 0.1],
    "decoupled_weight_decay": [False, True],
}


@pytest.mark.parametrize("case", CASES, ids=str)
@pytest.mark.parametrize("seed", range(3))
def test_random_steps_reads_and_changes(case, seed):
    rng = np.random.default_rng(seed)
    shape = [(40, 9), (40,), (40, 2, 3)][seed]
    ours, dense = pair(case, shape=shape)
    switches = {key: [0 * value, value] for key, value in case.settings.items() if key == "momentum"}
    switches |= {key: [False, True] for key in case.settings.keys() & {"amsgrad", "centered"}}
    changes = {key: values for key, values in CHANGES.items() if key in ours.param_groups[0]}
    changes |= {} if "nesterov" in case.settings else switches
    for action in rng.choice(
        ["step", "look", "change", "dense", "skip", "read"], 150, p=[0.7, 0.15, 0.07, 0.02, 0.04, 0.02]
    ):
        ids = rng.integers(0, 40, rng.integers(0, 4))
        if action == "look":
            assert_allclose(ours.params[0][ids], dense.params[0].data[ids], 1e-6, 1e-7)
        elif action == "read":
            assert_agree(ours, dense)
        elif action == "change":
            key = rng.choice(list(changes))
            ours.param_groups[0][key] = dense.param_groups[0][key] = changes[key][
                rng.integers(len(changes[key]))
            ]
        else:
            gradient = RowTensor(ids, rng.normal(size=(len(ids), *shape[1:])), shape)
            gradient = {"step": gradient, "dense": gradient.to_dense(), "skip": None}[action]
            ours.step([gradient])
            dense.step([gradient])
    assert_agree(ours, dense)


@pytest.mark.parametrize("name", [*FORMULAS, "Adam", "Adagrad", "RMSprop"])
@pytest.mark.parametrize("width", [1, 19, 1100])
def test_replay_gives_the_bits_of_a_sweep(name, width):
    rng, shape = np.random.default_rng(0), (300 if width < 100 else 9, width)
    ours, dense = pair(Case(name, {"weight_decay": 0.01}), np.float32, shape)
    for _ in range(270):  # more than its history holds
        gradient = RowTensor(
            rng.integers(0, shape[0], 2), rng.normal(size=(2, width)).astype(np.float32), shape
        )
        ours.step(gradient)
        dense.step(gradient)
    assert_agree(ours, dense, rtol=0)


@pytest.mark.parametrize(
    "case", [Case("AdamW", {}), Case("SGD", {"momentum": 0.9, "weight_decay": 0.01})], ids=str
)
def test_a_run_longer_than_the_history(case):
    ours, dense = pair(case, lr=0.001)
    for gradient in gradients(2200):
        ours.step(gradient)
        dense.step(gradient)
    assert_agree(ours, dense)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.complex128])
@pytest.mark.parametrize("case", [Case("AdamW", {}), Case("Adam", {"weight_decay": 0.01})], ids=str)
def test_the_same_bits_for_any_thread_count_and_layout(case, dtype):
    rng, shape = np.random.default_rng(0), (3000, 40)
    steps = [RowTensor(rng.integers(0, 3000, 900), rng.normal(size=(900, 40)), shape) for _ in range(6)]

    def run(threads, arrange):
        before, table = rt.get_num_threads(), sg.Parameter(arrange(start(dtype, shape)))
        rt.set_num_threads(threads)
        try:
            optimizer = case.build([table], deferred=True)
            for gradient in steps:
                optimizer.step(gradient)
            return table.data
        finally:
            rt.set_num_threads(before)

    expected = run(1, np.copy)
    assert_array_equal(run(3, np.copy), expected)
    assert_array_equal(run(2, np.asfortranarray), expected)
    dense = pair(case, np.result_type(dtype, np.float64), shape)[1]
    for gradient in steps:
        dense.step(gradient)
    assert np.abs(expected - dense.params[0].data).mean() < (3e-4 if dtype == np.float16 else 1e-6)


@pytest.mark.parametrize(
    "case",
    [Case("SGD", {"weight_decay": 50.0}), Case("SGD", {"momentum": 9.0}), Case("RMSprop", {"momentum": 9.0})],
    ids=str,
)
def test_zeros_stay_zero_under_settings_that_diverge(case):
    table = sg.Parameter(np.zeros((2, 3), np.float32))
    optimizer = case.build([table], lr=1.0, deferred=True)
    for rows in [[0]] + [[]] * 60:
        optimizer.step(RowTensor(rows, np.zeros((len(rows), 3), np.float32), (2, 3)))
    assert_array_equal(table.data, 0)


@pytest.mark.parametrize("name", ["RMSprop", "Adadelta"])
def test_a_square_that_overflows_leaves_the_weights_finite(name):
    ours, dense = pair(Case(name, {}), np.float32, (3, 2))
    for row in [0, 1, 1]:
        for optimizer in ours, dense:
            optimizer.step(RowTensor([row], np.full((1, 2), 1 if row else 1e25, np.float32), (3, 2)))
    assert np.isfinite(dense.params[0].data).all()
    assert_allclose(ours.params[0].data, dense.params[0].data, 1e-6)
