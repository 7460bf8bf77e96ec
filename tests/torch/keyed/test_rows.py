"""Only training changes a keyed table, and nothing that outlives an eviction reaches the row's next key."""

import copy
from functools import partial

import pytest

pytest.importorskip("torch")

import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import sparse_grad.torch as sgt
from tests.torch import torchscript

pytestmark = [
    pytest.mark.cpu_backend,
    pytest.mark.filterwarnings("ignore:None of the inputs", "ignore::DeprecationWarning"),
]


def full_table(kind=sgt.optim.SGD, **options):
    """It has the keys 1 and 2, of which 1 is the next to go."""
    table = sgt.KeyedEmbedding(1, max_rows=2, init=0)
    table.admit([1]), table.admit([2])
    return table, kind(table.parameters(), lr=1, **options)


def values(table, keys):
    return table.vectors(keys).flatten().tolist()


@pytest.mark.parametrize(
    "read",
    [
        torch.no_grad()(lambda table, keys: table(keys)),
        torch.inference_mode()(lambda table, keys: table(keys)),
        torch.no_grad()(lambda table, keys: checkpoint(table, keys, use_reentrant=True)),
        lambda table, keys: table.requires_grad_(False)(keys),
        lambda table, keys: table.eval()(keys).sum().backward(),
    ],
)
def test_other_lookups_change_nothing(read):
    table = sgt.KeyedEmbedding(2, min_count=2, max_rows=2)
    table.admit([1, 1, 2, 2, 3])
    before = copy.deepcopy(table.state_dict())
    read(table, torch.tensor([1, 3, 4, 4]))
    assert_close(table.state_dict(), before)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("min_count", [1, 2, 3])
def test_activation_checkpointing_changes_nothing(min_count, reentrant):
    def trained(call):
        table = sgt.KeyedEmbedding(4, min_count=min_count, max_rows=6, init=1.0, seed=0)
        w = torch.ones(4, requires_grad=True)
        optimizer = sgt.optim.SGD([table.weight, w], lr=0.01)
        for first in 0, 0, 2, 4, 6:
            batches = torch.tensor([[0, 1, 1], [0, 2, 3]]) + first
            scores = [call(lambda keys, w: (table(keys) @ w).sin(), keys, w) for keys in batches]
            ((scores[0] + 1) * (scores[1] + 2)).sum().backward()
            optimizer.step(), optimizer.zero_grad()
        return table.state_dict(), w

    assert_close(trained(partial(checkpoint, use_reentrant=reentrant)), trained(lambda f, *args: f(*args)))


def test_a_checkpoint_that_cannot_know_its_rows_raises():
    table = sgt.KeyedEmbedding(2, min_count=2)
    twice = [checkpoint(lambda k: table(k).sin(), torch.tensor([5]), use_reentrant=False) for _ in range(2)]
    with pytest.raises(RuntimeError, match="can't repeat this lookup"):
        sum(twice).sum().backward()


@pytest.mark.parametrize("use", [lambda table: table([1, 2]), lambda table: table.weight])
@pytest.mark.parametrize("kept", ["graph", "grad", "dense grad", "taken grad", "autograd.grad"])
def test_a_late_gradient_reaches_only_the_keys_that_are_left(kept, use):
    table, optimizer = full_table()
    loss = use(table).sum()
    if kept == "autograd.grad":
        (taken,) = torch.autograd.grad(loss, table.weight)
    elif kept != "graph":
        loss.backward()
    if kept == "dense grad":
        table.weight.grad = table.weight.grad.to_dense()
    elif kept == "taken grad":
        taken, table.weight.grad = table.weight.grad, None
    table.remove([1]), table.admit([3])
    if kept == "graph":
        loss.backward()
    elif kept in ("taken grad", "autograd.grad"):
        table.weight.grad = taken
    optimizer.step()
    assert values(table, [2, 3]) == [-1, 0]


def test_a_graph_that_saved_the_rows_notices_an_eviction():
    table, _ = full_table()
    loss = table.weight.square().sum()
    table.admit([3])
    with pytest.raises(RuntimeError, match="modified"):
        loss.backward()


def failing_step(table, optimizer):
    with pytest.raises(ZeroDivisionError):
        optimizer.step(lambda: 1 / 0)


