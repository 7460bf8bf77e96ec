"""Arrays that gain rows without moving."""

from __future__ import annotations

import math
import os
import resource
from contextlib import suppress
from typing import Any

import numpy as np

from .. import _kernels
from .disk import Directory, zeros_on_disk
from .memory import zeros

MOST_ROWS = 2**31
_SMALL_BYTES = 2**22


class SpareRows:
    """The spare rows behind one growing array, which will have `most_rows` at most.

    A small array doubles its room when that is full. A large one gets addresses for all the rows that memory
    could hold, so that it is never copied again. With a `directory` the room is a file, and always doubles.
    """

    def __init__(self, most_rows: int = MOST_ROWS, directory: Directory = None) -> None:
        self._most_rows, self._directory = most_rows, directory
        self.space = np.empty(0)

    def resized(self, array: np.ndarray, rows: int, moves: bool = False) -> np.ndarray:
        """`array` cut to `rows`, or with zeros after it; elsewhere if it `moves`. It stays as it is."""
        space = self.space
        if not moves and rows == len(array) and array.flags.carray:
            return array
        if not moves and len(array) <= rows <= len(space) and _start(array) == _start(space):
            return space[:rows]
        space = self._allocate(rows, array.shape[1:], array.dtype)
        space[: min(rows, len(array))] = array[:rows]
        self.space = space
        return space[:rows]

    def _allocate(self, rows: int, row_shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        row_bytes = math.prod(row_shape) * dtype.itemsize
        doubled = max(rows, min(2 * rows, self._most_rows), 1)
        if self._directory is not None:
            return zeros_on_disk((doubled, *row_shape), dtype, self._directory)
        if doubled * row_bytes > _SMALL_BYTES and _addresses_are_free():
            memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
            most = max(doubled, min(self._most_rows, memory // row_bytes))
            with suppress(MemoryError):  # from a system that does not overcommit
                addresses: Any = _kernels.Addresses(most * row_bytes)
                return np.ndarray((most, *row_shape), dtype, addresses)
        return zeros((doubled, *row_shape), dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        return SpareRows, (self._most_rows,)


def _start(array: np.ndarray) -> tuple[Any, ...]:
    return array.ctypes.data, array.dtype, array.shape[1:]


def _addresses_are_free() -> bool:
    """`ulimit -v` and `ulimit -d` both count addresses that are reserved and never used."""
    limits = resource.RLIMIT_AS, resource.RLIMIT_DATA
    return all(resource.getrlimit(limit)[0] == resource.RLIM_INFINITY for limit in limits)
