"""The table from NumPy's and SciPy's functions to their differentiable versions. `ops` fills it."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np

Function = Callable[..., Any]
F = TypeVar("F", bound=Function)

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


class Implementation(NamedTuple):
    """A differentiable version of a function, with the arguments that it supports."""

    function: Function
    max_positional: int
    keywords: frozenset[str] | None  # None: any


IMPLEMENTATIONS: dict[Any, Implementation] = {}
# What a traced array does with sparse values. `_traced_sparse`, which is built on traced arrays, fills it.
WITH_SPARSE: dict[str, Function] = {}
_by_dotted_name: dict[str, Implementation] = {}


def implements(*targets: Function | str) -> Callable[[F], F]:
    """Make the decorated function what `targets` do when they meet a traced value.

    Its signature says which arguments are supported; any other raises TypeError. A target may be a dotted
    name, such as ``"scipy.special.erf"``, so that registering it does not import its module.
    """

    def register(function: F) -> F:
        implementation = _describe(function)
        for target in targets:
            table: dict[Any, Implementation] = _by_dotted_name if isinstance(target, str) else IMPLEMENTATIONS
            table[target] = implementation
        return function

    return register


def registered() -> dict[Any, Implementation]:
    """Return the whole table, with the dotted names of all modules imported so far looked up."""
    for dotted, implementation in _by_dotted_name.items():
        module, _, name = dotted.rpartition(".")
        target = getattr(sys.modules.get(module), name, None)
        if target is not None:
            IMPLEMENTATIONS[target] = implementation
    return IMPLEMENTATIONS


def call(target: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run the differentiable version of `target`, refusing arguments that it would ignore."""
    implementation = IMPLEMENTATIONS.get(target) or registered().get(target)
    if implementation is None:
        raise no_rule(name_of(target))
    function, max_positional, keywords = implementation
    if len(args) > max_positional:
        # A rule takes by keyword whatever NumPy has after `out`.
        names = [p.name for p in _parameters(target) if p.kind in _POSITIONAL][max_positional : len(args)]
        if len(names) < len(args) - max_positional:
            raise TypeError(
                f"{name_of(target)} takes at most {max_positional} positional arguments with traced values, "
                f"got {len(args)}"
            )
        args, kwargs = args[:max_positional], dict(zip(names, args[max_positional:], strict=True), **kwargs)
    if kwargs:
        if kwargs.pop("out", None) is not None:
            raise TypeError(
                f"{name_of(target)} cannot write a traced result in place (out=, or an operator such as +=): "
                "the gradient would be lost. Assign the result instead, as in a = a + b"
            )
        kwargs = _supported(target, kwargs, keywords)
    return function(*args, **kwargs)


def _parameters(target: Function) -> list[inspect.Parameter]:
    try:
        return list(inspect.signature(target).parameters.values())
    except ValueError:  # compiled functions may have no signature
        return []


@functools.cache
def _defaults(target: Function) -> dict[str, Any]:
    return {"dtype": None} | {p.name: p.default for p in _parameters(target)}


def _supported(target: Function, kwargs: dict[str, Any], keywords: frozenset[str] | None) -> dict[str, Any]:
    """Drop the arguments that only spell out a default of `target`. The rest must be among `keywords`."""
    defaults, given = _defaults(target), {}
    for key, value in kwargs.items():
        is_default = value is defaults.get(key, inspect.Parameter.empty) or (key == "where" and value is True)
        if keywords is None or key in keywords:
            if not is_default or value is False:  # a rule may choose for itself if not told, as einsum does
                given[key] = value
        elif not is_default:
            raise TypeError(f"{name_of(target)} does not support {key}={value!r} with traced values")
    return given


def no_rule(name: str) -> TypeError:
    """Return the error for a function that cannot be differentiated."""
    return TypeError(
        f"{name} has no gradient rule. Pass it sg.stop_gradient(x) if no gradient should flow through it, "
        "or give it a rule with sg.custom_op"
    )


def name_of(target: Function) -> str:
    """Return the name under which users know a function."""
    name = getattr(target, "__name__", repr(target))
    module = "numpy" if getattr(np, name, None) is target else getattr(target, "__module__", None)
    return f"{module}.{name}" if module else name


def _describe(function: Function) -> Implementation:
    parameters = inspect.signature(function).parameters.values()
    kinds = [p.kind for p in parameters]
    kind = inspect.Parameter
    positional = sum(map(kinds.count, _POSITIONAL))
    keywords = frozenset(p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY))
    return Implementation(
        function,
        sys.maxsize if kind.VAR_POSITIONAL in kinds else positional,
        None if kind.VAR_KEYWORD in kinds else keywords,
    )
