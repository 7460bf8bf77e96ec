"""Single requests to a trained model: their latency, and how many a few threads get through."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal

import numpy as np

from bench.harness.trial import Job, Report, timed
from bench.workloads import QUICK_ROWS, ZIPF, Workload
from bench.workloads.click_logs import CRITEO, ClickLog
from bench.workloads.data import random_ids

_ROUNDS = 5
_CLIENTS = 4


@dataclass(frozen=True, kw_only=True)
class Serving(Workload):
    """Each round has `size` requests of its own, so that the caches don't hold the rows that they need."""

    size: int = 200

    @property
    def count(self) -> int:
        """The requests of the warm-up and of all rounds."""
        return (1 + _ROUNDS) * self.size

    def job(
        self, ask: Callable[[Any], Any], requests: Sequence[Any], sharing: Callable[[], Any] = nullcontext
    ) -> Job:
        """Time `ask` on `count` requests, and then from several threads, in the context of `sharing`."""

        def ask_all(some: Sequence[Any]) -> list[Any]:
            return [ask(request) for request in some]

        def run(number: int) -> Report:
            ask_all(requests[-self.size :])
            own = requests[number * self.size : (number + 1) * self.size]
            answers, seconds = zip(*(timed(ask, request) for request in own), strict=True)
            with sharing(), ThreadPoolExecutor(_CLIENTS) as pool:
                of_clients, together = timed(lambda: list(pool.map(ask_all, [own] * _CLIENTS)))
            if not all(all(map(np.array_equal, answers, theirs)) for theirs in of_clients):
                raise RuntimeError("threads that asked at once got other answers than one thread did")
            rate = _CLIENTS * self.size / together
            return Report({"seconds": statistics.median(seconds), "per second": rate})

        return Job(run, _ROUNDS)


@dataclass(frozen=True)
class _OfAls(Serving):
    users: int
    items: int

    # The cost of a request does not depend on how well the model was trained.
    settings: ClassVar[dict[str, Any]] = {"dim": 64, "l2": 1, "alpha": 10, "epochs": 1}
    top: ClassVar[int] = 10

    def shrunk(self) -> _OfAls:
        return replace(self, users=min(self.users, QUICK_ROWS), items=min(self.items, QUICK_ROWS), size=2)

    def pairs(self) -> tuple[np.ndarray, np.ndarray]:
        """Users and the items that they met: every id at least once, and more pairs with popular items."""
        rng, each = np.random.default_rng(0), np.arange(max(self.users, self.items))
        more = min(20 * self.users, 500_000)
        return (
            np.concatenate([each % self.users, rng.integers(self.users, size=more)]),
            np.concatenate([each % self.items, random_ids(rng, self.items, more, ZIPF)]),
        )


@dataclass(frozen=True)
class Candidates(_OfAls):
    """Score 100 pairs, or with `is_list` rank 100 items for one user. Ids are strings, in Python lists."""

    task: ClassVar[str] = "candidates"

    is_list: bool = False

    def training(self) -> dict[str, list[str]]:
        return self._named(*self.pairs())

    def requests(self) -> list[dict[str, list[str]]]:
        """Columns of 100 users and of 100 distinct items, all uniform."""
        rng = np.random.default_rng(1)
        return [
            self._named(rng.integers(self.users, size=100), rng.choice(self.items, 100, replace=False))
            for _ in range(self.count)
        ]

    @staticmethod
    def _named(users: np.ndarray, items: np.ndarray) -> dict[str, list[str]]:
        return {"user": [f"u{n}" for n in users.tolist()], "item": [f"i{n}" for n in items.tolist()]}


@dataclass(frozen=True)
class Catalogue(_OfAls):
    """List the best of all items for one user, less those already met. Ids are the numbers of a matrix."""

    task: ClassVar[str] = "catalogue"

    def training(self) -> Any:
        from scipy.sparse import csr_matrix  # The peers' own environments may lack it.

        pairs = self.pairs()
        return csr_matrix((np.ones(len(pairs[0]), np.float32), pairs)).sign()

    def requests(self) -> list[int]:
        return np.random.default_rng(1).integers(self.users, size=self.count).tolist()


@dataclass(frozen=True)
class ClickRecord(Serving):
    """Score a dict of the Criteo log's 39 columns, with a factorization machine that `method` trained."""

    task: ClassVar[str] = "click_record"

    ids: int
    method: Literal["fit", "partial_fit"]

    def shrunk(self) -> ClickRecord:
        return replace(self, ids=min(self.ids, QUICK_ROWS), size=2)

    @property
    def log(self) -> ClickLog:
        """Equal and uniform categories reach `ids` in the fewest rows: at four a value, 98% are met."""
        size = round(self.ids / len(CRITEO.categories) / 0.98)
        categories = tuple(each._replace(size=size, skew=0, empty=0) for each in CRITEO.categories)
        return replace(CRITEO, rows=max(4 * size, 1000), test_rows=self.count, categories=categories)

    def requests(self) -> list[list[dict[str, Any]]]:
        blocks = self.log.blocks(is_test=True)
        return [[record] for block in blocks for record in block.drop_columns("label").to_pylist()]
