"""The reverse loop."""

from __future__ import annotations

from typing import Any

import numpy as np

from rowtensor import RowTensor

from ._accumulate import Sum, densify
from ._recording import JointOp
from ._trace import Entry, Node, Traced
from ._traced_sparse import SPARSE_TYPES

# The gradients on their way, by node key: a Sum, or a single gradient of the right shape and dtype.
Pending = dict[int, Any]

_DENSE = frozenset({np.ndarray, np.float32, np.float64, Traced})
_USABLE_AS_IS = _DENSE | {RowTensor}


def backward(tape: list[Entry], pending: Pending) -> None:
    """Carry the gradients in `pending` back to the inputs, emptying `tape` so that used rules are freed."""
    while tape:
        key, op, edges = tape.pop()
        if key is None:
            _run_joint(edges, op, pending)
            continue
        gradient = pending.pop(key, None)
        if gradient is None:
            continue
        if type(gradient) not in _DENSE:
            if type(gradient) is Sum:
                gradient = gradient.total()
            if type(gradient) in SPARSE_TYPES:
                _run_sparse(edges, gradient, op, pending)
                continue
        for pullback, node in edges:
            send(pending, node, pullback(gradient), op)


def send(pending: Pending, node: Node, gradient: Any, op: str) -> None:
    """Add `gradient`, from the rule of `op`, to what has reached `node`."""
    if gradient is None:
        return
    key, shape, dtype = node
    total = pending.get(key)
    if (
        total is None
        and type(gradient) in _USABLE_AS_IS
        and gradient.dtype is dtype
        and gradient.shape == shape
    ):
        pending[key] = gradient
        return
    if type(total) is not Sum:
        first = total
        total = pending[key] = Sum(node)
        if first is not None:
            total.add(first, op)
    total.add(gradient, op)


def receive(pending: Pending, node: Node) -> Any:
    """Remove and return the gradient of `node`, or None if none has reached it."""
    gradient = pending.pop(node[0], None)
    return gradient.total() if type(gradient) is Sum else gradient


def _run_sparse(edges: list[tuple[Any, Node]], sparse: Any, op: str, pending: Pending) -> None:
    dense = None
    for pullback, node in edges:
        if hasattr(pullback, "keeps_sparse"):
            send(pending, node, pullback(sparse), op)
        else:
            dense = densify(sparse, op) if dense is None else dense
            send(pending, node, pullback(dense), op)


def _run_joint(joint: JointOp, op: str, pending: Pending) -> None:
    douts = [None if node is None else receive(pending, node) for node in joint.outputs]
    if not joint.always_runs and all(dout is None for dout in douts):
        return
    if not hasattr(joint.pullback, "keeps_sparse"):
        douts = [densify(dout, op) for dout in douts]
    gradients = joint.pullback(tuple(douts) if joint.has_several_outputs else douts[0])
    for position, node in joint.inputs:
        send(pending, node, gradients[position], op)
