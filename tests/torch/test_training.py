"""Whole models, trained with stock PyTorch and with the drop-ins."""

import copy
import pickle

import pytest

pytest.importorskip("torch")

import torch
from torch import nn
from torch.utils.data import DataLoader

import sparse_grad.torch as sgt
from tests.torch.models import DLRM, assert_same_weights, batch, train

BATCHES = [batch(seed) for seed in range(100)]
pytestmark = [pytest.mark.cpu_backend, pytest.mark.filterwarnings("ignore:Sparse invariant checks")]


def trained(layers, family, name, batches, **options):
    model = DLRM(layers, **options)
    train(model, getattr(family, name)(model.parameters(), lr=0.05), batches)
    return model


@pytest.mark.parametrize("name", ["SGD", "Adagrad"])
def test_dlrm_trains_to_the_same_weights(name, monkeypatch):
    monkeypatch.setattr("sparse_grad.torch._layers._SMALL_OUTPUT", -1)  # Every lookup runs on the kernels.
    expected = trained(nn, torch.optim, name, BATCHES)
    for layers, family in (sgt, sgt.optim), (nn, sgt.optim), (sgt, torch.optim):
        assert_same_weights(trained(layers, family, name, BATCHES), expected)


def test_converted_model_trains_as_before_with_adamw_and_clipping():
    expected, model = DLRM(sparse=False), DLRM(sparse=False)
    train(expected, torch.optim.AdamW(expected.parameters(), lr=0.01), BATCHES, nn.utils.clip_grad_norm_)
    assert len(sgt.convert(model).converted) == 4
    train(model, sgt.optim.AdamW(model.parameters(), lr=0.01), BATCHES, sgt.clip_grad_norm_)
    assert model.history.weight.grad.is_sparse
    assert_same_weights(model, expected)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_copy_trains_on_independently(duplicate, dtype):
    model = DLRM(sgt, table_dtype=dtype)
    optimizer = sgt.optim.Adam(model.parameters(), lr=0.01, lazy=True)
    train(model, optimizer, BATCHES[:3])
    twin, twin_optimizer = duplicate((model, optimizer))
    assert train(twin, twin_optimizer, BATCHES[3:6]) == train(model, optimizer, BATCHES[3:6])
    assert_same_weights(twin, model, tolerance=0)


def test_bfloat16_tables_learn_as_float32_ones_do():
    losses = []
    for dtype in torch.bfloat16, torch.float32:
        model = DLRM(sgt).to(dtype)
        model.bottom.float(), model.top.float()
        losses.append(train(model, sgt.optim.Adagrad(model.parameters(), lr=0.1), BATCHES[:40]))
    assert losses[0][-1] < losses[0][0] / 2
    assert losses[0] == pytest.approx(losses[1], abs=0.03)


def test_grad_scaler_unscales_and_skips():
    model = DLRM(sgt)
    optimizer, scaler = sgt.optim.Adagrad(model.parameters(), lr=0.05), torch.amp.GradScaler("cpu")
    for arguments, factor in zip(BATCHES[:3], [1, torch.inf, 1], strict=True):
        optimizer.zero_grad()
        scaler.scale(model(*arguments) * factor).backward()
        scaler.step(optimizer)
        scaler.update()
    assert_same_weights(model, trained(nn, torch.optim, "Adagrad", BATCHES[:3:2]))


@pytest.mark.filterwarnings("ignore:This (DataLoader|process)")
def test_forked_loader_workers_can_run_the_kernels():
    layer = sgt.EmbeddingBag(1000, 64, sparse=True).requires_grad_(False)
    ids = torch.randint(1000, (2000, 32))
    expected = layer(ids)  # Large enough to start the parent's threads before the fork.

    def collate(seeds):
        assert torch.equal(torch.from_numpy(layer(ids).numpy()[-1]), expected[-1])
        return batch(seeds[0])

    loader = DataLoader(
        range(6), collate_fn=collate, num_workers=2, multiprocessing_context="fork", timeout=60
    )
    assert_same_weights(trained(sgt, sgt.optim, "SGD", loader), trained(nn, torch.optim, "SGD", BATCHES[:6]))
