"""One table's share of a training step."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import numpy as np

from bench.harness.trial import Reader, training_result, watched_rows
from bench.workloads import (
    QUICK_BATCH,
    ZIPF,
    Workload,
    few,
    field_ids,
    first_rows,
)
from bench.workloads.data import random_ids, random_values


class StepBatch(NamedTuple):
    """`ids` is (size,), (size, fields) or (size, bag), or flat with CSR `offsets` for ragged bags."""

    ids: np.ndarray
    offsets: np.ndarray | None
    dout: np.ndarray


@dataclass(frozen=True)
class TableStep(Workload):
    """A lookup or a summed bag, its backward pass from a given `dout`, and the optimizer's update."""

    task: ClassVar[str] = "step"
    checked_steps: ClassVar[int] = 3

    rows: tuple[int, ...] = (4_000_000,)
    width: int = 64
    size: int = 65_536
    bag: int = 0
    ragged: bool = False
    skew: float = ZIPF
    optimizer: str = "adagrad"
    dtype: str = "float32"
    id_dtype: str = "int64"

    @property
    def shape(self) -> tuple[int, int]:
        """The shape of the table, its fields fused."""
        return sum(self.rows), self.width

    @property
    def state_width(self) -> int:
        """Numbers of optimizer state per row."""
        return {"sgd": 0, "adagrad": self.width, "rowwise": 1, "adam": 2 * self.width}[self.optimizer]

    def batch(self, rng: np.random.Generator) -> StepBatch:
        offsets = None
        if len(self.rows) > 1:
            ids = field_ids(rng, self.rows, self.size, self.skew)
        else:
            ids = random_ids(rng, self.rows[0], self.size * max(self.bag, 1), self.skew)
        if self.ragged:  # Random cuts give geometric lengths: some bags are empty, a few very long.
            cuts = np.sort(rng.integers(0, len(ids) + 1, self.size - 1))
            offsets = np.concatenate([[0], cuts, [len(ids)]]).astype(self.id_dtype)
        elif self.bag:
            ids = ids.reshape(self.size, self.bag)
        outputs = (self.size,) if self.bag else ids.shape
        return StepBatch(ids.astype(self.id_dtype), offsets, random_values(rng, (*outputs, self.width)))

    def fused_ids(self, batch: StepBatch) -> np.ndarray:
        """The batch's rows in the fused table, flat."""
        return (batch.ids + first_rows(self.rows).astype(self.id_dtype)).ravel()

    def bag_offsets(self, batch: StepBatch) -> np.ndarray:
        """CSR offsets into `fused_ids`; a lookup is bags of one."""
        if batch.offsets is not None:
            return batch.offsets
        return np.arange(0, batch.ids.size + 1, max(self.bag, 1), dtype=self.id_dtype)

    def _row_bytes(self) -> tuple[int, int]:
        itemsize = int(self.dtype[-2:]) // 8
        return self.width * itemsize, self.state_width * max(itemsize, 4)

    def units(self, batch: StepBatch) -> dict[str, int]:
        """The bytes are the least that can move: the output, `dout`, and each touched row once a pass."""
        row, state = self._row_bytes()
        touched, outputs = len(np.unique(self.fused_ids(batch))), batch.dout.size // self.width
        return {"id": batch.ids.size, "byte": touched * (3 * row + 2 * state) + 2 * outputs * row}

    def held_bytes(self) -> int:
        return sum(self.rows) * sum(self._row_bytes())

    def shrunk(self) -> TableStep:
        return replace(self, rows=few(self.rows), size=min(self.size, QUICK_BATCH))


@dataclass(frozen=True)
class GuardedStep(TableStep):
    """A step with a dynamic loss scale and with clipping by global norm that always takes effect."""

    task: ClassVar[str] = "guarded_step"
    # Adagrad's first step, and no later one, is the same for any scale of gradient.
    checked_steps: ClassVar[int] = 1


def step_result(step: TableStep, batch: StepBatch, table: Any) -> Reader:
    """The result of a `TableStep` that updates `table`."""
    rows = watched_rows(step.fused_ids(batch), len(table))
    return training_result(step.checked_steps, table=lambda: table[rows])
