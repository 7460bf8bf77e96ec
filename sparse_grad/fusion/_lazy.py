"""An array that is computed when something needs its values.

It is found only inside a Traced, and in the rules and pullbacks of fused ops, to which it is one more kind of
Operand. So a derivative is written once, and whatever calls `plain` gets a real array.

Axis 0 is the batch. An operand has the batch of its result, or else is a computed array with a batch of 1.
"""

from __future__ import annotations

import math
import sys
from typing import Any

import numpy as np

from rowtensor.lowlevel import Opcode, empty
from sparse_grad.autodiff._array_like import DIRECT_OPERANDS, ArrayOperand
from sparse_grad.autodiff._operand import Unevaluated, plain

from ._program import VIEWS, ListedOp, Shape, program_for

# The tape would compute the arguments of these.
_NO_GRADIENT = frozenset(
    {np.less, np.less_equal, np.greater, np.greater_equal, np.equal, np.not_equal}
    | {np.invert, np.bitwise_and, np.bitwise_or, np.sign}
)
# What an element of the result costs, in additions. A fold pays for each element of its operand instead.
_COSTS = dict.fromkeys(VIEWS, 0) | dict.fromkeys([Opcode.EXP, Opcode.LOG, Opcode.LOG1P, Opcode.TANH], 4)
_FOLDS = frozenset({Opcode.DOT, Opcode.LARGEST, Opcode.PRODUCT})
_WORTH_STORING = 4


def _test(ufunc: np.ufunc) -> Any:
    return lambda *operands: ufunc(*operands)


class Lazy(Unevaluated, ArrayOperand):
    """Either a `value`, or the `op` that would compute it from `operands`."""

    __slots__ = (
        *("__weakref__", "depth", "dtype", "fuser", "is_needed_again", "loan", "op", "operands", "settings"),
        *("shape", "size", "spare", "value"),
    )
    shape: Shape
    dtype: np.dtype[Any]
    size: int
    loan: Any  # if the value is a table's memory

    def __init__(
        self,
        fuser: Any,
        op: Any,
        operands: tuple[Lazy, ...],
        shape: Shape,
        dtype: np.dtype[Any],
        settings: Any = None,
    ) -> None:
        self.fuser, self.op, self.operands, self.settings = fuser, op, operands, settings
        self.shape, self.dtype, self.size = shape, dtype, math.prod(shape)
        self.value: Any = None
        self.spare: Any = None  # a copy of looked-up rows that nobody gets to see, so a gradient may keep it
        self.is_needed_again: bool = fuser.is_backward
        self.depth = 0
        if operands:
            for operand in operands:
                if operand.depth >= self.depth:
                    self.depth = operand.depth + 1

    def _unread(self) -> Any:
        return self

    def _plain(self) -> Any:
        if self.value is None:
            evaluate(self)
        return self.value

    _source = _plain

    def _untraced(self, action: str) -> Any:
        return self._plain()

    def _hold(self, value: np.ndarray) -> None:
        self.value, self.spare, self.operands, self.depth = value, None, (), 0

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        if ufunc not in _NO_GRADIENT:
            return super().__array_ufunc__(ufunc, method, *inputs, **kwargs)
        out = self.fuser.apply(ufunc.__name__, None, inputs, kwargs)
        return ufunc(*map(plain, inputs)) if out is None else out

    __lt__, __le__, __gt__, __ge__ = map(_test, [np.less, np.less_equal, np.greater, np.greater_equal])
    __eq__, __ne__, __invert__ = map(_test, [np.equal, np.not_equal, np.invert])
    __and__, __or__ = map(_test, [np.bitwise_and, np.bitwise_or])
    __hash__ = object.__hash__


DIRECT_OPERANDS.add(Lazy)


def viewed(array: np.ndarray, op: str, shape: Shape, settings: Any) -> np.ndarray:
    """Apply one of the VIEWS to a computed array."""
    if op == "slice":
        ends = [(start, start + step * length, step) for start, step, length in settings]
        key = [slice(start, None if stop < 0 else stop, step) for start, stop, step in ends]
        return array[(slice(None), *key)]
    if op == "transpose":
        return array.transpose(settings)
    return array.reshape(shape) if op == "reshape" else np.broadcast_to(array, shape)


def evaluate(root: Lazy) -> None:
    """Compute `root` in one pass, and with it the values on the way that are worth keeping."""
    with root.fuser.lock:  # threads may share a trace
        if root.value is not None:
            return
        if root.op in VIEWS:
            evaluate(root.operands[0])
            root._hold(viewed(root.operands[0].value, root.op, root.shape, root.settings))
            return
        nodes: list[Lazy] = []
        ops: list[ListedOp] = []
        _list_ops(root, nodes, ops, {})
        stored = _worth_storing(nodes, ops)
        program, spares = program_for(tuple(ops), stored)
        outputs = [empty(nodes[i].shape, nodes[i].dtype) for i in stored + spares]
        # The interpreter checks no bounds.
        assert all(len(x) == root.shape[0] for x in outputs)
        assert all(node.shape[0] in (1, root.shape[0]) for node in nodes)
        inputs = [node.value for node in nodes if node.value is not None]
        program.run(inputs + outputs, root.shape[0])
        root.fuser.passed(outputs)
        for i, output in zip(stored + spares, outputs, strict=True):
            if i in spares:
                nodes[i].spare = output
            else:
                nodes[i]._hold(output)


def _list_ops(node: Lazy, nodes: list[Lazy], ops: list[ListedOp], numbers: dict[Lazy, int]) -> int:
    if node.value is None:
        operands = [numbers[x] if x in numbers else _list_ops(x, nodes, ops, numbers) for x in node.operands]
        ops.append((node.op, node.shape[1:], node.dtype, node.settings, tuple(operands)))
    else:
        strides = node.value.strides if node.shape[0] > 1 else (0, *node.value.strides[1:])
        ops.append(("array", node.shape[1:], node.dtype, strides, ()))
    number = numbers[node] = len(nodes)
    nodes.append(node)
    return number


def _worth_storing(nodes: list[Lazy], ops: list[ListedOp]) -> tuple[int, ...]:
    """Choose the values to write to memory: the last, and those of the others that someone still holds.

    Of these, one is left out if it is quicker computed again, or if it is wide and may never be asked for.
    """
    # The list and the call hold one reference each. The plain tape would keep the others' arrays alive too.
    holders = [sys.getrefcount(nodes[i]) - 2 for i in range(len(nodes))]
    for i in reversed(range(len(nodes))):
        is_held_view = holders[i] > 0 and ops[i][0] in VIEWS
        for operand in ops[i][4]:
            holders[operand] -= not is_held_view
    widest, least = max([node.size for node in nodes]), nodes[-1].fuser.least
    costs, stored = [0] * len(nodes), []
    for i, node in enumerate(nodes[:-1]):
        if node.value is not None:
            continue
        cost = node.operands[-1].size if node.op in _FOLDS else _COSTS.get(node.op, 1) * node.size
        for operand in ops[i][4]:
            cost += costs[operand]
        if holders[i] > 0 and node.op not in VIEWS:
            is_small = node.size < least or _WORTH_STORING * node.size <= widest
            is_cheap_to_keep = (
                is_small and node.op != Opcode.ROWS
            )  # those are as quickly read from their table
            if is_cheap_to_keep or (node.is_needed_again and cost >= _WORTH_STORING * node.size):
                stored.append(i)
                continue
        costs[i], node.is_needed_again = cost, True
    return (*stored, len(nodes) - 1)
