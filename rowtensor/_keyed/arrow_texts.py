"""The keys of text that Arrow holds, for pandas too. Neither library is imported: the caller has done so."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from .._kernels import hash_arrow_texts

# Bytes in an offset or a view, for each type of text.
_WIDTHS = {
    "string": 4,
    "binary": 4,
    "large_string": 8,
    "large_binary": 8,
    "string_view": 16,
    "binary_view": 16,
}


def arrow_keys(given: Any, name: str) -> np.ndarray | None:
    """The keys of a column of text, or None if `given` is something else."""
    arrow, pandas = sys.modules.get("pyarrow"), sys.modules.get("pandas")
    if arrow is None:
        return None
    codes = None
    if pandas is not None:
        if isinstance(given, pandas.Series | pandas.Index) and not isinstance(given, pandas.MultiIndex):
            given = given.array
        if isinstance(given, pandas.Categorical) and not isinstance(given.categories, pandas.MultiIndex):
            given, codes = given.categories.array, given.codes
        if isinstance(given, pandas.arrays.ArrowExtensionArray):
            given = given.__arrow_array__()
    if not isinstance(given, arrow.Array | arrow.ChunkedArray):
        return None
    is_coded = isinstance(given.type, arrow.DictionaryType)
    width = _WIDTHS.get(str(given.type.value_type if is_coded else given.type))
    chunks = [given] if isinstance(given, arrow.Array) else given.chunks
    if width is None or (codes is not None and (is_coded or len(chunks) != 1)):
        return None
    keys, start = np.empty(len(given if codes is None else codes), np.int64), 0
    if codes is not None:
        _refuse_nulls(codes < 0, name, 0)
        _hash(chunks[0], width, codes, keys, name, 0)
        return keys
    for chunk in chunks:
        if chunk.null_count:
            _refuse_nulls(np.asarray((chunk.indices if is_coded else chunk).is_null()), name, start)
        texts, picks = (chunk.dictionary, chunk.indices.to_numpy()) if is_coded else (chunk, None)
        _hash(texts, width, picks, keys[start : start + len(chunk)], name, start)
        start += len(chunk)
    return keys


def _hash(texts: Any, width: int, picks: np.ndarray | None, keys: np.ndarray, name: str, start: int) -> None:
    if picks is not None:
        picks = np.require(picks, np.int64, ["C", "A"])
    hashed = hash_arrow_texts(texts.buffers()[1:], width, texts.offset, len(texts), picks, keys)
    if hashed < len(keys):
        raise ValueError(f"{name}[{start + hashed}] lies outside the buffers of its Arrow array")
    if picks is not None and texts.null_count:
        _refuse_nulls(np.asarray(texts.is_null())[picks], name, start)


def _refuse_nulls(is_null: np.ndarray, name: str, start: int) -> None:
    if is_null.any():
        position = start + is_null.argmax()
        raise TypeError(f"{name}[{position}] is null; {name} can't be null, floats or of mixed kinds")
