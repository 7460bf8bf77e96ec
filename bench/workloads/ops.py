"""Single operations on sparse values and on segments."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from bench.harness.trial import Reader, Result, Run
from bench.workloads import (
    QUICK_BATCH,
    QUICK_ROWS,
    ZIPF,
    Workload,
)
from bench.workloads.data import random_ids, random_values


@dataclass(frozen=True)
class Coalesce(Workload):
    """Build a sparse tensor from (ids, values) and sum its duplicate rows."""

    task: ClassVar[str] = "coalesce"

    rows: int = 4_000_000
    width: int = 64
    size: int = 131_072
    skew: float = ZIPF

    def batch(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        return random_ids(rng, self.rows, self.size, self.skew), random_values(rng, (self.size, self.width))

    def shrunk(self) -> Coalesce:
        return replace(self, rows=QUICK_ROWS, size=QUICK_BATCH)


@dataclass(frozen=True)
class Allreduce(Coalesce):
    """The coalesced mean of each rank's uncoalesced (ids, values)."""

    task: ClassVar[str] = "allreduce"
    ranks = 2

    size: int = 65_536


@dataclass(frozen=True)
class Segment(Workload):
    """An unsorted segment reduction and its gradient, on (data, ids, dout). 1% of the data is zero."""

    task: ClassVar[str] = "segment"

    kind: str
    size: int = 200_000
    width: int = 32
    segments: int = 20_000

    def batch(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        data = random_values(rng, (self.size, self.width), 2.0)
        data.reshape(-1)[rng.integers(0, data.size, data.size // 100)] = 0
        ids = rng.integers(0, self.segments, self.size)
        return data, ids, random_values(rng, (self.segments, self.width))

    def shrunk(self) -> Segment:
        return replace(self, size=200, segments=20)


def sparse_result(run: Run) -> Result:
    """The result of a call that returns distinct indices, in any order, and their values."""
    indices, values = map(np.asarray, run(0))
    order = np.argsort(indices.ravel())
    return {"indices": indices.ravel()[order], "values": values[order]}


def segment_result(ids: np.ndarray) -> Reader:
    """The result of a call that returns (output, gradient). Engines differ on what an empty segment is."""

    def result(run: Run) -> Result:
        output, gradient = map(np.asarray, run(0))
        return {"output": output[np.unique(ids)], "gradient": np.array(gradient)}

    return result
