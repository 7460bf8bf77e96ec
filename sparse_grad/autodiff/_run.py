"""One traced call of a function: its inputs, its tape, and the way back from its results."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rowtensor import RowTensor
from rowtensor._checks import as_values
from rowtensor._dtypes import is_inexact

from ._backward import Pending, backward, receive, send
from ._operand import Operand, resolve
from ._parameter import Gradients, Parameter
from ._results import finished
from ._trace import Entry, Node, Trace, Traced, innermost, new_key
from ._traced_sparse import TracedSparse, make_sparse
from ._tree import map_tree, with_leaves

Target = int | Parameter


class Run:
    """Call ``f(*args, **kwargs)``, following the argument positions and Parameters in `targets`.

    `value` is what it returned, as the caller may see it, and `outputs` has the node of each leaf of that,
    or None where the leaf does not depend on the targets.
    """

    __slots__ = ("inputs", "layout", "outputs", "params", "read", "tape", "value")

    def __init__(
        self, f: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], targets: list[Target]
    ) -> None:
        trace = Trace()
        self.tape: list[Entry] = trace.tape  # type: ignore[assignment]
        self.read = trace.parameters
        self.inputs: list[tuple[Any, Node | None]] = []
        self.layout: list[Any] | None = None  # the targets' containers, unless all are Parameters
        self.params = targets
        for target in targets:
            if isinstance(target, int):
                args = self._follow_arguments(trace, args, targets)
                break
        else:
            for param in targets:
                trace.parameters[param] = self._follow(trace, param, param._resolved())  # type: ignore[union-attr]

        token = innermost.set(trace)
        try:
            result = f(*args, **kwargs)
            if type(result) is Traced and result._trace is trace:
                self.value = result._value
                self.outputs: list[Node | None] = [result._node]
            else:
                self.outputs = []
                self.value = map_tree(lambda leaf: self._release(trace, leaf), result)
        finally:
            innermost.reset(token)
            trace.tape = None
            trace.parameters = {}  # its values refer back to the trace

    def _follow_arguments(
        self, trace: Trace, args: tuple[Any, ...], targets: list[Target]
    ) -> tuple[Any, ...]:
        followed = list(args)
        self.layout = []
        for target in targets:
            if isinstance(target, Parameter):
                trace.parameters[target] = self._follow(trace, target, target._resolved())
                self.layout.append(target)
                continue
            if not -len(args) <= target < len(args):
                raise ValueError(f"wrt names argument {target}, but {len(args)} were passed by position")
            if followed[target] is not args[target]:
                raise ValueError(f"wrt names argument {target} twice")
            followed[target] = map_tree(lambda leaf: self._follow_leaf(trace, leaf), args[target])
            self.layout.append(map_tree(lambda leaf: leaf, args[target]))
        return tuple(followed)

    def _follow_leaf(self, trace: Trace, leaf: Any) -> Any:
        if isinstance(leaf, Parameter):
            trace.parameters.setdefault(leaf, None)
        if isinstance(leaf, Operand):
            return self._follow(trace, leaf, leaf._resolved())
        if not is_differentiable(leaf):
            self.inputs.append((leaf, None))
            return leaf
        array = as_values(leaf, "an argument to differentiate")
        return self._follow(trace, leaf, array if isinstance(leaf, np.ndarray) else array[()])

    def _follow(self, trace: Trace, source: Any, value: Any) -> Traced:
        dtype = value.dtype
        node = (new_key(), value.shape, dtype if dtype.isnative else dtype.newbyteorder("="))
        self.inputs.append((source, node))
        return Traced(value, trace, node)

    def _release(self, trace: Trace, leaf: Any) -> Any:
        """Take this trace's wrapper off a result, and note its node."""
        if isinstance(leaf, TracedSparse):
            return make_sparse(leaf.indices, self._release(trace, leaf.values), leaf.shape)
        leaf = resolve(leaf)
        if type(leaf) is Traced and leaf._trace is trace:
            self.outputs.append(leaf._node)
            return leaf._value
        self.outputs.append(None)
        return leaf

    def pull_back(self, douts: Sequence[Any], keep_tape: bool) -> list[Any]:
        """Return the gradient of each input, or None if none reached it, given those of the first outputs."""
        pending: Pending = {}
        for i, dout in enumerate(douts):
            if node := self.outputs[i]:
                send(pending, node, dout, "the result")
        backward(self.tape.copy() if keep_tape else self.tape, pending)
        found = []
        for _, node in self.inputs:
            found.append(node and receive(pending, node))
        return found

    def gradients(self, douts: Sequence[Any], keep_tape: bool) -> tuple[Any, ...]:
        """Return one gradient for each target, in the form that users are promised."""
        found = self.pull_back(douts, keep_tape)
        if len(found) != 1 or type(found[0]) is not RowTensor:
            found = finished(found, self.inputs, douts)
        if self.layout is None:
            return Gradients(found, self.params)  # type: ignore[arg-type]
        return self._arranged(found)

    def _arranged(self, found: list[Any]) -> tuple[Any, ...]:
        assert self.layout is not None
        if all(isinstance(tree, Parameter) for tree in self.layout):
            return Gradients(found, self.layout)
        arranged = with_leaves(self.layout, found)
        return tuple(
            Gradients(gradients, tree) if _is_parameter_list(tree) else gradients
            for tree, gradients in zip(self.layout, arranged, strict=True)
        )


def is_differentiable(x: Any) -> bool:
    """Tell whether `x` is a dense floating or complex value."""
    if isinstance(x, np.ndarray | np.generic):
        return is_inexact(x.dtype)
    return isinstance(x, Operand | float | complex)


def _is_parameter_list(tree: Any) -> bool:
    return type(tree) in (list, tuple) and bool(tree) and all(isinstance(item, Parameter) for item in tree)
