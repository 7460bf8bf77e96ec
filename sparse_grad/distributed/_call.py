"""One call of a differentiable collective: its agreement, and its place on the tape."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from rowtensor.lowlevel import as_int, as_values
from sparse_grad.autodiff._authoring import is_sparse, is_traced, plain, record_joint, resolve
from sparse_grad.autodiff._trace import active_traces

from ._agreement import agreement, common
from ._dense import contiguous
from ._group import Group


class Call:
    """Filled in by each rank inside `collective`; afterwards it holds what they agreed on."""

    def __init__(self, name: str, same: dict[str, Any]) -> None:
        self.name = name
        self.same = same
        self.own: Any = None
        self.each: list[Any] = []
        self.operands: list[Any] = []
        self.is_recorded = False

    def operand(self, x: Any, name: str = "x") -> np.ndarray:
        """Take a dense value whose gradient is wanted, and return it as an array that can be sent."""
        array = sendable(x, f"{name} of {self.name}")
        self.operands.append(x)
        return array

    def rows_to_join(self, x: Any) -> tuple[np.ndarray, tuple[int, ...]]:
        """Take an operand whose length may differ between ranks; `each` will hold the lengths.

        Returns it with at least one axis, and its own shape.
        """
        array = self.operand(x)
        rows = np.atleast_1d(array)
        self.same.update({"x.shape[1:]": rows.shape[1:], "the dtype of x": rows.dtype.name})
        self.own = len(rows)
        return rows, array.shape

    def record(self, out: Any, rule: Callable[..., Callable[[Any], Sequence[Any]]]) -> Any:
        """Put the call on the tape of every rank, if an operand is traced on any.

        The pullback then runs on all of them, in the same order, with None where no gradient arrived.
        """
        return record_joint(self.name, out, self.operands, rule, always=True) if self.is_recorded else out


@contextmanager
def collective(group: Group, name: str) -> Iterator[Call]:
    """An `agreement` that also settles whether the call is being differentiated."""
    with agreement(group, name) as terms:
        call = Call(name, terms.same)
        yield call
        terms.own = [any(is_traced(resolve(x)) for x in call.operands), len(active_traces()), call.own]
    traced, depths, call.each = map(list, zip(*terms.each, strict=True))
    call.is_recorded = any(traced)
    if call.is_recorded:
        common(name, "the number of enclosing differentiations", depths)


def sendable(x: Any, name: str) -> np.ndarray:
    """Return a dense value, traced or not, as a plain C-contiguous array."""
    if is_sparse(x):
        raise TypeError(
            f"{name} must be dense, got a {type(x).__name__}; call to_dense(), or send its values"
        )
    return contiguous(as_values(plain(x), name))


def as_rank(value: Any, name: str, group: Group) -> int:
    """Return `value` as the number of a rank of `group`."""
    rank = as_int(value, name)
    if not 0 <= rank < group.size:
        raise ValueError(f"{name} must be a rank from 0 to {group.size - 1}, got {rank}")
    return rank


def as_choice(value: Any, name: str, choices: Sequence[str]) -> str:
    """Return `value`, which must be one of `choices`."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")
    return value
