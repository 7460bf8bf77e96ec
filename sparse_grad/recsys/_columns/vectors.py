"""Columns whose cells are vectors: arrays of numbers, or text such as "[0.1, -0.2]"."""

from __future__ import annotations

from contextlib import suppress

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from .._notices import option, shown
from .cells import Column, matches
from .lists import has_list_cells, is_list
from .names import names_id, names_vector
from .table import Table

_NUMBER = r"[-+]?(?:(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?|(?i:nan|inf))"
_BETWEEN = r"[\s,;|]+"
_WRAPPING = r"dtype=[\w.]+|(np\.)?(float\d+|array|tensor)\(|[\[\](){}]"
_ABRIDGED = r"(?s)(\w+\()?\[[\s\[]*[-+]?\d.*[\s,]\.\.\.[\s,].*\].*"  # as NumPy prints a long array
_SAMPLE_ROWS = 200
_FEW_NUMBERS = 20


def holds_vectors(table: Table, name: str, text: Column | None = None) -> bool:
    """Whether lists, or a column of `text`, hold amounts, and not the ids of a history or of tags."""
    cells = (
        table.frame[name].dropna() if text is None else pd.Series(text.values[~text.is_missing], name=name)
    )
    sample = table.with_frame(cells.iloc[:: len(cells) // _SAMPLE_ROWS + 1].to_frame())
    if text is not None and matches(sample[name].text, _ABRIDGED).any():
        return True  # to be refused
    numbers, lengths = _numbers(sample, name)
    if (is_read := lengths > 0).sum() < max(0.9 * np.count_nonzero(lengths), 1) or lengths.max() < 2:
        return False
    if names_vector(name) or names_id(name):
        return names_vector(name)
    n_values, has_fractions = len(np.unique(numbers)), bool((numbers[np.isfinite(numbers)] % 1).any())
    if np.ptp(lengths[is_read]):  # unless a few sizes or the like come again and again
        return has_fractions and n_values > len(numbers) / 2
    if has_fractions:
        return bool(lengths.max() > 3 or n_values > _FEW_NUMBERS)
    # Whole numbers may be quantized. Ids are seldom small and negative, and don't repeat but for a padding.
    ordered = np.sort(numbers.reshape(is_read.sum(), -1))
    repeats = ((np.diff(ordered) == 0) & (ordered[:, 1:] != 0)).any(axis=1).mean() > 0.5
    return bool(np.abs(numbers).max() < 256 and (numbers.min() < -1 or numbers.max() <= 1 or repeats))


def read_vectors(table: Table, name: str) -> np.ndarray:
    """A row of float32 for each cell, or of NaN for a missing one. Without any vector, the rows are empty."""
    numbers, lengths = _numbers(table, name)
    width = int(np.bincount(lengths[lengths > 0], minlength=1).argmax())
    owners = np.repeat(np.arange(len(lengths)), np.maximum(lengths, 0))
    unknown = np.bincount(owners[~np.isfinite(numbers)], minlength=len(lengths))
    is_whole = (lengths == width) & (unknown == 0)
    is_missing = (lengths == 0) | (np.bincount(owners[np.isnan(numbers)], minlength=len(lengths)) == lengths)
    if (is_bad := ~is_whole & ~is_missing).any():
        text = [
            shown(cell, 40)[1:-1] if bad else None
            for cell, bad in zip(table.frame[name], is_bad, strict=True)
        ]
        bad = table.column_of(pd.Series(text, table.frame.index, object, name))
        vector = f"a vector of {width} finite numbers" if width else "a vector"
        problem = f"is not {vector}; mend it or give {option('ignore')}"
        bad.reject(np.ones(len(bad.values), bool), problem)
    vectors = np.full((len(lengths), width), np.nan, np.float32)
    vectors[is_whole] = numbers[is_whole[owners]].reshape(is_whole.sum(), width)
    return vectors


def _numbers(table: Table, name: str) -> tuple[np.ndarray, np.ndarray]:
    """All the cells' numbers, and how many each has: 0 if it is missing, and -1 if it holds anything else."""
    read = _numbers_in_lists if has_list_cells(table.frame[name]) else _numbers_in_text
    with np.errstate(over="ignore"):
        return read(table, name)


def _numbers_in_lists(table: Table, name: str) -> tuple[np.ndarray, np.ndarray]:
    parts, lengths = [np.zeros(0, np.float32)], np.zeros(len(table), np.int64)
    for row, cell in enumerate(table.frame[name]):
        lengths[row] = -1 if is_list(cell) or not pd.isna(cell) else 0
        if is_list(cell):
            with suppress(TypeError, ValueError):  # words, or a set
                parts.append(np.asarray(cell, np.float32).ravel())
                lengths[row] = len(parts[-1])
    return np.concatenate(parts), lengths


def _numbers_in_text(table: Table, name: str) -> tuple[np.ndarray, np.ndarray]:
    cells = table[name].categories()
    text = pc.utf8_trim(pc.replace_substring_regex(cells.text, _WRAPPING, " "), " \t\n,;|")
    is_read = matches(text, f"{_NUMBER}({_BETWEEN}{_NUMBER})*")
    lists = pc.split_pattern_regex(pc.if_else(pa.array(is_read), text, None), _BETWEEN)
    lengths = np.where(matches(text, ""), 0, np.asarray(pc.list_value_length(lists).fill_null(-1)))
    lists = lists.cast(pa.large_list(pa.float64())).take(pa.array(cells.codes, mask=cells.codes < 0))
    return np.asarray(lists.flatten(), np.float32), np.append(lengths, 0)[cells.codes]
