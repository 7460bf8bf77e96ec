from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

from ._array_like import ArrayOperand
from ._registry import Function
from ._tape import Node, Tape

innermost: ContextVar[Trace | None]

class Trace:
    outer: Trace | None
    fuser: Any  # once a fused function has been called
    tape: Tape | None  # None once the function has returned
    # Every Parameter that has been read, with its traced value, or None if it is a constant here.
    parameters: dict[Any, Traced | None]
    keyed: list[int]
    claims: list[Any]  # on the rows of keyed tables, to be given up if the differentiation fails
    def end(self) -> None: ...
    def follow(self, value: Any, is_exposed: bool = True) -> Any: ...
    def kept(self, value: Any) -> Any: ...

class Traced(ArrayOperand):
    _value: Any
    _trace: Trace
    _node: Node
    _is_exposed: bool
    def _outside(self) -> Any: ...

class Joint:
    def __init__(self, pullback: Function, always_runs: bool = False) -> None: ...

def active_traces() -> list[Trace]: ...
def handed_out(x: Any) -> Any: ...
def kept(x: Any) -> Any: ...
def plain_values(args: tuple[Any, ...]) -> list[Any]: ...
def record(
    name: str,
    out: Any,
    args: Sequence[Any],
    rule: Function,
    required: Sequence[Trace] = (),
    is_fused: bool = False,
    rule_reads: bool = True,
) -> Any: ...
