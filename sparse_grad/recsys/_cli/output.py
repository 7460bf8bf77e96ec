"""What the commands write."""

from __future__ import annotations

import re
import sys
from typing import Any

from tqdm import tqdm

from sparse_grad import distributed as dist

from .._models.base import Dataset, Model, NothingToScoreError
from .._notices import notify

Report = tuple[dict[str, Any], str]
"""A command's result, for --json and for reading."""

# Control characters, line and paragraph separators, and the marks that turn the direction of text around.
_ACTS_ON_A_TERMINAL = re.compile("[\0-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
_LOSSES = ("rmse", "logloss")


def printable(text: object) -> str:
    """Users' text with escapes for the characters that a terminal would act on."""
    return _ACTS_ON_A_TERMINAL.sub(lambda found: repr(found[0])[1:-1], str(text))


def say(message: str) -> None:
    """Write a line to standard error, above the progress bar."""
    if dist.rank() == 0:
        tqdm.write(printable(message), file=sys.stderr)


def scores(model: Model, data: Dataset, k: int, *, required: bool) -> Report:
    """The metrics, each beside its baseline. Unless they are `required`, undefined ones are None."""
    metrics: dict[str, Any] = dict.fromkeys(name.format(k=k) for name in model._metrics)
    baseline = metrics.copy()
    try:
        scorer = model._scorer(data, validating=False, k=k)
        metrics |= scorer.model()
        baseline |= scorer.baseline()
    except NothingToScoreError as error:
        if required:
            raise
        notify(str(error))
    defined = [name for name, value in metrics.items() if value is not None]
    if lost := [n for n in defined if (metrics[n] - baseline[n]) * (-1 if n in _LOSSES else 1) <= 0]:
        notify(f"the model does not beat the baseline, {model._baseline}, in {' and '.join(lost)}")
    text = f"{_in_words(metrics)}\nBaseline, {model._baseline}: {_in_words(baseline)}"
    return metrics | {"baseline": baseline}, text


def _in_words(metrics: dict[str, float | None]) -> str:
    return ", ".join(
        f"{name} {'undefined' if value is None else f'{value:.4f}'}" for name, value in metrics.items()
    )
