"""Which tables get the Triton back end, and what becomes of the others."""

import contextlib
import subprocess
import sys

import pytest

pytest.importorskip("torch")
pytest.importorskip("triton")

import torch
from torch import nn
from torch.optim.optimizer import _default_to_fused_or_foreach

import sparse_grad.torch as sgt
from sparse_grad.torch import _backend
from sparse_grad.torch._backend import Rows, triton
from sparse_grad.torch._backend.triton import launching
from tests.torch import twins

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)


@pytest.fixture
def card(monkeypatch):
    """All that the back end asks of a GPU, answered for an H100."""
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.delenv("ROWTENSOR_TORCH_BACKEND", raising=False)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "a card")
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(triton, "get_dram_gbps", lambda: 3352)
    monkeypatch.setattr(triton, "_try_a_kernel", lambda device: None)
    monkeypatch.setattr(triton, "_least_size", triton._least_size.__wrapped__)


def no_compiler(device):
    raise RuntimeError("Failed to find C compiler")


OBSTACLES = {
    "halted; None in sys.modules": lambda patch: patch.setitem(sys.modules, triton.__name__, None),
    "C compiler": lambda patch: patch.setattr(triton, "_try_a_kernel", no_compiler),
    "8.0 or more, got a card": lambda patch: patch.setattr(
        torch.cuda, "get_device_capability", lambda _: (7, 5)
    ),
    "NVIDIA": lambda patch: patch.setattr(torch.version, "hip", "7.0"),
    "TRITON_INTERPRET": lambda patch: patch.setenv("TRITON_INTERPRET", "1"),
}


@pytest.mark.cpu_backend
@pytest.mark.parametrize("cause", OBSTACLES)
def test_a_gpu_has_no_back_end_if_triton_cannot_run(card, monkeypatch, cause):
    assert _backend._Backends()[GPU] is triton
    OBSTACLES[cause](monkeypatch)
    backends = _backend._Backends()
    assert backends[GPU] is None
    assert backends.lack(GPU).startswith("on device 'cuda:0', where Triton can't run: ")
    assert cause in backends.lack(GPU)


@pytest.mark.cpu_backend
def test_a_gpu_is_tried_outside_the_callers_modes_and_again_if_it_was_full(card, monkeypatch):
    errors = [torch.OutOfMemoryError("full")]

    def trial(device):
        assert torch.is_grad_enabled()
        if errors:
            raise errors.pop()

    monkeypatch.setattr(triton, "_try_a_kernel", trial)
    backends = _backend._Backends()
    with torch.no_grad():
        with pytest.raises(torch.OutOfMemoryError):
            backends[GPU]
        assert backends[GPU] is triton


@pytest.mark.cpu_backend
def test_the_least_size_follows_the_card_and_the_batch(card, monkeypatch):
    def gradient(n_ids):
        return Rows(10**7, torch.empty(n_ids, device="meta"), torch.empty(n_ids, 64, device="meta"))

    assert 100_000 * 64 < triton.least_size(GPU) < 1_000_000 * 64
    assert (
        triton.least_size(GPU, gradient(9 * 10**6))
        < 10**7 * 64
        < triton.least_size(GPU, gradient(11 * 10**6))
    )
    monkeypatch.setattr(triton, "get_dram_gbps", lambda: 300)
    assert triton.least_size(GPU) < 100_000 * 64
    monkeypatch.setenv("ROWTENSOR_TORCH_BACKEND", "triton")
    assert triton.least_size(GPU, gradient(10**7)) == 0


