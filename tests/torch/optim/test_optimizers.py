import copy
import inspect

import pytest

pytest.importorskip("torch")

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.testing import assert_close

import sparse_grad.torch as sgt
from tests.torch.devices import DEVICE, tensor

CASES = [
    ("SGD", {}),
    ("SGD", {"momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}),
    ("SGD", {"momentum": 0.5, "nesterov": True, "maximize": True}),
    ("Adagrad", {}),
    ("Adagrad", {"lr_decay": 0.1, "weight_decay": 0.1, "initial_accumulator_value": 0.5, "maximize": True}),
    ("Adam", {}),
    ("Adam", {"betas": (0.5, 0.6), "eps": 1e-2, "weight_decay": 0.1, "amsgrad": True, "maximize": True}),
    ("Adam", {"weight_decay": 0.1, "decoupled_weight_decay": True, "foreach": True}),
    ("AdamW", {}),
    ("AdamW", {"weight_decay": 0.3, "amsgrad": True, "fused": True}),
    ("RMSprop", {}),
    ("RMSprop", {"alpha": 0.9, "momentum": 0.5, "centered": True, "weight_decay": 0.1, "maximize": True}),
    ("SparseAdam", {}),
    ("SparseAdam", {"betas": (0.5, 0.6), "eps": 1e-2, "maximize": True}),
]
each_case = pytest.mark.parametrize(("name", "options"), CASES, ids=str)
each_optimizer = pytest.mark.parametrize("name", sgt.optim.__all__)


def parameters(dtype=torch.float64):
    """Two tables, then dense parameters of awkward layouts."""
    torch.manual_seed(0)
    values = [torch.randn(12, 3), torch.randn(12), torch.randn(4, 5).T, torch.randn(2, 3, 2), torch.randn(())]
    return [nn.Parameter(value.to(DEVICE, dtype)) for value in values]


def sparse(rows, values, shape):
    return torch.sparse_coo_tensor(
        torch.as_tensor(rows)[None], values, shape, device=DEVICE, check_invariants=False
    )


def run(optimizer, steps):
    """Step with seeded gradients, in the form that the optimizer accepts. Some are empty or missing."""
    is_stock = type(optimizer).__module__.startswith("torch.")
    for step in steps:
        torch.manual_seed(step)
        for number, parameter in enumerate(p for group in optimizer.param_groups for p in group["params"]):
            count = 0 if step == 2 else 8
            shape = (count, *parameter.shape[1:]) if number < 2 else parameter.shape
            gradient = (torch.randint(1, 9, shape) / 4 - 1.125).to(parameter)
            if number < 2:
                gradient = sparse(torch.randint(10, (count,)), gradient, parameter.shape)
            if isinstance(optimizer, torch.optim.SparseAdam):
                gradient = gradient if gradient.is_sparse else gradient.to_sparse()
            elif is_stock:
                gradient = torch.empty_like(parameter).copy_(gradient.to_dense())
            parameter.grad = None if (step + number) % 5 == 4 else gradient
        optimizer.step()


def pair(name, options, dtype=torch.float64, stock_dtype=None):
    own = parameters(dtype)
    if name == "SparseAdam":  # The stock one can't take a 0-d parameter, nor on CUDA a transposed one.
        own = [p for p in own if p.dim() and (p.is_contiguous() or not p.is_cuda)]
    stock = [nn.Parameter(p.detach().to(stock_dtype or dtype, copy=True)) for p in own]
    ours = getattr(sgt.optim, name)(own, lr=0.1, **options)
    return ours, getattr(torch.optim, name)(stock, lr=0.1, **options)


def weights(optimizer):
    return [parameter.detach() for group in optimizer.param_groups for parameter in group["params"]]


@pytest.mark.parametrize("name", ["SGD", "Adagrad", "Adam", "AdamW", "RMSprop", "SparseAdam"])
def test_arguments_are_pytorchs(name):
    def arguments(optimizer):
        found = inspect.signature(optimizer).parameters.values()
        return [(p.name, p.default, p.kind) for p in found if p.name not in ("lazy", "deferred")]

    assert arguments(getattr(sgt.optim, name)) == arguments(getattr(torch.optim, name))


@each_case
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_weights_and_state_match_stock(name, options, dtype):
    ours, stock = pair(name, options, dtype)
    for steps in range(0), range(7):
        run(ours, steps)
        run(stock, steps)
        assert_close(weights(ours), weights(stock))
        assert_close(ours.state_dict()["state"], stock.state_dict()["state"])
    (group,), (expected,) = ours.state_dict()["param_groups"], stock.state_dict()["param_groups"]
    assert group == (expected if name == "SparseAdam" else {**expected, "lazy": False})


@pytest.mark.parametrize("rows", [10, pytest.param(10_000, marks=pytest.mark.thorough)])
@pytest.mark.parametrize("maximize", [False, True])
def test_plain_sgd_on_small_and_large_gradients(rows, maximize):
    ids, values = torch.randint(rows, (rows,), device=DEVICE), torch.randn(rows, 4, device=DEVICE)
    table, dense = (
        nn.Parameter(torch.zeros(rows, 4, device=DEVICE)),
        nn.Parameter(torch.zeros(rows, 4, device=DEVICE)),
    )
    table.grad, dense.grad = sparse(ids, values, table.shape), values
    sgt.optim.SGD([table, dense], lr=0.5, maximize=maximize).step()
    change = values * (0.5 if maximize else -0.5)
    assert_close((table, dense), (torch.zeros(rows, 4, device=DEVICE).index_add(0, ids, change), change))


@pytest.mark.parametrize(("name", "options"), [CASES[1], CASES[4], CASES[6]], ids=str)
def test_complex_parameters(name, options):
    results = []
    for family in sgt.optim, torch.optim:
        torch.manual_seed(0)
        parameter = nn.Parameter(torch.randn(3, 2, dtype=torch.complex128, device=DEVICE))
        optimizer = getattr(family, name)([parameter], lr=0.1, **options)
        for _ in range(3):
            parameter.grad = torch.randn_like(parameter)
            optimizer.step()
        results.append((parameter, optimizer.state[parameter]))
    assert_close(*results)


@each_case
def test_state_dict_moves_both_ways(name, options):
    ours, stock = pair(name, options)
    _, expected = pair(name, options)
    run(expected, range(9))
    for start, (giver, taker) in zip((0, 3, 6), [(ours, stock), (stock, ours), (ours, stock)], strict=True):
        run(giver, range(start, start + 3))
        taker.param_groups[0]["lr"] = 7
        taker.load_state_dict(copy.deepcopy(giver.state_dict()))
        torch._foreach_copy_(weights(taker), weights(giver))
    assert_close(weights(stock), weights(expected))


@pytest.mark.parametrize(("name", "options"), CASES[1:], ids=str)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_tables_keep_float32_state(name, options, dtype):
    ours, wide = pair(name, options, dtype, torch.float32)
    for step in range(4):
        run(ours, [step])
        run(wide, [step])
        assert_close(weights(ours), [weight.to(dtype) for weight in weights(wide)])
        torch._foreach_copy_(weights(wide), weights(ours))
    saved = ours.state_dict()
    assert_close(saved["state"], wide.state_dict()["state"])

    fresh, stock = pair(name, options, dtype)
    fresh.load_state_dict(saved)
    assert_close(fresh.state_dict()["state"], saved["state"], rtol=0, atol=0)
    stock.load_state_dict(saved)
    fresh.load_state_dict(stock.state_dict())
    assert_close(fresh.state_dict()["state"], saved["state"], rtol=1e-2, atol=1e-6)


def test_sparse_momentum_of_stock_sgd_is_loaded_and_lazy_is_kept():
    table = nn.Parameter(torch.zeros(3, 1, device=DEVICE))
    table.grad = sparse([1], torch.ones(1, 1), table.shape)
    stock = torch.optim.SGD([table], lr=1, momentum=0.5)
    stock.step()
    ours = sgt.optim.SGD([table], lazy=True)
    ours.load_state_dict(stock.state_dict())
    ours.step()
    ours.step()
    assert ours.param_groups[0]["lazy"]
    assert ours.state[table]["momentum_buffer"].tolist() == [[0], [1.75], [0]]
    assert table.tolist() == [[0], [-4.25], [0]]


def test_loading_copies_runs_hooks_and_keeps_adamw_decoupled():
    adam, _ = pair("Adam", {})
    adamw, _ = pair("AdamW", {})
    run(adam, range(2))
    before = copy.deepcopy(adam.state_dict())
    seen = []
    adamw.register_load_state_dict_pre_hook(lambda _, saved: seen.append(set(saved["state"][0])))
    adamw.register_load_state_dict_post_hook(lambda o: seen.append(set(o.state_dict()["state"][0])))
    adamw.load_state_dict(adam.state_dict())
    run(adamw, range(2))
    assert seen == [{"step", "exp_avg", "exp_avg_sq"}] * 2
    assert adamw.param_groups[0]["decoupled_weight_decay"]
    assert_close(adam.state_dict()["state"], before["state"], rtol=0, atol=0)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: torch.optim.Adagrad(parameters()[:2]), "groups of sizes"),
        (lambda: sgt.optim.RowWiseAdagrad(parameters()), r"'sum' of shape \(12, 3\)"),
        (lambda: torch.optim.Adam(parameters()), "not Adagrad's state"),
    ],
)
def test_a_state_that_does_not_fit_is_refused(other, message):
    ours, stock = pair("Adagrad", {})
    run(other := other(), [0])
    with pytest.raises(ValueError, match=message):
        ours.load_state_dict(other.state_dict())
    run(ours, range(2))
    run(stock, range(2))
    assert_close(weights(ours), weights(stock))


