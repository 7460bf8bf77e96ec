"""A PyTorch release may drop any of the private names that we use, and the drop-ins must still work."""

import subprocess
import sys

import pytest

pytest.importorskip("torch")

pytestmark = pytest.mark.cpu_backend

PROGRAM = """
import sys
from unittest import mock

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

# PyTorch itself needs the names back once we have looked for them.
optimizers = sys.modules["torch.optim.optimizer"]
with (
    mock.patch.dict(vars(optimizers)),
    mock.patch.dict(vars(torch.autograd)),
    mock.patch.dict(vars(torch._C)),
):
    del optimizers._global_optimizer_pre_hooks, optimizers._global_optimizer_post_hooks
    del torch.autograd._profiler_enabled, torch._C._are_functorch_transforms_active
    del torch._C._swap_tensor_impl
    import sparse_grad.torch as sgt
print("compiler loaded:", "torch._dynamo" in sys.modules)

layer, ids = sgt.Embedding(5, 2, scale_grad_by_freq=True, sparse=True), torch.tensor([1, 3])
gradient = torch.func.grad(lambda scale: (scale * layer(ids)).sum())(torch.tensor(1.0))
print("torch.func:", torch.allclose(gradient, layer.weight[ids].sum()))
layer(ids).sum().backward()
print("sparse:", layer.weight.grad.is_sparse)

optimizer = sgt.optim.SGD(layer.parameters())
with register_optimizer_step_pre_hook(lambda *_: print("before")):
    optimizer.step()
with register_optimizer_step_post_hook(lambda *_: print("after")):
    optimizer.step()
with torch.autograd.profiler.profile() as profile:
    optimizer.step()
    optimizer.zero_grad()
print(*sorted(event.name for event in profile.function_events if "#" in event.name))

table = torch.nn.Embedding(100_000, 16)
sgt.accelerate(table, torch.optim.Adam(table.parameters()))
print(sgt.report(table))
"""


def test_layers_hooks_and_profiles_work_without_the_private_names():
    result = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True)
    assert result.stdout.splitlines() == [
        "compiler loaded: False",
        "torch.func: True",
        "sparse: True",
        "before",
        "after",
        "Optimizer.step#SGD.step Optimizer.zero_grad#SGD.zero_grad",
        "weight  dense: this release of PyTorch lacks what accelerate needs",
    ], result.stderr
