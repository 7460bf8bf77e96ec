"""Whole models: the loss, its gradient and an Adagrad update.

Each loss is typed once, as a user would, and runs in NumPy and in PyTorch. It gets the engine's functions as
`ops`, the networks, the results of the lookups, and then the batch's other arrays.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import numpy as np

from bench.harness.trial import Reader, Result, Run, training_result
from bench.workloads import CRITEO_ROWS, ZIPF, Workload, first_rows
from bench.workloads.data import random_ids, random_values

_PAIRS = np.flatnonzero(np.tri(len(CRITEO_ROWS) + 1, k=-1))


def factorization(ops: Any, _: Any, p: Any, q: Any, ratings: Any) -> Any:
    return (((p * q).sum(1) - ratings) ** 2).mean()


def skip_gram(ops: Any, _: Any, w: Any, c: Any, labels: Any) -> Any:
    return ops.binary_cross_entropy((w[:, None, :] * c).sum(2), labels)


def factorization_machine(ops: Any, _: Any, v: Any, w: Any, clicks: Any) -> Any:
    return ops.binary_cross_entropy(0.5 * (v.sum(1) ** 2 - (v**2).sum(1)).sum(1) + w.sum((1, 2)), clicks)


def two_towers(ops: Any, towers: Any, users: Any, items: Any) -> Any:
    return ops.softmax_cross_entropy(towers[0](users) @ towers[1](items).T, ops.arange(len(users)))


def dlrm(ops: Any, networks: Any, rows: Any, numbers: Any, clicks: Any) -> Any:
    dense = ops.relu(networks[0](numbers))
    vectors = ops.concatenate([dense[:, None], rows], 1)
    dots = (vectors @ vectors.mT).reshape(len(rows), -1)
    return ops.binary_cross_entropy(
        networks[1](ops.concatenate([dense, ops.columns(dots, _PAIRS)], 1)), clicks
    )


def translation(ops: Any, _: Any, head: Any, relation: Any, tails: Any) -> Any:
    distances = ops.sqrt((((head + relation)[:, None] - tails) ** 2).sum(2) + 1e-9)
    return ops.relu(1 + distances[:, :1] - distances[:, 1:]).mean()


def cosine(ops: Any, _: Any, p: Any, q: Any, labels: Any) -> Any:
    return ops.binary_cross_entropy(5 * (p * q).sum(1) / ops.sqrt((p * p).sum(1) * (q * q).sum(1)), labels)


def neumf(ops: Any, networks: Any, p: Any, q: Any, user: Any, item: Any, labels: Any) -> Any:
    hidden = ops.relu(networks[0](ops.concatenate([user, item], 1)))
    return ops.binary_cross_entropy(networks[1](ops.concatenate([p * q, hidden], 1)), labels)


def attention(ops: Any, _: Any, history: Any, item: Any, labels: Any) -> Any:
    weights = ops.softmax((history * item[:, None]).sum(2), 1)
    return ops.binary_cross_entropy(((weights[:, :, None] * history).sum(1) * item).sum(1), labels)


class Table(NamedTuple):
    """A table of one or more fields. An example has one id for each, or `ids` of them, or a mean bag."""

    rows: tuple[int, ...]
    width: int
    ids: int = 0
    is_bag: bool = False

    @property
    def shape(self) -> tuple[int, int]:
        return sum(self.rows), self.width

    def draw(self, rng: np.random.Generator, size: int) -> np.ndarray:
        if len(self.rows) > 1:
            return np.stack([random_ids(rng, rows, size, ZIPF) for rows in self.rows], axis=1)
        ids = random_ids(rng, self.rows[0], size * max(self.ids, 1), ZIPF)
        return ids.reshape(size, self.ids) if self.ids else ids

    def fused_ids(self, ids: np.ndarray) -> np.ndarray:
        """The rows of `ids` in one table of all fields."""
        return ids + first_rows(self.rows)


@dataclass(frozen=True)
class Model(Workload):
    """A training step. A batch is the ids for each table, then `numbers` if any, then `labels` if any."""

    task: ClassVar[str] = "model"
    tolerance: ClassVar[float] = 1e-2  # For the corners of ReLUs.
    lr: ClassVar[float] = 1e-3
    eps: ClassVar[float] = 1e-5  # Keeps the first updates from magnifying rounding in tiny gradients.

    name: str  # of its loss
    size: int
    tables: tuple[Table, ...]
    labels: tuple[int, ...] | None = ()  # the shape for one example
    networks: tuple[tuple[int, ...], ...] = ()  # the sizes of ReLU networks
    numbers: int = 0  # the first network's input, which needs no gradient
    scores_all_pairs: bool = False

    @property
    def loss(self) -> Callable[..., Any]:
        return globals()[self.name]

    def batch(self, rng: np.random.Generator) -> list[np.ndarray]:
        arrays = [table.draw(rng, self.size) for table in self.tables]
        if self.numbers:
            arrays.append(random_values(rng, (self.size, self.numbers)))
        if self.labels is not None:
            arrays.append((rng.random((self.size, *self.labels)) < 0.25).astype(np.float32))
        return arrays

    def held_bytes(self) -> int:
        return sum(8 * rows * width for rows, width in (table.shape for table in self.tables))

    def shrunk(self) -> Model:
        tables = tuple(table._replace(rows=tuple(min(n, 1000) for n in table.rows)) for table in self.tables)
        return replace(self, size=min(self.size, 128), tables=tables)

    def result(self, batch: list[np.ndarray], table: Any) -> Reader:
        """The loss, and some rows of the first `table` with how far they move."""
        rows = np.unique(self.tables[0].fused_ids(batch[0]))
        trained = training_result(3, table=lambda: table[rows])

        def read(run: Run) -> Result:
            return {"rows": table[rows], **trained(run)}

        return read


_MILLION = (1_000_000,)
_FIELDS = tuple(min(rows, 2_000_000) for rows in CRITEO_ROWS)
_USERS, _ITEMS = Table(_MILLION, 64), Table((200_000,), 64)
MODELS = {
    "factorization": Model("factorization", 8192, (_USERS, _ITEMS)),
    "skip-gram": Model("skip_gram", 4096, (Table(_MILLION, 128), Table(_MILLION, 128, 6)), (6,)),
    "fm": Model("factorization_machine", 4096, (Table(_FIELDS, 16), Table(_FIELDS, 1))),
    "two-towers": Model(
        "two_towers",
        1024,
        (Table(_MILLION, 64, 50, True),) * 2,
        None,
        ((64, 128, 64),) * 2,
        scores_all_pairs=True,
    ),
    "dlrm": Model(
        "dlrm", 2048, (Table(_FIELDS, 16),), (1,), ((13, 512, 256, 64, 16), (367, 512, 256, 1)), 13
    ),
    "translation": Model(
        "translation", 4096, (Table(_MILLION, 100), Table((1000,), 100), Table(_MILLION, 100, 5)), None
    ),
    "cosine": Model("cosine", 8192, (_USERS, _ITEMS)),
    "neumf": Model("neumf", 8192, (_USERS, _ITEMS) * 2, (1,), ((128, 64, 32), (96, 1))),
    "attention": Model("attention", 2048, (Table(_MILLION, 48, 30), Table(_MILLION, 48))),
}
