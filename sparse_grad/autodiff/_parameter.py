"""Trainable arrays, and the tuple of their gradients."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from rowtensor._dtypes import is_inexact

from ._array_like import DIRECT_OPERANDS, ArrayOperand
from ._trace import innermost, new_key

_PLACEMENTS = ("replicated", "sharded", "local")


class Parameter(ArrayOperand):
    """A trainable array, wrapped without a copy.

    It computes as a plain array, except inside a function that is differentiated with respect to it.
    `placement` tells distributed training whether every process holds the same values (``"replicated"``),
    a part of them (``"sharded"``) or values of its own (``"local"``).
    """

    # For a table that fuses several fields: the first row of each, then the row count.
    _fields: np.ndarray | None = None
    _is_shard_of_layer = False  # whether other processes hold the layer's other rows
    _updated_at = -1  # on the clock of `new_key`

    def __init__(self, array: ArrayLike, name: str | None = None, placement: str = "replicated") -> None:
        if placement not in _PLACEMENTS:
            raise ValueError(f"placement must be one of {_PLACEMENTS}, got {placement!r}")
        self._data = _trainable(array)
        self.name = name
        self.placement = placement

    @property
    def data(self) -> np.ndarray:
        """The array itself. No gradient flows through it."""
        return self._data

    @data.setter
    def data(self, array: ArrayLike) -> None:
        self._data = _trainable(array)
        self._mark_updated()

    def _resolved(self) -> Any:
        trace = innermost.get()
        while trace is not None:
            if trace.tape is not None:
                traced = trace.parameters.setdefault(self, None)
                if traced is not None:
                    return traced
            trace = trace.outer
        return self._data

    def _plain(self) -> np.ndarray:
        return self._data

    def _mark_updated(self) -> None:
        self._updated_at = new_key()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_updated_at": -1}  # another process has another clock

    def __repr__(self) -> str:
        name = "" if self.name is None else f"name={self.name!r}, "
        placement = "" if self.placement == "replicated" else f", placement={self.placement!r}"
        return f"Parameter({name}shape={self.shape}, dtype={self.dtype}{placement})"


DIRECT_OPERANDS.add(Parameter)


def _trainable(array: ArrayLike) -> np.ndarray:
    data = array if isinstance(array, np.memmap) else np.asarray(array)  # a memory map keeps its flush()
    if not is_inexact(data.dtype):
        raise TypeError(f"a Parameter needs a floating or complex array, got dtype {data.dtype}")
    return data


class Gradients(tuple[Any, ...]):
    """A tuple of gradients that knows the Parameters they belong to, in `params`."""

    params: tuple[Parameter, ...]

    def __new__(cls, gradients: Iterable[Any], params: Iterable[Parameter]) -> Gradients:
        self = tuple.__new__(cls, gradients)
        self.params = tuple(params)
        if len(self) != len(self.params):
            raise ValueError(f"got {len(self)} gradients for {len(self.params)} params")
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Gradients, (tuple(self), self.params)

    def __repr__(self) -> str:
        return f"Gradients{tuple(self)!r}"
