import copy
import pickle

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import sparse_grad as sg
from rowtensor import RowTensor
from sparse_grad import optim
from tests.optim.table import CASES


def zeros(*shape, dtype=np.float64):
    return sg.Parameter(np.zeros(shape, dtype))


def test_padding_gives_adam_nothing_to_update():
    table = sg.Parameter(np.array([[2.0], [4.0], [10.0]]))
    grad = sg.grad(lambda: sg.embedding_lookup(table, [0, 0], padding_idx=0).sum(), wrt=table)()
    assert len(grad.indices) == 0
    optim.Adam([table], lr=0.1, weight_decay=0.1, lazy=True).step([grad])
    assert_array_equal(table.data, [[2], [4], [10]])


def test_adagrad_sums_duplicates_before_squaring():
    optimizer = optim.Adagrad([table := zeros(2, 1)], lr=0.1, eps=0)
    optimizer.step([RowTensor([1, 1], [[1.0], [2.0]], (2, 1))])
    assert_array_equal(optimizer.state[0]["sum"], [[0], [9]])
    assert_allclose(table.data, [[0], [-0.1]])


def test_three_steps_of_momentum():
    optimizer = optim.SGD([table := zeros(2)], lr=1, momentum=0.5)
    for _ in range(3):
        optimizer.step([RowTensor([0], [1.0], (2,))])
    assert_array_equal(optimizer.state[0]["momentum_buffer"], [1.75, 0])
    assert_array_equal(table.data, [-4.25, 0])


def test_a_row_listed_with_zero_still_decays():
    table = sg.Parameter(np.ones(2))
    optim.SGD([table], lr=1, weight_decay=0.25, lazy=True).step([RowTensor([1, 1], [1.0, -1.0], (2,))])
    assert_array_equal(table.data, [1, 0.75])


def test_groups_schedules_and_changes_between_steps():
    a, b = zeros(1), zeros(1)
    optimizer = optim.SGD([{"params": a, "name": "a"}, {"params": [b], "lr": 10}], lr=lambda step: 2.0**step)
    for _ in range(3):
        optimizer.step([[1.0], [1.0]])
    assert (a.data[0], b.data[0], optimizer.steps) == (-7, -30, 3)
    optimizer.lr = 100
    optimizer.param_groups[1]["maximize"] = True
    optimizer.step([[1.0], [1.0]])
    assert (a.data[0], b.data[0], optimizer.param_groups[0]["name"]) == (-107, 70, "a")


def test_gradients_are_matched_by_their_parameters():
    a, b, c = zeros(2), zeros(2), zeros(2)

    def gradients(*params):
        return sg.grad(lambda: np.sum(a + 2 * b + 3 * c), wrt=params)()

    optimizer = optim.SGD([a, b], lr=1)
    for grads in (gradients(b, a), gradients(c, b, a), gradients(a)):
        optimizer.step(grads)
    assert (a.data[0], b.data[0], c.data[0]) == (-3, -4, 0)
    with pytest.raises(ValueError, match=r"other Parameters.*params\[1\]"):
        optimizer.step(gradients(a, c))
    with pytest.raises(ValueError, match="1 gradients for 2 Parameters"):
        optimizer.step(np.ones((2, 2)))
    assert optimizer.steps == 3


def test_a_module_or_a_single_parameter_will_do():
    layer = sg.nn.Embedding.from_weight(np.zeros((3, 1)))
    for params in (layer, layer.weight, iter([layer.weight]), [layer]):
        optim.SGD(params, lr=1).step(RowTensor([1], [[1.0]], (3, 1)))
    assert_array_equal(layer.weight.data, [[0], [-4], [0]])


def test_a_step_makes_older_pullbacks_stale():
    param = sg.Parameter(np.ones(2))
    _, pullback = sg.vjp(lambda: param * param, wrt=[param])
    optim.SGD([param], lr=1).step(pullback(np.ones(2)))
    with pytest.raises(RuntimeError, match="updated"):
        pullback(np.ones(2))


def test_a_read_only_parameter_stops_the_whole_step():
    a, b = zeros(2), zeros(2)
    b.data.flags.writeable = False
    with pytest.raises(ValueError, match=r"params\[1\]"):
        optim.SGD([a, b], lr=1).step([np.ones(2)] * 2)
    assert not a.data.any()


