"""The one walker over nested containers: lists, tuples, deques, mappings and dataclasses.

`children` opens a container and `rebuilt` closes it; the rest is written with those two. A caller that wants
some container left whole says so with `is_leaf`.
"""

from __future__ import annotations

import copy
import dataclasses
import functools
from collections import UserDict, deque
from collections.abc import Callable, Iterable, Mapping
from typing import Any

IsLeaf = Callable[[Any], bool] | None

_SEQUENCES = (list, tuple, deque)


def _is_container_type(kind: type) -> bool:
    """Tell whether values of `kind` have children. A Module is a leaf, even if it is a dataclass."""
    if hasattr(kind, "__dataclass_fields__"):
        return not callable(getattr(kind, "parameters", None))
    return issubclass(kind, (*_SEQUENCES, Mapping))


is_container_type: Callable[[type], bool] = functools.lru_cache(maxsize=256)(_is_container_type)


def is_record(x: Any) -> bool:
    """Tell whether `x` is a container but no list, tuple or dict, and so may have a life of its own."""
    return not isinstance(x, (list, tuple, dict)) and is_container_type(type(x))


def children(x: Any) -> Mapping[Any, Any] | None:
    """Return what a container holds, by position, key or attribute name; for a leaf, None."""
    if isinstance(x, _SEQUENCES):
        return dict(enumerate(x))
    if not is_container_type(type(x)):
        return None
    if isinstance(x, Mapping):
        return x
    fields = {f.name: getattr(x, f.name) for f in dataclasses.fields(x) if hasattr(x, f.name)}
    return fields | getattr(x, "__dict__", {})


def rebuilt(container: Any, items: dict[Any, Any]) -> Any:
    """Return a container like the given one, with `items` for its children. No `__post_init__` runs.

    A mapping that can't be copied and then assigned to becomes a dict.
    """
    kind = type(container)
    if isinstance(container, _SEQUENCES):
        if not isinstance(container, tuple) or not (hasattr(kind, "_make") or hasattr(container, "__dict__")):
            return kind(items.values())
        result: Any = tuple.__new__(kind, items.values())  # a subclass's constructor may take anything
        getattr(result, "__dict__", {}).update(getattr(container, "__dict__", {}))
    elif not isinstance(container, Mapping):
        result = copy.copy(container)
        for name, item in items.items():
            object.__setattr__(result, name, item)  # it may be frozen
    elif kind is dict or not isinstance(container, dict | UserDict):
        return items
    else:
        try:
            result = copy.copy(container)
            for key, item in items.items():
                result[key] = item
        except TypeError:
            return items
        if getattr(container, "__dict__", None) is container:  # its keys are its attributes
            result.__dict__ = result
    return result


def _opened(x: Any, is_leaf: IsLeaf, within: tuple[int, ...] = ()) -> Mapping[Any, Any] | None:
    if not is_container_type(type(x)) or id(x) in within or (is_leaf and is_leaf(x)):
        return None
    return children(x)


def map_tree(
    function: Callable[[Any], Any], tree: Any, is_leaf: IsLeaf = None, _within: tuple[int, ...] = ()
) -> Any:
    """Return containers like those of `tree`, with `function` applied to each leaf.

    A record in which nothing changes is kept as it is, and a reference back to an enclosing one is a leaf.
    """
    items = _opened(tree, is_leaf, _within)
    if items is None:
        return function(tree)
    if record := is_record(tree):
        items, _within = dict(items), (*_within, id(tree))
    mapped = {key: map_tree(function, item, is_leaf, _within) for key, item in items.items()}
    if record and all(mapped[key] is item for key, item in items.items()):
        return tree
    return rebuilt(tree, mapped)


def leaves(tree: Any, is_leaf: IsLeaf = None, _within: tuple[int, ...] = ()) -> list[Any]:
    """Return the leaves of `tree` in the order in which `map_tree` meets them."""
    items = _opened(tree, is_leaf, _within)
    if items is None:
        return [tree]
    _within = (*_within, id(tree)) if is_record(tree) else _within
    return [leaf for item in items.values() for leaf in leaves(item, is_leaf, _within)]


def with_leaves(tree: Any, values: Iterable[Any], is_leaf: IsLeaf = None) -> Any:
    """Return containers like those of `tree` that hold `values`."""
    remaining = iter(values)
    return map_tree(lambda _: next(remaining), tree, is_leaf)


def matching_leaves(tree: Any, other: Any, name: str, is_leaf: IsLeaf = None) -> list[Any]:
    """Return what `other` has in place of each leaf of `tree`. None stands for a whole branch of Nones."""
    if other is None:
        return [None] * len(leaves(tree, is_leaf))
    items = _opened(tree, is_leaf)
    if items is None:
        return [other]
    given = children(other)
    if given is None or given.keys() != items.keys() or _is_sequence(tree) != _is_sequence(other):
        kind = "a tuple or list of" if _is_sequence(tree) else f"a {type(tree).__name__} with"
        raise ValueError(f"{name} must be {kind} {_outline(tree)}, got {_outline(other)}")
    return [
        leaf
        for key, item in items.items()
        for leaf in matching_leaves(item, given[key], f"{name}[{key!r}]", is_leaf)
    ]


def _is_sequence(x: Any) -> bool:
    return isinstance(x, _SEQUENCES)


def _outline(x: Any) -> str:
    items = children(x)
    if items is None:
        return type(x).__name__
    return f"length {len(items)}" if _is_sequence(x) else f"the keys {list(items)}"
