"""One traced call of a function: its inputs, its tape, and the way back from its results."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from rowtensor import COOTensor, RowTensor
from rowtensor._dtypes import is_inexact

from ._backward import Pending, backward, receive, send
from ._operand import Operand, resolve
from ._parameter import Gradients, Parameter
from ._trace import Node, Trace, Traced, innermost, new_key
from ._traced_sparse import SPARSE_TYPES, TracedSparse, make_sparse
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
        self.tape = trace.tape
        self.read = trace.parameters
        self.inputs: list[tuple[Any, Node | None]] = []
        self.layout: list[Any] | None = None  # the targets' containers, unless all are Parameters
        self.params = targets
        for target in targets:
            if not isinstance(target, Parameter):
                args = self._follow_arguments(trace, args, targets)
                break
        else:
            for target in targets:
                trace.parameters[target] = self._follow(trace, target)

        token = innermost.set(trace)
        try:
            result = f(*args, **kwargs)
            if type(result) is Traced and result._trace is trace:
                self.value, self.outputs = result._value, [result._node]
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
                trace.parameters[target] = self._follow(trace, target)
                self.layout.append(target)
                continue
            if not -len(args) <= target < len(args):
                raise ValueError(f"wrt names argument {target}, but {len(args)} were passed by position")
            if followed[target] is not args[target]:
                raise ValueError(f"wrt names argument {target} twice")
            followed[target] = map_tree(lambda leaf: self._follow(trace, leaf), args[target])
            self.layout.append(map_tree(lambda leaf: leaf, args[target]))
        return tuple(followed)

    def _follow(self, trace: Trace, source: Any) -> Any:
        if isinstance(source, Operand):
            value = source._resolved()
            if isinstance(source, Parameter):
                trace.parameters.setdefault(source, None)
        elif is_differentiable(source):
            value = np.asarray(source) if isinstance(source, np.ndarray) else np.asarray(source)[()]
        else:
            self.inputs.append((source, None))
            return source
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

    def pull_back(self, douts: Iterable[Any], *, keep_tape: bool) -> list[Any]:
        """Return the gradient of each input, or None if none reached it, given those of the first outputs."""
        pending: Pending = {}
        for node, dout in zip(self.outputs, douts, strict=False):
            if node is not None:
                send(pending, node, dout, "the result")
        assert self.tape is not None
        backward(self.tape.copy() if keep_tape else self.tape, pending)
        return [node and receive(pending, node) for _, node in self.inputs]

    def gradients(self, douts: list[Any], *, keep_tape: bool) -> tuple[Any, ...]:
        """Return one gradient for each target, in the form that users are promised."""
        found = self.pull_back(douts, keep_tape=keep_tape)
        taken = None
        for i, gradient in enumerate(found):
            if isinstance(gradient, SPARSE_TYPES):
                continue
            source, node = self.inputs[i]
            if node is None:
                continue
            if gradient is None:
                gradient = _zero_gradient(source, node)
            if isinstance(gradient, np.ndarray | np.generic):
                if taken is None:
                    taken = _buffers_in_use(douts, found)
                gradient = _unshared(gradient, taken) if _is_array(source) else gradient[()]
            found[i] = gradient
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


def _is_array(source: Any) -> bool:
    return isinstance(source, np.ndarray | Operand)


def _is_parameter_list(tree: Any) -> bool:
    return type(tree) in (list, tuple) and bool(tree) and all(isinstance(item, Parameter) for item in tree)


def _zero_gradient(source: Any, node: Node) -> Any:
    _, shape, dtype = node
    if isinstance(source, Parameter) and shape:
        return RowTensor(np.empty(0, np.int64), np.empty((0, *shape[1:]), dtype), shape)
    return np.zeros(shape, dtype)


def _owner(array: np.ndarray) -> np.ndarray:
    return array.base if isinstance(array.base, np.ndarray) else array


def _buffers_in_use(douts: list[Any], gradients: list[Any]) -> dict[int, np.ndarray]:
    arrays = [dout for dout in douts if isinstance(dout, np.ndarray)]
    arrays += [g._entries.source for g in gradients if isinstance(g, RowTensor)]
    arrays += [g.values for g in gradients if isinstance(g, COOTensor)]
    return {id(owner): owner for owner in map(_owner, arrays)}


def _unshared(gradient: Any, taken: dict[int, np.ndarray]) -> np.ndarray:
    """Return an array that the user may write to without changing anything else, copying only if need be."""
    gradient = np.asarray(gradient)
    owner, flags = _owner(gradient), gradient.flags
    if id(owner) in taken or not (flags.writeable and flags.forc):
        return gradient.copy()
    taken[id(owner)] = owner
    return gradient
