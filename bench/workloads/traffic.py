"""The bytes that a rank receives in a sparse allreduce. They don't depend on the machine."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from bench.harness.trial import Report
from bench.workloads import Workload
from bench.workloads.data import random_ids

ALGORITHMS = ("allgather", "owner", "dense")


@dataclass(frozen=True)
class Traffic(Workload):
    """The mean of each rank's gradient, by every algorithm. The dense one takes 400 MB on each rank."""

    task: ClassVar[str] = "traffic"
    tolerance: ClassVar[float] = 0.01  # The formulas know only how the ids are distributed.
    width: ClassVar[int] = 32
    size: ClassVar[int] = 65_536

    rows: int
    skew: float
    ranks: int = 2

    def batches(self, rank: int = 0) -> list[Any]:
        return [random_ids(np.random.default_rng(rank), self.rows, self.size, self.skew)]

    def expected_rows(self, ranks: int) -> float:
        """The expected number of distinct rows in the batches of `ranks` ranks."""
        weights = np.arange(1.0, self.rows + 1) ** -self.skew
        return float(-np.expm1(ranks * self.size * np.log1p(-weights / weights.sum())).sum())

    def report(self, received: dict[str, float], default: str) -> Report:
        """The mean bytes by algorithm, on which engines must agree, and the algorithm that is the default."""
        figures = {f"{name} bytes": count for name, count in received.items()}
        return Report(figures, {name: np.array([count]) for name, count in figures.items()}, default)

    def shrunk(self) -> Traffic:
        return replace(self, rows=min(self.rows, 100_000))
