"""`sparse-grad train`."""

from __future__ import annotations

import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import pandas as pd
import pyarrow as pa

from sparse_grad import distributed as dist

from .._columns.roles import column, complain, names_of, required, sample_of
from .._columns.times import is_time, moments
from .._io.reader import read_table
from .._models.base import KEPT, Dataset, Model, count_rows, select_rows
from .._models.clicks import ClickModel
from .._models.mf import MatrixFactorization
from .._models.splits import hold_out
from .._models.training import Run
from .._models.two_tower import TwoTower
from .._models.user_item import UserItemModel
from .._notices import listed, notify
from .choice import new_model
from .files import check_outputs
from .options import FEATURES, given, list_length, read, skipped_rows
from .output import Report, say, scores
from .plot import check_plot_path, plot_history

_HELD_OUT = {"random": "a random fifth", "time": "the latest fifth"}


@contextmanager
def _failing_together() -> Iterator[None]:
    """If some ranks meet bad input, all stop, and only the first of those gives the message."""
    failure = None
    try:
        yield
    except (ValueError, OSError, ModuleNotFoundError) as error:
        failure = error
    failed = dist.allgather(np.array([failure is not None], np.int64))
    if failure is not None and failed.argmax() == dist.rank():
        raise failure
    if failed.any():
        raise SystemExit(2)


def _check_outputs(arguments: Namespace) -> None:
    check_outputs(arguments, ("file", "test", *FEATURES), ("out", "plot"))
    if arguments.plot:
        check_plot_path(arguments.plot)


def train(arguments: Namespace) -> Report:
    """Train a model, score it, and save it."""
    split = None if arguments.test else arguments.split or "random"
    with _failing_together():
        _check_split(arguments)
        if dist.rank() == 0:
            _check_outputs(arguments)
        frame = read(arguments.file, arguments)
        model = new_model(frame, arguments)
        if isinstance(model, TwoTower):
            tables = {name: read_table(path) for name, path in given(arguments, FEATURES).items()}
            model._take_features(*map(tables.get, FEATURES))
        k, started = list_length(model, arguments), time.perf_counter()
        frame = model._take_columns(frame, None)
        times = frame[_time_column(frame, model, arguments.time)] if split == "time" else None
        if isinstance(model, UserItemModel):  # the table is most of the memory
            frame = frame[list(dict.fromkeys(model.columns_.values()))]
        data = model._rows_to_fit(frame, None)
        seconds, n_rows = time.perf_counter() - started, count_rows(data)
        result = {"model": model._kind, "rows": n_rows, **skipped_rows(frame, n_rows, arguments)}
        del frame
        pa.default_memory_pool().release_unused()
        if split is None:
            training, test = data, model._rows_to_score(read(arguments.test, arguments), None, {})
        else:
            held = _held_out(model, data, times, split, arguments.file)
            training, test = select_rows(data, ~held), select_rows(data, held)
        del times
        if not arguments.out:
            del data
    say(_description(model))

    started = time.perf_counter()
    model._fit(training, progress=True, distributed=True)
    seconds += time.perf_counter() - started
    if isinstance(model, ClickModel) and (codes := model._encoder.numeric_categories):
        say(f"also as categories, since their numbers act like codes: {listed(codes, 50)}")
    if (
        split != "random"
        and isinstance(model, MatrixFactorization)
        and (seen := model._count_trained_on(test))
    ):
        notify(f"{seen:,} of the scored rows repeat a pair that was trained on, which may flatter the score")
    result |= {"train_rows": count_rows(training), "test_rows": count_rows(test), "split": split}
    result |= {"epochs": model.epochs_, "train_seconds": round(seconds, 3)}
    result["settings"] = model.settings_
    metrics, text = scores(model, test, k, required=False)  # an undefined one must not cost the trained model
    scored = f"held-out rows ({_HELD_OUT[split]})" if split else "test rows"
    epochs = f"{model.epochs_} epoch{'s' * (model.epochs_ > 1)}"
    lines = [
        f"Trained {model._kind} on {count_rows(training):,} rows for {epochs} in {seconds:.1f} s.",
        f"On {count_rows(test):,} {scored}: {text}",
    ]

    del training, test
    if arguments.out and split:
        model._train_on_all(data, Run(model.epochs_, "training", distributed=True))
    with _failing_together():
        if arguments.out and dist.rank() == 0:
            model.save(arguments.out)
            lines.append(f"Saved to {arguments.out}, trained on all {n_rows:,} rows.")
        if arguments.plot and dist.rank() == 0:
            plot_history(model, arguments.plot)
    return result | metrics, "\n".join(lines)


def _check_split(arguments: Namespace) -> None:
    if arguments.test and arguments.split:
        raise ValueError("--split doesn't apply with --test, which gives the rows to score")
    if arguments.time is not None and arguments.split != "time":
        raise ValueError("--time applies only to --split time")


def _time_column(frame: pd.DataFrame, model: Model, wanted: str | None) -> str:
    if wanted is not None:
        return required(frame, wanted, "time")
    sample = sample_of(frame)
    others = [name for name in frame if name not in model.columns_.values() and frame[name].dtype.kind != "O"]
    names = [name for name in names_of(sample[others]) if is_time(column(sample, name))]
    if len(names) != 1:
        found = f"any of {listed(names)} could be it" if names else f"none of {listed(frame)} looks like one"
        raise complain(frame, f"--split time needs a time column, and {found}; name it with --time")
    say(f"splitting by the time in {listed(names)}")
    return names[0]


def _held_out(model: Model, data: Dataset, times: pd.Series | None, split: str, source: str) -> np.ndarray:
    """Which rows to score."""
    if (n_rows := count_rows(data)) < 5:
        raise ValueError(f"{source} has only {n_rows} rows; holding out a fifth needs 5")
    if times is not None:
        order = moments(times.iloc[data[KEPT]] if KEPT in data else times)
        cut = np.partition(order, n_rows - n_rows // 5)[n_rows - n_rows // 5]
        # Rows of one moment stay together, on the side that comes nearer to a fifth.
        sides = [held for held in (order >= cut, order > cut) if 0 < held.sum() < n_rows]
        if not sides:
            raise ValueError(f"{source}: all rows have the same time, so --split time can't divide them")
        return min(sides, key=lambda held: abs(held.sum() - n_rows / 5))
    held = hold_out(model._keys(data), n_rows // 5, np.random.default_rng([model.seed, 0, 5]))
    if not held.any():
        raise ValueError(
            f"{source} has fewer than 5 different pairs, and repeats of a pair are held out together"
        )
    return held


def _description(model: Model) -> str:
    parts = [f"{role} {listed([name])}" for role, name in model.columns_.items()]
    if isinstance(model, ClickModel):
        for kind in ("numeric", "categorical", "list"):
            if names := [name for name in model.features_ if model.features_[name] == kind]:
                parts.append(f"{kind} {listed(names, 50)}")
    return f"{model._kind} with {'; '.join(parts)}"
