"""`sparse-grad train --online`."""

from __future__ import annotations

import signal
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import chain
from typing import Any

from tqdm import tqdm

import rowtensor as rt
from sparse_grad import distributed as dist
from sparse_grad.recsys import DLRM, DivergedError, FactorizationMachine, Model, RunningScores, choose_model

from .options import COLUMNS, SETTINGS, flag, given, reader
from .output import Report, described, reported, say
from .plot import plot_online

_NOT_ONLINE = ("split", "time", "epochs", "k", "user_features", "item_features")
_SAVE_EVERY = 300.0  # seconds

ClickModel = FactorizationMachine | DLRM


def check_online(arguments: Namespace) -> None:
    """Raise for what can't go with --online."""
    if dist.size() > 1:
        raise ValueError(
            f"--online learns the rows in their order, in one process, but mpiexec started {dist.size()}"
        )
    if foreign := list(given(arguments, _NOT_ONLINE)):
        raise ValueError(f"{flag(foreign[0])} doesn't apply with --online")
    if arguments.save_every is not None and not (arguments.out and arguments.save_every >= 0):
        raise ValueError(f"--save-every needs --out and at least 0 seconds, got {arguments.save_every}")


def train_online(arguments: Namespace) -> Report:
    """Learn a file in one pass, scoring each row first. Whatever was learned is saved."""
    model, scores, started = _model(arguments), RunningScores(), time.perf_counter()
    columns = model.schema_.names if arguments.resume else None
    file = reader(arguments.file, arguments, columns)
    # Opened now, so that a wrong name doesn't show only after the work.
    test = arguments.test and reader(arguments.test, arguments, columns or file.schema.names)
    with _command_settings(), closing(model.iter_fit(file, scores)) as batches:
        with _saving_at(KeyboardInterrupt, model, scores, arguments.out):
            if any(each.rows for each in batches):  # the first batch
                say(f"{model.kind} with {described(model.schema_)}")
            # Now, when a mistake in it costs no work and changes no file.
            test_rows = model.schema_.read(test.read()) if test and scores.rows else None
        with _saving_at((KeyboardInterrupt, ValueError, OSError), model, scores, arguments.out):
            _learn(model, chain([scores], batches), arguments)
            seconds = time.perf_counter() - started
        if not scores.rows:
            raise ValueError(f"{arguments.file}: every row has a bad cell")
        with _saving_at(KeyboardInterrupt, model, scores, arguments.out):
            saved = _saved(model, scores, arguments.out)

    result: dict[str, Any] = {"model": model.kind, "rows": scores.rows, "rows_learned": model.rows_learned_}
    if arguments.skip_bad_rows:
        result["skipped_rows"] = file.skipped_rows + scores.skipped_rows
    result |= {"train_seconds": round(seconds, 3), "settings": model.settings_}
    metrics, text = reported(scores.assessment())
    result |= metrics | {"mean_prediction": scores.mean_prediction, "click_rate": scores.click_rate}
    skipped = f", and skipped {result['skipped_rows']:,}" if result.get("skipped_rows") else ""
    lines = [
        f"Trained {model.kind} on {scores.rows:,} rows in one pass in {seconds:.1f} s{skipped}.",
        f"On each row before it was learned: {text}",
        f"Mean prediction {scores.mean_prediction:.4g}, click rate {scores.click_rate:.4g}.",
    ]
    if test_rows is not None:
        metrics, text = reported(model.assess(test_rows))
        result["test"] = {"rows": len(test_rows), **metrics}
        lines.append(f"On {len(test_rows):,} test rows: {text}")
    if arguments.plot:
        plot_online(scores, arguments.plot)
    return result, "\n".join([*lines, saved])


def _model(arguments: Namespace) -> ClickModel:
    model = Model.load(arguments.resume) if arguments.resume else choose_model(None, arguments.model or "fm")
    if not isinstance(model, ClickModel):
        raise ValueError(f"--online and --resume are for the click models, fm and dlrm, not for {model.kind}")
    if arguments.model not in (None, model.kind):
        raise ValueError(f"--model is {arguments.model}, but {arguments.resume} holds {model.kind}")
    settings = given(arguments, (*COLUMNS, *SETTINGS))
    choose_model(None, model.kind, **settings)  # which names a flag that doesn't apply
    return model.set_params(**settings)


@contextmanager
def _command_settings() -> Iterator[None]:
    """Take SIGTERM for Ctrl-C, and leave the cores of the two threads that read ahead to them."""
    threads, handler = rt.get_num_threads(), signal.signal(signal.SIGTERM, signal.default_int_handler)
    rt.set_num_threads(max(1, threads - 2))  # a kernel's threads spin between its calls
    try:
        yield
    finally:
        rt.set_num_threads(threads)
        signal.signal(signal.SIGTERM, handler)


@contextmanager
def _saving_at(errors: Any, model: ClickModel, scores: RunningScores, path: str | None) -> Iterator[None]:
    try:
        yield
    except DivergedError:
        raise
    except errors:
        say(f"Learned {scores.rows:,} rows. {_saved(model, scores, path)}")
        raise


def _learn(model: ClickModel, batches: Iterator[RunningScores], arguments: Namespace) -> None:
    interval = _SAVE_EVERY if arguments.save_every is None else arguments.save_every
    due, counted, reported_rows = time.monotonic() + interval, 0, 0
    with tqdm(desc="learning", unit=" rows", unit_scale=True, leave=False, disable=None) as bar:
        for scores in batches:
            bar.set_postfix(logloss=f"{scores.log_loss:.4f}", refresh=False)
            bar.update(scores.rows - counted)
            counted = scores.rows
            if time.monotonic() >= due and scores.rows > reported_rows:
                saved = f" {_saved(model, scores, arguments.out)}" if arguments.out else ""
                say(f"Learned {scores.rows:,} rows so far, with logloss {scores.log_loss:.4f}.{saved}")
                due, reported_rows = time.monotonic() + interval, scores.rows


def _saved(model: ClickModel, scores: RunningScores, path: str | None) -> str:
    """Save if there is something new, and return a sentence on that."""
    if not path or not scores.rows:
        return "Nothing is saved." if path else "Without --out, the model is not saved."
    model.save(path)
    return f"Saved to {path}, trained on {model.rows_learned_:,} rows in all."
