"""Gradients as users get them: none missing, and none that changes when another is written to."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from rowtensor import COOTensor, RowTensor

from ._operand import Operand
from ._parameter import Parameter
from ._trace import Node

_STORED_SPARSE = (RowTensor, COOTensor)
_DENSE = (np.ndarray, np.generic)


def finished(found: list[Any], inputs: list[tuple[Any, Node | None]], douts: Sequence[Any]) -> list[Any]:
    """Return the gradients `found` for `inputs`, copying one only if it is a view of something shared."""
    taken = {id(_owner(dout)) for dout in douts if isinstance(dout, np.ndarray)}
    gradients = _separate_sparse(found, taken)
    for i, (source, node) in enumerate(inputs):
        gradient = gradients[i]
        if gradient is None and node is not None:
            gradient = _zero(source, node)
        if isinstance(gradient, _DENSE):
            gradient = (
                _unshared(gradient, taken)
                if isinstance(source, (np.ndarray, Operand))
                else np.asarray(gradient)[()]
            )
        gradients[i] = gradient
    return gradients


def _zero(source: Any, node: Node) -> Any:
    _, shape, dtype = node
    if isinstance(source, Parameter) and shape:
        return RowTensor(np.empty(0, np.int64), np.empty((0, *shape[1:]), dtype), shape)
    return np.zeros(shape, dtype)


def _owner(array: np.ndarray) -> np.ndarray:
    return array.base if isinstance(array.base, np.ndarray) else array


def _separate_sparse(found: list[Any], taken: set[int]) -> list[Any]:
    """Copy sparse gradients that have the same values, as those of ``a[i] + b[j]`` do."""
    gradients = list(found)
    sharing: dict[int, list[int]] = {}
    for i, gradient in enumerate(found):
        if type(gradient) in _STORED_SPARSE:
            sharing.setdefault(id(_owner(gradient._entries.source)), []).append(i)
    taken.update(sharing)
    for group in sharing.values():
        if len(group) > 1:  # They may be disjoint parts of one buffer, as after a concatenation.
            starts = set()
            for i in group:
                start = found[i]._entries.source.ctypes.data
                if start in starts:
                    gradients[i] = found[i].copy()
                starts.add(start)
    return gradients


def _unshared(gradient: Any, taken: set[int]) -> np.ndarray:
    gradient = np.asarray(gradient)
    owner, flags = id(_owner(gradient)), gradient.flags
    if owner in taken or not (flags.writeable and flags.forc):
        return gradient.copy()
    taken.add(owner)
    return gradient
