"""Tables that are called with raw keys."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from bench.harness.trial import Result, Run, Trial
from bench.workloads import Workload
from bench.workloads.steps import StepBatch, TableStep


def keys_of(numbers: np.ndarray) -> np.ndarray:
    """Distinct keys from the whole int64 range, for distinct numbers."""
    bits = numbers.astype(np.uint64) * np.uint64(0xD6E8FEB86659FD93)
    return (bits ^ (bits >> np.uint64(32))).view(np.int64)


@dataclass(frozen=True)
class Keyed(TableStep):
    """A lookup by key, its backward pass and an Adagrad update, in a table that has all its keys.

    If it `grows`, every key is new instead, and the table starts again from none each time that it is full.
    """

    task: ClassVar[str] = "keyed"

    rows: tuple[int, ...] = (2_000_000,)
    grows: bool = False

    @property
    def period(self) -> int:
        return len(range(0, self.rows[0], self.size)) if self.grows else 1

    def units(self, batch: StepBatch) -> dict[str, int]:
        return {"key": self.size}

    def all_keys(self) -> Iterator[np.ndarray]:
        """Every key of the table, in batches."""
        return (keys_of(np.arange(start, start + self.size)) for start in range(0, self.rows[0], self.size))

    def shrunk(self) -> Keyed:
        return replace(self, rows=(1000,), size=64)

    def trial(
        self,
        batches: list[StepBatch],
        convert: Callable[[np.ndarray], Any],
        step: Callable[[Any, Any], Any],
        clear: Callable[[], object],
        read: Callable[[Any], Any],
    ) -> Trial:
        """Drive an engine's `step(keys, dout)`, on arrays that are converted ahead of the clock."""
        douts, stream = [convert(batch.dout) for batch in batches], list(map(convert, self.all_keys()))
        keys = [convert(keys_of(batch.ids)) for batch in batches]
        places = itertools.cycle(range(len(stream)))

        def run(number: int) -> Any:
            if not self.grows:
                return step(keys[number], douts[number])
            if (place := next(places)) == 0:
                clear()
            return step(stream[place], douts[number])

        def result(run: Run) -> Result:
            """Engines start from different values, so compare how far a step moves them."""
            before = np.array(run(0))
            return {"change": np.asarray(read(stream[0] if self.grows else keys[0])) - before}

        if not self.grows:
            nothing = convert(np.zeros_like(batches[0].dout))
            for part in stream:
                step(part, nothing)
        return Trial({"": run}, result, pooled=True)  # filling the table has warmed every pool


@dataclass(frozen=True)
class KeyStream(Workload):
    """Adagrad steps on `keys` keys that are all new, for the memory that they leave in the table."""

    task: ClassVar[str] = "key_stream"
    parts: ClassVar[int] = 10

    keys: int
    width: int
    max_rows: int | None = None
    size: int = 65_536

    def part(self, number: int) -> Iterator[np.ndarray]:
        """The batches of one of the stream's equal parts."""
        starts = np.array_split(range(0, self.keys, self.size), self.parts)[number]
        return (keys_of(np.arange(start, start + self.size)) for start in starts)

    def held_bytes(self) -> int:
        return 8 * self.width * (self.max_rows or self.keys)

    def shrunk(self) -> KeyStream:
        return replace(self, keys=20_000, max_rows=self.max_rows and 1000, size=64)
