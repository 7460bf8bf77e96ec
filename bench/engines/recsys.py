"""`sparse_grad.recsys`, and the command `sparse-grad train`, which has a new process for each run."""

import json
import resource
import subprocess
import sys
import warnings
from functools import partial
from pathlib import Path
from typing import Any

from bench.harness.trial import Job, Report, timed
from bench.workloads.recommenders import Quality, Ranking, Reading, Served, generate_ratings
from sparse_grad import recsys

VERSION = ""
_METRICS = ("rmse", "ndcg@10", "auc")


def ranking(work: Ranking, batches: list[Any]) -> Job:
    """The model's own `fit`, `recommend` and `similar_items`."""
    warnings.simplefilter("ignore", recsys.DataWarning)
    model = getattr(recsys, work.model)(**work.settings)

    def fit(training: Any) -> Served:
        model.fit(training)
        return Served(
            partial(model.recommend, n=work.top),
            partial(model.similar_items, n=work.top),
            lambda users: model.recommend(users, work.top)["item"].to_numpy().reshape(-1, work.top),
        )

    return work.job(fit)


def _train(*arguments: object) -> dict[str, Any]:
    command = [sys.executable, "-m", "sparse_grad", "train", "--json", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{command} ended with status {done.returncode}:\n{done.stderr}")
    return json.loads(done.stdout)


def quality(work: Quality, batches: list[Any]) -> Job:
    """The time and the metric that the command prints, and that of its baseline."""
    training, test = work.split()

    def run(seed: int) -> Report:
        printed = _train(training, "--test", test, "--model", work.model, "--seed", seed)
        metric = next(name for name in _METRICS if name in printed)
        baseline = {"baseline": printed["baseline"][metric]} if metric in printed["baseline"] else {}
        return Report({"seconds": printed["train_seconds"], metric: printed[metric], **baseline})

    return Job(run, work.seeds)


def reading(work: Reading, batches: list[Any]) -> Job:
    """The command goes first, while this process is small: a child's peak memory counts from its parent's."""
    path = Path("generated.csv")
    generate_ratings(path, work.rows)

    def run(_: int) -> Report:
        seconds = timed(_train, path, "--model", "mf", "--epochs", 1)[1]
        peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (
            1 if sys.platform == "darwin" else 1024
        )
        figures = {"seconds": seconds, "peak bytes": peak, "file bytes": path.stat().st_size}
        return Report(figures | {"read seconds": timed(recsys.read_table, path)[1]})

    return Job(run, close=path.unlink)