@pytest.mark.parametrize(
    "ending",
    [
        lambda table, optimizer: optimizer.zero_grad(),
        lambda table, optimizer: optimizer.zero_grad(set_to_none=False),
        lambda table, optimizer: table.zero_grad(),
        failing_step,
    ],
)
def test_rows_are_released_however_a_step_ends(ending):
    table, optimizer = full_table()
    loss = table([1, 2]).sum()
    loss.backward()
    with pytest.raises(ValueError, match="max_rows is 2"):
        table([3])
    ending(table, optimizer)
    table([3, 4]).sum().backward()
    optimizer.step()
    assert values(table, [3, 4]) == [-1, -1]


@pytest.mark.parametrize("deferred", [False, True])
def test_kept_state_dicts_keep_their_keys_rows(deferred):
    table, optimizer = full_table(sgt.optim.Adam, deferred=deferred)

    def train(keys):
        table(keys).sum().backward()
        optimizer.step(), optimizer.zero_grad()

    train([1, 2])
    kept = table.state_dict(), optimizer.state_dict()["state"][0]["exp_avg"]
    expected = copy.deepcopy(kept)
    train([3, 3, 4])
    assert_close(kept, expected)
    assert optimizer.state[table.weight]["exp_avg"].flatten().tolist() == pytest.approx([0.2, 0.1])
    (loaded := sgt.KeyedEmbedding(1)).load_state_dict(kept[0])
    assert values(loaded, [1, 2]) == pytest.approx([-1, -1])
    assert "max_rows=2" in repr(loaded)


def test_optimizer_state_from_before_an_eviction_is_refused():
    table, optimizer = full_table(sgt.optim.Adam)
    table([1, 2]).sum().backward()
    optimizer.step()
    saved = copy.deepcopy(optimizer.state_dict())
    table.admit([3])
    optimizer.load_state_dict(saved)
    with pytest.raises(ValueError, match="belonged to other keys"):
        optimizer.step()


@pytest.mark.parametrize(
    "reset",
    [
        lambda state, weight: state[weight].clear(),
        lambda state, weight: state.clear(),
        lambda state, weight: state[weight].update(exp_avg=torch.zeros(weight.shape)),
    ],
)
def test_state_may_be_reset_while_steps_are_owed(reset):
    def trained(deferred):
        table = sgt.KeyedEmbedding(2, init=1.0, seed=0)
        optimizer = sgt.optim.Adam(table.parameters(), lr=0.1, deferred=deferred)
        for number, keys in enumerate([[1, 2], [1], [1], [5], [6]]):
            if number == 3:
                reset(optimizer.state, table.weight)
            table(keys).sum().backward()
            optimizer.step(), optimizer.zero_grad()
        return table.vectors([1, 2, 5, 6])

    assert_close(trained(True), trained(False))


@pytest.mark.parametrize(
    ("misuse", "cause"),
    [
        (lambda table: torch.optim.SGD(table.parameters()).step(), "SGD can't train a keyed table"),
        (
            lambda table: sgt.accelerate(table, torch.optim.Adam(table.parameters())).step(),
            "Adam can't train",
        ),
        (lambda table: torch.optim.swa_utils.AveragedModel(torch.nn.Sequential(table)), "averages by row"),
        (lambda table: table.share_memory(), "shared memory"),
        (lambda table: torchscript.trace(table, torch.tensor([7])), "can't be traced"),
        (lambda table: make_fx(table)(torch.tensor([7])), "can't be traced"),
        (lambda table: torch.export.export(table, (torch.tensor([7]),), strict=False), "can't be traced"),
    ],
)
def test_what_cannot_follow_is_refused(misuse, cause):
    table, _ = full_table()
    table([1]).sum().backward()
    before = copy.deepcopy(table.state_dict())
    with pytest.raises(TypeError, match=cause):
        misuse(table)
    assert_close(table.state_dict(), before)


def test_a_stock_optimizer_may_have_the_rest_of_the_model_or_a_frozen_table():
    (table, _), w = full_table(), torch.zeros(1, requires_grad=True)
    (table.requires_grad_(False)([1]) + w).sum().backward()
    torch.optim.SGD([table.weight, w], lr=1).step()
    assert w.item() == -1


@torch.no_grad()
def test_a_running_average_by_row_ends_when_the_keys_differ():
    table, _ = full_table()
    average = copy.deepcopy(table)
    average.weight.lerp_(table.weight, 0.5)
    table.admit([3])
    with pytest.raises(ValueError, match="different keys"):
        average.weight.lerp_(table.weight, 0.5)


def test_one_table_may_score_another():
    (users, _), (items, _) = full_table(), full_table()
    items.admit([3])
    assert torch.nn.functional.linear(users.weight, items.weight).shape == (2, 2)
    assert torch.cat([users.weight, items.weight]).shape == (4, 1)