@pytest.mark.parametrize("name", ["SGD", "Adagrad", "Adam", "AdamW", "RMSprop"])
def test_lazy_moves_only_the_listed_rows(name):
    table, expected = parameters()[0], parameters()[0]
    listed = nn.Parameter(expected.detach()[2:4])
    table.grad = sparse([3, 2, 3], torch.ones(3, 3).double(), table.shape)
    listed.grad = table.grad.to_dense()[2:4]
    getattr(sgt.optim, name)([table], lr=0.1, weight_decay=0.5, lazy=True).step()
    getattr(torch.optim, name)([listed], lr=0.1, weight_decay=0.5).step()
    assert_close(table, expected)


@pytest.mark.parametrize("name", ["AdamW", "SparseAdam"])
def test_groups_taken_from_a_stock_optimizer_train_as_it_does(name):
    ours, stock = pair(name, {})
    ours.param_groups = getattr(torch.optim, name)(ours.param_groups[0]["params"], lr=0.1).param_groups
    run(ours, range(4))
    run(stock, range(4))
    assert_close(weights(ours), weights(stock))


def test_row_wise_adagrad_follows_its_formula():
    optimizer = sgt.optim.RowWiseAdagrad(parameters(), lr=0.1, eps=0.01, initial_accumulator_value=0.2)
    expected = [weight.clone() for weight in weights(optimizer)]
    sums = [torch.full(weight.shape[:1], 0.2, dtype=torch.float64, device=DEVICE) for weight in expected]
    for step in range(4):
        run(optimizer, [step])
        for parameter, weight, total in zip(optimizer.param_groups[0]["params"], expected, sums, strict=True):
            if parameter.grad is not None:
                rows = parameter.grad.to_dense().reshape(*total.shape, -1)
                total += rows.square().mean(-1)
                weight -= (0.1 * rows / (total.sqrt() + 0.01)[..., None]).reshape(weight.shape)
    assert_close(weights(optimizer), expected)
    assert_close([state["sum"] for state in optimizer.state.values()], sums)


