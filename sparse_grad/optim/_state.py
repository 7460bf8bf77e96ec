"""Allocate optimizer state, in memory or on disk."""

import math
import os
import tempfile

import numpy as np

from rowtensor import _memory

Directory = str | os.PathLike[str] | None


def new_state(shape: tuple[int, ...], dtype: np.dtype, value: float, directory: Directory) -> np.ndarray:
    """An array full of `value`. Zeros take up memory only where they are touched."""
    if directory is None or not math.prod(shape):
        array = _memory.zeros(shape, dtype)
    else:
        array = _zeros_on_disk(shape, dtype, directory)
    if value:
        array.fill(value)
    return array


def _zeros_on_disk(shape: tuple[int, ...], dtype: np.dtype, directory: str | os.PathLike[str]) -> np.ndarray:
    os.makedirs(directory, exist_ok=True)
    size = math.prod(shape)
    # A file with no name can't clash with another optimizer's, and goes away with the array.
    with tempfile.TemporaryFile(dir=directory) as file:
        if hasattr(os, "posix_fallocate"):  # a full disk is then an OSError now, not a SIGBUS in some step
            os.posix_fallocate(file.fileno(), 0, size * dtype.itemsize)
        return np.memmap(file, dtype, "r+", shape=size).reshape(shape)
