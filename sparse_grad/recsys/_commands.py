"""What the commands of `sparse-grad` do."""

from __future__ import annotations

import errno
import json
import os
import sys
import time
import warnings
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from tqdm import tqdm

from sparse_grad import distributed as dist

from ._clicks import ClickModel
from ._demo import demo
from ._model import Model, NothingToScoreError, count_rows, select_rows
from ._notices import DataWarning, listed, notify
from ._plot import check_plot_path, plot_history
from ._reader import read_table
from ._roles import guess_roles, is_unnamed, names_of, usual
from ._training import DivergedError
from ._user_item import UserItemModel

Report = tuple[dict[str, Any], str]
"""A command's result, for --json and for reading."""

_ROLES = ("user", "item", "rating", "label")
_SETTINGS = (*_ROLES, "categorical", "numeric", "ignore", "seed", "epochs", "dim", "lr", "batch_size")


def run(arguments: Namespace) -> None:
    """Carry out a parsed command line. Under `mpiexec` only the first rank prints."""
    command = {"demo": demo, "train": _train, "evaluate": _evaluate, "recommend": _recommend}[
        arguments.command
    ]
    with warnings.catch_warnings():
        warnings.simplefilter("default", DataWarning)
        warnings.showwarning = lambda message, *_, **__: _say(f"note: {message}")  # type: ignore[misc]
        try:
            result, text = command(arguments)
        except DivergedError:
            if dist.rank() == 0:
                raise
            raise SystemExit(2) from None
    if dist.rank() == 0:
        # Ids that the terminal's encoding lacks are escaped, not an error after all the work.
        encoding = sys.stdout.encoding or "utf-8"
        text = text.encode(encoding, "backslashreplace").decode(encoding)
        print(json.dumps(result, allow_nan=False) if arguments.json else text)


def _say(message: str) -> None:
    if dist.rank() == 0:
        tqdm.write(message, file=sys.stderr)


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


def _read(path: str, arguments: Namespace) -> pd.DataFrame:
    header = arguments.header
    if header is None and any(not name.isdecimal() for name in _given(arguments, _ROLES).values()):
        header = True if path == arguments.file else None  # a column can't be named without a header
    return read_table(path, header=header, **_given(arguments, ("separator", "encoding", "decimal")))


def _given(arguments: Namespace, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: getattr(arguments, name) for name in names if getattr(arguments, name) is not None}


def _fitting_kind(frame: pd.DataFrame, settings: dict[str, Any]) -> str:
    """The model that the flags, or else the columns, call for."""
    if settings.keys() & {"label", "categorical", "numeric", "ignore"}:
        return "fm"
    if "rating" in settings:
        return "mf"
    if is_unnamed(names_of(frame)):
        roles = guess_roles(frame, for_clicks=False)
        if not roles and not settings.keys() & {"user", "item"} and guess_roles(frame, for_clicks=True):
            return "fm"
        return "bpr" if frame.shape[1] == 2 or (roles and "rating" not in roles) else "mf"
    has_ids = all(role in settings or usual(frame, role) for role in ("user", "item"))
    if (
        usual(frame, "label")
        and not settings.keys() & {"user", "item"}
        and not (has_ids and usual(frame, "rating"))
    ):
        return "fm"
    if usual(frame, "rating") or not has_ids:
        return "mf"
    if frame.shape[1] > 2:
        notify(
            "no column is named like a rating, so every row counts as a positive; if one is, give --rating"
        )
    return "bpr"


def _new_model(frame: pd.DataFrame, arguments: Namespace) -> Model:
    settings = _given(arguments, _SETTINGS)
    kind = arguments.model or _fitting_kind(frame, settings)
    model = Model._kinds[kind]()  # type: ignore[call-arg]
    if foreign := sorted(settings.keys() - model.get_params().keys()):
        raise ValueError(f"--{foreign[0]} doesn't apply to --model {kind}")
    return model.set_params(**settings)


def _check_outputs(arguments: Namespace) -> None:
    """Fail before the training, not after it."""
    for flag, name in _given(arguments, ("test", "out", "plot")).items():
        if not name:  # as an unset shell variable gives
            raise ValueError(f"--{flag} is empty")
    taken = {os.path.realpath(path) for path in _given(arguments, ("file", "test")).values()}
    for flag, name in _given(arguments, ("out", "plot")).items():
        path = Path(os.path.realpath(name))
        if str(path) in taken:
            raise ValueError(f"--{flag} {name} would overwrite another file of this command")
        taken.add(str(path))
        if path.is_dir():
            raise IsADirectoryError(errno.EISDIR, f"--{flag} is a directory", name)
        if not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
            raise OSError(errno.EACCES, f"the directory for --{flag} is missing or not writable", name)
    if arguments.plot:
        check_plot_path(arguments.plot)


