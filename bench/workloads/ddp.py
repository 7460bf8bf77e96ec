"""BPR under DistributedDataParallel. Each rank has the whole model and batches of its own."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from bench.harness.trial import Reader
from bench.workloads.loops import Bpr


@dataclass(frozen=True)
class DdpBpr(Bpr):
    """The time of a step."""

    task: ClassVar[str] = "ddp_loop"

    ranks: int = 2

    def held_bytes(self) -> int:
        """Beside the table and two moments, a stock rank holds the gradient and the wrapper's bucket."""
        return self.ranks * 5 * 4 * sum(self.rows) * self.width

    def joined_batches(self) -> list[list[np.ndarray]]:
        """The untimed batches, each with the examples of all ranks."""
        by_rank = [replace(self, steps=0).batches(rank) for rank in range(self.ranks)]
        return [list(np.concatenate(parts, axis=1)) for parts in zip(*by_rank, strict=True)]

    def result(
        self, batch: Any, look_up: Callable[[np.ndarray], np.ndarray], is_lazy: bool = False
    ) -> Reader:
        """Every rank watches the same rows, whichever rank listed them."""
        return super().result(self.joined_batches()[0], look_up, is_lazy)


class DdpBytes(DdpBpr):
    """The bytes that a rank sends in a step. They don't depend on the machine."""

    task: ClassVar[str] = "ddp_bytes"

    def listed_bytes(self, batch: list[np.ndarray]) -> int:
        """The values and the ids of the distinct rows that a batch lists."""
        users, liked, other = batch
        return (len(np.unique(users)) + len(np.union1d(liked, other))) * (4 * self.width + 8)
