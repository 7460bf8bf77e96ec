"""Tables and state that are mapped from files."""

import math
import mmap
import os
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np

Directory = str | os.PathLike[str] | None

IN_MEMORY = nullcontext()


def zeros_on_disk(shape: tuple[int, ...], dtype: np.dtype, directory: Any) -> np.ndarray:
    os.makedirs(directory, exist_ok=True)
    size = math.prod(shape)
    # A file with no name can't clash with another optimizer's, and goes away with the array.
    with tempfile.TemporaryFile(dir=directory) as file:
        if hasattr(os, "posix_fallocate"):  # a full disk is then an OSError now, not a SIGBUS in some step
            os.posix_fallocate(file.fileno(), 0, size * dtype.itemsize)
        return np.memmap(file, dtype, "r+", shape=size).reshape(shape)


def mapping_of(array: np.ndarray) -> mmap.mmap | None:
    """The memory map that `array` is a view of, if any."""
    base: Any = array.base
    while isinstance(base, np.ndarray):
        base = base.base
    if type(base) is memoryview:
        base = base.obj
    return base if isinstance(base, mmap.mmap) else None


def scattered_access(*arrays: np.ndarray) -> AbstractContextManager[None]:
    """Return a block in which the system reads only the pages that are touched, of those arrays in files.

    Its readahead would fetch hundreds of rows for each one that is wanted. Passes over a whole table do
    gain from that, so it is switched on again afterwards.
    """
    mappings = [mapping for array in arrays if (mapping := mapping_of(array)) is not None]
    return _without_readahead(mappings) if mappings else IN_MEMORY


@contextmanager
def _without_readahead(mappings: list[mmap.mmap]) -> Iterator[None]:
    try:
        for mapping in mappings:
            mapping.madvise(mmap.MADV_RANDOM)
        yield
    finally:
        for mapping in mappings:
            mapping.madvise(mmap.MADV_NORMAL)
