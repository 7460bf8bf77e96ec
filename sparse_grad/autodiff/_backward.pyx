"""The reverse loop."""

import numpy as np

from rowtensor import RowTensor

from ._accumulate import Accumulator, Sum, densify
from ._operand import Unevaluated
from ._trace import Traced

cdef frozenset PLAIN = frozenset({np.ndarray, np.float32, np.float64})
cdef frozenset USABLE_AS_IS = PLAIN | {Traced, RowTensor}
cdef int ADD_AFRESH_UP_TO = 4096  # elements; a new array that small costs less than a Sum


def backward(list tape, dict pending, list inputs, fuser=None):
    """Carry the gradients in `pending` back, and return that of each input, or None if none reached it.

    It empties `tape`, so that used rules are freed.
    """
    current = dense = gradient = None
    while tape:
        pullback, target, source, op = tape.pop(), tape.pop(), tape.pop(), tape.pop()
        if source is not current:  # the entries of one op are neighbours
            current, dense = source, None
            if type(source) is not tuple:
                gradient = receive_several(pending, source)
            elif type(gradient := pending.pop(source[0], None)) is Sum:
                gradient = gradient.total()
            if fuser is not None and type(source) is tuple:
                gradient = fuser.hand_over(gradient, source)
        given = gradient
        if gradient is None:
            if not getattr(pullback, "always_runs", False):
                continue
        elif type(gradient) not in PLAIN and not getattr(pullback, "keeps_sparse", False):
            given = dense = densify(gradient, op) if dense is None else dense
        send(pending, target, pullback(given), op)
    return [receive(pending, node, is_input=True) for _, node in inputs]


cpdef send(dict pending, target, gradient, op):
    """Add `gradient`, from the rule of `op`, to what has reached `target`: a node, or a Joint's."""
    if type(target) is dict:
        for position, node in target.items():
            send(pending, node, gradient[position], op)
        return
    if gradient is None:
        return
    key, shape, dtype = target
    total = pending.get(key)
    is_usable = type(gradient) in USABLE_AS_IS or isinstance(gradient, Unevaluated)
    if is_usable and gradient.dtype is dtype and gradient.shape == shape:
        if total is None:
            pending[key] = gradient
            return
        are_plain = type(total) in PLAIN and type(gradient) in PLAIN
        if are_plain and dtype.char in "fd" and gradient.size <= ADD_AFRESH_UP_TO:
            pending[key] = total + gradient
            return
    if not isinstance(total, Accumulator):
        first = total
        total = pending[key] = Sum(target)
        if first is not None:
            total.add(first, target, op)
    total.add(gradient, target, op)


cdef receive(dict pending, node, bint is_input=False):
    """Remove and return the gradient of `node`, or None if none has reached it."""
    gradient = node and pending.pop(node[0], None)
    if isinstance(gradient, Accumulator):
        gradient = gradient.total(is_input)
    return gradient._plain() if isinstance(gradient, Unevaluated) else gradient


cdef receive_several(dict pending, nodes):
    gradients = tuple([receive(pending, node) for node in nodes or ()])
    return gradients if any([gradient is not None for gradient in gradients]) else None
