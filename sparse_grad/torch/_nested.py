"""Replacing some of the tensors among the arguments of a call."""

from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


def replaced(value: Any, kind: type[T], replace: Callable[[T], Any]) -> Any:
    """`value`, or its lists, tuples and dicts to any depth, with `replace(x)` in the place of each `kind`."""
    if type(value) is dict:
        return {key: replaced(item, kind, replace) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(replaced(item, kind, replace) for item in value)
    return replace(value) if isinstance(value, kind) else value
