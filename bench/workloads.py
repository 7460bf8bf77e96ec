"""What is computed: sizes and inputs, with no reference to any engine.

Values are float32 and ids int64 unless a workload says otherwise. Eight different batches, each with
its own `dout`, are used in rotation so that no cache holds them.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, ClassVar, NamedTuple

import numpy as np

from bench.data import random_ids, random_values

BATCHES = 8
ZIPF = 1.05
LR = 0.01
EPS = 1e-10  # So small that SparseAdam's own placement of it doesn't show beside Adam's.
OPTIMIZERS = ("sgd", "adagrad", "rowwise", "adam")
CRITEO_ROWS = (
    *(1460, 583, 10131227, 2202608, 305, 24, 12517, 633, 3, 93145, 5683, 8351593, 3194),
    *(27, 14992, 5461306, 10, 5652, 2173, 4, 7046547, 18, 15, 286181, 105, 142572),
)
_QUICK_ROWS, _QUICK_BATCH = 1000, 64
# Rounding can put an input on either side of a ReLU's corner, which changes that example's whole gradient.
_RELU_TOLERANCE = 1e-2


class Workload:
    """A computation that an engine's function named `task` carries out."""

    task: ClassVar[str]
    ranks: ClassVar[int] = 1
    tolerance: ClassVar[float] = 1e-3  # Of the relative L2 difference between two engines' results.

    @property
    def period(self) -> int:
        """After how many calls the work repeats. A round times a whole number of those."""
        return 1

    def batch(self, rng: np.random.Generator) -> Any:
        """One batch of input."""
        raise NotImplementedError

    def shrunk(self) -> Workload:
        """The same computation at a size for `--quick`."""
        raise NotImplementedError

    def batches(self, rank: int = 0) -> list[Any]:
        """The batches of one rank."""
        return [self.batch(np.random.default_rng([rank, number])) for number in range(BATCHES)]

    def units(self, batch: Any) -> dict[str, int]:
        """How many ids, bytes or ops a call on `batch` handles, for reporting a time per unit."""
        return {}

    def held_bytes(self) -> int:
        """The size of the tables and optimizer state."""
        return 0


def first_rows(rows: tuple[int, ...]) -> np.ndarray:
    """Where each field starts in one fused table."""
    return np.cumsum((0, *rows[:-1]))


def _field_ids(rng: np.random.Generator, rows: tuple[int, ...], size: int, skew: float) -> np.ndarray:
    return np.stack([random_ids(rng, field, size, skew) for field in rows], axis=1)


