"""The keyed layers against those of NumPy, and against a stock table with a row for every key."""

import copy
import gc
import io
import pickle
import weakref

import numpy as np
import pytest

pytest.importorskip("torch")

import torch
from torch import nn
from torch.testing import assert_close

import sparse_grad as sg
import sparse_grad.torch as sgt

pytestmark = pytest.mark.cpu_backend

OPTIMIZERS = {
    "sgd": ("SGD", {}),
    "momentum": ("SGD", {"momentum": 0.9, "lazy": False}),
    "adagrad": ("Adagrad", {"initial_accumulator_value": 0.3}),
    "row-wise": ("RowWiseAdagrad", {"initial_accumulator_value": 0.3}),
    "lazy adam": ("Adam", {"lazy": True}),
    "deferred adamw": ("AdamW", {"deferred": True}),
}
POLICY = {"min_count": 2, "max_rows": 14, "init": 0.5}


def batch(number):
    return np.random.default_rng(number).integers(25, size=(2, 7)) << 40


def loss_of(table, a, b):
    return (((table(a) * table(b)).sum(1) - 1) ** 2).sum()


def build(kind, seed=0, dtype=torch.float64):
    name, options = OPTIMIZERS[kind]
    table = sgt.KeyedEmbedding(3, dtype=dtype, seed=seed, **POLICY)
    return table, getattr(sgt.optim, name)(table.parameters(), lr=0.05, **options)


def train(table, optimizer, numbers):
    for number in numbers:
        loss = loss_of(table, *torch.from_numpy(batch(number)))  # the last graph is still alive here
        optimizer.zero_grad()
        loss.backward()
        assert table.weight.grad.is_sparse
        optimizer.step()


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_training_is_that_of_numpy(kind):
    table, optimizer = build(kind)
    train(table, optimizer, range(30))
    name, options = OPTIMIZERS[kind]
    other = sg.nn.KeyedEmbedding(3, dtype=np.float64, seed=0, **POLICY)
    step = sg.TrainStep(lambda a, b: loss_of(other, a, b), getattr(sg.optim, name)(other, lr=0.05, **options))
    for number in range(30):
        step(*batch(number))
    assert table.keys().tolist() == other.keys().tolist()
    assert_close(table.weight.detach(), torch.from_numpy(other.weight.data))
    assert table.evict(idle_steps=1) == other.evict(idle_steps=1) > 0
    assert table.remove(torch.from_numpy(batch(29))) == other.remove(batch(29)) > 0


@pytest.mark.parametrize("way", ["table first", "optimizer first", "used table", "deepcopy", "pickle"])
@pytest.mark.parametrize("kind", ["adagrad", "deferred adamw"])
def test_resuming_is_bit_for_bit(kind, way):
    first = build(kind, dtype=torch.float32)
    train(*first, range(8))
    if way in ("deepcopy", "pickle"):
        second = copy.deepcopy(first) if way == "deepcopy" else pickle.loads(pickle.dumps(first))
    else:
        torch.save([part.state_dict() for part in first], file := io.BytesIO())
        second = build(kind, None, torch.float32)
        train(*second, range(50, 52 if way == "used table" else 50))
        pairs = list(zip(second, torch.load(io.BytesIO(file.getvalue())), strict=True))
        for part, state in pairs[:: -1 if way == "optimizer first" else 1]:
            part.load_state_dict(state)
    train(*first, range(8, 16)), train(*second, range(8, 16))
    for ours, theirs in zip(first, second, strict=True):
        assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("way", ["together", "apart", "late", "functional", "inputs"])
def test_gradients_from_before_growth_add_up(way, dtype):
    table, seen = sgt.KeyedEmbedding(2, dtype=dtype), []
    table.weight.register_hook(lambda gradient: seen.append(gradient.shape))
    losses = []
    for keys in ([7, 8], [8, 9, 9], [10]):
        losses.append(table(torch.tensor(keys)).sum() + 4 * table.weight[0].sum())
        if way == "apart":
            losses.pop().backward()
    table.admit(torch.arange(100, 200))
    if way == "functional":
        (table.weight.grad,) = torch.autograd.grad(sum(losses), table.weight)
    for loss in losses if way == "late" else [sum(losses)] if way in ("together", "inputs") else []:
        loss.backward(inputs=[table.weight] if way == "inputs" else None)
    assert table.weight.grad.float().to_dense()[:, 0].tolist() == [13, 2, 2, 1, *[0] * 100]
    assert seen[-1] == ((4, 2) if way == "apart" else (104, 2))
    assert sgt.clip_grad_norm_(table.parameters(), 1).item() == pytest.approx(356**0.5, rel=0.01)


