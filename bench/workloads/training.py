"""The tape by itself, and steps of networks that are mostly dense."""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, ClassVar

import numpy as np

from bench.harness.trial import Reader, training_result, watched_rows
from bench.workloads import (
    CRITEO_ROWS,
    QUICK_BATCH,
    RELU_TOLERANCE,
    ZIPF,
    Workload,
    few,
    field_ids,
    first_rows,
)
from bench.workloads.data import random_values


@dataclass(frozen=True)
class Chain(Workload):
    """The gradient of a long chain of ops on a tiny array, where the tape is nearly all of the cost."""

    task: ClassVar[str] = "chain"

    links: int = 250

    def batch(self, rng: np.random.Generator) -> np.ndarray:
        return random_values(rng, (16,))

    def loss(self, numpy: Any, x: Any) -> Any:
        """The chain, in the functions of the module `numpy`."""
        for _ in range(self.links):
            x = x + 0.01 * numpy.sin(x * x)
        return numpy.sum(x)

    def units(self, batch: np.ndarray) -> dict[str, int]:
        return {"op": 4 * self.links + 1}

    def shrunk(self) -> Chain:
        return replace(self, links=5)


def dense_weights(sizes: tuple[int, ...]) -> list[np.ndarray]:
    """The initial (n_in, n_out) weights of an MLP. Its biases start at zero."""
    rng = np.random.default_rng(sizes)
    return [random_values(rng, (n_in, n_out), (3 / n_in) ** 0.5) for n_in, n_out in pairwise(sizes)]


@dataclass(frozen=True)
class Mlp(Workload):
    """An SGD step of a ReLU network on the mean squared error over (x, target)."""

    task: ClassVar[str] = "mlp"
    tolerance: ClassVar[float] = RELU_TOLERANCE

    size: int = 2048
    sizes: tuple[int, ...] = (512, 256, 64, 1)

    def batch(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        return random_values(rng, (self.size, self.sizes[0])), random_values(rng, (self.size, self.sizes[-1]))

    def shrunk(self) -> Mlp:
        return replace(self, size=QUICK_BATCH)


@dataclass(frozen=True)
class Dlrm(Workload):
    """A training step of a DLRM with dot interactions, on (numbers, ids, clicks).

    With `adagrad` the table's gradient is sparse everywhere. With `adamw` stock PyTorch needs a dense one,
    and every engine updates every row.
    """

    task: ClassVar[str] = "dlrm"
    tolerance: ClassVar[float] = RELU_TOLERANCE
    bottom: ClassVar[tuple[int, ...]] = (13, 512, 256, 64, 16)
    lr: ClassVar[float] = 1e-3
    eps: ClassVar[float] = 1e-5  # Keeps the first updates from magnifying rounding in tiny gradients.

    rows: tuple[int, ...] = CRITEO_ROWS
    size: int = 2048
    optimizer: str = "adagrad"

    @property
    def shape(self) -> tuple[int, int]:
        """The shape of the table, its fields fused."""
        return sum(self.rows), self.bottom[-1]

    @property
    def pairs(self) -> np.ndarray:
        """The flat positions below the diagonal of the matrix of dot products."""
        return np.flatnonzero(np.tri(len(self.rows) + 1, k=-1))

    @property
    def top(self) -> tuple[int, ...]:
        """The sizes of the top MLP."""
        return self.bottom[-1] + len(self.pairs), 512, 256, 1

    def batch(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        numbers = random_values(rng, (self.size, self.bottom[0]))
        clicks = (rng.random((self.size, 1)) < 0.25).astype(np.float32)
        return numbers, field_ids(rng, self.rows, self.size, ZIPF), clicks

    def held_bytes(self) -> int:
        return 4 * self.shape[0] * self.shape[1] * {"adagrad": 2, "adamw": 3}[self.optimizer]

    def shrunk(self) -> Dlrm:
        return replace(self, rows=few(self.rows), size=QUICK_BATCH)


def dlrm_result(dlrm: Dlrm, ids: np.ndarray, table: Any, first_weight: np.ndarray) -> Reader:
    """The result of a `Dlrm`: the loss, and the two parameters that are farthest from it."""
    rows = watched_rows(ids + first_rows(dlrm.rows), len(table))
    return training_result(3, table=lambda: table[rows], weight=lambda: first_weight)