@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
@pytest.mark.parametrize("name", ["SGD", "Adagrad", "SparseAdam"])
def test_gradients_of_single_elements(name):
    results = []
    for family in sgt.optim, torch.optim:
        table = parameters()[0]
        optimizer = getattr(family, name)([table], lr=0.1)
        for ids in [[0, 1, 1], [0, 2, 2]], [[1, 0, 2]]:
            optimizer.zero_grad()
            table.gather(0, tensor(ids), sparse_grad=True).square().sum().backward()
            optimizer.step()
        results.append(table)
    assert_close(*results)


@pytest.mark.parametrize("name", ["SGD", "AdamW"])
@pytest.mark.parametrize("set_to_none", [True, False])
def test_groups_schedulers_closures_hooks_and_zero_grad(name, set_to_none):
    def train(family, sparse):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(9, 3, sparse=sparse), nn.Linear(3, 1)).to(DEVICE)
        optimizer = getattr(family, name)(model[0].parameters(), lr=torch.tensor(0.1))
        optimizer.add_param_group({"params": model[1].parameters(), "weight_decay": 0.3, "lr": 0.1})
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, [0.1, 0.02], total_steps=10)
        events = []
        optimizer.register_step_pre_hook(lambda *_: events.append(-1.0))
        optimizer.register_step_post_hook(lambda *_: events.append(-2.0))

        def closure():
            optimizer.zero_grad(set_to_none)
            loss = model(torch.randint(9, (4,)).to(DEVICE)).square().sum()
            loss.backward()
            return loss

        for _ in range(6):
            with torch.no_grad():
                events.append(optimizer.step(closure).item())
            schedule.step()
        return model.state_dict(), tensor(events)

    assert_close(train(sgt.optim, True), train(torch.optim, False))


