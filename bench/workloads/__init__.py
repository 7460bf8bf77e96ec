"""What is computed: sizes and inputs, with no reference to any engine.

Values are float32 and ids int64 unless a workload says otherwise.
"""

from __future__ import annotations

from typing import Any, ClassVar

import numpy as np

from bench.workloads.data import random_ids

BATCHES = 8  # They rotate, so that no cache holds them.
ZIPF = 1.05
LR = 0.01
EPS = 1e-10  # So small that SparseAdam's own placement of it doesn't show beside Adam's.
OPTIMIZERS = ("sgd", "adagrad", "rowwise", "adam")
CRITEO_ROWS = (
    *(1460, 583, 10131227, 2202608, 305, 24, 12517, 633, 3, 93145, 5683, 8351593, 3194),
    *(27, 14992, 5461306, 10, 5652, 2173, 4, 7046547, 18, 15, 286181, 105, 142572),
)
QUICK_ROWS, QUICK_BATCH = 1000, 64
# Rounding can put an input on either side of a ReLU's corner, which changes that example's whole gradient.
RELU_TOLERANCE = 1e-2


class Workload:
    """A computation that an engine's function named `task` carries out."""

    task: ClassVar[str]
    tolerance: ClassVar[float] = 1e-3  # Of the relative L2 difference between two engines' results.
    ranks: int = 1
    device: str = "cpu"

    @property
    def period(self) -> int:
        """After how many calls the work repeats. A round times a whole number of those."""
        return 1

    def batch(self, rng: np.random.Generator) -> Any:
        """One batch of input. A job that makes its own has none."""
        return None

    def shrunk(self) -> Workload:
        """The same computation at a size for `--quick`."""
        raise NotImplementedError

    def on_cpu(self) -> Workload:
        """The same computation for a machine without a GPU."""
        return self

    def batches(self, rank: int = 0) -> list[Any]:
        """The batches of one rank."""
        return [self.batch(np.random.default_rng([rank, number])) for number in range(BATCHES)]

    def units(self, batch: Any) -> dict[str, int]:
        """How many ids, bytes or ops a call on `batch` handles, for reporting a time per unit."""
        return {}

    def held_bytes(self) -> int:
        """The size of the tables and optimizer state."""
        return 0

    def environment(self) -> dict[str, str]:
        """Variables that must be set before an engine's first import."""
        return {}

    def files(self) -> list[str]:
        """The files of public data that it reads, within the folder of `--data`."""
        return []


def first_rows(rows: tuple[int, ...]) -> np.ndarray:
    """Where each field starts in one fused table."""
    return np.cumsum((0, *rows[:-1]))


def field_ids(rng: np.random.Generator, rows: tuple[int, ...], size: int, skew: float) -> np.ndarray:
    """Ids with a column for each field."""
    return np.stack([random_ids(rng, field, size, skew) for field in rows], axis=1)


def few(rows: tuple[int, ...]) -> tuple[int, ...]:
    """The fields' sizes for `--quick`."""
    return tuple(min(field, QUICK_ROWS) for field in rows)
