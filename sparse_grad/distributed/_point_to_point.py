"""send and recv, each of which is the other's gradient rule."""

from typing import Any

from rowtensor.lowlevel import as_int
from sparse_grad.autodiff._authoring import is_traced, record_joint, resolve
from sparse_grad.autodiff._trace import active_traces

from ._agreement import describe, revive
from ._call import as_rank, sendable
from ._world import Comm, Ranks, group_of


def send(x: Any, dest: int, tag: int = 0, *, comm: Comm = None) -> None:
    """Send a copy of the array `x` to rank `dest`, without waiting for its `recv`.

    If `x` is being differentiated, so must the `recv` be, and the backward pass waits here for its gradient.
    """
    group = group_of(comm)
    dest, label = as_rank(dest, "dest", group), _label(tag)
    try:
        sendable(x, "x of send")
    except Exception as error:
        group.mailbox.post(dest, label, {"error": describe(error)})
        raise
    _send(group, x, dest, label)


def recv(source: int, tag: int = 0, *, comm: Comm = None) -> Any:
    """Wait for the oldest array that rank `source` sent with this `tag`, and return it.

    If the sender differentiates it, the backward pass sends its gradient back.
    """
    group = group_of(comm)
    return _recv(group, as_rank(source, "source", group), _label(tag))


def _label(tag: int) -> str:
    return f"a message with tag {as_int(tag, 'tag', minimum=0)}"


def _send(group: Ranks, x: Any, dest: int, label: str) -> None:
    """Send an array, or None for a gradient that is zero."""
    array = None if x is None else sendable(x, "x of send")
    if not is_traced(resolve(x)):
        group.mailbox.post(dest, label, {}, array)
        return
    # A label of its own lets the two ranks run the backward passes of their micro-batches in any order.
    reply = f"the gradient of message {group.mailbox.letters_posted}"
    group.mailbox.post(dest, label, {"reply": reply, "depth": len(active_traces())}, array)
    record_joint("send", None, [x], lambda *_: lambda _: [_recv(group, dest, reply)], always=True)


def _recv(group: Ranks, source: int, label: str) -> Any:
    note, array = group.mailbox.collect(source, label)
    if "error" in note:
        raise revive(note["error"], "send or recv", source)
    if "reply" not in note:
        return array
    reply, depth = note["reply"], len(active_traces())
    if depth != note["depth"]:
        error = ValueError(
            f"rank {source} sent a traced value from inside {note['depth']} differentiation(s), but rank "
            f"{group.rank} receives it inside {depth}; differentiate both, or send sg.stop_gradient(x)"
        )
        group.mailbox.post(source, reply, {"error": describe(error)})
        raise error
    return record_joint("recv", array, [], lambda *_: lambda g: _send(group, g, source, reply), always=True)
