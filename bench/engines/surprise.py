"""Surprise's SVD, with tuned settings."""

import re
from importlib.metadata import version
from pathlib import Path
from typing import Any

from surprise import SVD, Dataset, Reader, accuracy

from bench.harness.trial import Job, Report, Unsupported, timed
from bench.workloads.recommenders import Quality

VERSION = f"Surprise {version('scikit-surprise')}"


def _ratings(path: Path) -> list[tuple[str, str, float]]:
    rows = (re.split(",|::", line) for line in path.read_text().splitlines() if line[0].isdigit())
    return [(user, item, float(rating)) for user, item, rating, *_ in rows]


def quality(work: Quality, batches: list[Any]) -> Job:
    """The time of `fit`, and the error on the test rows."""
    if work.model != "mf":
        raise Unsupported("only ratings")
    rows, test = map(_ratings, work.split())
    scale = min(row[2] for row in rows), max(row[2] for row in rows)
    training = Dataset(Reader(rating_scale=scale)).construct_trainset([(*row, None) for row in rows])

    def run(seed: int) -> Report:
        model = SVD(n_epochs=40, lr_all=0.01, reg_all=0.1, random_state=seed)
        seconds = timed(model.fit, training)[1]
        return Report({"seconds": seconds, "rmse": accuracy.rmse(model.test(test), verbose=False)})

    return Job(run, work.seeds)
