"""`torch.distributed` on gloo, which on one host talks TCP over the loopback interface."""

import os
import sys
import tempfile
from typing import Any

import torch
import torch.distributed as dist

from bench.engines import pytorch
from bench.harness.trial import Trial
from bench.workloads.ops import Allreduce, sparse_result

VERSION = pytorch.VERSION


def join_group(ranks: int) -> None:
    """Make this process a rank of the default group. Ranks are numbered as they arrive."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    store = dist.FileStore(os.path.join(tempfile.gettempdir(), "gloo"), ranks)
    dist.init_process_group("gloo", store=store, rank=store.add("arrivals", 1) - 1, world_size=ranks)


def allreduce(work: Allreduce, batches: list[Any]) -> Trial:
    """gloo's own sparse allreduce, which coalesces, then the division in place."""
    join_group(work.ranks)
    inputs = pytorch.tensors(batches)

    def run(number: int) -> tuple[torch.Tensor, torch.Tensor]:
        gradient = pytorch.sparse_tensor(work, *inputs[number])
        dist.all_reduce(gradient)
        gradient = gradient.coalesce()
        return gradient.indices(), gradient.values().div_(work.ranks)

    return Trial({"": run}, sparse_result)
