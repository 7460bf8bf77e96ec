"""One of two ranks that train a converted DLRM. Arguments: a directory that both share, and the rank."""

import sys
from pathlib import Path

import pytest
import torch
from models import DLRM, batch
from torch.nn.parallel import DistributedDataParallel

import sparse_grad.torch as sgt
from tests.torch.ranks import as_rank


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
    with as_rank(rank, directory / "store"):
        results = {name: train(rank, getattr(torch, name)) for name in ("float32", "bfloat16")}
        torch.save(results, directory / f"{rank}.pt")
