"""A click network with keyed tables, and the steps in which it learns a log."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

import sparse_grad as sg
from rowtensor.lowlevel import locked, uninterrupted
from sparse_grad.autodiff._authoring import plain

from .._columns.features import Encoder
from .._columns.keys import Gathered, KeyedInputs, KeyEncoder, key_encoder
from .._notices import option
from .click_network import ClickNetwork
from .running_scores import RunningScores
from .training import DivergedError

_MOST_WAITING = 1_000_000
_FIRST_STEP_ROWS = 16


class Rows(NamedTuple):
    """What is to be learned."""

    inputs: KeyedInputs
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
    """What keyed tables start with: `keys`, the most needed first, and each table's rows and sums."""

    keys: np.ndarray
    rows: list[np.ndarray]
    sums: list[np.ndarray]


def _step_rows(learned: int) -> int:
    """Adagrad's rate falls with the root of the rows learned, and a 64th of them changes little."""
    return max(int(3 * learned**0.5), learned // 64, _FIRST_STEP_ROWS)


class Learner:
    """It gives `network` keyed tables, in which a key without a row borrows that of its field's stand-in."""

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
        policy: dict[str, Any] = {"min_count": min_count, "max_rows": max_rows, "seed": seed}
        policy["max_candidates"] = min(max_rows, _MOST_WAITING)
        network.weights = sg.nn.KeyedEmbedding(1, init=0, **policy)
        self.tables = [network.weights]
        if network.vectors is not None:
            network.vectors = sg.nn.KeyedEmbedding(
                network.vectors.weight.shape[1], init=network.init, **policy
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

    def contents(self) -> Contents:
        """What the tables hold, with the latest keys first."""
        state = self.tables[0].state_dict()
        used = np.flatnonzero(np.isin(state["weight.keys"], self.tables[0].keys()))
        used = used[np.argsort(-state["weight.last_used"][used], kind="stable")]
        sums = [each["sum"][used] for each in self.optimizer.state[: len(self.tables)]]
        return Contents(state["weight.keys"][used], [table.weight.data[used] for table in self.tables], sums)

    def fill(self, contents: Contents) -> None:
        """Give the empty tables as much of `contents` as they may hold."""
        kept = np.sort(np.unique(contents.keys, return_index=True)[1])[: self.max_rows][::-1]
        for place, table in enumerate(self.tables):
            for start in range(0, len(kept), waiting := min(self.max_rows, _MOST_WAITING)):
                for _ in range(self.min_count):
                    table.admit(contents.keys[kept[start : start + waiting]])
            table.weight.data[...] = contents.rows[place][kept]
            self.optimizer.state[place]["sum"][...] = contents.sums[place][kept]

    def logits(self, inputs: KeyedInputs) -> np.ndarray:
        """The logit of a click for each row. Nothing is learned."""
        batch = self.keying.gathered(inputs)
        with self.still():
            return self._logits(batch)

    def learn(
        self, rows: Rows, groups: list[dict[str, float]], batch_size: int, scores: RunningScores
    ) -> None:
        """Score the rows and learn them, a step at a time. `groups` has the settings of the optimizer's."""
        step, totals = sg.TrainStep(self._loss, self.optimizer, has_aux=True), self.totals
        for part, batch in self._batches(rows.inputs, batch_size):
            labels, weights = rows.labels[part], None if rows.weights is None else rows.weights[part]
            with self.still(), uninterrupted, np.errstate(over="ignore", invalid="ignore"):
                self._set(groups, len(labels))
                result = step(lambda: batch, labels, self._relative(weights))  # noqa: B023
                if result.skipped:
                    raise DivergedError(
                        f"training diverged after {totals.rows:,} rows; try a lower {option('lr')}"
                    )
                before = totals.log_odds
                totals.rows += len(labels)
                totals.clicks += float(labels.sum())
                # Or the weights of frequent values would learn the click rate, and rare ones would lack it.
                self.network.bias.data[...] += totals.log_odds - before
                scores.add(labels, result.aux)

    def _batches(self, inputs: KeyedInputs, most: int) -> Iterator[tuple[slice, Gathered]]:
        """Even steps, each with no more keys than the tables hold."""
        start = 0
        while left := len(inputs.ranks) - start:
            size = min(_step_rows(self.totals.rows), most)
            size = math.ceil(left / math.ceil(left / size))
            while True:
                batch = self.keying.gathered(inputs.part(part := slice(start, start + size)))
                if len(batch.keys) <= self.max_rows or size == 1:
                    break
                size //= 2
            yield part, batch
            start += size

    def _set(self, groups: list[dict[str, float]], n_rows: int) -> None:
        # The dense parameters' sums lack the rows of `fit`, which would have slowed them by this much.
        slowing = (1 - self.totals.fitted_rows / (self.totals.rows + n_rows)) ** 0.5
        for place, (group, settings) in enumerate(zip(self.optimizer.param_groups, groups, strict=True)):
            group["lr"], group["eps"] = (
                settings["lr"] * (1 if place < len(self.tables) else slowing),
                settings["eps"] + 1e-10,
            )

    def _relative(self, weights: np.ndarray | None) -> np.ndarray | None:
        """`weights` over the mean of all so far, so that their unit doesn't matter."""
        if weights is None:
            return None
        self.totals.weighted_rows += len(weights)
        self.totals.weight += float(weights.sum(dtype=np.float64))
        return weights * np.float32(self.totals.weighted_rows / (self.totals.weight or 1))

    def _loss(self, batch: Any, labels: np.ndarray, weights: np.ndarray | None) -> tuple[Any, np.ndarray]:
        losses = sg.losses.binary_cross_entropy(logits := self._logits(batch()), labels, reduction="none")
        return np.sum(losses if weights is None else weights * losses), logits

    def _logits(self, batch: Gathered) -> np.ndarray:
        weights, *vectors = (table(batch.keys) for table in self.tables)
        # A row that no step has reached has a weight of 0. It learns along with the stand-in.
        n_fields = self.encoder.n_fields
        lenders = np.where(plain(weights)[:, 0] == 0, batch.stand_ins, -1)
        weights, *vectors = (
            each + sg.embedding_lookup(each[:n_fields], lenders, padding_idx=-1)
            for each in (weights, *vectors)
        )
        return self.network.logits_from(
            vectors[0] if vectors else None, weights, batch.inputs, batch.vector_rows
        )
