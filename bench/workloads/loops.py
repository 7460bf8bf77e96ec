"""Training loops with optimizers that move every row in every step, which we defer. No batch repeats."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import numpy as np

from bench.harness.trial import UNTIMED_STEPS, Reader, Result, Run, watched_rows
from bench.workloads import RELU_TOLERANCE, ZIPF, Workload, field_ids
from bench.workloads.data import random_ids, random_values, read_pairs

_LEAST_TAKEN = 2**16  # The rows from which tables of any width here are deferred.


@dataclass(frozen=True)
class Loop(Workload):
    """`steps` timed steps of a model with a table for each of `rows`, and an optimizer of PyTorch's by name.

    `is_sparse` says that stock PyTorch can train it with `sparse=True`.
    """

    task: ClassVar[str] = "loop"

    rows: tuple[int, ...]
    steps: int
    optimizer: str = "Adam"
    settings: dict[str, Any] = field(default_factory=dict)
    width: int = 64
    is_sparse: bool = False
    untimed_steps: int = UNTIMED_STEPS

    def batches(self, rank: int = 0) -> list[Any]:
        rng = np.random.default_rng(rank)
        return [self.batch(rng) for _ in range(self.untimed_steps + self.steps)]

    def held_bytes(self) -> int:
        return 3 * 4 * sum(self.rows) * self.width

    def shrunk(self) -> Loop:
        return replace(self, rows=tuple(min(rows, _LEAST_TAKEN) for rows in self.rows), steps=4)

    def first_ids(self, batch: Any) -> np.ndarray:
        """The batch's ids in the first table."""
        return batch[0]

    def result(
        self, batch: Any, look_up: Callable[[np.ndarray], np.ndarray], is_lazy: bool = False
    ) -> Reader:
        """The first losses, and how far the first batch's rows move, mostly in steps that don't list them.

        A lazy optimizer is another algorithm, so only its losses are compared.
        """
        rows = watched_rows(self.first_ids(batch), self.rows[0])

        def read(run: Run) -> Result:
            before = look_up(rows).astype(np.float64)
            losses = np.array([run(number) for number in range(self.untimed_steps)])
            return {"losses": losses} | ({} if is_lazy else {"table": look_up(rows) - before})

        return read


@dataclass(frozen=True)
class Bpr(Loop):
    """Ranking of (user, liked item, other item). A `penalty` on whole tables makes gradients dense."""

    penalty: float = 0

    def batch(self, rng: np.random.Generator) -> list[np.ndarray]:
        users, items = self.rows
        return [random_ids(rng, rows, 2048, skew) for rows, skew in ((users, 0.7), (items, ZIPF), (items, 0))]


class OneTable(Loop):
    """A lookup of 256 ids and a dot product: so little work that the step's fixed cost is most of it."""

    size: ClassVar[int] = 256

    def batch(self, rng: np.random.Generator) -> list[np.ndarray]:
        return [random_ids(rng, self.rows[0], self.size, ZIPF)]


class NextItem(Loop):
    """A softmax over all items, whose output layer is tied to the table."""

    def batch(self, rng: np.random.Generator) -> list[np.ndarray]:
        return [random_ids(rng, self.rows[0], 128, ZIPF) for _ in range(2)]


class ManyTables(Loop):
    """A DLRM with a table for each field, on (numbers, ids with a row for each field, clicks)."""

    tolerance: ClassVar[float] = RELU_TOLERANCE

    def batch(self, rng: np.random.Generator) -> list[np.ndarray]:
        ids = np.ascontiguousarray(field_ids(rng, self.rows, 128, ZIPF).T)
        return [random_values(rng, (128, 13)), ids, (rng.random((128, 1)) < 0.25).astype(np.float32)]

    def first_ids(self, batch: Any) -> np.ndarray:
        return batch[1][0]


@dataclass(frozen=True)
class Curve(Workload):
    """The losses of BPR under Adam on Gowalla, as means of `window` steps."""

    task: ClassVar[str] = "curve"
    window: ClassVar[int] = 50

    steps: int = 4000

    def files(self) -> list[str]:
        return ["gowalla/train.txt.gz"]

    def batches(self, rank: int = 0) -> list[Any]:
        pairs, rng = read_pairs(*self.files()), np.random.default_rng(0)
        users, liked = pairs[rng.integers(len(pairs), size=(self.steps, 512))].transpose(2, 0, 1).copy()
        return list(zip(users, liked, rng.integers(pairs[:, 1].max() + 1, size=users.shape), strict=True))

    def shrunk(self) -> Curve:
        return replace(self, steps=2 * self.window)


@dataclass(frozen=True)
class History(Workload):
    """Very many tiny steps of AdamW, for the memory that the history of deferred steps takes."""

    task: ClassVar[str] = "history"
    shape: ClassVar[tuple[int, int]] = 100_000, 64
    parts: ClassVar[int] = 5

    steps: int = 500_000

    def shrunk(self) -> History:
        return replace(self, steps=500)
