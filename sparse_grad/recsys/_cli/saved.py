"""The commands that use a saved model."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from .._columns.roles import all_named, column, is_unnamed, names_of, roles_again
from .._models.base import Model, count_rows
from .._models.clicks import ClickModel
from .._models.mf import MatrixFactorization
from .._models.user_item import UserItemModel
from .._notices import notify
from .files import check_outputs, check_table_path, write_table
from .options import ROLES, given, list_length, read, skipped_rows
from .output import Report, printable, scores
from .titles import Titles

_PART_ROWS = 1 << 18


def evaluate(arguments: Namespace) -> Report:
    """Score a model on a file."""
    model = Model.load(arguments.model)  # type: ignore[type-abstract]
    k, frame = list_length(model, arguments), read(arguments.file, arguments)
    data = model._rows_to_score(frame, None, given(arguments, ROLES))
    metrics, text = scores(model, data, k, required=True)
    result = {
        "model": model._kind,
        "rows": count_rows(data),
        **skipped_rows(frame, count_rows(data), arguments),
    }
    return result | metrics, f"On {count_rows(data):,} rows: {text}"


def predict(arguments: Namespace) -> Report:
    """Write a score for each row of a file."""
    titles = _check_files(arguments)
    model, frame = Model.load(arguments.model), read(arguments.file, arguments)  # type: ignore[type-abstract]
    if isinstance(model, ClickModel):
        if foreign := given(arguments, (*ROLES, "titles")):
            raise ValueError(f"--{next(iter(foreign))} doesn't apply to predict with {model._kind}")
        # The columns that are no features, such as a row's id, say whose score it is.
        taken = {*all_named(frame, model.features_).values(), "score"}
        others = [] if is_unnamed(names_of(frame)) else [name for name in frame if name not in taken]
        scored = frame[[name for name in others if not _is_nested(frame[name])]].assign(
            score=model.predict(frame)
        )
    else:
        assert isinstance(model, UserItemModel)
        wanted = {"user": arguments.user, "item": arguments.item}
        roles = roles_again(frame, wanted, model.columns_, model._trained_on)
        rows = (model._rows(role, column(frame, name).ids()) for role, name in roles.items())
        scored = frame[list(roles.values())].set_axis(list(roles), axis=1).assign(score=model._predict(*rows))
    result, text = _written(arguments.out, iter([scored]), titles)
    return result | skipped_rows(frame, len(frame), arguments), text


def recommend(arguments: Namespace) -> Report:
    """List the best items for a user or for all users, or those most like an item."""
    if arguments.all and arguments.out is None:
        raise ValueError("--all needs --out, the file to write the lists to")
    titles, model = _check_files(arguments), Model.load(arguments.model)  # type: ignore[type-abstract]
    if not isinstance(model, UserItemModel):
        raise ValueError(
            f"{arguments.model} is a click model ({model._kind}), which has no items; use predict"
        )
    if isinstance(model, MatrixFactorization) and arguments.item is None:
        notify(
            "this model ranks by predicted rating, which favours little-known items; for the items that a "
            "user is likely to choose, train with --model als"
        )
    if arguments.all:
        users, height = model.users_, max(_PART_ROWS // model._length(arguments.n), 1)
        parts = (
            model.recommend(users[top : top + height], arguments.n) for top in range(0, len(users), height)
        )
        return _written(arguments.out, parts, titles)

    subject = given(arguments, ("user", "item"))
    ((role, name),) = subject.items()
    if not name.strip():
        raise ValueError(f"--{role} is empty")
    found = (model.recommend if role == "user" else model.similar_items)(name.strip(), arguments.n)
    if arguments.out:
        return _written(arguments.out, iter([found]), titles, found.columns[1])
    result = {**subject, "items": [str(item) for item in found.iloc[:, 1]], "scores": found["score"].tolist()}
    if titles:
        result["titles"] = titles.of(found.iloc[:, 1]).to_pylist()
    return result, _as_lines(result) or "No items are left to recommend."


def _is_nested(cells: pd.Series) -> bool:
    return isinstance(cells.dtype, pd.ArrowDtype) and pa.types.is_nested(cells.dtype.pyarrow_dtype)


def _as_lines(result: dict[str, Any]) -> str:
    items = [printable(item) for item in result["items"]]
    width, rows = max(map(len, items), default=0), zip(items, result["scores"], strict=True)
    lines = [f"{item:{width}}  {score:.4f}" for item, score in rows]
    titles = result.get("titles", [None] * len(lines))
    return "\n".join(
        f"{line}  {printable(title)}" if title else line for line, title in zip(lines, titles, strict=True)
    )


def _check_files(arguments: Namespace) -> Titles | None:
    """Check --out, and read --titles."""
    check_outputs(arguments, ("model", "file", "titles"), ("out",))
    if arguments.out:
        check_table_path(arguments.out)
    return Titles(arguments.titles) if arguments.titles else None


def _written(path: str, parts: Iterator[pd.DataFrame], titles: Titles | None, items: str = "item") -> Report:
    def as_table(part: pd.DataFrame) -> pa.Table:
        # An empty column of Python strings would have no type.
        kinds = {name: pa.large_string() if part[name].dtype == np.dtype(object) else None for name in part}
        table = pa.table({name: pa.array(part[name], kind) for name, kind in kinds.items()})
        return table if titles is None else table.append_column("title", titles.of(part[items]))

    n_rows = write_table(path, map(as_table, parts))
    return {"rows": n_rows, "out": path}, f"Wrote {n_rows:,} rows to {printable(path)}."