P = zeros(2)


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: optim.SGD([]), ValueError, "empty"),
        (lambda: optim.SGD([P, P]), ValueError, "repeated"),
        (lambda: optim.SGD([{"params": [P]}, {"params": [P]}]), ValueError, "repeated"),
        (lambda: optim.SGD([np.zeros(2)]), TypeError, "must be a Parameter"),
        (lambda: optim.SGD(np.zeros(2)), TypeError, "params must be"),
        (lambda: optim.SGD([{"lr": 1}]), ValueError, "'params'"),
        (lambda: optim.SGD([{"params": [P], "learning_rate": 1}]), ValueError, "unknown.*learning_rate"),
        (lambda: optim.SGD([{"params": [P], "lr": -1}]), ValueError, "lr must be.*-1"),
        (lambda: optim.SGD([P], lr=np.nan), ValueError, "lr must be.*nan"),
        (lambda: optim.SGD([P], lr="0.1"), TypeError, "lr must be a real number"),
        (lambda: optim.SGD([P], lr=None), TypeError, "lr must be a real number"),
        (lambda: optim.SGD([P], nesterov=True), ValueError, "nesterov needs"),
        (lambda: optim.SGD([P], lazy="no"), TypeError, "lazy must be True or False"),
        (lambda: optim.SGD([P], seed=-1), ValueError, "seed"),
        (lambda: optim.Adam([P], betas=(0.9, 1)), ValueError, r"betas\[1\]"),
        (lambda: optim.Adam([P], betas=0.9), ValueError, "pair"),
        (lambda: optim.Adadelta([P], rho=1.5), ValueError, "rho"),
        (lambda: optim.Ftrl([P], lr_power=0.5), ValueError, "lr_power"),
        (lambda: optim.Ftrl([P], lr=0), ValueError, "divides"),
        (lambda: optim.ProximalAdagrad([P], initial_accumulator_value=0), ValueError, "above 0"),
        (lambda: optim.SGD([P], lr=lambda step: np.inf).step([np.ones(2)]), ValueError, r"lr\(0\)"),
        (lambda: setattr(optim.SGD([P]), "lr", -1), ValueError, "lr must be"),
        (lambda: optim.SGD([P]).param_groups[0].update(momentum=0.9), ValueError, "momentum_buffer"),
        (lambda: optim.SGD([P]).step(None), TypeError, "grads must be"),
        (lambda: optim.SGD([P]).load_state_dict([1]), TypeError, "must be a dict, got list"),
        (lambda: optim.SGD([P]).load_state_dict({}), ValueError, "lacks the keys.*groups"),
        (lambda: optim.SGD([P]).load_state_dict({"parameter_steps": 3, "groups": []}), TypeError, "got 3"),
        (lambda: optim.SGD([P]).load_state_dict({"parameter_steps": [], "groups": [7]}), TypeError, r"\[7\]"),
    ],
)
def test_bad_arguments(build, error, message):
    with pytest.raises(error, match=message):
        build()


@pytest.mark.parametrize(
    "change",
    [
        {"1.exp_avg_sq": np.zeros(1)},
        {"1.exp_avg_sq": np.zeros(3, complex)},
        {"optimizer": "AdamW"},
        {"steps": -1},
        {"parameter_steps": [1]},
        {"groups": [{"size": 2, "eps": -1.0}]},
        {"groups": [{"size": 1}, {"size": 1}]},
        {"surplus": 0},
    ],
    ids=str,
)
def test_load_state_dict_checks_before_it_writes(change):
    trained, fresh = (optim.Adam([zeros(2), zeros(3)], lr=lr) for lr in (0.1, 0.2))
    trained.step([np.ones(2), np.ones(3)])
    before = pickle.dumps(fresh.state_dict())
    with pytest.raises((ValueError, TypeError)):
        fresh.load_state_dict(trained.state_dict() | change)
    assert pickle.dumps(fresh.state_dict()) == before


def test_a_schedule_survives_loading_and_goes_on_from_the_saved_step():
    first, second = (optim.SGD([zeros(1)], lr=lambda step: 10.0**step) for _ in range(2))
    first.step([[1.0]])
    second.load_state_dict(first.state_dict())
    second.step([[1.0]])
    assert second.params[0].data[0] == -10


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_trains_by_itself(clone):
    original = optim.SGD([zeros(1)], lr=1, momentum=0.5)
    original.step([[1.0]])
    twin = clone(original)
    twin.step([[1.0]])
    assert (original.params[0].data[0], twin.params[0].data[0]) == (-1, -2.5)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_stochastic_rounding_keeps_small_updates_on_average(dtype):
    change = float(ml_dtypes.finfo(dtype).eps) / 32
    grad = RowTensor(np.arange(64), np.ones((64, 64), np.float32), (64, 64))

    def trained(**options):
        params = [sg.Parameter(np.ones((64, 64), dtype)) for _ in range(2)]
        optimizer = optim.SGD(params, lr=change, **options)
        for _ in range(40):
            optimizer.step([grad, grad])
        return np.array([param.data for param in params], np.float64)

    tables = trained()
    assert_allclose(1 - tables.mean(), 40 * change, rtol=0.03)
    assert (tables[0] != tables[1]).any()
    assert_array_equal(trained(), tables)
    assert (trained(seed=1) != tables).any()
    assert (trained(stochastic_rounding=False) == 1).all()


def test_state_is_changed_in_place_and_never_replaced():
    param = sg.Parameter(np.zeros(2))
    optimizer = sg.optim.Adagrad([param], lr=1, eps=0)
    optimizer.state[0]["sum"] += 16
    with pytest.raises(AttributeError):
        optimizer.state = [{"sum": np.zeros(2)}]
    with pytest.raises(TypeError):
        optimizer.state[0] = {"sum": np.zeros(2)}
    optimizer.step([np.full(2, 3.0)])
    assert param.data.tolist() == pytest.approx([-0.6, -0.6])


@pytest.mark.parametrize("name", sorted({case.name for case in CASES}))
def test_every_hyperparameter_has_a_range(name):
    group = getattr(optim, name)([P]).param_groups[0]
    for key in group.keys() - {"params"}:
        with pytest.raises((TypeError, ValueError), match=f"{key} must be"):
            group[key] = np.nan
