"""PyTorch models with and without `sgt.accelerate`: `python -m bench.accelerate [CASE...] [--quick]`.

Each case has a process of its own, with huge pages and a malloc that keeps freed memory. Its ways take turns,
after a few untimed steps on which their losses must agree. No batch repeats. A figure is the mean step, and
includes a final `state_dict()`, which pays for deferred work. The first way is the baseline; if it takes
fewer steps, its figure is the median of its turns.
"""

import argparse
import os
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from statistics import mean, median
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

import sparse_grad.torch as sgt
from bench import ROOT, memory
from bench.data import fill_table, random_ids, random_values
from bench.workloads import CRITEO_ROWS, ZIPF

_ROUNDS, _UNTIMED_STEPS = 10, 4


def _table(rows: int, width: int, sparse: bool) -> nn.Embedding:
    weight = torch.empty(rows, width)
    fill_table(weight.numpy())
    return nn.Embedding.from_pretrained(weight, freeze=False, sparse=sparse)


class Bpr(nn.Module):
    """Pairwise ranking. `penalty` adds the norms of the whole tables, which makes their gradients dense."""

    def __init__(self, rows: tuple[int, ...], sparse: bool, width: int = 64, penalty: bool = False) -> None:
        super().__init__()
        self.users, self.items = (_table(count, width, sparse) for count in rows)
        self.penalty = penalty

    def batch(self, rng: np.random.Generator, size: int = 2048) -> list[np.ndarray]:
        users, items = self.users.num_embeddings, self.items.num_embeddings
        return [random_ids(rng, rows, size, skew) for rows, skew in ((users, 0.7), (items, ZIPF), (items, 0))]

    def forward(self, users: Tensor, liked: Tensor, others: Tensor) -> Tensor:
        loss = -F.logsigmoid((self.users(users) * (self.items(liked) - self.items(others))).sum(1)).mean()
        return loss + 1e-4 * (self.users.weight.norm() + self.items.weight.norm()) if self.penalty else loss


class NextItem(nn.Module):
    """A softmax over all items, whose output layer is tied to the table."""

    def __init__(self, rows: tuple[int, ...], sparse: bool) -> None:
        super().__init__()
        self.items, self.hidden = _table(rows[0], 64, sparse), nn.Linear(64, 64)

    def batch(self, rng: np.random.Generator) -> list[np.ndarray]:
        return [random_ids(rng, self.items.num_embeddings, 128, ZIPF) for _ in range(2)]

    def forward(self, last: Tensor, following: Tensor) -> Tensor:
        return F.cross_entropy(F.linear(self.hidden(self.items(last)).tanh(), self.items.weight), following)


class Dlrm(nn.Module):
    """A DLRM with a table for each field, at batch 128."""

    def __init__(self, rows: tuple[int, ...], sparse: bool) -> None:
        super().__init__()
        self.rows, self.pairs = rows, torch.from_numpy(np.flatnonzero(np.tri(len(rows) + 1, k=-1)))
        self.fields = nn.ModuleList(_table(count, 16, sparse) for count in rows)
        self.bottom, self.top = _mlp(13, 512, 256, 64, 16), _mlp(16 + len(self.pairs), 512, 256, 1)[:-1]

    def batch(self, rng: np.random.Generator) -> list[np.ndarray]:
        ids = np.stack([random_ids(rng, count, 128, ZIPF) for count in self.rows])
        return [random_values(rng, (128, 13)), ids, (rng.random((128, 1)) < 0.25).astype(np.float32)]

    def forward(self, numbers: Tensor, ids: Tensor, clicks: Tensor) -> Tensor:
        dense = self.bottom(numbers)
        vectors = torch.stack([dense, *(field(own) for field, own in zip(self.fields, ids, strict=True))], 1)
        dots = (vectors @ vectors.mT).flatten(1)[:, self.pairs]
        return F.binary_cross_entropy_with_logits(self.top(torch.cat([dense, dots], 1)), clicks)


def _mlp(*sizes: int) -> nn.Sequential:
    return nn.Sequential(
        *(m for n, size in enumerate(sizes[1:]) for m in (nn.Linear(sizes[n], size), nn.ReLU()))
    )


class Case(NamedTuple):
    """A model, an optimizer, and the number of timed steps of each way to train them."""

    model: Callable[..., Any]
    rows: tuple[int, ...]
    optimizer: str
    options: dict[str, float]
    steps: dict[str, int]


