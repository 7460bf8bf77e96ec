"""Over any back end, both faces of the engine train to the weights of stock PyTorch."""

from functools import partial

import pytest

pytest.importorskip("torch")

import torch
from torch import nn
from torch.testing import assert_close

import sparse_grad.torch as sgt

pytestmark = pytest.mark.skipif(not sgt._internals.can_guard, reason="this build of PyTorch sweeps")

ROWS = 60
OPTIMIZERS = [
    ("SGD", {"lr": 0.01, "momentum": 0.9, "weight_decay": 0.01}),
    ("Adagrad", {"lr": 0.01}),
    ("Adam", {"lr": 0.003}),
    ("Adam", {"lr": 0.003, "weight_decay": 0.01, "amsgrad": True}),
    ("AdamW", {"lr": 0.003}),
    ("RMSprop", {"lr": 0.0003, "momentum": 0.9}),
]


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.users, self.items = nn.Embedding(ROWS, 4, padding_idx=7), nn.EmbeddingBag(ROWS, 4)

    def forward(self, ids):
        return (self.users(ids).sum(1) + self.items(ids) - self.items(ids // 2)).sub(1).square().mean()


def stock(model, name, options):
    return getattr(torch.optim, name)(model.parameters(), **options), nn.utils.clip_grad_norm_


def accelerated(model, name, options):
    optimizer, clip = stock(model, name, options)
    return sgt.accelerate(model, optimizer), clip


def converted(model, name, options):
    sgt.convert(model)
    return getattr(sgt.optim, name)(model.parameters(), deferred=True, **options), sgt.clip_grad_norm_


def trained(face, name, options, device, dtype, batches, default_device=None):
    torch.manual_seed(0)
    model, losses = Model().to(device, dtype), []
    optimizer, clip = face(model, name, options)
    for parts in batches:
        with torch.device(default_device or device):
            optimizer.zero_grad()
            for ids in parts:
                (loss := model(ids)).backward()
            clip(model.parameters(), 2.0)
            if face is not stock:
                optimizer.step()
        if face is stock:  # It would make its step counts on the default device.
            optimizer.step()
        losses.append(loss.item())
    if face is not stock:
        assert set(sgt.report(model).values()) == {"sparse"}
    return losses, model.state_dict(), optimizer.state_dict()["state"]


each_face = pytest.mark.parametrize("face", [accelerated, converted])


@each_face
@pytest.mark.parametrize(("name", "options"), OPTIMIZERS, ids=str)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-6), (torch.float32, 1e-4)], ids=str)
@pytest.mark.thorough
def test_rows_come_back_after_their_momentum_has_run_out(device, face, name, options, dtype, tolerance):
    """0.9 ** 360 is below the precision of float64. Some rows never come back, and some are never read."""
    torch.manual_seed(1)
    limits = [ROWS - 10] * 5 + [4] * 360 + [ROWS - 20] * 5
    batches = [[torch.randint(limit, (6, 2)).to(device)] for limit in limits]
    run = partial(trained, name=name, options=options, device=device, dtype=dtype, batches=batches)
    assert_close(run(face), run(stock), rtol=tolerance, atol=tolerance)


@each_face
def test_accumulated_gradients_take_their_device_from_the_table(device, face):
    """A tensor that was made on the default device would have no values."""
    batches = torch.randint(ROWS, (3, 12, 6, 2), generator=torch.Generator().manual_seed(0)).to(device)
    run = partial(trained, name="AdamW", options={}, device=device, dtype=torch.float64, batches=batches)
    assert_close(run(face, default_device="meta"), run(stock), rtol=1e-6, atol=1e-6)


def test_a_keyed_table_keeps_its_own_back_end(device):
    layer, keys = sgt.KeyedEmbedding(2), torch.tensor([5, 9, 5])
    layer(keys).sum().backward()
    expected = layer.vectors(keys) - torch.tensor([[2.0], [1], [2]])
    sgt.optim.SGD(layer.parameters(), lr=1).step()
    assert_close(layer.vectors(keys), expected)
