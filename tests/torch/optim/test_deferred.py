"""`deferred=True` gives the results of PyTorch's dense optimizers."""

import copy
import pickle
from functools import partial

import pytest

pytest.importorskip("torch")

import numpy as np
import torch
from torch import nn
from torch.testing import assert_close

import sparse_grad.torch as sgt
from tests.torch.devices import DEVICE, tensor
from tests.torch.twins import Factors, batch, build, train

assert_near = partial(assert_close, rtol=1e-5, atol=1e-6)
needs_guards = pytest.mark.skipif(not sgt._internals.can_guard, reason="this build of PyTorch sweeps")
OPTIMIZERS = [
    ("SGD", {}),
    ("SGD", {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
    ("Adagrad", {"weight_decay": 0.1}),
    ("Adam", {"amsgrad": True}),
    ("AdamW", {}),
    ("RMSprop", {"momentum": 0.5}),
]


def pair(name="AdamW", layer=sgt.Embedding, dense_layer=nn.Embedding, lazy=False, **options):
    """A sparse model with a deferred optimizer, and the stock dense ones."""
    ours = partial(getattr(sgt.optim, name), lr=0.003, deferred=True, lazy=lazy, **options)
    stock = partial(getattr(torch.optim, name), lr=0.003, **options)
    return build(partial(Factors, layer, sparse=True), ours, False), build(
        partial(Factors, dense_layer), stock, False
    )


def contents(model, optimizer):
    return model.state_dict(), optimizer.state_dict()["state"]


@pytest.mark.parametrize(("name", "options"), OPTIMIZERS, ids=str)
@pytest.mark.parametrize(
    "layers",
    [(sgt.Embedding, nn.Embedding), (sgt.EmbeddingBag, nn.EmbeddingBag), (nn.Embedding, nn.Embedding)],
)
def test_weights_and_state_are_the_dense_ones(name, options, layers):
    results = []
    for model, optimizer in pair(name, *layers, lazy=True, **options):
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 4, 0.5)
        seen = train(model, optimizer, range(12), after_step=lambda _, s=scheduler: s.step())
        results.append((seen, contents(model, optimizer)))
    assert_near(*results)


@needs_guards
@pytest.mark.cpu_tensors
def test_rows_wait_until_they_are_flushed():
    (model, optimizer), (expected, stock) = pair()
    weight = model.items.weight
    memory = np.ctypeslib.as_array(
        (np.ctypeslib.ctypes.c_double * weight.numel()).from_address(weight.data_ptr())
    )
    before = memory.copy()
    train(model, optimizer, range(3)), train(expected, stock, range(3))
    assert 0 < (memory != before).mean() < 0.5
    optimizer.flush()
    assert_near(memory, expected.items.weight.detach().flatten().numpy())


def test_reads_writes_dense_gradients_and_changed_options_in_between():
    results = []
    for model, optimizer in pair("SGD", momentum=0.9):
        weight = model.items.weight
        seen = train(model, optimizer, after_step=lambda model: model.users.weight.sum().item())
        seen.append(optimizer.state[weight]["momentum_buffer"].clone())
        train(model, optimizer)
        weight.data.mul_(0.5)
        train(model, optimizer)
        optimizer.zero_grad(), (model(batch(0)) + weight.norm()).backward(), optimizer.step()
        train(model, optimizer)
        optimizer.param_groups[0]["momentum"] = 0
        results.append((seen, train(model, optimizer), contents(model, optimizer)))
    assert_near(*results)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_a_copy_goes_on_with_the_same_bits(duplicate):
    (model, optimizer), _ = pair()
    train(model, optimizer)
    twin = duplicate((model, optimizer))
    assert train(*twin) == train(model, optimizer)
    assert_close(contents(*twin), contents(model, optimizer), rtol=0, atol=0)


def test_a_saved_state_resumes_densely_and_never_changes_the_option():
    (model, optimizer), (expected, stock) = pair(lazy=True)
    train(model, optimizer), train(expected, stock)
    other = sgt.optim.AdamW(model.parameters())
    other.load_state_dict(optimizer.state_dict())
    assert "deferred" not in other.param_groups[0]
    train(model, other), train(expected, stock)
    other.param_groups[0]["lazy"] = True
    optimizer.load_state_dict(other.state_dict())
    assert (optimizer.param_groups[0]["deferred"], optimizer.param_groups[0]["lazy"]) == (True, False)
    train(model, optimizer), train(expected, stock)
    assert_near(contents(model, optimizer), contents(expected, stock))


@needs_guards
def test_half_precision_is_rounded_less_often_than_by_a_sweep():
    tables = []
    for dtype in torch.bfloat16, torch.float32:
        layer = sgt.Embedding.from_pretrained(
            torch.ones(9, 2, dtype=dtype, device=DEVICE), freeze=False, sparse=True
        )
        optimizer = sgt.optim.AdamW(layer.parameters(), lr=0.01, weight_decay=0.1, deferred=True)
        for _ in range(100):
            optimizer.zero_grad(), (layer(tensor([0])) + layer(tensor([1]))).sum().backward()
            optimizer.step()
        tables.append(layer.weight[2:].float())
    assert_close(*tables, rtol=0.005, atol=0)
