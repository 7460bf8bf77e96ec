"""Corners in which a table must still be PyTorch's, and a report that owns up to every sweep."""

import copy
import gc
import io

import numpy as np
import pytest

pytest.importorskip("torch")

import torch
from torch import nn
from torch.testing import assert_close

import sparse_grad.torch as sgt
from tests.torch import torchscript
from tests.torch.devices import DEVICE, on_the_cpu
from tests.torch.twins import (
    ROWS,
    adamw,
    assert_sparse,
    assert_unchanged,
    batch,
    build,
    train,
)

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

IDS = torch.arange(24, device=DEVICE).reshape(2, 3, 4)
KEYS = [
    IDS,
    IDS.mT,
    IDS.permute(2, 0, 1),
    IDS[:, 1],
    IDS[0, :, 1],
    IDS[:1].expand(5, 3, 4),
    IDS.numpy(force=True).T,
]


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("rest", [(), (slice(2),), (slice(None, None, 2),), (...,)])
def test_looked_up_rows_have_pytorchs_strides_and_gradient(rest, is_transposed):
    def results(accelerated):
        torch.manual_seed(0)
        layer = nn.Embedding.from_pretrained(
            torch.randn(6, ROWS).T if is_transposed else torch.randn(ROWS, 6), False
        ).to(DEVICE)
        optimizer, w = adamw(layer.parameters()), layer.weight
        if accelerated:
            sgt.accelerate(layer, optimizer)
        found = (
            [w[(key, *rest)] for key in KEYS]
            + [layer(key) for key in KEYS[:-1]]
            + [w.index_select(0, KEYS[4])]
        )
        sum(nn.functional.dropout(rows).square().sum() for rows in found).backward()
        optimizer.step()
        return found, w.detach(), sgt.report(layer)["weight"]

    (*ours, status), (*theirs, _) = results(True), results(False)
    assert_close(ours, theirs, check_stride=True)
    assert (status == "sparse") != is_transposed


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
@pytest.mark.parametrize(
    "options", [{"foreach": False}, *map(on_the_cpu, [{}, {"foreach": True}, {"fused": True}])]
)
def test_a_table_that_is_listed_twice(options):
    """On a GPU, PyTorch's other steps would update it twice at once."""

    def twice(parameters):
        listed = list(parameters)
        return torch.optim.Adam([*listed, listed[0]], lr=0.05, **options)

    report = assert_unchanged(make_optimizer=twice)
    assert "lists it more than once" in report["users.weight"]
    assert report["items.weight"] == "sparse"


@pytest.mark.parametrize(("period", "is_sparse"), [(1, False), (2, False), (10, True)])
def test_the_report_tells_of_frequent_reads(period, is_sparse):
    model, optimizer = build()
    for start in range(0, 20, period):
        model.state_dict()
        train(model, optimizer, range(start, start + period))
    assert (sgt.report(model)["users.weight"] == "sparse") == is_sparse
    train(model, optimizer)
    assert_sparse(sgt.report(model))


@pytest.mark.parametrize("options", [{}, {"lazy": True}, {"deferred": True}])
def test_the_report_tells_of_an_optimizer_that_sweeps(options):
    model, _ = build(accelerated=False)
    sgt.convert(model)
    train(model, optimizer := sgt.optim.Adam(model.parameters(), **options))
    optimizer.zero_grad()
    assert (sgt.report(model)["users.weight"] == "sparse") == bool(options)


@pytest.mark.parametrize("capture", [torchscript.script, lambda layer: torchscript.trace(layer, batch(0))])
def test_torchscript_saves_the_trained_table_though_no_graph_is_kept(capture):
    def run(model, optimizer):
        captured = capture(model.users)
        for step in range(4):
            optimizer.zero_grad()
            model(batch(step)).backward()
            optimizer.step()
        return torchscript.reloaded(captured).weight

    report = assert_unchanged(run)
    assert "TorchScript" in report["users.weight"]
    assert report["items.weight"] == "sparse"


def test_weight_norm_on_a_trained_table():
    def run(model, optimizer):
        train(model, optimizer)
        nn.utils.parametrizations.weight_norm(model.users)
        return train(model, adamw(model.parameters()))

    assert_unchanged(run)


@pytest.mark.parametrize("way", ["swap", "overwrite"])
@pytest.mark.parametrize("move", [lambda m: m.to(DEVICE), lambda m: m.load_state_dict(m.state_dict())])
def test_moving_under_pytorchs_future_flags(move, way):
    set_flag = getattr(torch.__future__, f"set_{way}_module_params_on_conversion")

    def run(model, optimizer):
        train(model, optimizer)
        set_flag(True)
        try:
            move(model)
        finally:
            set_flag(False)
        return train(model, optimizer if way == "swap" else adamw(model.parameters()))

    assert_unchanged(run)


@pytest.mark.cpu_backend
def test_a_deferred_table_in_a_file_gets_its_steps_when_it_is_dropped(tmp_path):
    def train_and_drop():
        mapped = np.lib.format.open_memmap(tmp_path / "t.npy", "w+", np.float32, (ROWS, 2))
        mapped[:] = 1
        layer = sgt.Embedding.from_pretrained(torch.from_numpy(mapped), freeze=False, sparse=True)
        optimizer = sgt.optim.SGD(layer.parameters(), lr=0.5, weight_decay=1, deferred=True)
        layer(torch.tensor([0])).sum().backward()
        optimizer.step()
        assert mapped[-1, 0] == 1

    train_and_drop()
    gc.collect()
    assert np.load(tmp_path / "t.npy")[-1, 0] == 0.5


@pytest.mark.parametrize("rows", [2, ROWS], ids=["refused", "guarded"])
@pytest.mark.parametrize("attributes", [{}, {"note": 1}], ids=str)
def test_a_table_has_only_the_attributes_that_its_user_gave_it(rows, attributes):
    layer = nn.Embedding(rows, 4, device=DEVICE)
    vars(layer.weight).update(attributes)
    sgt.accelerate(layer, adamw(layer.parameters()))
    torch.save(layer.weight, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    for weight in layer.weight, loaded, copy.copy(layer.weight):
        assert vars(weight) == attributes


def test_copying_attributes_from_another_table_loses_no_step():
    def run(model, optimizer):
        train(model, optimizer)
        vars(model.items.weight).update(vars(model.users.weight))
        return train(model, optimizer)

    assert_sparse(assert_unchanged(run))


def test_the_report_forgets_an_optimizer_that_is_gone():
    model, _ = build(accelerated=False)
    sgt.convert(model)
    train(model, sgt.optim.Adam(model.parameters()))
    gc.collect()
    assert_sparse(sgt.report(model))
