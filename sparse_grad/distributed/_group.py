"""The transport: raw buffers between the ranks of one communicator."""

import os
import sys
import time
import traceback
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from sparse_grad._job import end_job

from ._departures import has_departed
from ._timeout import timeout_seconds, waited_too_long

# MPI counts are C ints, and Linux copies less than 2 GiB between processes in one call.
MAX_MESSAGE_BYTES = 2**30
# Below this size a copy is cheaper than a message, so buffers for the same peer travel together.
PACK_BELOW_BYTES = 2**18

# The two highest tags that every MPI has, so that a user's messages on the same communicator aren't taken.
EXCHANGE_TAG = 32767
MAIL_TAG = 32766

_SPIN_SECONDS = 0.02
_NAP_SECONDS = 0.0002
# About a second. The name service is one process, which all the waiting ranks ask.
_NAPS_BETWEEN_LOOKUPS = 4000

Transfer = tuple[int, np.ndarray]


def as_bytes(array: np.ndarray) -> np.ndarray:
    """View a C-contiguous array as bytes, which also carries the types that MPI lacks."""
    assert array.flags.c_contiguous, "a reshape would copy, and what is received would be lost"
    return array.reshape(-1).view(np.uint8)


def _messages(array: np.ndarray) -> list[np.ndarray]:
    data = as_bytes(array)
    return [data[start : start + MAX_MESSAGE_BYTES] for start in range(0, len(data), MAX_MESSAGE_BYTES)]


def _small_and_large(transfers: Iterable[Transfer]) -> tuple[dict[int, list[np.ndarray]], list[Transfer]]:
    small, large = defaultdict(list), []
    for peer, array in transfers:
        if array.nbytes >= PACK_BELOW_BYTES:
            large.append((peer, array))
        elif array.nbytes:
            small[peer].append(as_bytes(array))
    return small, large


def check_callable(mpi: Any) -> None:
    """Raise where a call of MPI would abort the process, or corrupt MPI's state."""
    if not mpi.Is_initialized():
        raise RuntimeError(
            "MPI is not initialized, because mpi4py.rc.initialize is off; "
            "initialize MPI with MPI.Init_thread() first"
        )
    if mpi.Is_finalized():
        raise RuntimeError("MPI has been finalized, so the ranks can't communicate any more")
    if not mpi.Is_thread_main() and mpi.Query_thread() < mpi.THREAD_SERIALIZED:
        raise RuntimeError(
            "MPI was initialized for calls from one thread only, and this is another; "
            "set mpi4py.rc.thread_level to 'serialized' or 'multiple', or ask that of MPI.Init_thread()"
        )


def _give_up(reason: str) -> None:
    traceback.print_stack()
    end_job(reason)
    raise RuntimeError(f"this rank {reason}")  # it is alone in its world, and waits for spawned processes


