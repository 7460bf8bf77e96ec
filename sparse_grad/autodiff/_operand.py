"""What traced values and Parameters share: each stands for an array, which may be traced at present."""

from __future__ import annotations

from collections import deque
from typing import Any

from ._registry import Function


class Operand:
    """An object that computes as the array it stands for, and is recorded while it is traced."""

    __slots__ = ()

    def _resolved(self) -> Any:
        """Return the traced value that this is at present, or else its array."""
        raise NotImplementedError

    def _plain(self) -> Any:
        """Return the array, whether traced or not."""
        raise NotImplementedError

    def _rebinds(self) -> bool:
        """Tell whether ``x += y`` makes a new object, as it does for a NumPy scalar."""
        return False

    def _mark_updated(self) -> None:
        """Note that the array has been written to."""

    def _untraced(self, action: str) -> Any:
        value = self._resolved()
        if isinstance(value, Operand):
            raise TypeError(
                f"{action} would lose the gradient of a traced value. Compute with NumPy functions "
                "(np.stack joins values, np.where and sg.ops.set_slice replace entries), "
                "or call sg.stop_gradient(x) for a plain array"
            )
        return value


def resolve(x: Any) -> Any:
    """Return what `x` stands for here and now: a value that is being traced, or a plain one."""
    return x._resolved() if isinstance(x, Operand) else x


def is_traced(x: Any) -> bool:
    """Tell whether `x` is a dense value that is being differentiated."""
    return isinstance(x, Operand) and isinstance(x._resolved(), Operand)


def plain(x: Any) -> Any:
    """Return the array behind `x`, through which no gradient flows. Other objects pass unchanged."""
    return x._plain() if isinstance(x, Operand) else x


def map_operands(function: Function, x: Any) -> Any:
    """Apply `function` to the Operands in an argument list, such as that of `np.concatenate`."""
    if type(x) is list or type(x) is tuple:
        return type(x)([map_operands(function, item) for item in x])
    if isinstance(x, (list, tuple, deque)):
        return tuple(map_operands(function, item) for item in x)
    if type(x) is dict:
        return {key: map_operands(function, item) for key, item in x.items()}
    return function(x) if isinstance(x, Operand) else x
