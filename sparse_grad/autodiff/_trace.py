"""A trace is one differentiation in progress; a traced value is an array that a trace follows.

Traces nest. A value that several of them follow is wrapped once for each, the innermost outside, so that
no trace mistakes another's perturbation for its own.
"""

from __future__ import annotations

import itertools
from contextvars import ContextVar
from typing import Any

import numpy as np

from rowtensor.lowlevel import STORE_TYPES

from ._array_like import DIRECT_OPERANDS, ArrayOperand
from ._operand import Unevaluated

# A value's place on the tape: (key, shape, dtype). It holds neither the value nor other nodes, so the tape
# keeps alive only what the rules need, and freeing it never recurses.
Node = tuple[int, tuple[int, ...], np.dtype[Any]]
# An entry says that the gradient at `source`, an op's result, flows through `pullback` to `target`:
#     op's name, source, target, pullback
# For a Joint, `target` is the nodes by argument position, and `source` a list if the result is a tuple.
# The four lie side by side in one flat list, since the garbage collector would visit a tuple for each entry
# again and again as the tape grows.
Tape = list[Any]

new_key = itertools.count().__next__
innermost: ContextVar[Trace | None] = ContextVar("sparse_grad_trace", default=None)


class Trace:
    """The record of one call of the function being differentiated."""

    __slots__ = ("fuser", "level", "outer", "parameters", "shapes", "tape")

    def __init__(self) -> None:
        self.level = new_key()  # a trace that starts later is further in
        self.outer = innermost.get()
        self.fuser: Any = None  # once a fused function has been called
        self.tape: Tape | None = []  # None once the function has returned
        # Every Parameter that has been read, with its traced value, or None if it is a constant here.
        self.parameters: dict[Any, Traced | None] = {}
        self.shapes: dict[tuple[int, ...], tuple[int, ...]] = {}  # nodes share them, to spare the collector

    def end(self) -> None:
        """Stop recording. It may be called again."""
        self.tape = None
        self.parameters = {}  # its values refer back to the trace
        innermost.set(self.outer)

    def follow(self, value: Any) -> Any:
        """Return `value` as a Traced with a new node, if it is floating or complex."""
        array = value.unsettled if type(value) in STORE_TYPES else value
        if array is None or (dtype := array.dtype).kind in "biuOSU":
            return value
        shape, dtype = array.shape, dtype if dtype.isnative else dtype.newbyteorder("=")
        traced = Traced()  # an `__init__` would be one more call for each op
        traced._value, traced._trace = value, self
        traced._node = (new_key(), self.shapes.setdefault(shape, shape), dtype)
        return traced


def active_traces() -> list[Trace]:
    """Return the traces of this context that are still recording, the innermost first."""
    traces = []
    trace = innermost.get()
    while trace is not None:
        if trace.tape is not None:
            traces.append(trace)
        trace = trace.outer
    return traces


class Traced(ArrayOperand):
    """An array that is being differentiated. Once its trace has ended it computes as a plain array."""

    __slots__ = ("_node", "_trace", "_value")
    __pandas_priority__ = 5000  # above a DataFrame's, so that `column - x` is left to us

    _value: Any  # an array, lazy or not, a Parameter's RowStore, or the Traced of the next trace out
    _trace: Trace
    _node: Node

    def _unread(self) -> Any:
        if self._trace.tape is not None:
            return self
        value = self._value
        return value._unread() if type(value) is Traced else self._source()

    def _source(self) -> Any:
        value = self._value
        while type(value) is Traced:
            value = value._value
        return value._plain() if isinstance(value, Unevaluated) else value

    def _plain(self) -> Any:
        value = self._value
        return value if type(value) is np.ndarray else super()._plain()

    def _outside(self) -> Any:
        """Return this value as the code around its trace sees it."""
        return self._value if type(self._value) in (np.ndarray, Traced) else self._plain()

    def _rebinds(self) -> bool:
        return not self._node[1]

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the array."""
        return self._node[1]

    @property
    def dtype(self) -> np.dtype[Any]:
        """The dtype of the array."""
        return self._node[2]

    @property
    def data(self) -> Any:
        """The array as a constant, so that a Parameter passed as an argument reads as one."""
        array = self._plain()
        if self._trace.fuser is not None:
            self._trace.fuser.before_write(array)
        return array

    def __copy__(self) -> Any:
        return self.copy()

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return self.copy()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._untraced("Pickling").__reduce_ex__(protocol)

    def __repr__(self) -> str:
        return f"Traced({self._plain()!r})"


DIRECT_OPERANDS.add(Traced)
