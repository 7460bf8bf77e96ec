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

_FEW_IDS = 256  # going through these is as quick as asking an index
_MOST_AS_OBJECTS = 1 << 15  # Python's strings and dicts answer sooner, but take several times the memory


@dataclass(frozen=True)
class Ids:
    """One id per row, as a code among the ids in `text`; -1 where there is none.

    Those are distinct, unless they come from `plain_ids`.
    """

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
        groups = np.asarray(pc.dictionary_encode(comparable(text)).indices)
        firsts = np.unique(groups, return_index=True)[1]
        if min_count > 1:
            firsts = firsts[np.bincount(groups, np.bincount(ids.codes + 1)[present + 1]) >= min_count]
        return cls(text.take(firsts), ids.are_integers)

    def __len__(self) -> int:
        return len(self._text)

    def rows(self, ids: Ids) -> np.ndarray:
        """The row of each id. Unknown ids share the row `len(self)`, and missing ones the next."""
        keys = ids.text
        if not ids.are_integers:
            keys = comparable(keys, self._groups_thousands or None)
        found = np.empty(len(keys) + 1, np.int32)
        found[:-1], found[-1] = self._find(keys), len(self) + 1
        return found[ids.codes]

    def row(self, name: object) -> int | None:
        """The row of one id in its plain spelling. None says to ask `rows`."""
        if isinstance(name, bool) or not isinstance(name, (str, int, np.integer)):
            return None
        if not (key := str(name)).isprintable():
            return None
        if len(self) <= _MOST_AS_OBJECTS:
            return self._dict().get(key)
        index, rows = self._index()
        row = int(rows[index.find([key])[0]])
        return row if row < len(self) and self._keys[row].as_py() == key else None

    def _find(self, keys: pa.Array) -> np.ndarray:
        """The row of each key, or `len(self)`, in a time that grows with the `keys` alone."""
        if len(self) > max(2 * len(keys), _FEW_IDS):
            index, rows = self._index()
            found = rows[index.find(keys)]
            if not (is_known := found < len(self)).all():
                is_right = self._keys.take(found[is_known]).equals(keys.filter(is_known))
            else:
                is_right = self._keys.take(found).equals(keys)
            if is_right:  # as it is unless two ids have one hash
                return found
        return np.asarray(pc.index_in(keys, self._keys).fill_null(len(self)))

    @cached
    def _dict(self) -> dict[str, int]:
        """The first row that has each key."""
        return dict(zip(reversed(self._keys.to_pylist()), reversed(range(len(self))), strict=True))

    @cached
    def _index(self) -> tuple[rt.KeyIndex, np.ndarray]:
        """The keys' hashes, and the first row that has each, followed by the row of unknown ids."""
        index = rt.KeyIndex()
        places = index.add(self._keys)
        rows = np.arange(len(self) + 1, dtype=np.int32)
        if len(index) < len(self):
            rows = rows[np.append(np.unique(places, return_index=True)[1], -1)]
        return index, rows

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
        ids = self.column(rows)
        return ids if isinstance(ids, np.ndarray) else ids.to_numpy(zero_copy_only=False)

    def column(self, rows: np.ndarray) -> Any:
        """As `ids`, but strings may stay in an Arrow array."""
        if (ids := self._in_numpy()) is not None:
            return ids[rows]
        text = self._text.take(rows)
        if not self._are_integers:
            return text
        try:
            return np.array(text.cast(pa.int64()))
        except pa.ArrowInvalid:
            return np.array(text.cast(pa.uint64()))

    @cached
    def _in_numpy(self) -> np.ndarray | None:
        """All ids, since NumPy picks some sooner than Arrow. None for many strings, or beyond int64."""
        if not self._are_integers:
            return self._text.to_numpy(zero_copy_only=False) if len(self) <= _MOST_AS_OBJECTS else None
        try:
            return np.asarray(self._text.cast(pa.int64()))
        except pa.ArrowInvalid:
            return None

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
