"""Which rank holds which row of a sharded Parameter."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from rowtensor.lowlevel import Shard

from ._group import Group


class Partition(Protocol):
    """Each rank holds its rows in ascending order."""

    @property
    def n_rows(self) -> int:
        """The rows of the whole table."""

    def rows_of(self, rank: int, start: int, stop: int) -> np.ndarray:
        """Return the global rows from `start` to `stop` that `rank` holds."""


@dataclass(frozen=True)
class Consecutive:
    """Rank r holds the next `counts[r]` rows, the order in which `allgather` joins them."""

    counts: tuple[int, ...]

    @property
    def n_rows(self) -> int:
        return sum(self.counts)

    def rows_of(self, rank: int, start: int, stop: int) -> np.ndarray:
        first = sum(self.counts[:rank])
        return np.arange(max(start, first), min(stop, first + self.counts[rank]))


@dataclass(frozen=True)
class Dealt:
    """Each round of `size` consecutive rows gives one to every rank, starting from a hashed one.

    So shards differ by at most one row, row `i` is local row `i // size` of its owner, and neither a run of
    popular ids nor a common stride, such as all ids being even, burdens one rank.
    """

    n_rows: int
    size: int

    def owners(self, rows: np.ndarray) -> np.ndarray:
        """Return the rank that holds each row."""
        rounds, seats = np.divmod(rows, self.size)
        return (seats + self._first_rank(rounds)) % self.size

    def rows_of(self, rank: int, start: int, stop: int) -> np.ndarray:
        rounds = np.arange(start // self.size, -(-stop // self.size))
        rows = rounds * self.size + (rank - self._first_rank(rounds)) % self.size
        return rows[(start <= rows) & (rows < stop)]

    def _first_rank(self, rounds: np.ndarray) -> np.ndarray:
        # The output function of SplitMix64.
        bits = rounds.astype(np.uint64)
        bits = (bits ^ (bits >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
        bits = (bits ^ (bits >> 27)) * np.uint64(0x94D049BB133111EB)
        return ((bits ^ (bits >> 31)) % self.size).astype(np.int64)


def check_fits(shard: Shard, group: Group, name: str) -> None:
    """Raise unless these are the rows that this rank of `group` should hold."""
    if (shard.rank, shard.size) != (group.rank, group.size):
        raise ValueError(
            f"{name} is the shard of rank {shard.rank} of {shard.size}, but is used on rank "
            f"{group.rank} of {group.size}; pass the comm that it was made with"
        )
