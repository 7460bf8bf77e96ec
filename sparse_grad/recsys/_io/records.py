"""Records with named fields: JSON Lines, a Python dict on each line, or one JSON document."""

from __future__ import annotations

import ast
import json
import re
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa

from .._notices import BadRows, shown
from .limits import CELL_BYTES, check_columns, check_expansion
from .rows import Rows, joined
from .text import COMMENT, Text

_decode = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str).decode  # keeps every digit


def format_of(start: str) -> str | None:
    """The kind of records that a text with this start holds, if any."""
    start = re.sub(rf"\A(\s*{COMMENT}\n){{1,100}}", "", start)
    if re.match(r"\s*\{\s*u?'[^'\n]*'\s*:", start):
        return "dicts"
    if re.match(r"\s*\{.*\},?\s*\n\s*[^\s\],}]", start) and re.match(r'\s*\{\s*"', start):
        return "jsonl"
    return "json" if re.match(r'\s*(\[\s*[{\[]|\{\s*"[^"\n]*"\s*:)', start) else None


def read_json_lines(text: Text) -> Rows:
    """A row for each line."""
    return _read_lines(text, _decode, "a JSON object")


def read_dicts(text: Text) -> Rows:
    """A row for each line. Only literals are read; nothing is run."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*invalid (octal )?escape sequence")
        return _read_lines(text, ast.literal_eval, "a Python dict")


def _read_lines(text: Text, decode: Callable[[str], Any], meaning: str) -> Rows:
    names: dict[Any, Any] = {}
    parts, size, n_rows = [], 0, 0
    for lines, numbers in text.lines(r"\{.*\},?", meaning):
        records = {}
        for line, number in zip(lines.to_pylist(), numbers.tolist(), strict=True):
            try:
                records[number] = dict(decode(line.removesuffix(",")).items())
            except (ValueError, SyntaxError, TypeError, AttributeError, RecursionError, MemoryError):
                text.bad_rows.add(number, f"{shown(line)} is not {meaning}")
        size, n_rows = size + lines.nbytes, n_rows + len(records)
        table = _table(list(records.values()), names, size, n_rows, text.name)
        parts.append(Rows.of(table, np.array(list(records))))
    return joined(parts)


def read_json(text: Text) -> Rows:
    """The rows of an array, perhaps the only one in an object; or an object of columns, as pandas writes."""
    content = text.encoded("".join(text.chunks()), 1, BadRows(text.name, skip=False)).decode()
    try:
        document = _decode(content)
    except json.JSONDecodeError as error:
        raise ValueError(f"{text.name}, line {error.lineno}: not valid JSON: {error.msg}") from None
    except RecursionError:
        raise ValueError(f"{text.name}: the JSON is nested too deeply") from None
    records = _records(document) if isinstance(document, dict) else document
    if not isinstance(records, list) or not all(isinstance(record, dict | list) for record in records):
        raise ValueError(f"{text.name}: the JSON is not an array of objects or of arrays")
    records = [record if isinstance(record, dict) else dict(enumerate(record, 1)) for record in records]
    return Rows.of(_table(records, {}, len(content), len(records), text.name))


def _records(document: dict[str, Any]) -> list[Any]:
    values = list(document.values())
    tables = [each for each in values if isinstance(each, list) and each and isinstance(each[0], dict | list)]
    if len(tables) == 1:
        names = document.get("columns")
        if isinstance(names, list) and all(
            isinstance(row, list) and len(row) == len(names) for row in tables[0]
        ):
            return [dict(zip(map(str, names), row, strict=True)) for row in tables[0]]
        return tables[0]
    if not all(isinstance(each, dict | list) for each in values):
        return [document]
    rows: dict[object, dict[str, Any]] = {}
    for name, column in document.items():
        for key, cell in column.items() if isinstance(column, dict) else enumerate(column):
            rows.setdefault(key, {})[name] = cell
    return list(rows.values())


def _table(
    records: list[dict[Any, Any]], names: dict[Any, Any], size: int, n_rows: int, source: str
) -> pa.Table:
    """`records` as text. They are the last of `n_rows` in `size` bytes, and add to the `names` of those."""
    for record in records:
        names.update(record)
    check_columns(len(names), source)
    check_expansion(size, CELL_BYTES * len(names) * n_rows, source)
    try:
        columns = [pa.array([_cell(record.get(name)) for record in records], pa.string()) for name in names]
        return pa.table(columns, [str(name) for name in names])
    except (ValueError, RecursionError) as error:  # a lone surrogate, say
        raise ValueError(f"{source}: a record holds what is not text: {shown(error, 200)}") from None


def _cell(value: object) -> str | None:
    return None if value is None else str(value).strip()
