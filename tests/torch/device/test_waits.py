"""After the first step, training never makes the host wait for the device, and its results are PyTorch's."""

from contextlib import ExitStack
from functools import partial

import pytest

pytest.importorskip("torch")

import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import sparse_grad.torch as sgt
from tests.torch.devices import DEVICE, no_waits, tensor
from tests.torch.twins import ROWS, WIDTH, Bare, Factors, assert_sparse, batch, build

pytestmark = pytest.mark.second_device

STEPS = 4


def one_step(model, optimizer, ids, before=None):
    optimizer.zero_grad()
    model(ids).backward()
    if before:
        before(model.parameters())
    optimizer.step()


def trained(face, make_model, step, name, options):
    """Only our faces are watched, since PyTorch's own kernels for tables may wait."""
    model, _ = build(make_model, accelerated=False)
    first, *others = (batch(number) for number in range(STEPS))
    with ExitStack() as stack:
        if face == "enable":
            stack.enter_context(sgt.enable())
        if face in ("convert", "deferred", "lazy"):
            sgt.convert(model)
            options = options | ({} if face == "convert" else {face: True})
        family = torch.optim if face in ("stock", "accelerate", "enable") else sgt.optim
        optimizer = getattr(family, name)(model.parameters(), lr=0.01, **options)
        if face == "accelerate":
            sgt.accelerate(model, optimizer)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
        step(model, optimizer, first)
        if face != "stock":
            stack.enter_context(no_waits())
        for ids in others:
            schedule.step()
            step(model, optimizer, ids)
        return sgt.report(model), model.state_dict()


def assert_no_waits(face="accelerate", make_model=Factors, step=one_step, name="AdamW", **options):
    report, weights = trained(face, make_model, step, name, options)
    assert_close(weights, trained("stock", make_model, step, name, options)[1], rtol=1e-5, atol=1e-6)
    if face != "convert":  # which sweeps
        assert_sparse(report)


each_face = pytest.mark.parametrize("face", ["accelerate", "deferred"])


@pytest.mark.parametrize("face", ["accelerate", "enable", "convert", "deferred"])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {}),
        ("SGD", {"momentum": 0.9, "weight_decay": 0.1, "fused": True}),
        ("Adagrad", {"lr_decay": 0.1}),
        ("Adam", {"weight_decay": 0.1, "amsgrad": True}),
        ("AdamW", {"fused": True}),
        ("RMSprop", {"momentum": 0.5}),
    ],
    ids=str,
)
def test_optimizers(face, name, options):
    assert_no_waits(face, name=name, **options)


@pytest.mark.parametrize("name", ["SGD", "Adagrad"])
def test_lazy_optimizers(name):
    """These two leave the unlisted rows alone anyway."""
    assert_no_waits("lazy", name=name)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", ["Adam", "SparseAdam", "RowWiseAdagrad"])
def test_what_pytorch_lacks_agrees_with_the_cpu_back_end(name, dtype):
    def run(device, watch):
        torch.manual_seed(0)
        layer = sgt.Embedding(ROWS, WIDTH, sparse=True, dtype=dtype).to(device)
        optimizer = getattr(sgt.optim, name)(
            layer.parameters(), lr=0.1, **{"lazy": True} if name == "Adam" else {}
        )
        first, *others = (batch(number).to(device) for number in range(STEPS))
        step = partial(one_step, lambda ids: (layer(ids) * 2 + layer(ids // 2)).sum(), optimizer)
        step(first)
        with watch():
            for ids in others:
                step(ids)
        return layer.weight.detach().cpu()

    assert_close(run(DEVICE, no_waits), run("cpu", ExitStack))


@each_face
@pytest.mark.parametrize(
    ("layer", "options"),
    [
        (nn.Embedding, {"padding_idx": int(batch(1)[0, 0])}),
        (nn.Embedding, {"max_norm": 1.0}),
        (nn.Embedding, {"scale_grad_by_freq": True}),
        (nn.EmbeddingBag, {"mode": "sum", "max_norm": 1.0}),
        (nn.EmbeddingBag, {"mode": "mean", "padding_idx": int(batch(1)[0, 0])}),
        (nn.EmbeddingBag, {"mode": "max"}),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_layers(face, layer, options):
    assert_no_waits(face, partial(Factors, layer, **options))


class Ragged(nn.Module):
    def __init__(self, mode, has_last):
        super().__init__()
        self.is_weighted, self.offsets = mode == "weighted", tensor([0, 0, 5, 12][: 3 + has_last])
        self.bags = nn.EmbeddingBag(
            ROWS, WIDTH, mode=mode.replace("weighted", "sum"), include_last_offset=has_last
        )
        self.factors = nn.Parameter(torch.randn(12))

    def forward(self, ids):
        return (
            self.bags(ids.flatten(), self.offsets, self.factors.exp() if self.is_weighted else None)
            .sin()
            .sum()
        )


@each_face
@pytest.mark.parametrize(("mode", "has_last"), [("sum", 0), ("mean", 1), ("max", 0), ("weighted", 1)])
def test_bags_with_offsets(face, mode, has_last):
    assert_no_waits(face, partial(Ragged, mode, bool(has_last)))


USES = {
    "index": lambda w, ids: w[ids] * w[-ids],
    "columns": lambda w, ids: w[ids.int(), 1:],
    "index_select": lambda w, ids: w.index_select(0, ids[0]),
    "no ids": lambda w, ids: w[ids[:0]].sum() + F.embedding(ids, w),
    "row": lambda w, ids: w[ids] + w[1],
    "slice": lambda w, ids: w[ids] * w[5:50:3].mean(0),
}


@pytest.mark.parametrize("use", USES)
def test_uses_of_a_plain_parameter(use):
    assert_no_waits(make_model=partial(Bare, USES[use]))


WRITES = {
    "rows": lambda w, ids: w.data.__setitem__(ids, w.new_ones(WIDTH)),
    "renormalized rows": lambda w, ids: w.data.__setitem__(ids, F.normalize(w.data[ids], dim=-1)),
    "one row": lambda w, ids: w.data[0].zero_(),
    "index_fill_": lambda w, ids: w.data.index_fill_(0, ids[0] // 3, 0.5),
}


@pytest.mark.parametrize("write", WRITES)
def test_writes_between_steps(write):
    def step(model, optimizer, ids):
        one_step(model, optimizer, ids)
        WRITES[write](model.items.weight, ids)

    assert_no_waits(step=step)


@pytest.mark.parametrize(
    ("face", "family"),
    [("accelerate", nn.utils), ("accelerate", sgt), ("deferred", sgt)],
    ids=["stock", "ours", "drop-ins"],
)
@pytest.mark.parametrize("clip", ["clip_grad_norm_", "clip_grad_value_"])
def test_clipping(face, family, clip):
    step = partial(one_step, before=lambda parameters: getattr(family, clip)(parameters, 0.01))
    assert_no_waits(face, step=step, name="SGD", momentum=0.9)


@each_face
@pytest.mark.parametrize("set_to_none", [True, False])
def test_accumulation(face, set_to_none):
    def step(model, optimizer, ids):
        optimizer.zero_grad(set_to_none)
        for part in ids.split(2):
            model(part).backward()
        optimizer.step()

    assert_no_waits(face, step=step)
