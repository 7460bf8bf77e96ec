"""Alternating least squares, for implicit feedback."""

from __future__ import annotations

import math
from collections.abc import Generator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from .._cache import cached
from .._columns.dataset import Dataset
from .base import Validation
from .least_squares import Alternation, Weighting, fold_in, starting_rows
from .ranking import Factors, RankingModel
from .training import DivergedError, Run, agreed, has_stalled, progress_bar
from .tuning import climb

_TRIAL_EPOCHS = 3
_TRIAL_WORK = 3e10  # multiplications for an epoch of all trials together
_TRIALS = (5, 20)


@dataclass(kw_only=True, eq=False)
class ALS(RankingModel):
    """Fits a score of 1 to the items that a user has met and 0 to all others, by least squares.

    It takes the data of `BPR` and has its methods. `alpha` is the confidence in a positive, against 1 for the
    rest, and is multiplied by the `weight` column if there is one. `l2` weighs the vectors' squared norms.
    The confidence falls with the user's number of items to the power `user_discount`, and with the item's
    number of users to the power `item_discount`. If `alpha` is given, these two are 0 unless given.

    What is left unset is chosen from the data: `dim` by its size, `epochs` by when the loss stops falling,
    and the others by trials on `validation_fraction` of the rows. After `fit`, `settings_` holds them all.

    It takes no gradient steps, so it has no `lr` or `batch_size` to set.
    """

    dim: int | None = None  # type: ignore[assignment]
    l2: float | None = None
    alpha: float | None = None
    user_discount: float | None = None
    item_discount: float | None = None
    max_epochs: int = 15
    patience: int = 1
    validation_fraction: float = 0.2

    lr: float = field(default=0.0, init=False, repr=False)
    batch_size: int = field(default=0, init=False, repr=False)

    _kind = "als"

    @property
    def settings_(self) -> dict[str, Any]:
        """The settings that were trained with, given or chosen. `ALS(**settings_)` skips the trials."""
        return super().settings_ | {"dim": self._width(), **self._weighting._asdict()}

    def _new_network(self, rng: np.random.Generator) -> Factors:
        return Factors(len(self._users), len(self._items), self._width(), rng, init=(0, starting_rows))

    def _start(self, data: Dataset, rng: np.random.Generator) -> None:
        super()._start(data, rng)
        self._weighting = self._weighting_at(self._moves)

    def _train(self, data: Dataset, run: Run) -> Generator[float, None, None]:
        users, items = self.network_.users.weight.data[:-1], self.network_.items.weight.data[:-1]
        confidences = self._weighting.confidences(self._pairs())
        solver = Alternation(users, items, confidences, self._weighting.l2, run.distributed)
        losses: list[float] = []
        with progress_bar(run, run.epochs) as bar:
            while len(losses) < run.epochs and not (run.stops_itself and self._has_settled(losses)):
                losses.append(agreed(solver.epoch(), run.distributed))
                if not math.isfinite(losses[-1]):
                    raise DivergedError("training overflowed; try a lower alpha, or smaller weights")
                bar.update()
        users[:], items[:] = solver.tables()
        yield from losses

    def _has_settled(self, losses: list[float]) -> bool:
        gains = [loss - 1 for loss in losses]  # under a strong penalty the loss stays near 1
        return len(losses) > _TRIAL_EPOCHS and has_stalled(gains, self.patience, tolerance=3e-3)

    def _new_user(self, items: np.ndarray) -> np.ndarray:
        confidence = self._weighting.for_users(np.array([len(items)]), np.diff(self._seen.indptr))
        confidences = confidence * self._item_confidences()[items]
        return fold_in(self._item_vectors()[items], confidences, self._item_gram(), self._weighting.l2)

    @cached
    def _item_confidences(self) -> np.ndarray:
        """Each item's mean confidence, but for the factors that depend on the user."""
        totals = self._weighting._replace(alpha=1.0, user_discount=0.0).confidences(self._pairs()).sum(axis=0)
        return totals / np.maximum(self._popularity()[:-1], 1)

    def _fit(self, data: Dataset, progress: bool, distributed: bool) -> None:
        self.history_ = []
        self._moves: tuple[int, ...] = (0, 0, 0)
        free = [self.l2 is None, self.alpha is None and self.item_discount is None, self.alpha is None]
        if any(free) and (validation := self._start_validating(data)):
            self._moves = self._best_moves(
                free, validation, Run(_TRIAL_EPOCHS, "trials" * progress, distributed)
            )
        run = Run(self.epochs or self.max_epochs, "training" * progress, distributed, not self.epochs)
        self._train_on_all(data, run)

    def _best_moves(self, free: list[bool], validation: Validation, run: Run) -> tuple[int, ...]:
        """The argument of `_weighting_at` that does best on the validation rows."""
        width = self._width()
        trials = int(
            np.clip(_TRIAL_WORK / (width * (8 * self._seen.nnz + width * sum(self._seen.shape))), *_TRIALS)
        )
        start = self.network_.items.weight.data.copy()
        with progress_bar(run, trials) as bar:

            def quality(moves: tuple[int, ...]) -> float:
                self.network_.users.weight.data[:], self.network_.items.weight.data[:] = 0, start
                self._weighting = self._weighting_at(moves)
                list(self._train(validation.training, run._replace(title="")))
                bar.update()
                return agreed(validation.metrics()["ndcg@10"], run.distributed)

            return climb(quality, free, trials)

    def _weighting_at(self, moves: tuple[int, ...]) -> Weighting:
        """The given settings, and for the others the usual ones, moved by whole steps."""
        pairs, (on_l2, on_discount, on_alpha) = self._pairs(), moves
        usual, mean_weight = Weighting.usual(pairs), float(pairs.data.mean(dtype=np.float64))
        if self.alpha is None:
            confidence = usual.alpha * 2.0**on_alpha
            more = 1 + on_discount
            discounts = usual.user_discount * min(max(more, 0), 1), usual.item_discount * more
            chosen = Weighting(confidence / mean_weight, 0.0, *discounts)
        else:
            confidence, chosen = self.alpha * mean_weight, Weighting(self.alpha, 0.0)
        given = {name: self._fitted_settings[name] for name in Weighting._fields}
        chosen = chosen._replace(**{name: float(value) for name, value in given.items() if value is not None})
        if given["l2"] is not None:
            return chosen
        l2 = usual.l2 * (confidence / usual.alpha) ** 0.75 * 1.25**on_l2
        return chosen._replace(l2=min(l2, chosen.crushing_l2(pairs) / 2))

    def _check_settings(self) -> None:
        super()._check_settings()
        if self.alpha == 0:
            raise ValueError(f"alpha must be above 0, got {self.alpha!r}")

    def _state(self) -> dict[str, Any]:
        return {**super()._state(), "weighting": self._weighting._asdict()}

    def _restore(self, state: dict[str, Any]) -> None:
        super()._restore(state)
        self._weighting = Weighting(**{name: float(value) for name, value in state["weighting"].items()})
