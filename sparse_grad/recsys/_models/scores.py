"""A model's metrics, and those of the baseline that it has to beat."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from .._notices import notify

_LOSSES = ("rmse", "logloss")


class NothingToScoreError(ValueError):
    """No row of the data can be used for the model's metrics."""


class Scorer(NamedTuple):
    """The metrics on some rows: of the weights as they are at the time, and of the model's `_baseline`."""

    model: Callable[[], dict[str, float]]
    baseline: Callable[[], dict[str, float]]


class Assessment(NamedTuple):
    """A model's `metrics`, and the same for the `baseline` that `baseline_name` describes.

    A metric that the rows leave undefined is None.
    """

    metrics: dict[str, float | None]
    baseline: dict[str, float | None]
    baseline_name: str


def assessed(scorer: Scorer | None, names: Sequence[str], baseline_name: str) -> Assessment:
    """The metrics of those `names`, with a notice of any in which the baseline is as good."""
    metrics, baseline = (scorer.model(), scorer.baseline()) if scorer else ({}, {})
    if lost := [n for n in metrics if (metrics[n] - baseline[n]) * (-1 if n in _LOSSES else 1) <= 0]:
        notify(f"the model does not beat the baseline, {baseline_name}, in {' and '.join(lost)}")
    return Assessment({n: metrics.get(n) for n in names}, {n: baseline.get(n) for n in names}, baseline_name)
