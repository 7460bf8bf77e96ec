"""A trace is one differentiation in progress; a traced value is an array that a trace follows.

Traces nest. A value that several of them follow is wrapped once for each, the innermost outside, so that
no trace mistakes another's perturbation for its own.
"""

from __future__ import annotations

import itertools
from contextvars import ContextVar
from typing import Any

import numpy as np

from ._array_like import DIRECT_OPERANDS, ArrayOperand

# A value's place on the tape: (key, shape, dtype). It holds neither the value nor other nodes, so the tape
# keeps alive only what the rules need, and freeing it never recurses.
Node = tuple[int, tuple[int, ...], np.dtype[Any]]
# One recorded op: (key of its result, name, [(pullback, node of an input), ...]), or (None, name, JointOp).
Entry = tuple[int | None, str, Any]

new_key = itertools.count().__next__
innermost: ContextVar[Trace | None] = ContextVar("sparse_grad_trace", default=None)


class Trace:
    """The record of one call of the function being differentiated."""

    __slots__ = ("level", "outer", "parameters", "tape")

    def __init__(self) -> None:
        self.level = new_key()  # a trace that starts later is further in
        self.outer = innermost.get()
        self.tape: list[Entry] | None = []  # None once the function has returned
        # Every Parameter that has been read, with its traced value, or None if it is a constant here.
        self.parameters: dict[Any, Traced | None] = {}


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

    def __init__(self, value: Any, trace: Trace, node: Node) -> None:
        self._value = value
        self._trace = trace
        self._node = node

    def _resolved(self) -> Any:
        if self._trace.tape is not None:
            return self
        value = self._value
        return value._resolved() if type(value) is Traced else value

    def _plain(self) -> Any:
        value = self._value
        while type(value) is Traced:
            value = value._value
        return value

    def _rebinds(self) -> bool:
        return not self._node[1]

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the array."""
        return self._node[1]

    @property
    def data(self) -> Any:
        """The array as a constant, so that a Parameter passed as an argument reads as one."""
        return self._plain()

    def __copy__(self) -> Any:
        return self.copy()

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return self.copy()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._untraced("Pickling").__reduce_ex__(protocol)

    def __repr__(self) -> str:
        return f"Traced({self._plain()!r})"


DIRECT_OPERANDS.add(Traced)
