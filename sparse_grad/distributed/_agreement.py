"""The opening of every collective: ranks compare notes, so that a fault on one raises on all."""

import builtins
import hashlib
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from sparse_grad.autodiff import DensifyWarning
from sparse_grad.train import CheckpointError

from ._group import Group
from ._rounds import complete, split

# The first message of every call has this one size, so that even different calls meet and can be told apart.
_SLOT_BYTES = 120
_SLOT = np.dtype([("length", np.int64), ("text", f"S{_SLOT_BYTES}")])

_OUR_ERRORS: dict[str, Any] = {kind.__name__: kind for kind in (CheckpointError, DensifyWarning)}

EXIT = "exit"


def encode(note: Any) -> bytes:
    """Return compact JSON."""
    return json.dumps(note, separators=(",", ":")).encode()


def share(group: Group, note: Any) -> list[Any]:
    """Return every rank's JSON value. A long one travels as a digest, and in full only if they differ."""
    if group.overdue_note is not None:
        overdue, group.overdue_note = group.overdue_note, None
        share(group, overdue)
    text = encode(note)
    fits = len(text) <= _SLOT_BYTES
    slot = np.array([(len(text), text if fits else hashlib.blake2b(text).digest())], _SLOT)
    slots = group.stack(slot)[:, 0]
    lengths, texts = slots["length"], slots["text"].tolist()
    if len(set(texts)) == 1:
        texts = [text] * group.size
    elif lengths.max() > _SLOT_BYTES:
        pieces = split(np.empty(lengths.sum(), np.uint8), lengths)
        pieces[group.rank][:] = np.frombuffer(text, np.uint8)
        group.exchange(*complete(group, pieces))
        texts = [piece.tobytes() for piece in pieces]
    parsed = {text: json.loads(text) for text in set(texts)}
    return [parsed[text] for text in texts]


def describe(error: BaseException) -> list[str]:
    """Return what another rank needs to raise the like of `error`."""
    kind = next(c for c in type(error).__mro__ if c in _OUR_ERRORS.values() or c.__module__ == "builtins")
    return [kind.__name__, str(error)]


def revive(description: Sequence[str], call: str, rank: int) -> Exception:
    """Return the exception to raise for one that `rank` described."""
    name, text = description
    kind = _OUR_ERRORS[name] if name in _OUR_ERRORS else getattr(builtins, name, RuntimeError)
    message = f"{call} failed on rank {rank}: {text}"
    try:
        return kind(message)
    except TypeError:  # UnicodeError's subclasses, for one, can't be built from a message
        return RuntimeError(message)


def common(call: str, what: str, values: Sequence[Any]) -> Any:
    """Return the value that all ranks with one (not None) have; raise if they differ."""
    given = [(rank, value) for rank, value in enumerate(values) if value is not None]
    if not given:
        return None
    first_rank, first = given[0]
    for rank, value in given:
        if value != first:
            kind = TypeError if "dtype" in what else ValueError
            raise kind(
                f"{call}: {what} must be the same on all ranks, "
                f"but is {_shown(first)} on rank {first_rank} and {_shown(value)} on rank {rank}"
            )
    return first


def _shown(value: Any) -> str:
    return repr(tuple(value) if isinstance(value, list) else value)


class Terms:
    """What a rank states inside `agreement`, and afterwards what all of them stated."""

    def __init__(self) -> None:
        self.same: dict[str, Any] = {}
        """JSON values that must match. A rank may leave a key out; afterwards it holds the others' value."""
        self.own: Any = None
        """A JSON value that may differ."""
        self.each: list[Any] = []
        """Afterwards, `own` of every rank."""


@contextmanager
def agreement(group: Group, call: str) -> Iterator[Terms]:
    """Run a block that doesn't communicate, then raise on every rank if it raised on any, or terms differ."""
    terms = Terms()
    try:
        yield terms
    except Exception as error:
        group.last_call_failed = True
        share(group, [call, describe(error), {}, None])
        raise
    group.last_call_failed = True  # until all has been compared
    calls, errors, sames, terms.each = map(
        list, zip(*share(group, [call, None, terms.same, terms.own]), strict=True)
    )
    for rank, failure in enumerate(errors):
        if failure is not None:
            raise revive(failure, calls[rank], rank)
    for rank, other in enumerate(calls):
        if other == EXIT:
            raise RuntimeError(f"{call} needs every rank, but rank {rank} has reached the end of its program")
        if other != call:
            raise RuntimeError(
                f"ranks must make the same calls in the same order, "
                f"but rank {group.rank} is in {call} and rank {rank} in {other}"
            )
    for key in dict.fromkeys(key for same in sames for key in same):
        terms.same[key] = common(call, key, [same.get(key) for same in sames])
    group.last_call_failed = False


def fail_next_call(group: Group, call: str, error: Exception) -> None:
    """Make the others raise `error` in their next collective, unless it came from their last.

    They hear of it in this rank's next call. To wait for them now could hang a job that `error` would end.
    """
    if not group.last_call_failed:
        group.overdue_note = [call, describe(error), {}, None]


def wait_for_all_to_exit(group: Group) -> None:
    """Answer each collective that the others still start, so that it raises there instead of hanging."""
    while any(note[0] != EXIT for note in share(group, [EXIT, None, {}, None])):
        pass
