"""Initial values of embedding tables.

Each block of rows has a random stream of its own. So a table is filled without a second copy, and a row's
values depend only on the seed and the row's number, whichever part of the table a process holds.
"""

from __future__ import annotations

import bisect
import math
import numbers
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from rowtensor import lowlevel
from rowtensor.lowlevel import as_int, dtypes

Init = float | Callable[[np.random.Generator, tuple[int, int]], ArrayLike]
Seed = int | np.random.Generator | None

DEFAULT_INIT = 0.01
_BLOCK_ELEMENTS = 2**16  # changing this changes the values that a seed gives


def new_table(
    rows: int, dim: int, init: Init, dtype: DTypeLike, seed: Seed, *, keep: np.ndarray | range | None = None
) -> Any:
    """Return a table of `rows` by `dim`, or only the rows whose ascending numbers are in `keep`.

    `init` is the deviation of a normal distribution, or a function ``init(rng, shape)`` that draws a block.
    """
    rows, dim = as_int(rows, "rows", minimum=0), as_int(dim, "dim", minimum=1)
    dtype = dtypes.as_dtype(dtype)
    if not dtypes.is_inexact(dtype):
        raise TypeError(f"dtype must be floating or complex, got {dtype}")
    entropy = _entropy(seed)
    draw = init if callable(init) else _normal(init)
    keep = range(rows) if keep is None else keep
    if not callable(init) and init == 0:
        return lowlevel.zeros((len(keep), dim), dtype)

    table = lowlevel.empty((len(keep), dim), dtype)
    block_rows = max(1, _BLOCK_ELEMENTS // dim)
    filled = 0
    while filled < len(keep):
        number = int(keep[filled]) // block_rows
        first = number * block_rows
        shape = (min(block_rows, rows - first), dim)
        block = np.asarray(
            draw(np.random.default_rng(np.random.SeedSequence(entropy, spawn_key=[number])), shape)
        )
        if block.shape != shape:
            raise ValueError(
                f"init must return an array of the shape it is given, {shape}, got {block.shape}"
            )
        stop = bisect.bisect_left(keep, first + block_rows)
        if stop - filled < len(block):
            block = block[np.asarray(keep[filled:stop]) - first]
        table[filled:stop] = dtypes.cast(block, dtype)
        filled = stop
    return table


def _entropy(seed: Seed) -> Any:
    if isinstance(seed, np.random.Generator):
        return int(seed.integers(2**63))
    return np.random.SeedSequence().entropy if seed is None else as_int(seed, "seed", minimum=0)


def _normal(deviation: float) -> Callable[[np.random.Generator, tuple[int, int]], np.ndarray]:
    if not isinstance(deviation, numbers.Real):
        raise TypeError(f"init must be a standard deviation or a function (rng, shape), got {deviation!r}")
    if not 0 <= deviation < math.inf:
        raise ValueError(f"init must be a finite standard deviation, not negative, got {deviation!r}")
    return lambda rng, shape: rng.standard_normal(shape, np.float32) * np.float32(deviation)
