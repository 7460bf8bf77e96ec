"""How an op gets onto the tape.

A *rule* is called as ``rule(out, *args)`` right after the op has run, and returns a *pullback* for each
argument: a function from the gradient of the result to the gradient of that argument. Only the pullbacks
of traced arguments are kept. Under nested differentiation `out`, `args` and the gradient are themselves
traced, so pullbacks compute with differentiable functions.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ._operand import Operand, map_operands, plain, resolve
from ._registry import F, Function, implements
from ._trace import Node, Trace, Traced, active_traces, new_key

_Inputs = list[tuple[int, Node]]  # the position and node of each traced argument


def primitive(forward: Function, name: str | None = None) -> Callable[[Function], Function]:
    """Turn the decorated rule into an op that computes `forward`, which only ever sees plain values."""

    def define(rule: Function) -> Function:
        op_name = name or rule.__name__.strip("_")
        signature = inspect.signature(rule)
        signature = signature.replace(parameters=list(signature.parameters.values())[1:])

        def op(*args: Any, **kwargs: Any) -> Any:
            if kwargs and any(isinstance(value, Operand) for value in kwargs.values()):
                args, kwargs = _by_position(signature, args, kwargs, op_name)
            trace, values, inputs, nested = _peel(args)
            if trace is None:
                return forward(*values, **kwargs)
            out = op(*values, **kwargs) if nested else forward(*values, **kwargs)
            return _append(trace, op_name, out, rule(out, *values, **kwargs), inputs)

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


def record(name: str, out: Any, args: Sequence[Any], rule: Function) -> Any:
    """Put an op on the tape whose plain result `out` the caller has computed from ``plain(arg)``.

    This suits ops whose rule needs more from the forward pass than its result.
    """
    trace, values, inputs, nested = _peel(args)
    if trace is None:
        return out
    if nested:
        out = record(name, out, values, rule)
    return _append(trace, name, out, rule(out, *values), inputs)


def record_linear(name: str, out: Any, x: Any, pullback: Function) -> Any:
    """As `record`, but quicker, for an op on one resolved argument whose pullback needs neither value."""
    if type(x) is not Traced:
        return out
    if type(x._value) is Traced:
        out = record_linear(name, out, x._value._resolved(), pullback)
    key = new_key()
    x._trace.tape.append((key, name, [(pullback, x._node)]))  # type: ignore[union-attr]
    return Traced(out, x._trace, (key, out.shape, out.dtype))


class JointOp(NamedTuple):
    """A recorded op with one pullback for all of its results and arguments."""

    pullback: Function
    inputs: _Inputs
    outputs: list[Node | None]  # None for a result that is not differentiable
    has_several_outputs: bool
    always_runs: bool


def record_joint(name: str, out: Any, args: Sequence[Any], rule: Function, *, always: bool = False) -> Any:
    """As `record`, with a single pullback that returns a gradient, or None, for every argument.

    If `out` is a tuple, the pullback gets a tuple, with None for each result that had no gradient.

    `always` is for ops that communicate. They are recorded by every active trace, even with no traced
    argument, and their pullbacks run in reverse order of recording, with None if no gradient arrived.
    """
    return _record_joint(name, out, args, rule, active_traces() if always else [], always)


def _record_joint(
    name: str, out: Any, args: Sequence[Any], rule: Function, required: list[Trace], always: bool
) -> Any:
    trace, values, inputs, _ = _peel(args)
    if required and (trace is None or trace.level < required[0].level):
        trace, values, inputs = required[0], [resolve(arg) for arg in args], []
    if trace is None:
        return out
    out = _record_joint(name, out, values, rule, [t for t in required if t is not trace], always)
    several = isinstance(out, tuple)
    results = [_follow(trace, item) for item in (out if several else (out,))]
    nodes = [r._node if type(r) is Traced and r._trace is trace else None for r in results]
    if trace.tape is not None:
        trace.tape.append((None, name, JointOp(rule(out, *values), inputs, nodes, several, always)))
    return tuple(results) if several else results[0]


def _follow(trace: Trace, value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic | Traced) and value.dtype.kind not in "biuOSU":
        return Traced(value, trace, (new_key(), value.shape, value.dtype))
    return value


def _peel(args: Sequence[Any]) -> tuple[Trace | None, list[Any], _Inputs, bool]:
    """Find the innermost trace among `args` and take its wrappers off.

    Returns that trace, the arguments as the next trace out sees them, the ones that were wrapped, and whether
    any argument is still traced.
    """
    trace = None
    values = list(args)
    inputs: _Inputs = []
    nested = False
    for position, arg in enumerate(args):
        if type(arg) is not Traced or arg._trace.tape is None:
            if not isinstance(arg, Operand):
                continue
            arg = values[position] = arg._resolved()
            if type(arg) is not Traced:
                continue
        if arg._trace is not trace:
            if trace is not None:
                nested = True
                if arg._trace.level < trace.level:
                    continue
                for earlier, node in inputs:
                    values[earlier] = Traced(values[earlier], trace, node)
                inputs = []
            trace = arg._trace
        value = values[position] = arg._value
        inputs.append((position, arg._node))
        if type(value) is Traced:
            nested = True
    return trace, values, inputs, nested


def _append(trace: Trace, name: str, out: Any, pullbacks: Any, inputs: _Inputs) -> Any:
    dtype = out.dtype
    if dtype.kind in "biu":
        return out
    if type(pullbacks) is not tuple:
        pullbacks = (pullbacks,)
    edges = []
    for position, node in inputs:
        if position >= len(pullbacks) or pullbacks[position] is None:
            raise TypeError(f"{name} is not differentiable in its argument {position}, which is traced")
        edges.append((pullbacks[position], node))
    key = new_key()
    trace.tape.append((key, name, edges))  # type: ignore[union-attr]
    return Traced(out, trace, (key, out.shape, dtype))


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
