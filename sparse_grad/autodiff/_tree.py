"""Nested lists, tuples and dicts of values."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable
from typing import Any

from ._parameter import Gradients

CONTAINERS = (list, tuple, dict)


def map_tree(function: Callable[[Any], Any], tree: Any) -> Any:
    """Return containers like those of `tree`, with `function` applied to each leaf."""
    if not isinstance(tree, CONTAINERS):
        return function(tree)
    if isinstance(tree, dict):
        mapped = copy.copy(tree)
        for key, item in tree.items():
            mapped[key] = map_tree(function, item)
        return mapped
    items = [map_tree(function, item) for item in tree]
    if isinstance(tree, Gradients):
        return Gradients(items, tree.params)
    return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)


def tuple_like(original: tuple[Any, ...], items: list[Any]) -> tuple[Any, ...]:
    """Return `items` as a tuple, with the field names of `original` if it has any."""
    return type(original)(*items) if hasattr(original, "_fields") else tuple(items)


def leaves(tree: Any) -> list[Any]:
    """Return the leaves of `tree` in order."""
    if not isinstance(tree, CONTAINERS):
        return [tree]
    return [leaf for item in (tree.values() if isinstance(tree, dict) else tree) for leaf in leaves(item)]


def with_leaves(tree: Any, values: Iterable[Any]) -> Any:
    """Return containers like those of `tree` that hold `values`."""
    remaining = iter(values)
    return map_tree(lambda _: next(remaining), tree)


def matching_leaves(tree: Any, other: Any, name: str) -> list[Any]:
    """Return what `other` has in place of each leaf of `tree`. None stands for a whole branch of Nones."""
    if not isinstance(tree, CONTAINERS):
        return [other]
    if other is None:
        return [None] * len(leaves(tree))
    if isinstance(tree, dict):
        if not isinstance(other, dict) or other.keys() != tree.keys():
            raise ValueError(f"{name} must be a dict with the keys {list(tree)}, got {_outline(other)}")
        keys: Iterable[Any] = tree
    elif not isinstance(other, list | tuple) or len(other) != len(tree):
        raise ValueError(f"{name} must be a tuple or list of length {len(tree)}, got {_outline(other)}")
    else:
        keys = range(len(tree))
    return [leaf for key in keys for leaf in matching_leaves(tree[key], other[key], f"{name}[{key!r}]")]


def _outline(x: Any) -> str:
    if isinstance(x, dict):
        return f"the keys {list(x)}"
    return f"length {len(x)}" if isinstance(x, list | tuple) else type(x).__name__
