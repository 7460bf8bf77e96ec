"""A click network with keyed tables, and the steps in which it learns a log."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import sparse_grad as sg
from rowtensor.lowlevel import locked, uninterrupted
from sparse_grad.autodiff._authoring import plain

from .._columns.dataset import Dataset
from .._columns.features import Encoder
from .._columns.keys import Gathered, KeyedInputs, KeyEncoder, key_encoder
from .._notices import option
from .click_network import ClickNetwork
from .running_scores import RunningScores
from .training import DivergedError
from .vectors import sum_of_singles

_MOST_WAITING = 1_000_000
_FIRST_STEP_ROWS = 16


class Step(NamedTuple):
    """The rows of one update."""

    batch: Gathered
    labels: np.ndarray
    weights: np.ndarray | None


@dataclass
class Totals:
    """What a model has learned from. `fitted_rows` are those among `rows` that `fit` had."""

    rows: int = 0
    clicks: float = 0.0
    fitted_rows: int = 0
    weighted_rows: int = 0
    weight: float = 0.0

    @property
    def log_odds(self) -> float:
        """Those of a click, which are 0 before the first row."""
        return math.log((self.clicks + 1) / (self.rows - self.clicks + 1))


class Contents(NamedTuple):
    """What a keyed table holds: its `keys`, the most needed first, their `rows`, and Adagrad's `sums`."""

    keys: np.ndarray
    rows: np.ndarray
    sums: np.ndarray


