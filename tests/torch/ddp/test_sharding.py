"""PyTorch's other ways to divide training among ranks."""

import contextlib
from types import SimpleNamespace

import pytest

pytest.importorskip("torch")

import torch
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.testing import assert_close

import sparse_grad.torch as sgt
from tests.torch.ddp.replicas import (
    ADAMW,
    OPTIMIZERS,
    Model,
    assert_as_stock,
    outcome,
    train,
)
from tests.torch.devices import DEVICE

pytestmark = pytest.mark.ranks(2, 3)


def test_zero_redundancy_optimizer():
    """Each table has an optimizer on one rank only, which broadcasts it after each step."""

    def run(replica):
        optimizer = ZeroRedundancyOptimizer(
            replica.model.parameters(), torch.optim.AdamW, **OPTIMIZERS["AdamW"]
        )
        replica.optimizer = optimizer
        seen = train(replica)
        replica.optimizer = optimizer.optim
        return seen

    assert_as_stock("enable, wrap", run, alike=["weights"])


def joined(shard):
    """`full_tensor` crashes on gloo with CUDA tensors."""
    parts = [None] * distributed.get_world_size()
    distributed.all_gather_object(parts, shard.to_local().cpu())
    return torch.cat(parts).to(DEVICE)


@pytest.mark.parametrize("way", ["accelerate, shard", "shard, accelerate", "enable, shard"])
def test_fully_sharded_tables_stay_right_and_dense(way):
    _, expected = outcome("wrap")
    torch.manual_seed(0)
    model = Model().to(DEVICE, torch.float64)
    mesh = init_device_mesh(DEVICE.type, (distributed.get_world_size(),))
    with contextlib.ExitStack() as block:
        if way == "enable, shard":
            block.enter_context(sgt.enable())
        if way == "accelerate, shard":
            sgt.accelerate(model, ADAMW(torch.optim, model))
        fully_shard(model, mesh=mesh)
        optimizer = ADAMW(torch.optim, model)
        if way == "shard, accelerate":
            sgt.accelerate(model, optimizer)
        train(SimpleNamespace(wrapper=model, optimizer=optimizer))
        assert "sparse" not in sgt.report(model).values()
    weights = {name: joined(shard) for name, shard in model.state_dict().items()}
    assert_close(weights, expected["weights"], rtol=1e-5, atol=1e-6)
