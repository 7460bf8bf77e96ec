"""Mixed precision, penalties, hot rows and repeated runs on the device."""

from functools import partial

import pytest

pytest.importorskip("torch")

import torch
from torch import nn
from torch.testing import assert_close

import sparse_grad.torch as sgt
from tests.torch.accelerate.test_penalties import SPELLINGS, Penalized
from tests.torch.devices import DEVICE
from tests.torch.twins import (
    Bare,
    Factors,
    assert_sparse,
    assert_unchanged,
    batch,
    build,
    line_of,
    train,
)

pytestmark = pytest.mark.second_device


@pytest.mark.parametrize("face", ["accelerate", "convert"])
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("clips", [False, True])
def test_autocast_and_grad_scaler_with_an_overflow(face, fused, clips):
    def run(face):
        torch.manual_seed(0)
        model, scaler, scales = Factors().to(DEVICE), torch.amp.GradScaler(DEVICE.type, 64), []
        family, options = torch.optim, {"lr": 0.01, "eps": 0.01, "fused": fused}
        if face == "convert":
            sgt.convert(model)
            family, options = sgt.optim, options | {"deferred": True}
        optimizer = family.Adam(model.parameters(), **options)
        if face == "accelerate":
            sgt.accelerate(model, optimizer)
        for step in range(5):
            optimizer.zero_grad()
            with torch.autocast(DEVICE.type, torch.float16):
                rows = model.items(batch(0))
                assert model.head(rows).dtype is torch.float16
                loss = model(batch(step)) + rows.sum() * (
                    1e38 if step == 2 else 0
                )  # Only one table overflows.
            scaler.scale(loss).backward()
            if clips:
                scaler.unscale_(optimizer)
                (sgt if face == "convert" else nn.utils).clip_grad_norm_(model.parameters(), 0.5)
            scaler.step(optimizer)
            scaler.update()
            scales.append(scaler.get_scale())
        assert scales == [64, 64, 32, 32, 32]
        assert [int(state["step"]) for state in optimizer.state.values()] == [4] * 4
        return sgt.report(model), model.state_dict()

    report, weights = run(face)
    assert_sparse(report)
    assert_close(weights, run("stock")[1], rtol=1e-4, atol=1e-4)  # An input may round to the next float16.


@pytest.mark.parametrize("spelling", ["norm", "power", "scaled first"])
def test_a_penalty_makes_only_its_own_table_dense(spelling):
    report = assert_unchanged(make_model=partial(Penalized, SPELLINGS[spelling]), steps=range(4))
    assert report["users.weight"] == "sparse"
    assert report["items.weight"].endswith(line_of(SPELLINGS[spelling]))


def hot_ids(ids):
    """One row gets 300 of the ids, a few get dozens, and most get none."""
    spread = torch.arange(120, device=DEVICE) % 3 + ids[0, 0] // 2
    return torch.cat([spread[:60], ids[:1, 1].expand(300), ids.flatten(), spread[60:]]).view(-1, 12)


HOT = {
    "lookup": lambda w, ids: w[hot := hot_ids(ids)] * hot.cumsum(0).sin()[..., None],
    "bags": lambda w, ids: nn.functional.embedding_bag(hot_ids(ids), w),
}


@pytest.mark.parametrize("use", HOT)
def test_hot_rows(use):
    assert_sparse(assert_unchanged(make_model=partial(Bare, HOT[use]), steps=range(3)))


@pytest.mark.parametrize("use", HOT)
def test_every_run_gives_the_same_bits(use, monkeypatch):
    monkeypatch.setattr("tests.torch.twins.DTYPE", torch.float32)

    def run():
        model, optimizer = build(partial(Bare, HOT[use]))
        seen = train(model, optimizer, range(3), lambda _: nn.utils.clip_grad_norm_(model.parameters(), 1))
        assert_sparse(sgt.report(model))
        return seen, model.state_dict(), optimizer.state_dict()["state"]

    assert_close(run(), run(), rtol=0, atol=0)
