"""`sparse-grad train`."""

from __future__ import annotations

import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyarrow as pa

from sparse_grad import distributed as dist
from sparse_grad.recsys import Model, Table, choose_model

from .._notices import listed
from .files import check_outputs
from .online import check_online, train_online
from .options import COLUMNS, SETTINGS, flag, given, list_length, reader, side_table, skipped_rows
from .output import Report, described, reported, say
from .plot import check_plot_path, plot_history

_FEATURES = ("user_features", "item_features")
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
    check_outputs(arguments, ("file", "test", *_FEATURES), ("out", "plot"))
    check_outputs(arguments, ("resume",), ("plot",))  # --out may replace it
    if arguments.plot:
        check_plot_path(arguments.plot)


def train(arguments: Namespace) -> Report:
    """Train a model, score it, and save it."""
    if arguments.online or arguments.resume is not None:
        with _failing_together():
            check_online(arguments)
            _check_outputs(arguments)
        return train_online(arguments)
    split = None if arguments.test else arguments.split or "random"
    with _failing_together():
        _check_flags(arguments)
        if dist.rank() == 0:
            _check_outputs(arguments)
        table = (file := reader(arguments.file, arguments)).read()
        model = _new_model(table, arguments)
        features: dict[str, Any] = {
            name: side_table(path, arguments) for name, path in given(arguments, _FEATURES).items()
        }
        started = time.perf_counter()
        rows = model.prepare(table, time=split == "time" and (arguments.time or True))
        seconds, n_rows = time.perf_counter() - started, len(rows)
        result = {"model": model.kind, "rows": n_rows, **skipped_rows(file, table, rows)}
        del file, table  # the text is most of the memory
        pa.default_memory_pool().release_unused()
        k = list_length(rows.schema, model.kind, arguments)
        if split is None:
            training, test = (
                rows,
                rows.schema.read(reader(arguments.test, arguments, rows.schema.names).read()),
            )
        else:
            training, test = rows.split(split, seed=model.seed)
        if split == "time" and arguments.time is None:
            say(f"splitting by the time in {listed([rows.columns['time']])}")
        if not arguments.out:
            del rows
    say(f"{model.kind} with {described(training.schema)}")

    started = time.perf_counter()
    model.fit(training, **features, progress=True, distributed=True)
    seconds += time.perf_counter() - started
    if codes := getattr(model, "codes_", None):
        say(f"also as categories, since their numbers act like codes: {listed(codes, 50)}")
    result |= {"train_rows": len(training), "test_rows": len(test), "split": split}
    result |= {"epochs": model.epochs_, "train_seconds": round(seconds, 3), "settings": model.settings_}
    metrics, text = reported(model.assess(test, k=k))
    scored = f"held-out rows ({_HELD_OUT[split]})" if split else "test rows"
    epochs = f"{model.epochs_} epoch{'s' * (model.epochs_ > 1)}"
    lines = [
        f"Trained {model.kind} on {len(training):,} rows for {epochs} in {seconds:.1f} s.",
        f"On {len(test):,} {scored}: {text}",
    ]

    del training, test
    if arguments.out and split:
        model.refit(rows, progress=True, distributed=True)
    with _failing_together():
        if arguments.out and dist.rank() == 0:
            model.save(arguments.out)
            lines.append(f"Saved to {arguments.out}, trained on all {n_rows:,} rows.")
        if arguments.plot and dist.rank() == 0:
            plot_history(model, arguments.plot)
    return result | metrics, "\n".join(lines)


def _check_flags(arguments: Namespace) -> None:
    if foreign := list(given(arguments, ("max_rows", "save_every"))):
        raise ValueError(f"{flag(foreign[0])} applies only with --online")
    if arguments.test and arguments.split:
        raise ValueError("--split doesn't apply with --test, which gives the rows to score")
    if arguments.time is not None and arguments.split != "time":
        raise ValueError("--time applies only to --split time")


def _new_model(table: Table, arguments: Namespace) -> Model:
    features = list(given(arguments, _FEATURES))
    kind = arguments.model or ("two-tower" if features else None)
    if features and kind != "two-tower":
        raise ValueError(f"{flag(features[0])} doesn't apply to --model {kind}")
    return choose_model(table, kind, **given(arguments, (*COLUMNS, *SETTINGS)))
