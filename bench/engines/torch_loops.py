"""The stock PyTorch models of the `Loop` workloads, and their training loop. A model returns its loss."""

from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from bench.harness.trial import Trial
from bench.workloads import ddp, loops
from bench.workloads.data import fill_table


class _Tables(nn.Module):
    def __init__(self, work: Any, sparse: bool) -> None:
        super().__init__()
        self.work, self.tables = work, nn.ModuleList()
        for rows in work.rows:
            weight = torch.empty(rows, work.width)
            fill_table(weight.numpy())
            self.tables.append(nn.Embedding.from_pretrained(weight, freeze=False, sparse=sparse))


class _Bpr(_Tables):
    def forward(self, user: Tensor, liked: Tensor, other: Tensor) -> Tensor:
        users, items = self.tables
        loss = -F.logsigmoid((users(user) * (items(liked) - items(other))).sum(1)).mean()
        if self.work.penalty:
            return loss + self.work.penalty * sum(table.norm() for table in self.parameters())
        return loss


class _OneTable(_Tables):
    def __init__(self, work: Any, sparse: bool) -> None:
        super().__init__(work, sparse)
        self.direction = torch.randn(work.size * work.width)

    def forward(self, ids: Tensor) -> Tensor:
        return self.tables[0](ids).view(-1) @ self.direction


class _NextItem(_Tables):
    def __init__(self, work: Any, sparse: bool) -> None:
        super().__init__(work, sparse)
        self.hidden = nn.Linear(work.width, work.width)

    def forward(self, last: Tensor, following: Tensor) -> Tensor:
        items: Any = self.tables[0]
        return F.cross_entropy(F.linear(self.hidden(items(last)).tanh(), items.weight), following)


def _mlp(*sizes: int) -> nn.Sequential:
    return nn.Sequential(*(part for pair in pairwise(sizes) for part in (nn.Linear(*pair), nn.ReLU())))


class _ManyTables(_Tables):
    def __init__(self, work: Any, sparse: bool) -> None:
        super().__init__(work, sparse)
        self.pairs = torch.from_numpy(np.flatnonzero(np.tri(len(work.rows) + 1, k=-1)))
        self.bottom = _mlp(13, 512, 256, 64, work.width)
        self.top = _mlp(work.width + len(self.pairs), 512, 256, 1)[:-1]

    def forward(self, numbers: Tensor, ids: Tensor, clicks: Tensor) -> Tensor:
        dense = self.bottom(numbers)
        vectors = torch.stack([dense, *(table(own) for table, own in zip(self.tables, ids, strict=True))], 1)
        dots = (vectors @ vectors.mT).flatten(1)[:, self.pairs]
        return F.binary_cross_entropy_with_logits(self.top(torch.cat([dense, dots], 1)), clicks)


_MODELS = {
    loops.Bpr: _Bpr,
    ddp.DdpBpr: _Bpr,
    ddp.DdpBytes: _Bpr,
    loops.OneTable: _OneTable,
    loops.NextItem: _NextItem,
    loops.ManyTables: _ManyTables,
}


def model_of(work: loops.Loop, sparse: bool = False) -> Any:
    """The workload's model, the same in every process."""
    torch.manual_seed(0)
    return _MODELS[type(work)](work, sparse)


def train(work: loops.Loop, batches: list[Any], model: Any, optimizer: Any, is_lazy: bool = False) -> Trial:
    """The usual loop. A process that is a rank wraps its model."""
    forward = model
    if torch.distributed.is_initialized():  # The view spares stock a copy of the whole gradient.
        forward = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    inputs = [list(map(torch.from_numpy, batch)) for batch in batches]

    def run(number: int) -> float:
        optimizer.zero_grad()
        loss = forward(*inputs[number])
        loss.backward()
        optimizer.step()
        return loss.item()

    @torch.no_grad()
    def look_up(rows: np.ndarray) -> np.ndarray:
        return model.tables[0](torch.from_numpy(rows)).numpy()

    return Trial({"": run}, work.result(batches[0], look_up, is_lazy))
