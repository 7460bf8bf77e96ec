"""The flags that several commands share."""

from __future__ import annotations

import warnings
from argparse import Namespace
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from sparse_grad.recsys import Dataset, DataWarning, Schema, Table, TableReader

ROLES = ("user", "item", "rating", "label")
COLUMNS = (*ROLES, "categorical", "numeric", "ignore", "weight", "dislikes")
SETTINGS = (
    "seed",
    "epochs",
    "dim",
    "lr",
    "batch_size",
    "l2",
    "alpha",
    "prior",
    "bins",
    "weight_power",
    "max_rows",
)
_DIALECT = ("separator", "header", "encoding", "format")
_FOR_EVERY_FILE = ("decimal", "skip_bad_rows")


def flag(name: str) -> str:
    """An argument as the command line spells it."""
    return "-k" if name == "k" else f"--{name.replace('_', '-')}"


def given(arguments: Namespace, names: tuple[str, ...]) -> dict[str, Any]:
    """Those of the flags `names` that have a value."""
    return {name: getattr(arguments, name) for name in names if getattr(arguments, name, None) is not None}


def reader(path: str, arguments: Namespace, columns: Sequence[str] | None = None) -> TableReader:
    """A file, to be read as the flags say. `columns` are those of training."""
    options = given(arguments, (*_DIALECT, *_FOR_EVERY_FILE))
    named = given(arguments, (*ROLES, "weight")).values()
    if path == getattr(arguments, "file", None) and not all(name.isdecimal() for name in named):
        options.setdefault("header", True)  # a column can't be named without a header
    return TableReader(path, columns=columns, **options)


def side_table(path: str, arguments: Namespace) -> Table:
    """Features or titles. They may be saved otherwise than FILE, so its flags only settle their doubts."""
    if "file" in arguments and given(arguments, _DIALECT):
        with suppress(ValueError, DataWarning), warnings.catch_warnings():
            if arguments.encoding:
                warnings.filterwarnings("error", ".*--encoding", DataWarning)
            table = TableReader(path, **given(arguments, _FOR_EVERY_FILE)).read()
            if not arguments.separator or arguments.separator not in str(table.frame.iat[0, 0]):
                return table
    return reader(path, arguments).read()


def list_length(schema: Schema, kind: str, arguments: Namespace) -> int:
    """The value of -k."""
    if arguments.k is None:
        return 10
    if schema.target is not None:
        raise ValueError(f"-k doesn't apply to {kind}, which is not scored by lists of items")
    if arguments.k < 1:
        raise ValueError(f"k must be a whole number of at least 1, got {arguments.k}")
    return arguments.k


def skipped_rows(file: TableReader, table: Table, used: Dataset) -> dict[str, int]:
    """With --skip-bad-rows, an entry for the result: how many rows of a file were not among those used."""
    return {"skipped_rows": file.skipped_rows + len(table) - len(used)} if file.skip_bad_rows else {}