@pytest.mark.parametrize(
    "register",
    [
        torch.optim.Optimizer.register_step_pre_hook,
        torch.optim.Optimizer.register_step_post_hook,
        lambda _, hook: register_optimizer_step_pre_hook(hook),
        lambda _, hook: register_optimizer_step_post_hook(hook),
    ],
)
def test_each_kind_of_step_hook_runs_once(register):
    optimizer, calls = sgt.optim.AdamW(parameters()), []
    with register(optimizer, lambda *arguments: calls.append(arguments[0])):
        optimizer.step()
    optimizer.step()
    assert calls == [optimizer]


@pytest.mark.filterwarnings("ignore")
def test_steps_show_in_a_profile():
    optimizer = sgt.optim.SGD(parameters())
    with torch.autograd.profiler.profile() as profile:
        optimizer.step()
        optimizer.zero_grad()
    names = {event.name for event in profile.function_events}
    assert {"Optimizer.step#SGD.step", "Optimizer.zero_grad#SGD.zero_grad"} <= names


@pytest.mark.filterwarnings("ignore")
def test_a_step_inside_a_compiled_function():
    ours, stock = pair("Adagrad", {})
    ours.step = torch.compile(ours.step, backend="eager")
    run(ours, range(2))
    run(stock, range(2))
    assert_close(weights(ours), weights(stock))


@each_optimizer
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_autograd_notices_an_update(name, dtype):
    table = parameters(dtype)[0]
    stale = table.square().sum()
    run(getattr(sgt.optim, name)([table]), [0])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


@each_optimizer
@pytest.mark.parametrize("row", [12, -1])
@pytest.mark.cpu_tensors
def test_a_step_that_raises_changes_nothing(name, row):
    first, second, *_ = parameters()
    optimizer = getattr(sgt.optim, name)([("first", first), ("second", second)])
    before = copy.deepcopy([weights(optimizer), optimizer.state_dict()["state"]])
    first.grad, second.grad = torch.ones_like(first), sparse([row], torch.ones(1).double(), second.shape)
    with pytest.raises(IndexError, match="'second'"):
        optimizer.step()
    assert_close([weights(optimizer), optimizer.state_dict()["state"]], before, rtol=0, atol=0)


@each_optimizer
def test_parameters_that_never_get_a_gradient_may_have_any_dtype(name):
    table, counter = parameters()[0], nn.Parameter(tensor([1, 2]), requires_grad=False)
    table.grad = torch.ones_like(table)
    getattr(sgt.optim, name)([table, counter]).step()
    assert (table < parameters()[0]).all()


@pytest.mark.cpu_tensors
def test_state_survives_a_move_to_shared_memory():
    ours, stock = pair("Adagrad", {})
    for optimizer in ours, stock:
        run(optimizer, [0])
        optimizer.share_memory()
        weights(optimizer)[0].share_memory_()
        run(optimizer, [1])
    assert all(state["sum"].is_shared() for state in ours.state.values())
    assert_close(weights(ours), weights(stock))


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda p: sgt.optim.SGD(p, lr=-1), "learning rate"),
        (lambda p: sgt.optim.SGD(p, nesterov=True), "Nesterov"),
        (lambda p: sgt.optim.Adagrad(p, differentiable=True), "differentiable=True"),
        (lambda p: sgt.optim.Adam([{"params": p, "capturable": True}]), "capturable=True"),
        (lambda p: sgt.optim.AdamW(p + p), "twice"),
        (lambda p: sgt.optim.SparseAdam([*p, torch.ones(1, device="meta")]), "parameter 5 .* 'meta'"),
    ],
)
def test_unsupported_arguments_are_refused(build, message):
    with pytest.raises(ValueError, match=message):
        build(parameters())


def test_a_search_for_optimizers_by_name_finds_only_pytorchs():
    def descendants(kind):
        return [found for child in kind.__subclasses__() for found in (child, *descendants(child))]

    assert [kind for kind in descendants(torch.optim.Optimizer) if kind.__name__ == "AdamW"] == [
        torch.optim.AdamW
    ]
