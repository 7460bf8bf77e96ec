"""Seeded click logs of several shapes, made a block at a time, with planted effects for a model to find."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from bench.workloads import CRITEO_ROWS
from bench.workloads.data import SPREAD, zipf_ranks

if TYPE_CHECKING:  # The harness itself runs without PyArrow.
    import pyarrow as pa

_BLOCK_ROWS = 50_000
_TASTES = 4  # The width of the vectors whose dot products are the effects of pairs.
_EFFECTS = 65_521  # Values share this many effects, so that no array is as long as a vocabulary.
_HEX = np.frombuffer("".join(f"{number:04x}" for number in range(2**16)).encode(), np.uint32)


class Count(NamedTuple):
    """A column of log-normal whole numbers. Its effect is a smooth curve over their logarithm."""

    median: float
    effect: float
    empty: float = 0


class Category(NamedTuple):
    """A column of Zipf-distributed hex strings, with a normal effect of deviation `effect` for each value.

    With `arrivals`, that many new values take the most frequent places in the course of the training rows.
    """

    size: int
    effect: float
    empty: float = 0
    skew: float = 1.05
    arrivals: int = 0


@dataclass(frozen=True)
class ClickLog:
    """A log with the columns `label`, `I1`, `I2`, ... for counts, and `C1`, `C2`, ... for categories.

    Attributes:
        rows: For training. The `test_rows` follow them in time.
        bias: The log-odds of a click, before any effect.
        pairs: The places of categories that interact, each with an effect of deviation `pair_effect`.
        drift: The angle, in radians, by which the categories' effects turn over the training rows.
    """

    rows: int
    test_rows: int
    bias: float
    counts: tuple[Count, ...]
    categories: tuple[Category, ...]
    pairs: tuple[tuple[int, int], ...]
    pair_effect: float
    drift: float = 0

    def blocks(self, is_test: bool = False) -> Iterator[pa.Table]:
        """The training rows or the test rows."""
        normals = np.random.default_rng(0).standard_normal((2 + _TASTES, _EFFECTS), np.float32)
        first, rows = (self.rows, self.test_rows) if is_test else (0, self.rows)
        for start in range(0, rows, _BLOCK_ROWS):
            times = (first + np.arange(start, min(start + _BLOCK_ROWS, rows))) / self.rows
            yield self._block(np.random.default_rng([1, is_test, start]), times, normals)

    def _block(self, rng: np.random.Generator, times: np.ndarray, normals: np.ndarray) -> pa.Table:
        import pyarrow as pa

        rows, columns, places = len(times), {}, []
        early, late, tastes = normals[0], normals[1], normals[2:]
        logits = np.full(rows, self.bias, np.float64)
        for number, count in enumerate(self.counts, 1):
            values = np.floor((count.median + 0.5) * np.exp(1.5 * rng.standard_normal(rows, np.float32)))
            is_empty = rng.random(rows, np.float32) < count.empty
            level = (np.log1p(values) - math.log1p(count.median)) / 1.5
            slope, wave, phase, when_empty = tastes[:, number]
            curve = slope * level + wave * np.sin(2 * level + phase)
            logits += count.effect * np.where(is_empty, when_empty, curve)
            columns[f"I{number}"] = pa.array(values.astype(np.int64), mask=is_empty)
        cosine, sine = np.cos(self.drift * times), np.sin(self.drift * times)
        for number, category in enumerate(self.categories, 1):
            ranks = zipf_ranks(rng, category.size, rows, category.skew)
            ids = ranks + (number << 26) - (times * category.arrivals).astype(np.int64)
            is_empty = rng.random(rows, np.float32) < category.empty
            codes = _scrambled(np.where(is_empty, number, ids))
            place = codes % _EFFECTS
            logits += category.effect * (cosine * early[place] + sine * late[place])
            places.append(place)
            columns[f"C{number}"] = _hex(codes, is_empty)
        for one, other in self.pairs:
            product = (tastes[:, places[one]] * tastes[:, places[other]]).sum(axis=0)
            logits += self.pair_effect / math.sqrt(_TASTES) * product
        labels = rng.random(rows) < 1 / (1 + np.exp(-logits))
        return pa.table({"label": labels.astype(np.int8), **columns})


def _scrambled(ids: np.ndarray) -> np.ndarray:
    """Distinct 32-bit codes for distinct ids, in no visible order."""
    codes = ids.astype(np.uint32)
    for _ in range(2):
        codes *= np.uint32(SPREAD)
        codes ^= codes >> 15
    return codes


def _hex(codes: np.ndarray, is_empty: np.ndarray) -> pa.Array:
    import pyarrow as pa

    digits = np.stack([_HEX[codes >> 16], _HEX[codes & 0xFFFF]], axis=1)
    return pa.array(digits.view("S8").ravel(), pa.binary(8), mask=is_empty).cast(pa.string())


# The medians, and the shares of empty cells, are those of Criteo's first 2,000 rows.
_CRITEO_MEDIANS = 1, 3, 6, 4, 2880, 43, 3, 8, 43, 0, 1, 0, 5
_CRITEO_EMPTY_COUNTS = 0.44, 0, 0.22, 0.21, 0.05, 0.25, 0.05, 0, 0.05, 0.44, 0.05, 0.78, 0.21
_CRITEO_EMPTY = {3: 0.03, 4: 0.03, 6: 0.13, 12: 0.03, 16: 0.03, 21: 0.03, 22: 0.82, 24: 0.03}
_CRITEO_EMPTY |= dict.fromkeys((19, 20, 25, 26), 0.48)

CRITEO = ClickLog(
    rows=3_000_000,
    test_rows=200_000,
    bias=-1.58,
    counts=tuple(
        Count(median, 0.1, empty) for median, empty in zip(_CRITEO_MEDIANS, _CRITEO_EMPTY_COUNTS, strict=True)
    ),
    categories=tuple(
        Category(size, 0.17, _CRITEO_EMPTY.get(number, 0)) for number, size in enumerate(CRITEO_ROWS, 1)
    ),
    pairs=((0, 1), (2, 13), (4, 16), (5, 17), (6, 22), (7, 10), (8, 14), (9, 24)),
    pair_effect=0.12,
)
SHAPES = {
    "ids": ClickLog(
        rows=300_000,
        test_rows=50_000,
        bias=-1.8,
        counts=(),
        categories=(Category(30_000, 0.6, skew=0.7), Category(5000, 0.6, skew=0.9), Category(8, 0.3)),
        pairs=((0, 1), (1, 2)),
        pair_effect=0.5,
    ),
    "numbers": ClickLog(
        rows=100_000,
        test_rows=50_000,
        bias=-1.0,
        counts=tuple(Count(1.6**power, 0.2, 0.1 * (power % 3)) for power in range(20)),
        categories=(Category(5, 0.3), Category(40, 0.3)),
        pairs=((0, 1),),
        pair_effect=0.2,
    ),
    "rare": ClickLog(
        rows=400_000,
        test_rows=100_000,
        bias=-5.0,
        counts=(Count(2, 0.2), Count(30, 0.2, 0.3)),
        categories=(
            Category(2000, 0.5, skew=0.7, arrivals=2000),
            Category(200, 0.4, skew=0.7, arrivals=40),
            Category(500_000, 0.3, 0.2),
            *(Category(size, 0.3) for size in (10_000, 300, 24, 7, 4)),
        ),
        pairs=((1, 4), (5, 7)),
        pair_effect=0.2,
        drift=0.8,
    ),
    "pairs": replace(CRITEO, rows=500_000, test_rows=100_000, pair_effect=0.4),
    "strong": ClickLog(
        rows=200_000,
        test_rows=50_000,
        bias=-2.0,
        counts=(Count(3, 0.8), Count(100, 0.8, 0.2)),
        categories=tuple(Category(size, 0.8) for size in (2, 4, 8, 20, 60, 300, 2000, 50_000) * 2),
        pairs=(),
        pair_effect=0,
    ),
    "short": ClickLog(
        rows=5000,
        test_rows=50_000,
        bias=-1.2,
        counts=(Count(1, 0.3, 0.3), Count(10, 0.3), Count(500, 0.3, 0.1)),
        categories=tuple(Category(size, 0.35, 0.05) for size in (3, 12, 50, 200, 1000, 20_000, 500_000)),
        pairs=((0, 1), (2, 3)),
        pair_effect=0.2,
    ),
}
