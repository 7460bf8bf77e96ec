"""Users' own ids to table rows, and back."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

import rowtensor as rt

from .._cache import Caching, cached
from .spelling import comparable, groups_thousands


@dataclass(frozen=True)
class Ids:
    """One id per row, as a code among the distinct ids in `text`; -1 where there is none."""

    codes: np.ndarray
    text: pa.Array
    are_integers: bool

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: np.ndarray) -> Ids:
        return Ids(self.codes[rows], self.text, self.are_integers)


class Vocabulary(Caching):
    """Distinct ids, numbered in order of appearance, so that their type and spelling don't affect a model."""

    def __init__(self, text: pa.Array, are_integers: bool) -> None:
        self._text, self._are_integers = text, are_integers
        self._groups_thousands = groups_thousands(text)
        self._keys = comparable(text, self._groups_thousands)

    @classmethod
    def of(cls, ids: Ids, min_count: int = 1) -> Vocabulary:
        """The ids that at least `min_count` rows hold."""
        present = pd.unique(ids.codes)
        present = present[present >= 0]
        text = ids.text.take(present)
        groups = np.asarray(pc.dictionary_encode(comparable(text, groups_thousands(text))).indices)
        firsts = np.unique(groups, return_index=True)[1]
        if min_count > 1:
            firsts = firsts[np.bincount(groups, np.bincount(ids.codes + 1)[present + 1]) >= min_count]
        return cls(text.take(firsts), ids.are_integers)

    def __len__(self) -> int:
        return len(self._text)

    def rows(self, ids: Ids) -> np.ndarray:
        """The row of each id. Unknown ids share the row `len(self)`, and missing ones the next."""
        keys = comparable(ids.text, self._groups_thousands or groups_thousands(ids.text))
        found = np.asarray(pc.index_in(keys, self._keys).fill_null(len(self)))
        return np.append(found, np.int32(len(self) + 1))[ids.codes]

    def row(self, name: object) -> int | None:
        """The row of one id in its plain spelling, without a pass over all ids. None says to ask `rows`."""
        if isinstance(name, bool) or not isinstance(name, str | int | np.integer) or not str(name).isascii():
            return None
        row = int(self._index().find([str(name)])[0])
        return row if row >= 0 and self._keys[row].as_py() == str(name) else None

    @cached
    def _index(self) -> rt.KeyIndex:
        index = rt.KeyIndex()
        for start in range(0, len(self), 1 << 16):
            index.add(self._keys[start : start + (1 << 16)].to_numpy(zero_copy_only=False))
        return index

    def all(self) -> Ids:
        """Each id once, in the order of the rows."""
        return Ids(np.arange(len(self)), self._text, self._are_integers)

    def extended(self, ids: Ids) -> Vocabulary:
        """These ids in their rows, and then the new ones among `ids`."""
        new = Vocabulary.of(ids[self.rows(ids) == len(self)])
        if not len(new):
            return self
        if self._are_integers and not new._are_integers:  # as when a file follows a frame
            are_integers = pc.all(pc.match_substring_regex(new._text, r"^(0|-?[1-9]\d{0,17})$")).as_py()
        else:
            are_integers = self._are_integers
        return Vocabulary(pa.concat_arrays([self._text, new._text.cast(self._text.type)]), are_integers)

    def ids(self, rows: np.ndarray) -> np.ndarray:
        """The ids of `rows`: integers if they came as integers, else strings."""
        text = self._text.take(rows)
        if not self._are_integers:
            return text.to_numpy(zero_copy_only=False)
        try:
            return np.asarray(text.cast(pa.int64()))
        except pa.ArrowInvalid:
            return np.asarray(text.cast(pa.uint64()))

    def state(self) -> dict[str, Any]:
        """The ids as arrays for a checkpoint: UTF-8 bytes, and where each id ends."""
        joined = "".join(self._text.to_pylist()).encode()
        return {
            "text": np.frombuffer(joined, np.uint8),
            "ends": np.cumsum(np.asarray(pc.binary_length(self._text))),
            "are_integers": self._are_integers,
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Vocabulary:
        """The reverse of `state`."""
        offsets = np.append(0, state["ends"]).astype(np.int64)
        buffers = pa.py_buffer(offsets), pa.py_buffer(state["text"].tobytes())
        text = pa.LargeStringArray.from_buffers(len(offsets) - 1, *buffers)
        text.validate(full=True)
        return cls(text, bool(state["are_integers"]))
