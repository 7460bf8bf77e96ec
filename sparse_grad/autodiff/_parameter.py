"""Trainable arrays, and the tuple of their gradients."""

from __future__ import annotations

import copy
import operator
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from rowtensor.lowlevel import RowStore, dtypes
from sparse_grad import _migrations

from ._array_like import DIRECT_OPERANDS, ArrayOperand
from ._registry import IMPLEMENTATIONS
from ._trace import innermost

_PLACEMENTS = ("replicated", "sharded", "local")


class Parameter(ArrayOperand):
    """A trainable array, wrapped without a copy.

    It computes as a plain array, except inside a function that is differentiated with respect to it.
    `placement` tells distributed training whether every process holds the same values (``"replicated"``),
    a part of them (``"sharded"``) or values of its own (``"local"``).
    """

    # A Module has found it only in a dataclass or the like, which a migration must know.
    _is_in_record = False

    def __init__(self, array: ArrayLike, name: str | None = None, placement: str = "replicated") -> None:
        self._store = RowStore(_trainable(array))
        self.name = name
        self.placement = placement

    @property
    def data(self) -> np.ndarray:
        """The array itself. No gradient flows through it. While you keep it, no update is deferred."""
        return self._store.read()

    @data.setter
    def data(self, array: ArrayLike) -> None:
        self._store.replace(_trainable(array))

    @property
    def placement(self) -> str:
        """How the values are spread over the processes."""
        return self._store.layout.placement

    @placement.setter
    def placement(self, placement: str) -> None:
        if placement not in _PLACEMENTS:
            raise ValueError(f"placement must be one of {_PLACEMENTS}, got {placement!r}")
        self._store.layout = self._store.layout._replace(placement=placement)

    def __getitem__(self, key: Any) -> Any:
        if type(key) is np.ndarray and key.dtype.kind in "iu" and key.ndim and not self._store.is_settled:
            return IMPLEMENTATIONS[operator.getitem][0](self, key)  # a lookup settles only its own rows
        return super().__getitem__(key)

    def _unread(self) -> Any:
        trace = innermost.get()
        while trace is not None:
            if trace.tape is not None:
                traced = trace.parameters.setdefault(self, None)
                if traced is not None:
                    return traced
            trace = trace.outer
        return self._store

    def _source(self) -> RowStore:
        return self._store

    def _mark_updated(self) -> None:
        self._store.mark_written()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_store": copy.copy(self._store)}  # even a shallow copy may be given other data

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(_migrations.parameter_attributes(state))

    def __repr__(self) -> str:
        name = "" if self.name is None else f"name={self.name!r}, "
        placement = "" if self.placement == "replicated" else f", placement={self.placement!r}"
        return f"Parameter({name}shape={self.shape}, dtype={self.dtype}{placement})"


DIRECT_OPERANDS.add(Parameter)


def _trainable(array: ArrayLike) -> np.ndarray:
    data = array if isinstance(array, np.memmap) else np.asarray(array)  # a memory map keeps its flush()
    if not dtypes.is_inexact(data.dtype):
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
