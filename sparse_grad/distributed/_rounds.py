"""Algorithms as generators of exchanges, so that those of many tensors share their messages."""

from collections.abc import Generator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ._group import Group, Transfer

T = TypeVar("T")


class Round(NamedTuple):
    """What to send, and what must have arrived when the generator resumes."""

    sends: list[Transfer]
    receives: list[Transfer]


Plan = Generator[Round, None, T]


def run_together(group: Group, plans: Sequence[Plan[Any]]) -> list[Any]:
    """Run the plans in lockstep, with one exchange for each round of all of them; return their results."""
    results: list[Any] = [None] * len(plans)
    running = dict(enumerate(plans))
    while running:
        joint = Round([], [])
        for number, plan in list(running.items()):
            try:
                sends, receives = next(plan)
            except StopIteration as finished:
                results[number] = finished.value
                del running[number]
            else:
                joint.sends.extend(sends)
                joint.receives.extend(receives)
        group.exchange(*joint)
    return results


def run(group: Group, plan: Plan[T]) -> T:
    """Run one plan."""
    return run_together(group, [plan])[0]


def split(array: np.ndarray, counts: Sequence[int] | np.ndarray) -> list[np.ndarray]:
    """Cut `array` into consecutive views of `counts` rows."""
    return [array[start:stop] for start, stop in pairwise([0, *np.cumsum(counts).tolist()])]


def even_counts(total: int, parts: int) -> list[int]:
    """Return the lengths that `np.array_split` gives."""
    share, rest = divmod(total, parts)
    return [share + (part < rest) for part in range(parts)]


def trade(group: Group, *pairs: tuple[Sequence[np.ndarray], Sequence[np.ndarray]]) -> Round:
    """All-to-all: for each (outgoing, incoming), send `outgoing[r]` to rank r and fill `incoming[r]` from it.

    A rank's piece for itself is left alone.
    """
    return Round(
        [(peer, outgoing[peer]) for outgoing, _ in pairs for peer in group.others],
        [(peer, incoming[peer]) for _, incoming in pairs for peer in group.others],
    )


def complete(group: Group, *piece_lists: Sequence[np.ndarray]) -> Round:
    """Allgather in place: rank r has filled `pieces[r]`, and gets all the others."""
    return trade(group, *(([pieces[group.rank]] * group.size, pieces) for pieces in piece_lists))


def stacked(group: Group, row: np.ndarray) -> Plan[np.ndarray]:
    """Return the ranks' arrays, all of one shape, stacked in rank order."""
    rows = np.empty((group.size, *row.shape), row.dtype)
    rows[group.rank] = row
    yield complete(group, split(rows, [1] * group.size))
    return rows


def incoming_counts(group: Group, send_counts: np.ndarray) -> Plan[np.ndarray]:
    """Return how many rows each rank has for this one."""
    counts, ones = send_counts.copy(), [1] * group.size
    yield trade(group, (split(send_counts, ones), split(counts, ones)))
    return counts
