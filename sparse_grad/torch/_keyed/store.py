"""A keyed table's rows and optimizer state, as tensors that stay the same objects while they grow."""

import weakref
from collections.abc import Container, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rowtensor.lowlevel import GrowingState, KeyedStore

from .._backend.cpu import numpy_view, tensor_view
from .._internals import unguarded
from .gradient import refit


class TensorStore(KeyedStore):
    """A keyed store whose rows a tensor shows."""

    weight: "weakref.ref[Tensor]"

    def moved_to(self, rows: np.ndarray) -> None:
        super()._switch_to(rows)

    def _switch_to(self, rows: np.ndarray) -> None:
        before = self.unsettled
        super()._switch_to(rows)
        if rows is not before and (weight := self.weight()) is not None:
            with unguarded():
                gradient, weight.data = weight.grad, tensor_view(rows)
                if gradient is not None and len(rows) >= len(gradient):
                    refit(gradient, len(rows), None)
                elif gradient is not None:
                    weight.grad = None

    def restart(self, rows: np.ndarray, spared: Container[GrowingState] = ()) -> None:
        super().restart(rows, spared)
        if len(rows) and (weight := self.weight()) is not None:
            with unguarded():
                torch.autograd.graph.increment_version(weight)  # for a graph that has saved all the rows
                if weight.grad is not None:
                    refit(weight.grad, len(weight), lambda listed: np.isin(listed, rows))


class TensorState(GrowingState):
    """An optimizer's dict for a keyed table. Its tensors remain the same objects as they grow."""

    def __init__(self, tensors: dict[str, Any], names: Iterable[str], initial: dict[str, float]) -> None:
        super().__init__({}, initial)
        self.tensors, self._names = tensors, tuple(names)
        self.in_use: dict[str, Tensor] = {}  # by the last step, and so by the steps that rows are owed

    def current(self) -> dict[str, np.ndarray]:
        with unguarded():
            return {n: numpy_view(self.tensors[n]) for n in self._names if self.tensors.get(n) is not None}

    def select(self, names: Iterable[str]) -> list[np.ndarray]:
        with unguarded():
            return [numpy_view(self.in_use[name]) for name in names]

    def was_replaced(self) -> bool:
        return any(self.tensors.get(name) is not tensor for name, tensor in self.in_use.items())

    def switch_to(self, arrays: dict[str, np.ndarray]) -> None:
        with unguarded():
            for name, array in arrays.items():
                if (
                    array.shape != self.tensors[name].shape
                    or array.ctypes.data != self.tensors[name].data_ptr()
                ):
                    self.tensors[name].data = tensor_view(array)