_LARGE, _CAPPED = (1_000_000, 200_000), tuple(min(rows, 1_000_000) for rows in CRITEO_ROWS)
_GAINING = {"fused": 20, "accelerate": 1000, "deferred": 1000, "lazy": 1000}
_LEVEL = {"fused": 150, "accelerate": 150}
CASES = {
    "bpr-adam": Case(Bpr, _LARGE, "Adam", {}, _GAINING),
    "bpr-adamw": Case(Bpr, _LARGE, "AdamW", {"weight_decay": 0.01}, _GAINING),
    "bpr-momentum": Case(Bpr, _LARGE, "SGD", {"momentum": 0.9, "weight_decay": 1e-4}, _GAINING),
    "bpr-adam-l2": Case(Bpr, _LARGE, "Adam", {"weight_decay": 1e-6}, {"fused": 20, "accelerate": 100}),
    "dlrm-adam": Case(Dlrm, _CAPPED, "Adam", {}, {"fused": 20, "accelerate": 300}),
    "dlrm-sgd": Case(Dlrm, _CAPPED, "SGD", {}, {"sparse": 200, "convert": 200, "accelerate": 200}),
    "dlrm-adagrad": Case(Dlrm, _CAPPED, "Adagrad", {}, {"sparse": 150, "convert": 150, "accelerate": 150}),
    "small": Case(partial(Bpr, width=16), (6000, 4000), "Adam", {}, _LEVEL),
    "least": Case(partial(Bpr, width=16), (2**16, 2**16), "Adam", {}, _LEVEL),
    "penalized": Case(partial(Bpr, width=16, penalty=True), (100_000, 100_000), "Adam", {}, _LEVEL),
    "tied": Case(NextItem, (20_000,), "Adam", {}, _LEVEL),
}


class Run:
    """One way to train a case.

    "fused" and "sparse" are stock PyTorch, with `fused=True` or `sparse=True`. "accelerate" adds the one line
    to "fused". The others convert the model and use `sgt.optim`; "lazy" is another algorithm, and the floor.
    """

    def __init__(self, case: Case, way: str) -> None:
        torch.manual_seed(0)
        self.model = case.model(case.rows, way == "sparse")
        is_stock = way in ("fused", "sparse", "accelerate")
        if not is_stock:
            sgt.convert(self.model)
        flags = {} if way in ("sparse", "convert") else {"fused" if is_stock else way: True}
        kind = getattr(torch.optim if is_stock else sgt.optim, case.optimizer)
        self.optimizer = kind(self.model.parameters(), lr=1e-3, **case.options, **flags)
        if way == "accelerate":
            sgt.accelerate(self.model, self.optimizer)
        count = _UNTIMED_STEPS + case.steps[way]  # were batches to repeat, no row would have far to catch up
        arrays = (self.model.batch(np.random.default_rng(number)) for number in range(count))
        self.batches = [tuple(map(torch.from_numpy, batch)) for batch in arrays]
        self.steps = 0

    def step(self) -> float:
        self.optimizer.zero_grad()
        loss = self.model(*self.batches[self.steps])
        loss.backward()
        self.optimizer.step()
        self.steps += 1
        return loss.item()


def measure(case: Case) -> dict[str, float]:
    """The seconds of a step of each way."""
    runs = {way: Run(case, way) for way in case.steps}
    losses = {way: [run.step() for _ in range(_UNTIMED_STEPS)] for way, run in runs.items()}
    for way in losses.keys() - {"lazy"}:
        np.testing.assert_allclose(losses[way], next(iter(losses.values())), rtol=1e-3, err_msg=way)
    rounds: dict[str, list[float]] = {way: [] for way in runs}
    for number in range(_ROUNDS):
        for way, run in list(runs.items())[:: -1 if number % 2 else 1]:
            start = time.perf_counter()
            for _ in range(case.steps[way] // _ROUNDS):
                run.step()
            if number == _ROUNDS - 1:
                run.model.state_dict()
            rounds[way].append((time.perf_counter() - start) * _ROUNDS / case.steps[way])
    # One stall, as for fresh pages, would double the mean of a short baseline, and flatter the others.
    most = max(case.steps.values())
    return {way: (mean if case.steps[way] == most else median)(each) for way, each in rounds.items()}


def _show(name: str, quick: bool) -> None:
    case = CASES[name]
    if quick:
        rows = tuple(min(count, 2**16) for count in case.rows)
        case = case._replace(rows=rows, steps=dict.fromkeys(case.steps, _ROUNDS))
    seconds = measure(case)
    baseline = next(iter(seconds.values()))
    cells = (f"{way} {1e3 * step:.2f} ms ({baseline / step:.2f}x)" for way, step in seconds.items())
    print(f"{name:13}", *cells, sep="   ", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser("python -m bench.accelerate", description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"from: {', '.join(CASES)} (default: all)")
    parser.add_argument(
        "--quick", action="store_true", help="tiny sizes: checks the script, measures nothing"
    )
    parser.add_argument("--here", action="store_true", help="stay in this process, and its environment")
    options = parser.parse_args()
    for name in set(options.cases) - CASES.keys():
        parser.error(f"no case is named {name!r}")
    names = options.cases or list(CASES)
    if options.here or options.quick:
        memory.keep_freed_memory()
        for name in names:
            _show(name, options.quick)
        return 0
    command, environment = [sys.executable, "-m", "bench.accelerate", "--here"], {"THP_MEM_ALLOC_ENABLE": "1"}
    results = [subprocess.run([*command, name], cwd=ROOT, env=os.environ | environment) for name in names]
    return int(any(result.returncode for result in results))


if __name__ == "__main__":
    sys.exit(main())