@pytest.mark.parametrize(("mode", "last"), [("sum", False), ("mean", True), ("max", False)])
def test_a_bag_is_a_stock_one(mode, last):
    table = sgt.KeyedEmbeddingBag(3, mode=mode, min_count=2, include_last_offset=last, init=1.0)
    offsets, weights = (
        torch.tensor([0, 3, 3, 6][: 3 + last]),
        [torch.arange(6.0).requires_grad_() for _ in "ab"],
    )
    weights = weights if mode == "sum" else [None, None]
    out = table(["a", "b", "a", "c", "d", "c"], offsets, weights[0])
    rows = torch.cat([table.vectors(["a", "c"]), torch.zeros(1, 3)])
    stock = nn.EmbeddingBag.from_pretrained(rows, False, mode=mode, include_last_offset=last, padding_idx=2)
    expected = stock(torch.tensor([0, 2, 0, 1, 2, 1]), offsets, weights[1])
    table([["e", "e"]])
    out.square().sum().backward(), expected.square().sum().backward()
    assert_close(out, expected)
    assert_close(table.weight.grad.to_dense(), stock.weight.grad)
    assert mode != "sum" or torch.allclose(weights[0].grad, weights[1].grad)


def test_bad_input_admits_nothing():
    table = sgt.KeyedEmbeddingBag(2)
    for arguments in ([torch.ones(1, 2)], [torch.tensor([1, 2]), torch.tensor([1])], [torch.tensor([1])]):
        with pytest.raises(RuntimeError, match=r"float32|offsets"):
            table(*arguments)
    assert not table.eval()([[1]]).any()
    assert len(table) == 0


def test_a_step_that_the_scaler_skips_frees_its_rows():
    table = sgt.KeyedEmbedding(2, max_rows=2)
    optimizer, scaler = sgt.optim.Adagrad(table.parameters()), torch.amp.GradScaler("cpu")
    loss = table([1, 2]).sum() * torch.inf
    optimizer.zero_grad()
    with pytest.raises(ValueError, match="max_rows is 2"):
        table([3])
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    optimizer.zero_grad()
    assert table([3, 4]).isfinite().all()


def test_a_table_may_be_converted_frozen_and_seeded():
    torch.manual_seed(0)
    table = sgt.KeyedEmbedding(2)
    first = table([5])
    torch.manual_seed(0)
    assert_close(sgt.KeyedEmbedding(2)([5]), first)
    table.double()
    table([6, 5]).sum().backward()
    assert_close(table.vectors([5]), first.detach().double())
    assert table.weight.grad.dtype is torch.float64
    assert not table.requires_grad_(False)([7]).requires_grad


def test_a_bad_state_is_refused():
    source, table = sgt.KeyedEmbedding(2), sgt.KeyedEmbedding(2, max_rows=2)
    source([1, 2, 3]), table([9])
    with pytest.raises(RuntimeError, match="max_rows is 2"):
        table.load_state_dict(source.state_dict())
    with pytest.raises(RuntimeError, match=r"Missing.*weight\.keys"):
        table.load_state_dict({"weight": torch.ones(1, 2)})
    assert table.keys().tolist() == [9]


def test_a_table_is_freed():
    table, optimizer = build("deferred adamw")
    train(table, optimizer, range(3))
    store = weakref.ref(table._store())
    del table, optimizer
    gc.collect()
    assert store() is None


def test_distributed_data_parallel_is_refused(tmp_path):
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/group", rank=0, world_size=1)
    try:
        model = nn.parallel.DistributedDataParallel(nn.Sequential(sgt.KeyedEmbedding(2), nn.Linear(2, 1)))
        with pytest.raises(ValueError, match="ShardedKeyedEmbedding"):
            model(torch.tensor([1]))
    finally:
        torch.distributed.destroy_process_group()
