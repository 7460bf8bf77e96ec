"""The flags that several commands share."""

from __future__ import annotations

from argparse import Namespace
from typing import Any

import pandas as pd

from .._io.reader import read_table
from .._models.base import Model, check_k
from .._models.ranking import RankingModel

ROLES = ("user", "item", "rating", "label")
FEATURES = ("user_features", "item_features")


def given(arguments: Namespace, names: tuple[str, ...]) -> dict[str, Any]:
    """Those of the flags `names` that have a value."""
    return {name: getattr(arguments, name) for name in names if getattr(arguments, name, None) is not None}


def read(path: str, arguments: Namespace) -> pd.DataFrame:
    """A file, read as the flags say."""
    header = arguments.header
    if header is None and any(not name.isdecimal() for name in given(arguments, (*ROLES, "weight")).values()):
        header = True if path == arguments.file else None  # a column can't be named without a header
    settings = given(arguments, ("separator", "encoding", "decimal", "format", "skip_bad_rows"))
    return read_table(path, header=header, **settings)


def list_length(model: Model, arguments: Namespace) -> int:
    """The value of -k."""
    if arguments.k is not None and not isinstance(model, RankingModel):
        raise ValueError(f"-k doesn't apply to {model._kind}, which is not scored by lists of items")
    return check_k(10 if arguments.k is None else arguments.k)


def skipped_rows(frame: pd.DataFrame, n_used: int, arguments: Namespace) -> dict[str, int]:
    """With --skip-bad-rows, an entry for the result: how many rows of a file were not among those used."""
    count = frame.attrs.get("skipped_rows", 0) + len(frame) - n_used
    return {"skipped_rows": count} if arguments.skip_bad_rows else {}
