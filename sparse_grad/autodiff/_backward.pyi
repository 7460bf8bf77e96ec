from typing import Any

from ._tape import Node, Pending, Tape

def backward(
    tape: Tape, pending: Pending, inputs: list[tuple[Any, Node | None]], fuser: Any = None
) -> list[Any]: ...
def send(pending: Pending, target: Any, gradient: Any, op: str) -> None: ...