@pytest.mark.second_device
@pytest.mark.parametrize("moves_first", [True, False])
@pytest.mark.parametrize(
    ("name", "options", "n_tables", "rows", "gains"),
    [
        ("SGD", {}, 1, 300, False),
        ("SGD", {}, 1, 600, True),
        ("SGD", {"momentum": 0.9}, 1, 150, False),
        ("SGD", {"momentum": 0.9}, 1, 300, True),
        ("RMSprop", {}, 1, 100, False),
        ("RMSprop", {}, 1, 200, True),
        ("Adam", {}, 1, 150, True),
        ("Adam", {"fused": True}, 1, 150, False),
        ("Adam", {"fused": True}, 1, 400, True),
        ("Adam", {"fused": True}, 8, 100, True),
    ],
    ids=str,
)
def test_an_optimizers_tables_must_together_repay_a_step(
    device, backend, monkeypatch, moves_first, name, options, n_tables, rows, gains
):
    """A row here stands for 10,000 rows of 64 on an H100."""
    monkeypatch.setattr(_backend.cpu, "_LEAST_SIZE", 50)
    monkeypatch.setattr(backend, "least_size", lambda device, gradient=None: 94)
    model = nn.ModuleList(nn.Embedding(rows, 1) for _ in range(n_tables)).to(device if moves_first else CPU)
    optimizer = sgt.accelerate(model, getattr(torch.optim, name)(model.parameters(), **options))
    model.to(device)
    for _ in range(70 if not gains else 4):  # A table that rests is tried again after 64.
        optimizer.zero_grad()
        sum(table(torch.tensor([1], device=device)) for table in model).sum().backward()
        optimizer.step()
        assert (type(model[0].weight) is not nn.Parameter) == gains
    expected = "sparse" if gains else "it is too small to gain on the dense step of its optimizer"
    assert set(sgt.report(model).values()) == {expected}


@pytest.mark.cpu_backend
def test_the_variable_takes_cpu_tables_only_under_the_interpreter(card, monkeypatch):
    monkeypatch.setenv("ROWTENSOR_TORCH_BACKEND", "triton")
    assert _backend._Backends()[CPU] is _backend.cpu
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    assert _backend._Backends()[CPU] is triton
    monkeypatch.setenv("ROWTENSOR_TORCH_BACKEND", "tritone")
    for device in CPU, GPU:
        with pytest.raises(ValueError, match=r"ROWTENSOR_TORCH_BACKEND.*'tritone'"):
            _backend._Backends()[device]


@pytest.mark.cpu_backend
def test_training_on_the_cpu_needs_no_triton(pytestconfig):
    program = """
import sys
sys.modules["triton"] = None
import torch, sparse_grad.torch as sgt
model = torch.nn.Embedding(2**16, 4)
optimizer = sgt.accelerate(model, torch.optim.Adam(model.parameters()))
model(torch.tensor([1])).sum().backward()
optimizer.step()
print(sgt.report(model))
"""
    assert (
        subprocess.check_output([sys.executable, "-c", program], cwd=pytestconfig.rootpath)
        == b"weight  sparse\n"
    )


@pytest.mark.triton_backend
def test_the_trial_of_a_device_passes_where_the_kernels_run(device, monkeypatch):
    triton._try_a_kernel(device)
    monkeypatch.setattr(launching, "prepared", lambda *_, **__: no_compiler(device))
    with pytest.raises(RuntimeError, match="C compiler"):
        triton._try_a_kernel(device)


def trained_on(device, moves_first, accelerated, steps):
    torch.manual_seed(0)
    model = twins.Factors().double().to(device if moves_first else CPU)
    optimizer = twins.adamw(model.parameters())
    if accelerated:
        sgt.accelerate(model, optimizer)
    twins.train(model.to(device), optimizer, range(steps))
    return model


@pytest.mark.second_device
@pytest.mark.parametrize("moves_first", [True, False])
@pytest.mark.parametrize("reason", ["Triton can't run: it is missing", "too small to gain"])
def test_a_table_that_cannot_gain_there_stays_dense(device, backend, monkeypatch, moves_first, reason):
    monkeypatch.setattr(_backend.cpu, "_LEAST_SIZE", 50)
    if "Triton" in reason:
        monkeypatch.setitem(_backend.backends, device, None)
        monkeypatch.setitem(_backend.backends._failures, device, reason)
    else:
        monkeypatch.setattr(backend, "least_size", lambda device, gradient=None: 10**6)
    model, stock = (trained_on(device, moves_first, accelerated, 70) for accelerated in (True, False))
    assert all(why.endswith(reason) for why in sgt.report(model).values())
    assert type(model.users.weight) is nn.Parameter
    torch.testing.assert_close(model.state_dict(), stock.state_dict())


@pytest.mark.second_device
def test_a_capturable_optimizer_keeps_its_tables_dense(device):
    model = twins.Factors().to(device)
    sgt.accelerate(model, torch.optim.Adam(model.parameters(), capturable=True))
    assert set(sgt.report(model).values()) == {"its optimizer has capturable=True"}


@pytest.mark.second_device
def test_a_table_does_not_cost_its_group_pytorchs_foreach_step(device):
    model, optimizer = twins.build()
    twins.train(model, optimizer, range(1))
    assert _default_to_fused_or_foreach([*model.parameters()], False) == (False, True)
