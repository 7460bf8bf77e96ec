"""Models move to the device and back, and tables or ids may stay on the host."""

import gc
from functools import partial

import pytest

pytest.importorskip("torch")

import torch
from torch import nn
from torch.testing import assert_close

import sparse_grad.torch as sgt
from tests.torch.devices import DEVICE
from tests.torch.twins import ROWS, WIDTH, Bare, Factors, adamw, assert_sparse, assert_unchanged, train

pytestmark = pytest.mark.second_device

assert_near = partial(assert_close, rtol=1e-5, atol=1e-6)


class Travelling(Factors):
    def forward(self, ids):
        return super().forward(ids.to(self.head.bias.device))


def on_the_host(make_model=Travelling):
    torch.manual_seed(0)
    model = make_model().double()
    return model, adamw(model.parameters())


def converted(model, _):
    sgt.convert(model)
    return sgt.optim.AdamW(model.parameters(), lr=0.05, weight_decay=0.1, deferred=True)


def move(model, optimizer, device):
    model.to(device)
    optimizer.load_state_dict(optimizer.state_dict())  # Moves the state.


def contents(model, optimizer):
    return model.state_dict(), optimizer.state_dict()["state"]


each_face = pytest.mark.parametrize("face", [sgt.accelerate, converted])


@each_face
@pytest.mark.parametrize("moves_first", [True, False])
def test_a_model_moves_before_or_after_the_line(face, moves_first):
    (model, optimizer), (expected, stock) = on_the_host(), on_the_host()
    optimizer = face(model.to(DEVICE if moves_first else "cpu"), optimizer)
    assert_near(train(model.to(DEVICE), optimizer), train(expected.to(DEVICE), stock))
    assert_sparse(sgt.report(model))
    assert_near(contents(model, optimizer), contents(expected, stock))


@each_face
def test_a_model_moves_there_and_back_while_its_rows_are_behind(face):
    (model, optimizer), (expected, stock) = on_the_host(), on_the_host()
    optimizer = face(model, optimizer)
    for number, device in enumerate(["cpu", DEVICE, "cpu", DEVICE]):
        move(model, optimizer, device), move(expected, stock, device)
        steps = range(5 * number, 5 * number + 5)
        assert_near(train(model, optimizer, steps), train(expected, stock, steps))
        assert_sparse(sgt.report(model))
    assert_near(contents(model, optimizer), contents(expected, stock))


@each_face
@pytest.mark.parametrize("way", ["moved", "dropped"])
def test_the_devices_memory_is_let_go(face, way):
    def held_after_training():
        model, optimizer = on_the_host()
        optimizer = face(model.to(DEVICE), optimizer)
        train(model, optimizer, range(3))
        in_training = allocated()
        if way == "moved":
            move(model, optimizer, "cpu")
        else:
            del model, optimizer
        return in_training, allocated()

    allocated = torch.get_device_module(DEVICE).memory_allocated
    held_after_training()  # CUDA's libraries keep workspaces from their first use.
    gc.collect()
    before = allocated()
    in_training, after = held_after_training()
    assert in_training >= before + 6 * ROWS * WIDTH * 8
    assert after == before


HOST_IDS = {
    "tensor": lambda w, ids: w[ids.cpu()],
    "columns": lambda w, ids: w[ids.cpu(), 1:],
    "number": lambda w, ids: w[ids[0, 0].cpu()] * w[ids],
    "data": lambda w, ids: w[ids] * w.data[ids.cpu() // 2],
}


@pytest.mark.parametrize("use", HOST_IDS)
def test_ids_on_the_host_index_a_table_on_the_device(use):
    assert_sparse(assert_unchanged(make_model=partial(Bare, HOST_IDS[use])))


def test_ids_on_the_host_write_to_a_table_on_the_device():
    ids = torch.tensor([3, -1])
    assert_sparse(assert_unchanged(after_step=lambda model: model.items.weight.data.__setitem__(ids, 0.5)))


@pytest.mark.parametrize("layer", [nn.Embedding, nn.EmbeddingBag])
@pytest.mark.parametrize(("table", "ids"), [(DEVICE, "cpu"), ("cpu", DEVICE)], ids=["host ids", "host table"])
@each_face
def test_a_layer_refuses_ids_from_another_device(face, layer, table, ids):
    model = layer(ROWS, WIDTH, device=table)
    face(model, adamw(model.parameters()))
    with pytest.raises(ValueError if face is converted else RuntimeError, match="device"):
        model(torch.tensor([[1, 2]], device=ids))


class HostTable(nn.Module):
    """The manual's recipe, beside a table on the device: `items` stays on the host, and its rows move."""

    def __init__(self):
        super().__init__()
        self.items = nn.Embedding(ROWS, WIDTH)
        self.users = nn.Embedding(ROWS, WIDTH).to(DEVICE)
        self.head = nn.Linear(WIDTH, 1).to(DEVICE)

    def forward(self, ids):
        return self.head(self.items(ids.cpu()).to(DEVICE) * self.users(ids)).sub(1).square().mean()


@pytest.mark.parametrize("clip", [nn.utils.clip_grad_norm_, sgt.clip_grad_norm_], ids=["stock", "ours"])
@pytest.mark.parametrize("options", [{}, {"fused": True}], ids=str)
def test_a_table_stays_in_host_memory_behind_a_model_on_the_device(clip, options):
    def run(is_accelerated, clip):
        model, _ = on_the_host(HostTable)
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.05, **options)
        if is_accelerated:
            sgt.accelerate(model, optimizer)
        seen = train(model, optimizer, before_step=lambda _: clip(model.parameters(), 0.1))
        assert model.items.weight.is_cpu
        return sgt.report(model), (seen, contents(model, optimizer))

    report, results = run(True, clip)
    assert report == {"items.weight": "sparse", "users.weight": "sparse"}
    assert_near(results, run(False, nn.utils.clip_grad_norm_)[1])
