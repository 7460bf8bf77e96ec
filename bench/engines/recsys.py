"""`sparse_grad.recsys`, and the command `sparse-grad train`, which has a new process for each run."""

import json
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa

from bench.harness.command import Finished, run_module
from bench.harness.trial import Job, Report, timed
from bench.workloads.online import OnePass
from bench.workloads.recommenders import Quality, Ranking, Reading, Served, generate_ratings
from bench.workloads.serving import Candidates, Catalogue, ClickRecord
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


def _command(*arguments: object) -> Finished:
    return run_module("sparse_grad", *arguments, "--json")


def quality(work: Quality, batches: list[Any]) -> Job:
    """The time and the metric that the command prints, and that of its baseline."""
    training, test = work.split()

    def run(seed: int) -> Report:
        options = "--test", test, "--model", work.model, "--seed", seed
        printed = json.loads(_command("train", training, *options).output)
        metric = next(name for name in _METRICS if name in printed)
        baseline = {"baseline": printed["baseline"][metric]} if metric in printed["baseline"] else {}
        return Report({"seconds": printed["train_seconds"], metric: printed[metric], **baseline})

    return Job(run, work.seeds)


def reading(work: Reading, batches: list[Any]) -> Job:
    """The whole command, and `read_table` alone."""
    path = Path("generated.csv")
    generate_ratings(path, work.rows)

    def run(_: int) -> Report:
        figures = _command("train", path, "--model", "mf", "--epochs", 1).figures
        figures["file bytes"] = path.stat().st_size
        return Report(figures | {"read seconds": timed(recsys.read_table, path)[1]})

    return Job(run, close=path.unlink)


def one_pass(work: OnePass, batches: list[Any], dim: int | None = None) -> Job:
    """`train --online`, and then `evaluate`, whose baseline is the click rate."""
    training, test = work.text_file(is_test=False), work.text_file(is_test=True)
    settings = {"--dim": dim, "--max-rows": work.max_rows}
    options = [f"{flag}={value}" for flag, value in settings.items() if value is not None]

    def score() -> dict[str, float]:
        printed = json.loads(_command("evaluate", "log-model", test).output)
        return {"log loss": printed["logloss"], "baseline log loss": printed["baseline"]["logloss"]}

    return work.job(
        lambda: _command("train", training, "--online", "--out", "log-model", *options).figures, score
    )


def candidates(work: Candidates, batches: list[Any]) -> Job:
    """`predict`, or `recommend` with `among`."""
    model = recsys.ALS(**work.settings).fit(work.training())

    def rank(request: dict[str, list[str]]) -> Any:
        return model.recommend(request["user"][0], work.top, among=request["item"])

    return work.job(rank if work.is_list else model.predict, work.requests())


def catalogue(work: Catalogue, batches: list[Any]) -> Job:
    """`recommend`, which returns a data frame."""
    model = recsys.ALS(**work.settings).fit(work.training())
    return work.job(partial(model.recommend, n=work.top), work.requests())


def click_record(work: ClickRecord, batches: list[Any]) -> Job:
    """`predict`. Some records have a category that training did not meet, as in service."""
    warnings.simplefilter("ignore", recsys.DataWarning)
    model = recsys.FactorizationMachine(epochs=1, min_count=1)
    getattr(model, work.method)(pa.concat_tables(work.log.blocks()))
    return work.job(model.predict, work.requests())
