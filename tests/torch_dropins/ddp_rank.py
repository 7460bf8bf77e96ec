"""One of two ranks that train a converted DLRM. Arguments: a directory that both share, and the rank."""

import os
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch
from models import DLRM, batch
from torch import distributed
from torch.nn.parallel import DistributedDataParallel

import sparse_grad.torch as sgt


def train(rank, dtype):
    model = DLRM(sparse=False, table_dtype=dtype)
    sgt.convert(model)
    wrapped = DistributedDataParallel(model)
    with pytest.raises(ValueError, match="before wrapping"):
        sgt.convert(wrapped)
    optimizer = sgt.optim.AdamW(model.parameters(), lr=0.01, eps=1e-5)
    for step in range(5):
        optimizer.zero_grad()
        with wrapped.no_sync():
            wrapped(*batch(4 * step + rank)).backward()
        wrapped(*batch(4 * step + 2 + rank)).backward()
        assert model.history.weight.grad.is_sparse
        optimizer.step()
    return model.state_dict()


if __name__ == "__main__":
    directory, rank = Path(sys.argv[1]), int(sys.argv[2])
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    store = distributed.FileStore(str(directory / "store"), 2)
    distributed.init_process_group(
        "gloo", store=store, rank=rank, world_size=2, timeout=timedelta(seconds=120)
    )
    results = {name: train(rank, getattr(torch, name)) for name in ("float32", "bfloat16")}
    torch.save(results, directory / f"{rank}.pt")
    distributed.barrier()
    distributed.destroy_process_group()
