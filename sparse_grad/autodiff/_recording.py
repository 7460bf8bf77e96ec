"""How an op gets onto the tape: `record`, and the decorators that call it.

A *rule* is called as ``rule(out, *args)`` right after the op has run. It returns a *pullback* for each
argument, a function from the gradient of the result to the gradient of that argument, or one `Joint` for all.
Only the pullbacks of traced arguments are kept. Under nested differentiation `out`, `args` and the gradient
are themselves traced, so pullbacks compute with differentiable functions.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rowtensor.lowlevel import STORE_TYPES

from ._fusing import fusing
from ._operand import Operand, Unevaluated, map_operands, plain, resolve
from ._registry import F, Function, implements
from ._trace import Node, Trace, Traced, active_traces


class Joint:
    """One pullback that returns a gradient, or None, for every argument, so that they can share work.

    If the op's result is a tuple, it gets a tuple, with None for each item that had no gradient.
    """

    def __init__(self, pullback: Function, always_runs: bool = False) -> None:
        self.pullback = pullback
        self.always_runs = always_runs  # with None, if no gradient arrived
        self.keeps_sparse = hasattr(pullback, "keeps_sparse")

    def __call__(self, gradient: Any) -> Any:
        return self.pullback(gradient)


def record(
    name: str,
    out: Any,
    args: Sequence[Any],
    rule: Function,
    required: Sequence[Trace] = (),
    is_fused: bool = False,
) -> Any:
    """Put an op on the tape of each trace that follows one of `args` or is `required`. Return `out`, traced.

    The caller has computed `out` from ``plain(arg)``. Only its shape and dtype are read here. A rule gets
    no lazy array unless its op `is_fused`.
    """
    # Take off the wrappers of the innermost trace. What is left is the op as the next trace out sees it.
    trace = required[0] if required else None
    values = list(args)
    targets: dict[int, Node] = {}
    is_nested = False
    for position, arg in enumerate(args):
        if type(arg) is not Traced or arg._trace.tape is None:
            if not isinstance(arg, Operand):
                continue
            arg = values[position] = arg._unread()
            if type(arg) is not Traced:
                values[position] = arg.unsettled if type(arg) in STORE_TYPES else arg
                continue
        if arg._trace is not trace and trace is not None:
            is_nested = True
            if arg._trace.level < trace.level:
                continue
            for earlier in targets:
                values[earlier] = resolve(args[earlier])
            targets = {}
        trace, values[position], targets[position] = arg._trace, arg._value, arg._node
        if type(inner := arg._value) is np.ndarray:
            continue
        if type(inner) in STORE_TYPES:  # the op has settled the rows that it depends on
            values[position] = inner.unsettled
        elif trace.fuser is not None and isinstance(inner, Unevaluated) and not is_fused:
            values[position] = inner._plain()
        while type(inner) is Traced:
            is_nested, inner = True, inner._value
        if type(inner) in STORE_TYPES and inner.unsettled.shape != arg._node[1]:  # a keyed table has grown
            targets[position] = arg._node = (arg._node[0], inner.shape, arg._node[2])
    if trace is None:
        return out
    if is_nested or required:
        out = record(name, out, values, rule, required[1:] if required and required[0] is trace else required)

    result: Any
    if isinstance(out, tuple):
        result = tuple(map(trace.follow, out))
        source: Any = [None if new is old else new._node for new, old in zip(result, out, strict=True)]
    else:
        result = trace.follow(out)
        source = None if result is out else result._node
    if source is None and not required:
        return out

    pullbacks = rule(out, *values)
    if type(pullbacks) is Joint:
        entries: tuple[Any, ...] = (name, source, targets, pullbacks)
    else:
        entries, pullbacks = (), pullbacks if type(pullbacks) is tuple else (pullbacks,)
        for position, target in targets.items():
            if position >= len(pullbacks) or pullbacks[position] is None:
                raise TypeError(f"{name} is not differentiable in its argument {position}, which is traced")
            entries = (name, source, target, pullbacks[position]) + entries  # noqa: RUF005 (this is quicker)
    if trace.tape is not None:
        trace.tape.extend(entries)  # at once, since threads may share a trace
    return result


def record_joint(name: str, out: Any, args: Sequence[Any], rule: Function, *, always: bool = False) -> Any:
    """`record`, for a rule that returns the pullback of a `Joint`.

    `always` is for ops that communicate. They are recorded by every active trace, even with no traced
    argument, and their pullbacks all run, in reverse order of recording.
    """
    required = active_traces() if always else ()
    return record(name, out, args, lambda *values: Joint(rule(*values), always), required)


def primitive(forward: Function, name: str | None = None) -> Callable[[Function], Function]:
    """Turn the decorated rule into an op that computes `forward` on plain values, and records it."""

    def define(rule: Function) -> Function:
        op_name = name or rule.__name__.strip("_")
        signature = inspect.signature(rule)
        signature = signature.replace(parameters=list(signature.parameters.values())[1:])

        def op(*args: Any, **kwargs: Any) -> Any:
            for value in kwargs.values():
                if isinstance(value, Operand):
                    args, kwargs = _by_position(signature, args, kwargs, op_name)
                    break
            bound = functools.partial(rule, **kwargs) if kwargs else rule
            if (fuser := fusing.get()) and (out := fuser.apply(op_name, bound, args, kwargs)) is not None:
                return out
            values = []
            for arg in args:  # `plain`, without its calls
                while type(arg) is Traced:
                    arg = arg._value
                values.append(
                    arg.read()
                    if type(arg) in STORE_TYPES
                    else arg._plain()
                    if isinstance(arg, Operand)
                    else arg
                )
            return record(op_name, forward(*values, **kwargs) if kwargs else forward(*values), args, bound)

        op.__name__ = op.__qualname__ = op_name
        op.__module__, op.__doc__ = rule.__module__, rule.__doc__
        op.__signature__ = signature  # type: ignore[attr-defined]
        return op

    return define


def rule_for(target: Function, *aliases: Function) -> Callable[[Function], Function]:
    """Give the NumPy function `target` the decorated rule: `primitive` and `implements` in one."""
    return lambda rule: implements(target, *aliases)(primitive(target, target.__name__)(rule))


def no_gradient(*targets: Function) -> None:
    """Declare functions through which no gradient flows: they return plain values."""

    def on_plain_values(target: Function) -> Function:
        return lambda *args, **kwargs: target(*map_operands(plain, args), **map_operands(plain, kwargs))

    for target in targets:
        implements(target)(on_plain_values(target))


def keeps_sparse(pullback: F) -> F:
    """Mark a pullback as taking sparse gradients too. Any other is given a dense one."""
    pullback.keeps_sparse = True  # type: ignore[attr-defined]
    return pullback


def _by_position(
    signature: inspect.Signature, args: tuple[Any, ...], kwargs: dict[str, Any], name: str
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Move traced keyword arguments to their positions, which is how pullbacks are matched to them."""
    bound = signature.bind(*args, **kwargs)
    last = max(i for i, key in enumerate(signature.parameters) if isinstance(kwargs.get(key), Operand))
    for key in list(signature.parameters)[:last]:
        bound.arguments.setdefault(key, signature.parameters[key].default)
    keywords = {
        key: value._untraced(f"The argument {key} of {name}") if isinstance(value, Operand) else value
        for key, value in bound.kwargs.items()
    }
    return bound.args, keywords
