"""One of two ranks that compare our ways to train with PyTorch's. Arguments: a shared file, and the rank."""

import sys
import warnings

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import sparse_grad.torch as sgt
from tests.torch.ranks import as_rank
from tests.torch.twins import Factors, adamw, batch, build


class Tied(Factors):
    def forward(self, ids):
        return (
            super().forward(ids) + torch.nn.functional.linear(self.users(ids), self.items.weight).sin().mean()
        )


def trained(rank, kind, way, **options):
    model, optimizer = build(kind, accelerated=way == "before")
    if way == "convert":
        sgt.convert(model)
        optimizer = sgt.optim.AdamW(model.parameters(), lr=0.05, weight_decay=0.1, deferred=True)
    wrapped = DistributedDataParallel(model, **options)
    if way == "after":
        optimizer = sgt.accelerate(wrapped, adamw(wrapped.parameters()))
    for step in range(4):
        optimizer.zero_grad()
        with wrapped.no_sync():
            wrapped(batch(4 * step + rank)).backward()
        wrapped(batch(4 * step + 2 + rank)).backward()
        optimizer.step()
    if way in ("before", "after"):
        assert "DistributedDataParallel" in sgt.report(model)["users.weight"], sgt.report(model)
    return model.state_dict()


if __name__ == "__main__":
    path, rank = sys.argv[1], int(sys.argv[2])
    warnings.filterwarnings("ignore", "the gradient of items is dense")
    sgt._backend.cpu._LEAST_SIZE = sgt.optim._base.MANY_ROWS = 100
    with as_rank(rank, path):
        for kind in Factors, Tied:
            for options in {}, {"gradient_as_bucket_view": True}, {"find_unused_parameters": True}:
                expected = trained(rank, kind, "stock", **options)
                for way in "before", "after", "convert":
                    assert_close(trained(rank, kind, way, **options), expected, rtol=1e-5, atol=1e-6)