def _train(arguments: Namespace) -> Report:
    with _failing_together():
        if dist.rank() == 0:
            _check_outputs(arguments)
        frame = _read(arguments.file, arguments)
        model = _new_model(frame, arguments)
        started = time.perf_counter()
        data = model._prepare(frame, None)
        seconds = time.perf_counter() - started
        del frame
        if arguments.test:
            training, test = data, model._dataset(_read(arguments.test, arguments), None, {})
        else:
            held = np.zeros(count_rows(data), bool)
            held[4::5] = True
            if not held.any():
                raise ValueError(
                    f"{arguments.file} has only {len(held)} rows; holding out every fifth needs 5"
                )
            training, test = select_rows(data, ~held), select_rows(data, held)
    _say(_description(model))

    started = time.perf_counter()
    model._fit(training, progress=True, distributed=True)
    seconds += time.perf_counter() - started
    if isinstance(model, ClickModel) and (codes := model._encoder.numeric_categories):
        _say(f"also as categories, since their numbers act like codes: {listed(codes, 50)}")
    result = {"model": model._kind, "rows": count_rows(data), "train_rows": count_rows(training)}
    result |= {"test_rows": count_rows(test), "epochs": model.epochs_, "train_seconds": round(seconds, 3)}
    metrics = _metrics(model, test)
    scored = "test rows" if arguments.test else "held-out rows (every fifth)"
    epochs = f"{model.epochs_} epoch{'s' * (model.epochs_ > 1)}"
    lines = [
        f"Trained {model._kind} on {count_rows(training):,} rows for {epochs} in {seconds:.1f} s.",
        f"On {count_rows(test):,} {scored}: {_in_words(metrics)}",
    ]

    del training, test
    if arguments.out and not arguments.test:
        model._train_on_all(data, model.epochs_, progress=True, distributed=True)
    with _failing_together():
        if arguments.out and dist.rank() == 0:
            model.save(arguments.out)
            lines.append(f"Saved to {arguments.out}, trained on all {count_rows(data):,} rows.")
        if arguments.plot and dist.rank() == 0:
            plot_history(model, arguments.plot)
    return result | metrics, "\n".join(lines)


def _metrics(model: Model, test: dict[str, Any]) -> dict[str, float | None]:
    """The metrics, with None for any that the rows leave undefined: that must not cost the trained model."""
    undefined: dict[str, float | None] = dict.fromkeys(model._metrics)
    try:
        return undefined | model._scorer(test, validating=False)()
    except NothingToScoreError as error:
        notify(str(error))
        return undefined


def _description(model: Model) -> str:
    parts = [f"{role} {listed([name])}" for role, name in model.columns_.items()]
    if isinstance(model, ClickModel):
        for kind in ("numeric", "categorical"):
            if names := [name for name in model.features_ if model.features_[name] == kind]:
                parts.append(f"{kind} {listed(names, 50)}")
    return f"{model._kind} with {'; '.join(parts)}"


def _in_words(metrics: dict[str, Any]) -> str:
    return ", ".join(
        f"{name} {'undefined' if value is None else f'{value:.4f}'}" for name, value in metrics.items()
    )


def _evaluate(arguments: Namespace) -> Report:
    model = Model.load(arguments.model)  # type: ignore[type-abstract]
    frame = _read(arguments.file, arguments)
    metrics = dict.fromkeys(model._metrics) | model.evaluate(frame, columns=_given(arguments, _ROLES))
    return {
        "model": model._kind,
        "rows": len(frame),
        **metrics,
    }, f"On {len(frame):,} rows: {_in_words(metrics)}"


def _recommend(arguments: Namespace) -> Report:
    model = Model.load(arguments.model)  # type: ignore[type-abstract]
    if not isinstance(model, UserItemModel):
        raise ValueError(f"{arguments.model} is a click model ({model._kind}); recommend needs mf or bpr")
    subject = _given(arguments, ("user", "item"))
    ((role, name),) = subject.items()
    if not name.strip():
        raise ValueError(f"--{role} is empty")
    found = (model.recommend if role == "user" else model.similar_items)(name.strip(), arguments.n)
    items, scores = [str(item) for item in found.iloc[:, 1]], found["score"].tolist()
    width = max(map(len, items), default=0)
    lines = [f"{item:{width}}  {score:.4f}" for item, score in zip(items, scores, strict=True)]
    return {**subject, "items": items, "scores": scores}, "\n".join(
        lines
    ) or "No items are left to recommend."
