"""The commands that use a saved model."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from sparse_grad.recsys import Model, Titles

from .files import check_outputs, check_table_path, write_table
from .options import ROLES, given, list_length, reader, side_table, skipped_rows
from .output import Report, printable, reported, say

_PART_ROWS = 1 << 18


def evaluate(arguments: Namespace) -> Report:
    """Score a model on a file."""
    model = _load(arguments)
    k = list_length(model.schema_, model.kind, arguments)
    table = (file := reader(arguments.file, arguments, model.schema_.names)).read()
    rows = model.schema_.read(table, columns=given(arguments, ROLES))
    scores = model.assess(rows, k=k)
    if all(value is None for value in scores.metrics.values()):
        raise ValueError(f"{arguments.file} has no row that this model can be scored on")
    metrics, text = reported(scores)
    result = {"model": model.kind, "rows": len(rows), **skipped_rows(file, table, rows)}
    return result | metrics, f"On {len(rows):,} rows: {text}"


def predict(arguments: Namespace) -> Report:
    """Write a score for each row of a file."""
    _check_files(arguments)
    model = _load(arguments)
    if model.schema_.features and (foreign := given(arguments, (*ROLES, "titles"))):
        raise ValueError(f"--{next(iter(foreign))} doesn't apply to predict with {model.kind}")
    titles = _titles(model, arguments)
    table = (file := reader(arguments.file, arguments, model.schema_.names)).read()
    rows = model.schema_.read(table, columns=given(arguments, ("user", "item")), purpose="predicting")
    if model.schema_.features:  # the other columns, such as a row's id, say whose score it is
        taken = {*rows.sources.values(), "score"}
        others = [name for name in table.names if name not in taken and not _is_nested(table.frame[name])]
        scored = table.frame[[] if table.is_unnamed else others]
    else:
        scored = table.frame[list(rows.columns.values())].set_axis(list(rows.columns), axis=1)
    result, text = _written(arguments.out, iter([scored.assign(score=model.predict(rows))]), titles)
    return result | skipped_rows(file, table, rows), text


def recommend(arguments: Namespace) -> Report:
    """List the best items for a user or for all users, or those most like an item."""
    if arguments.all and arguments.out is None:
        raise ValueError("--all needs --out, the file to write the lists to")
    _check_files(arguments)
    if arguments.include_met and arguments.item is not None:
        raise ValueError("--include-met applies to --user and --all, not to --item")
    if (model := _load(arguments)).schema_.features:
        raise ValueError(
            f"{arguments.model} is a click model ({model.kind}), which has no items; use predict"
        )
    titles = _titles(model, arguments)
    if model.schema_.target == "rating" and arguments.item is None:
        say(
            "note: this model ranks by predicted rating, which favours little-known items; for the items "
            "that a user is likely to choose, train with --model als"
        )
    best_items = partial(model.recommend, include_met=arguments.include_met)
    if arguments.all:
        users, height = model.users_, max(_PART_ROWS // max(min(arguments.n, len(model.items_)), 1), 1)
        parts = (best_items(users[top : top + height], arguments.n) for top in range(0, len(users), height))
        return _written(arguments.out, parts, titles)

    subject = given(arguments, ("user", "item"))
    ((role, name),) = subject.items()
    if not name.strip():
        raise ValueError(f"--{role} is empty")
    found = (best_items if role == "user" else model.similar_items)(name.strip(), arguments.n)
    if arguments.out:
        return _written(arguments.out, iter([found]), titles, found.columns[1])
    result = {**subject, "items": [str(item) for item in found.iloc[:, 1]], "scores": found["score"].tolist()}
    if titles:
        result["titles"] = titles.of(found.iloc[:, 1]).tolist()
    return result, _as_lines(result) or "No items are left to recommend."


def _load(arguments: Namespace) -> Any:
    return Model.load(arguments.model)  # type: ignore[type-abstract]


def _titles(model: Model, arguments: Namespace) -> Titles | None:
    return Titles(side_table(arguments.titles, arguments), model) if arguments.titles else None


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


def _check_files(arguments: Namespace) -> None:
    check_outputs(arguments, ("model", "file", "titles"), ("out",))
    if arguments.out:
        check_table_path(arguments.out)


def _written(path: str, parts: Iterator[pd.DataFrame], titles: Titles | None, items: str = "item") -> Report:
    def as_table(part: pd.DataFrame) -> pa.Table:
        # An empty column of Python strings would have no type.
        kinds = {name: pa.large_string() if part[name].dtype == np.dtype(object) else None for name in part}
        table = pa.table({name: pa.array(part[name], kind) for name, kind in kinds.items()})
        if titles is None:
            return table
        return table.append_column("title", pa.array(titles.of(part[items]), pa.large_string()))

    n_rows = write_table(path, map(as_table, parts))
    return {"rows": n_rows, "out": path}, f"Wrote {n_rows:,} rows to {printable(path)}."
