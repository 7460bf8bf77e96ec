"""Saving and loading, with the file in the temporary folder and in the page cache."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from bench.workloads import QUICK_BATCH, Workload
from bench.workloads.data import fill_table


@dataclass(frozen=True)
class Checkpoint(Workload):
    """`call`, "save" or "load", on `arrays` arrays of `rows` by 64 and a list of `numbers` floats."""

    task: ClassVar[str] = "checkpoint"

    call: str
    arrays: int = 0
    rows: int = 0
    numbers: int = 0

    def contents(self) -> dict[str, Any]:
        """What is saved."""
        table = fill_table(np.empty((self.rows, 64), np.float32))
        arrays = {str(number): table + number for number in range(self.arrays)}
        return arrays | ({"losses": np.linspace(0, 1, self.numbers).tolist()} if self.numbers else {})

    def shrunk(self) -> Checkpoint:
        arrays, rows, numbers = (min(count, QUICK_BATCH) for count in (self.arrays, self.rows, self.numbers))
        return replace(self, arrays=arrays, rows=rows, numbers=numbers)
