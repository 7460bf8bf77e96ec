"""The reverse loop."""

from __future__ import annotations

from typing import Any

import numpy as np

from rowtensor import RowTensor

from ._accumulate import Sum, densify, lengthened
from ._operand import Unevaluated
from ._trace import Node, Tape, Traced

# The gradients on their way, by node key: a Sum, or a single gradient of the right shape and dtype.
Pending = dict[int, Any]

_PLAIN = frozenset({np.ndarray, np.float32, np.float64})
_USABLE_AS_IS = _PLAIN | {Traced, RowTensor}
_ADD_AFRESH_UP_TO = 4096  # elements; a new array that small costs less than a Sum


def backward(
    tape: Tape, pending: Pending, inputs: list[tuple[Any, Node | None]], fuser: Any = None
) -> list[Any]:
    """Carry the gradients in `pending` back, and return that of each input, or None if none reached it.

    It empties `tape`, so that used rules are freed.
    """
    current = dense = None
    gradient: Any = None
    while tape:
        pullback, target, source, op = tape.pop(), tape.pop(), tape.pop(), tape.pop()
        if source is not current:  # the entries of one op are neighbours
            current, dense = source, None
            if type(source) is not tuple:
                gradient = _receive_several(pending, source)
            elif type(gradient := pending.pop(source[0], None)) is Sum:
                gradient = gradient.total()
            if fuser is not None and type(source) is tuple:
                gradient = fuser.hand_over(gradient, source)
        given = gradient
        if gradient is None:
            if not getattr(pullback, "always_runs", False):
                continue
        elif type(gradient) not in _PLAIN and not getattr(pullback, "keeps_sparse", False):
            given = dense = densify(gradient, op) if dense is None else dense
        send(pending, target, pullback(given), op)
    return [_receive(pending, node, is_input=True) for _, node in inputs]


def send(pending: Pending, target: Any, gradient: Any, op: str) -> None:
    """Add `gradient`, from the rule of `op`, to what has reached `target`: a node, or a Joint's."""
    if type(target) is dict:
        for position, node in target.items():
            send(pending, node, gradient[position], op)
        return
    if gradient is None:
        return
    key, shape, dtype = target
    total = pending.get(key)
    if total is not None and total.shape != shape:  # the op ran before a keyed table grew
        gradient, shape = lengthened(gradient, target, total.shape, op), total.shape
        target = key, shape, dtype
    is_usable = type(gradient) in _USABLE_AS_IS or isinstance(gradient, Unevaluated)
    if is_usable and gradient.dtype is dtype and gradient.shape == shape:
        if total is None:
            pending[key] = gradient
            return
        are_plain = type(total) in _PLAIN and type(gradient) in _PLAIN
        if are_plain and dtype.char in "fd" and gradient.size <= _ADD_AFRESH_UP_TO:
            pending[key] = total + gradient
            return
    if type(total) is not Sum:
        first = total
        total = pending[key] = Sum(target)
        if first is not None:
            total.add(first, op)
    total.add(gradient, op)


def _receive(pending: Pending, node: Node | None, is_input: bool = False) -> Any:
    """Remove and return the gradient of `node`, or None if none has reached it."""
    gradient = node and pending.pop(node[0], None)
    if type(gradient) is Sum:
        gradient = gradient.total(is_input)
    return gradient._plain() if isinstance(gradient, Unevaluated) else gradient


def _receive_several(pending: Pending, nodes: list[Node | None] | None) -> tuple[Any, ...] | None:
    gradients = tuple(_receive(pending, node) for node in nodes or ())
    return gradients if any(gradient is not None for gradient in gradients) else None