def _few(rows: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(min(field, _QUICK_ROWS) for field in rows)


class StepBatch(NamedTuple):
    """`ids` is (size,), (size, fields) or (size, bag), or flat with CSR `offsets` for ragged bags."""

    ids: np.ndarray
    offsets: np.ndarray | None
    dout: np.ndarray


@dataclass(frozen=True)
class Step(Workload):
    """A lookup or a summed bag, its backward pass from a given `dout`, and the optimizer's update."""

    task: ClassVar[str] = "step"
    checked_steps: ClassVar[int] = 3

    rows: tuple[int, ...] = (4_000_000,)
    width: int = 64
    size: int = 65_536
    bag: int = 0
    ragged: bool = False
    skew: float = ZIPF
    optimizer: str = "adagrad"
    dtype: str = "float32"
    id_dtype: str = "int64"

    @property
    def shape(self) -> tuple[int, int]:
        """The shape of the table, its fields fused."""
        return sum(self.rows), self.width

    @property
    def state_width(self) -> int:
        """Numbers of optimizer state per row."""
        return {"sgd": 0, "adagrad": self.width, "rowwise": 1, "adam": 2 * self.width}[self.optimizer]

    def batch(self, rng: np.random.Generator) -> StepBatch:
        offsets = None
        if len(self.rows) > 1:
            ids = _field_ids(rng, self.rows, self.size, self.skew)
        else:
            ids = random_ids(rng, self.rows[0], self.size * max(self.bag, 1), self.skew)
        if self.ragged:  # Random cuts give geometric lengths: some bags are empty, a few very long.
            cuts = np.sort(rng.integers(0, len(ids) + 1, self.size - 1))
            offsets = np.concatenate([[0], cuts, [len(ids)]]).astype(self.id_dtype)
        elif self.bag:
            ids = ids.reshape(self.size, self.bag)
        outputs = (self.size,) if self.bag else ids.shape
        return StepBatch(ids.astype(self.id_dtype), offsets, random_values(rng, (*outputs, self.width)))

    def fused_ids(self, batch: StepBatch) -> np.ndarray:
        """The batch's rows in the fused table, flat."""
        return (batch.ids + first_rows(self.rows).astype(self.id_dtype)).ravel()

    def bag_offsets(self, batch: StepBatch) -> np.ndarray:
        """CSR offsets into `fused_ids`; a lookup is bags of one."""
        if batch.offsets is not None:
            return batch.offsets
        return np.arange(0, batch.ids.size + 1, max(self.bag, 1), dtype=self.id_dtype)

    def _row_bytes(self) -> tuple[int, int]:
        itemsize = int(self.dtype[-2:]) // 8
        return self.width * itemsize, self.state_width * max(itemsize, 4)

    def units(self, batch: StepBatch) -> dict[str, int]:
        """The bytes are the least that can move: the output, `dout`, and each touched row once a pass."""
        row, state = self._row_bytes()
        touched, outputs = len(np.unique(self.fused_ids(batch))), batch.dout.size // self.width
        return {"id": batch.ids.size, "byte": touched * (3 * row + 2 * state) + 2 * outputs * row}

    def held_bytes(self) -> int:
        return sum(self.rows) * sum(self._row_bytes())

    def shrunk(self) -> Step:
        return replace(self, rows=_few(self.rows), size=min(self.size, _QUICK_BATCH))


@dataclass(frozen=True)
class GuardedStep(Step):
    """A step with a dynamic loss scale and with clipping by global norm that always takes effect."""

    task: ClassVar[str] = "guarded_step"
    # Adagrad's first step, and no later one, is the same for any scale of gradient.
    checked_steps: ClassVar[int] = 1


@dataclass(frozen=True)
class Coalesce(Workload):
    """Build a sparse tensor from (ids, values) and sum its duplicate rows."""

    task: ClassVar[str] = "coalesce"

    rows: int = 4_000_000
    width: int = 64
    size: int = 131_072
    skew: float = ZIPF

    def batch(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        return random_ids(rng, self.rows, self.size, self.skew), random_values(rng, (self.size, self.width))

    def shrunk(self) -> Coalesce:
        return replace(self, rows=_QUICK_ROWS, size=_QUICK_BATCH)


@dataclass(frozen=True)
class Allreduce(Coalesce):
    """The coalesced mean of each rank's uncoalesced (ids, values)."""

    task: ClassVar[str] = "allreduce"
    ranks: ClassVar[int] = 2

    size: int = 65_536


@dataclass(frozen=True)
class Segment(Workload):
    """An unsorted segment reduction and its gradient, on (data, ids, dout). 1% of the data is zero."""

    task: ClassVar[str] = "segment"

    kind: str
    size: int = 200_000
    width: int = 32
    segments: int = 20_000

    def batch(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        data = random_values(rng, (self.size, self.width), 2.0)
        data.reshape(-1)[rng.integers(0, data.size, data.size // 100)] = 0
        ids = rng.integers(0, self.segments, self.size)
        return data, ids, random_values(rng, (self.segments, self.width))

    def shrunk(self) -> Segment:
        return replace(self, size=200, segments=20)


@dataclass(frozen=True)
class Chain(Workload):
    """The gradient of a long chain of ops on a tiny array, where the tape is nearly all of the cost."""

    task: ClassVar[str] = "chain"

    links: int = 250

    def batch(self, rng: np.random.Generator) -> np.ndarray:
        return random_values(rng, (16,))

    def loss(self, numpy: Any, x: Any) -> Any:
        """The chain, in the functions of the module `numpy`."""
        for _ in range(self.links):
            x = x + 0.01 * numpy.sin(x * x)
        return numpy.sum(x)

    def units(self, batch: np.ndarray) -> dict[str, int]:
        return {"op": 4 * self.links + 1}

    def shrunk(self) -> Chain:
        return replace(self, links=5)


def dense_weights(sizes: tuple[int, ...]) -> list[np.ndarray]:
    """The initial (n_in, n_out) weights of an MLP. Its biases start at zero."""
    rng = np.random.default_rng(sizes)
    return [random_values(rng, (n_in, n_out), (3 / n_in) ** 0.5) for n_in, n_out in pairwise(sizes)]


@dataclass(frozen=True)
class Mlp(Workload):
    """An SGD step of a ReLU network on the mean squared error over (x, target)."""

    task: ClassVar[str] = "mlp"
    tolerance: ClassVar[float] = _RELU_TOLERANCE

    size: int = 2048
    sizes: tuple[int, ...] = (512, 256, 64, 1)

    def batch(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        return random_values(rng, (self.size, self.sizes[0])), random_values(rng, (self.size, self.sizes[-1]))

    def shrunk(self) -> Mlp:
        return replace(self, size=_QUICK_BATCH)


@dataclass(frozen=True)
class Dlrm(Workload):
    """A training step of a DLRM with dot interactions, on (numbers, ids, clicks).

    With `adagrad` the table's gradient is sparse everywhere. With `adamw` stock PyTorch needs a dense one,
    and every engine updates every row.
    """

    task: ClassVar[str] = "dlrm"
    tolerance: ClassVar[float] = _RELU_TOLERANCE
    bottom: ClassVar[tuple[int, ...]] = (13, 512, 256, 64, 16)
    lr: ClassVar[float] = 1e-3
    eps: ClassVar[float] = 1e-5  # Keeps the first updates from magnifying rounding in tiny gradients.

    rows: tuple[int, ...] = CRITEO_ROWS
    size: int = 2048
    optimizer: str = "adagrad"

    @property
    def shape(self) -> tuple[int, int]:
        """The shape of the table, its fields fused."""
        return sum(self.rows), self.bottom[-1]

    @property
    def pairs(self) -> np.ndarray:
        """The flat positions below the diagonal of the matrix of dot products."""
        return np.flatnonzero(np.tri(len(self.rows) + 1, k=-1))

    @property
    def top(self) -> tuple[int, ...]:
        """The sizes of the top MLP."""
        return self.bottom[-1] + len(self.pairs), 512, 256, 1

    def batch(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        numbers = random_values(rng, (self.size, self.bottom[0]))
        clicks = (rng.random((self.size, 1)) < 0.25).astype(np.float32)
        return numbers, _field_ids(rng, self.rows, self.size, ZIPF), clicks

    def held_bytes(self) -> int:
        return 4 * self.shape[0] * self.shape[1] * {"adagrad": 2, "adamw": 3}[self.optimizer]

    def shrunk(self) -> Dlrm:
        return replace(self, rows=_few(self.rows), size=_QUICK_BATCH)
