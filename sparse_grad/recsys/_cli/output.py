"""What the commands write."""

from __future__ import annotations

import re
import sys
from typing import Any

from tqdm import tqdm

from sparse_grad import distributed as dist
from sparse_grad.recsys import Assessment, Schema

from .._notices import listed

Report = tuple[dict[str, Any], str]
"""A command's result, for --json and for reading."""

# Control characters, line and paragraph separators, and the marks that turn the direction of text around.
_ACTS_ON_A_TERMINAL = re.compile("[\0-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def printable(text: object) -> str:
    """Users' text with escapes for the characters that a terminal would act on."""
    return _ACTS_ON_A_TERMINAL.sub(lambda found: repr(found[0])[1:-1], str(text))


def say(message: str) -> None:
    """Write a line to standard error, above the progress bar."""
    if dist.rank() == 0:
        tqdm.write(printable(message), file=sys.stderr)


def reported(scores: Assessment) -> Report:
    """The metrics, each beside its baseline."""
    text = f"{_in_words(scores.metrics)}\nBaseline, {scores.baseline_name}: {_in_words(scores.baseline)}"
    return {**scores.metrics, "baseline": scores.baseline}, text


def described(schema: Schema) -> str:
    """The columns by their roles and kinds."""
    parts = [f"{role} {listed([name])}" for role, name in schema.columns.items()]
    for kind in dict.fromkeys(["numeric", "categorical", *schema.features.values()]):
        if names := [name for name in schema.features if schema.features[name] == kind]:
            parts.append(f"{kind} {listed(names, 50)}")
    return "; ".join(parts)


def _in_words(metrics: dict[str, float | None]) -> str:
    return ", ".join(
        f"{name} {'undefined' if value is None else f'{value:.4f}'}" for name, value in metrics.items()
    )