class Group:
    """The ranks of an mpi4py communicator; without one, a world of one.

    Given their `world_ranks`, a wait looks up whether they have departed.
    """

    def __init__(self, comm: Any = None, world_ranks: list[int] | None = None) -> None:
        self.comm = comm
        self._world_ranks = world_ranks
        timeout_seconds()  # which raises now if it is set wrongly
        self.rank: int = 0 if comm is None else comm.Get_rank()
        self.size: int = 1 if comm is None else comm.Get_size()
        # Each rank starts with its own successor, so that they don't all write to rank 0 at once.
        self.others = [(self.rank + step) % self.size for step in range(1, self.size)]
        self.last_call_failed = False  # if so, on every rank
        self.overdue_note: Any = None  # for the call that the others are in, and this rank never reached

    def start_send(self, peer: int, array: np.ndarray, tag: int) -> list[Any]:
        """Start sending `array`; each request keeps its part of the array alive."""
        return [self.comm.Isend(message, peer, tag) for message in _messages(array)]

    def start_receive(self, peer: int, array: np.ndarray, tag: int) -> list[Any]:
        """Start filling `array` from the matching `start_send`."""
        return [self.comm.Irecv(message, peer, tag) for message in _messages(array)]

    def check_callable(self) -> None:
        """Raise unless this thread may communicate now."""
        if self.size > 1:
            check_callable(sys.modules["mpi4py.MPI"])

    def wait(self, requests: Iterable[Any], *, idle: bool = False, peer: int | None = None) -> None:
        """Complete `requests`, which need `peer` or else any rank, or end the job if that is hopeless.

        `idle` says that the others may still be at other work. A request can't be withdrawn from a
        collective, so an exception would leave the communicator unusable.
        """
        for request in requests:
            departed = self.wait_unless_departed(request, idle, peer)
            if departed is not None:
                _give_up(f"waits for rank {departed}, which has reached the end of its program")

    def wait_unless_departed(self, request: Any, idle: bool, peer: int | None) -> int | None:
        """Complete `request`, or return the number in the world of a rank that has left without doing so.

        MPI's own wait spins, which starves the very ranks it waits for when they share a core, and ignores
        Ctrl-C. Only an idle wait sleeps, because a transfer advances only while it is polled.
        """
        start, naps, departed, timeout = time.monotonic(), 0, None, timeout_seconds()
        while not request.Test():
            waited = time.monotonic() - start
            if waited > timeout and not request.Test():  # this process may have been the one stopped
                _give_up(waited_too_long(timeout, "other ranks" if peer is None else f"rank {peer}"))
            if not idle or waited < _SPIN_SECONDS:
                os.sched_yield()
                continue
            time.sleep(_NAP_SECONDS)
            naps += 1
            if self._world_ranks and naps % _NAPS_BETWEEN_LOOKUPS == 0:
                if departed is not None:  # and what it sent before it left has had time to arrive
                    return departed
                # One at a time. Every rank begins with its successor, so together they soon ask about all.
                awaited = self.others if peer is None else [peer]
                suspect = self._world_ranks[awaited[(naps // _NAPS_BETWEEN_LOOKUPS - 1) % len(awaited)]]
                departed = suspect if has_departed(suspect) else None
        return None

    def exchange(self, sends: Sequence[Transfer], receives: Sequence[Transfer]) -> None:
        """Move C-contiguous arrays to and from other ranks. Both ends list them in the same order."""
        small_receives, large_receives = _small_and_large(receives)
        small_sends, large_sends = _small_and_large(sends)
        packs = {peer: np.empty(sum(map(len, parts)), np.uint8) for peer, parts in small_receives.items()}
        outgoing = [(peer, np.concatenate(parts)) for peer, parts in small_sends.items()]

        requests = []
        for peer, array in (*packs.items(), *large_receives):
            requests += self.start_receive(peer, array, EXCHANGE_TAG)
        for peer, array in (*outgoing, *large_sends):
            requests += self.start_send(peer, array, EXCHANGE_TAG)
        self.wait(requests)

        for peer, parts in small_receives.items():
            start = 0
            for part in parts:
                part[:] = packs[peer][start : start + len(part)]
                start += len(part)

    def stack(self, array: np.ndarray) -> np.ndarray:
        """Return every rank's small array, all of one shape, stacked in rank order."""
        self.check_callable()
        stacked = np.empty((self.size, *array.shape), array.dtype)
        stacked[self.rank] = array
        own = stacked[self.rank : self.rank + 1]
        if self.size > 1 and stacked.nbytes <= MAX_MESSAGE_BYTES:
            self.wait([self.comm.Iallgather(as_bytes(own).copy(), as_bytes(stacked))], idle=True)
        else:
            self.exchange([(r, own) for r in self.others], [(r, stacked[r : r + 1]) for r in self.others])
        return stacked

    def broadcast(self, array: np.ndarray, root: int) -> None:
        """Overwrite a C-contiguous array with that of `root`."""
        if self.size > 1:
            self.wait([self.comm.Ibcast(message, root) for message in _messages(array)])
