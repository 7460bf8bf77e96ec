"""A PyTorch release may drop any of the private names that we use."""

import runpy
import sys
from types import SimpleNamespace

import pytest

pytest.importorskip("torch")

import torch
from torch import nn, tensor
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.testing import assert_close

import sparse_grad.torch as sgt
from sparse_grad.torch import _internals, _layers
from sparse_grad.torch.optim import _overhead

OPTIMIZER_MODULE = sys.modules["torch.optim.optimizer"]


@pytest.fixture
def without(monkeypatch):
    """Load our module again while a name is missing. PyTorch itself needs the name back afterwards."""

    def load(owner, name):
        with monkeypatch.context() as patch:
            patch.delattr(owner, name, raising=False)
            loaded = runpy.run_path(_internals.__file__)
        monkeypatch.setattr(_layers, "is_in_func_transform", loaded["is_in_func_transform"])
        for imported in "global_pre_hooks", "global_post_hooks", "may_be_profiling":
            monkeypatch.setattr(_overhead, imported, loaded[imported])

    return load


@pytest.mark.parametrize(
    ("name", "register"),
    [
        ("_global_optimizer_pre_hooks", register_optimizer_step_pre_hook),
        ("_global_optimizer_post_hooks", register_optimizer_step_post_hook),
    ],
)
def test_global_hooks_still_run(without, name, register):
    without(OPTIMIZER_MODULE, name)
    parameter, calls = nn.Parameter(torch.zeros(1)), []
    parameter.grad = torch.ones(1)
    with register(lambda *_: calls.append(name)):
        sgt.optim.SGD([parameter], lr=0.5).step()
    assert (calls, parameter.item()) == ([name], -0.5)


def test_hooks_that_cannot_be_seen_are_left_to_pytorch(monkeypatch):
    monkeypatch.setattr(torch.optim.Optimizer, "profile_hook_step", lambda _: lambda _: "with hooks")
    step = sgt.optim.SGD.profile_hook_step(lambda _: "bare")
    assert step(SimpleNamespace()) == "with hooks"


@pytest.mark.filterwarnings("ignore")
def test_steps_still_show_in_a_profile(without):
    without(torch.autograd, "_profiler_enabled")
    optimizer = sgt.optim.SGD([nn.Parameter(torch.zeros(1))])
    with torch.autograd.profiler.profile() as profile:
        optimizer.step()
        optimizer.zero_grad()
    names = {event.name for event in profile.function_events}
    assert {"Optimizer.step#SGD.step", "Optimizer.zero_grad#SGD.zero_grad"} <= names


def test_layers_still_tell_transforms_from_plain_calls(without):
    without(torch._C, "_are_functorch_transforms_active")
    layer, ids = sgt.Embedding(5, 2, scale_grad_by_freq=True, sparse=True), tensor([1, 3])
    gradient = torch.func.grad(lambda scale: (scale * layer(ids)).sum())(tensor(1.0))
    assert_close(gradient, layer.weight[ids].sum())
    layer(ids).sum().backward()
    assert layer.weight.grad.is_sparse  # The stock operator's is dense with this option.