class Learner:
    """It gives `network` keyed tables, in which a new key borrows the rows of its field's stand-in.

    A key gets a weight in its `min_count`-th step, and a vector in its next.
    """

    def __init__(
        self,
        network: ClickNetwork,
        encoder: Encoder,
        totals: Totals,
        min_count: int,
        max_rows: int,
        seed: int,
    ) -> None:
        self.network, self.encoder, self.totals, self.max_rows = network, encoder, totals, max_rows
        self.min_count = min_count
        policy: dict[str, Any] = {"max_rows": max_rows, "seed": seed}
        policy["max_candidates"] = min(max_rows, _MOST_WAITING)
        network.weights = sg.nn.KeyedEmbedding(1, init=0, min_count=min_count, **policy)
        self.tables = [network.weights]
        if network.vectors is not None:
            network.vectors = sg.nn.KeyedEmbedding(
                network.vectors.weight.shape[1], init=network.init, min_count=1, **policy
            )
            self.tables.append(network.vectors)
        groups = [[table.weight] for table in self.tables] + [[network.slopes, network.bias]]
        layers = [each for each in network.parameters() if not any(each is own for g in groups for own in g)]
        self.optimizer = sg.optim.Adagrad([{"params": each} for each in (*groups, layers) if each])

    @property
    def keying(self) -> KeyEncoder:
        """What makes the tables' keys."""
        return key_encoder(self.encoder)

    def still(self) -> Any:
        """A block within which no other thread takes a step."""
        return locked([parameter._store for parameter in self.optimizer.params])

    def contents(self) -> list[Contents]:
        """What each table holds."""
        return [_contents(*each) for each in zip(self.tables, self.optimizer.state, strict=False)]

    def fill(self, contents: list[Contents]) -> None:
        """Give each empty table as much of its `contents` as it may hold."""
        waiting = min(self.max_rows, _MOST_WAITING)
        for table, state, (keys, rows, sums) in zip(
            self.tables, self.optimizer.state, contents, strict=False
        ):
            kept = np.sort(np.unique(keys, return_index=True)[1])[: self.max_rows][::-1]
            for start in range(0, len(kept), waiting):
                for _ in range(self.min_count):
                    table.admit(keys[kept[start : start + waiting]])
            table.weight.data[...], state["sum"][...] = rows[kept], sums[kept]

    def logits(self, inputs: KeyedInputs) -> np.ndarray:
        """The logit of a click for each row. Nothing is learned."""
        batch = self.keying.gathered(inputs)
        with self.still():
            return self._logits(batch)

    def steps(self, rows: Dataset, learned: int, most_rows: int) -> list[Step]:
        """`rows` in even steps, to follow `learned` others. It reads no table, so any thread may do it."""
        inputs, steps, start = self.keying(rows.features), [], 0
        while left := len(rows) - start:
            size = math.ceil(left / math.ceil(left / min(_step_rows(learned + start), most_rows)))
            while True:
                batch = self.keying.gathered(inputs.part(part := slice(start, start + size)))
                if len(batch.keys) <= self.max_rows or size == 1:
                    break
                size //= 2
            steps.append(
                Step(batch, rows.targets[part], None if rows.weights is None else rows.weights[part])
            )
            start += size
        return steps

    def learn(self, steps: list[Step], groups: list[dict[str, float]], scores: RunningScores) -> None:
        """Score each step's rows and learn them. `groups` has the settings of the optimizer's."""
        totals = self.totals
        for step in steps:
            with self.still(), uninterrupted, np.errstate(over="ignore", invalid="ignore"):
                self._set(groups, len(step.labels))
                result = sg.TrainStep(partial(self._loss, step), self.optimizer, has_aux=True)()
                if result.skipped:
                    raise DivergedError(
                        f"training diverged after {totals.rows:,} rows; try a lower {option('lr')}"
                    )
                before = totals.log_odds
                totals.rows += len(step.labels)
                totals.clicks += float(step.labels.sum())
                # Or the weights of frequent values would learn the click rate, and rare ones would lack it.
                self.network.bias.data[...] += totals.log_odds - before
                scores.add(step.labels, result.aux)

    def _set(self, groups: list[dict[str, float]], n_rows: int) -> None:
        # The dense parameters' sums lack the rows of `fit`, which would have slowed them by this much.
        slowing = (1 - self.totals.fitted_rows / (self.totals.rows + n_rows)) ** 0.5
        for place, (group, settings) in enumerate(zip(self.optimizer.param_groups, groups, strict=True)):
            group["lr"], group["eps"] = (
                settings["lr"] * (1 if place < len(self.tables) else slowing),
                settings["eps"] + 1e-10,
            )

    def _relative(self, weights: np.ndarray) -> np.ndarray:
        """`weights` over the mean of all so far, so that their unit doesn't matter."""
        self.totals.weighted_rows += len(weights)
        self.totals.weight += float(weights.sum(dtype=np.float64))
        return weights * np.float32(self.totals.weighted_rows / (self.totals.weight or 1))

    def _loss(self, step: Step) -> tuple[Any, np.ndarray]:
        logits = self._logits(step.batch)
        losses = sg.losses.binary_cross_entropy(logits, step.labels, reduction="none")
        return np.sum(losses if step.weights is None else self._relative(step.weights) * losses), logits

    def _logits(self, batch: Gathered) -> np.ndarray:
        network, weights = self.network, self.network.weights(batch.keys)
        # A key that no step has reached has a weight of 0. If it has just got a row, that learns as well.
        is_new, n_fields = plain(weights)[:, 0] == 0, self.encoder.n_fields
        is_new[:n_fields] = False
        lent = np.concatenate([np.zeros((1, 1), np.float32), weights[:n_fields]])
        weights = weights + sum_of_singles(lent, (is_new * (batch.fields + 1))[:, None])
        vectors = None
        if network.vectors is not None:
            vectors = network.vectors(np.where(is_new, batch.keys[batch.fields], batch.keys))
        return network.logits_from(vectors, weights, batch.inputs, batch.vector_rows)


def _step_rows(learned: int) -> int:
    """Adagrad's rate falls with the root of the rows learned, and a 64th of them changes little."""
    return max(int(3 * learned**0.5), learned // 64, _FIRST_STEP_ROWS)


def _contents(table: sg.nn.KeyedEmbedding, adagrad: dict[str, np.ndarray]) -> Contents:
    state = table.state_dict()
    used = np.flatnonzero(np.isin(state["weight.keys"], table.keys()))
    used = used[np.argsort(-state["weight.last_used"][used], kind="stable")]
    return Contents(state["weight.keys"][used], table.weight.data[used], adagrad["sum"][used])
