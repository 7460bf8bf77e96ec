"""Seeded ids, values and tables, identical in every engine's process, and the files of public data."""

import gzip
import math
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

DATA_VARIABLE = "ROWTENSOR_BENCH_DATA"  # How an engine's process learns of `--data`.
HUGE_PAGE = 2 << 20
SPREAD = 2654435761
_EXACT_RANKS = 4096
TILE_ROWS = 4099  # A prime, so that no power-of-two slip in an index lands on an equal row.


def aligned(shape: tuple[int, ...], dtype: DTypeLike = np.float32, boundary: int = 64) -> np.ndarray:
    """An uninitialised array that starts on `boundary`. NumPy asks for huge pages from 4 MiB up."""
    nbytes = math.prod(shape) * np.dtype(dtype).itemsize
    block = np.empty(nbytes + boundary, np.uint8)
    start = -block.ctypes.data % boundary
    return block[start : start + nbytes].view(dtype).reshape(shape)


def random_values(rng: np.random.Generator, shape: tuple[int, ...], bound: float = 1.0) -> np.ndarray:
    """Float32 values, uniform in [-bound, bound), aligned as a framework's own tensors would be."""
    values = rng.random(dtype=np.float32, out=aligned(shape))
    values -= 0.5
    values *= 2 * bound
    return values


def zipf_ranks(rng: np.random.Generator, rows: int, count: int, skew: float) -> np.ndarray:
    """Ranks k in 1..rows with probability proportional to k ** -skew.

    The first ranks are drawn exactly. A later rank weighs the integral from k - 1/2 to k + 1/2, which
    is within 1e-7 of its true weight and needs no array of the table's length.
    """
    head = min(rows, _EXACT_RANKS)
    cumulative = np.cumsum(np.arange(1, head + 1, dtype=np.float64) ** -skew)
    power, start, growth = 1 - skew, head + 0.5, math.log((rows + 0.5) / (head + 0.5))
    tail = start**power * math.expm1(power * growth) / power if power else growth
    mass = rng.random(count) * (cumulative[-1] + tail)
    beyond = np.maximum(mass - cumulative[-1], 0)
    position = start * np.exp(np.log1p(power * beyond / start**power) / power if power else beyond)
    ranks = np.where(beyond > 0, np.floor(position + 0.5), np.searchsorted(cumulative, mass) + 1)
    return np.minimum(ranks.astype(np.int64), rows)


def random_ids(rng: np.random.Generator, rows: int, count: int, skew: float) -> np.ndarray:
    """Zipf ids whose hot rows are spread over the table; a skew of 0 is uniform."""
    return (zipf_ranks(rng, rows, count, skew) - 1) * SPREAD % rows


def fill_table(table: np.ndarray) -> np.ndarray:
    """Fill a 2-D table with a repeated random tile, at the speed of its page faults, and return it."""
    tile = random_values(np.random.default_rng(0), (TILE_ROWS, table.shape[1]), 0.1).astype(table.dtype)

    def fill(first_rows: np.ndarray) -> None:
        for first in first_rows:
            part = table[first : first + TILE_ROWS]
            part[...] = tile[: len(part)]

    threads = int(os.environ.get("OMP_NUM_THREADS", "1"))
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(fill, np.array_split(np.arange(0, len(table), TILE_ROWS), threads)))
    return table


def public_file(name: str) -> Path:
    """Where an engine finds one of `Workload.files`."""
    return Path(os.environ[DATA_VARIABLE], name)


def read_pairs(name: str) -> np.ndarray:
    """Rows of (user, item), from a public file in which a line is a user's number and their items'."""
    with gzip.open(public_file(name), "rt") as file:
        lines = [list(map(int, line.split())) for line in file]
    return np.array([(line[0], item) for line in lines for item in line[1:]])
