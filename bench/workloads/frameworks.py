"""Training jobs in other people's frameworks: a script of `bench/scripts`, a model and its data."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar, NamedTuple

import numpy as np

from bench import ROOT
from bench.harness.trial import Result
from bench.workloads import CRITEO_ROWS, QUICK_ROWS, RELU_TOLERANCE, ZIPF, Workload, field_ids
from bench.workloads.data import public_file

UNTIMED_STEPS = 5  # In these the optimizer's state is allocated, and the heap grows.
PARTS = 10
_FILES = {
    "recbole": "gowalla/train.txt.gz",
    "pykeen": "wn18rr/train.txt.gz",
    "pyg": "wn18rr/train.txt.gz",
    "deepctr": "criteo/encoded_c009.csv",
    "torchrec": "criteo/encoded_c009.csv",
}


class Part(NamedTuple):
    """What a script reports after a turn: the mean step, the share spent queueing, and at last a result."""

    seconds: float
    queued: float
    result: Result


@dataclass(frozen=True)
class Script(Workload):
    """`steps` timed steps of one of a framework's models, under Adam."""

    task: ClassVar[str] = "script"
    compared: ClassVar[tuple[str, ...]] = "losses", "weights"

    framework: str
    model: str
    steps: int = 100

    @property
    def path(self) -> Path:
        """The script."""
        return ROOT / "bench" / "scripts" / f"train_{self.framework}.py"

    def files(self) -> list[str]:
        return [_FILES[self.framework]]

    def shrunk(self) -> Script:
        return replace(self, steps=PARTS)

    def data_arguments(self, folder: Path) -> list[object]:
        """The script's arguments that give it its data, which may be written to `folder`."""
        return [public_file(*self.files())]


class ReluScript(Script):
    """A network with ReLUs. In 100 steps, a rounding at a corner can move its weights by several percent."""

    compared: ClassVar[tuple[str, ...]] = ("losses",)
    tolerance: ClassVar[float] = 3 * RELU_TOLERANCE


@dataclass(frozen=True)
class SizedScript(ReluScript):
    """A click model on generated Zipf ids, with Criteo's fields cut to `rows`."""

    rows: int = QUICK_ROWS

    @property
    def fields(self) -> tuple[int, ...]:
        """The rows of each table."""
        return tuple(min(rows, self.rows) for rows in CRITEO_ROWS)

    def files(self) -> list[str]:
        return []

    def held_bytes(self) -> int:
        return 5 * 4 * sum(self.fields) * 16  # With the gradient, and the temporaries of a dense step.

    def shrunk(self) -> SizedScript:
        return replace(self, steps=PARTS, rows=QUICK_ROWS)

    def data_arguments(self, folder: Path) -> list[object]:
        """A log that is long enough for no batch to repeat."""
        rng, count, path = np.random.default_rng(0), 256 * (UNTIMED_STEPS + self.steps), folder / "clicks.csv"
        ids = field_ids(rng, self.fields, count, ZIPF)
        ids[0] = np.subtract(self.fields, 1)  # The script sizes a table by its largest id.
        columns = np.column_stack([rng.random(count) < 0.25, rng.integers(100, size=(count, 13)), ids])
        names = ["Label", *(f"I{n}" for n in range(1, 14)), *(f"C{n}" for n in range(1, 27))]
        np.savetxt(path, columns, "%d", ",", header=",".join(names), comments="")
        return [path, "--rows", self.rows]
