"""A communication hook of the user's, which decides what the ranks make of their gradients.

Most only average in another way. Tables then get the exact mean without the hook. To find that out, it is
given a *probe*: one number as large as any in the tables' gradients.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

_HALF_ROUNDING, _LEAST_HALF = 0.02, 1e-6


class Probe(NamedTuple):
    given: float = 0
    result: float = 0


def gives_mean(probes: Sequence[Probe], divisor: int) -> bool:
    mean = sum(probe.given for probe in probes) / divisor
    return all(math.isclose(p.result, mean, rel_tol=_HALF_ROUNDING, abs_tol=_LEAST_HALF) for p in probes)


class Hook(NamedTuple):
    function: Any
    state: Any
    free_index: int  # from which on the reducer has no buckets

    def reduced(self, gradient: Tensor, table: Tensor, number: int) -> Tensor:
        """Its result for a bucket with just the gradient of the table that has this `number`."""
        result = self.function(self.state, _Bucket(gradient.view(-1), table, self.free_index + number)).wait()
        return gradient.copy_((result if isinstance(result, Tensor) else result[0]).view_as(gradient))


class _Bucket:
    """It answers as a `GradBucket`, which only PyTorch's C++ can make."""

    def __init__(self, buffer: Tensor, table: Tensor, index: int) -> None:
        self._buffer, self._table, self._index = buffer, table, index

    def buffer(self) -> Tensor:
        return self._buffer

    def set_buffer(self, buffer: Tensor) -> None:
        self._buffer = buffer

    def gradients(self) -> list[Tensor]:
        return [self._buffer.view(self._table.shape)]

    def parameters(self) -> list[Tensor]:
        return [self._table]

    def index(self) -> int:
        return self._index

    def is_last(self) -> bool:
        return False  # Hooks count steps by this, and the reducer has had its last.
