"""Point-to-point letters: a JSON note and, with it, an array."""

import json
from collections import defaultdict, deque
from typing import Any, NamedTuple

import numpy as np

from rowtensor import lowlevel

from ._agreement import EXIT, encode
from ._group import MAIL_TAG, Group


class Letter(NamedTuple):
    """One message."""

    note: Any
    array: np.ndarray | None


# These hold the buffers of unfinished sends, which must outlive a communicator that the user frees.
_sending: set["Mailbox"] = set()


def finish_sending() -> None:
    """Wait until every letter has been taken, or the rank that it is for has departed."""
    for mailbox in _sending:
        mailbox.flush()


class Mailbox:
    """Letters from a peer arrive on one ordered channel and are sorted by label here.

    So whoever waits for one label also sees the peer's farewell, and doesn't wait for ever.
    """

    def __init__(self, group: Group) -> None:
        self._group = group
        self._unread: defaultdict[tuple[int, str], deque[Letter]] = defaultdict(deque)
        self._in_flight: deque[tuple[int, Any]] = deque()
        self._departed: set[int] = set()
        self.letters_posted = 0

    def post(self, peer: int, label: str, note: Any, array: np.ndarray | None = None) -> None:
        """Send a letter without waiting for the peer. The array is copied."""
        self._group.check_callable()
        self.letters_posted += 1
        if array is not None:
            array = np.array(array, order="C")
        if peer == self._group.rank:
            self._unread[peer, label].append(Letter(note, array))
            return
        layout = None if array is None else [array.dtype.name, array.shape]
        header = np.frombuffer(encode([label, note, layout]), np.uint8)
        for part in (np.array([len(header)], np.int64), header, array):
            if part is not None:
                self._in_flight.extend((peer, sent) for sent in self._group.start_send(peer, part, MAIL_TAG))
        _sending.add(self)
        for mailbox in list(_sending):
            mailbox._forget_sent()

    def collect(self, peer: int, label: str) -> Letter:
        """Wait for the oldest letter from `peer` with this label."""
        self._group.check_callable()
        while (peer, label) not in self._unread:
            if peer == self._group.rank:
                raise RuntimeError(f"rank {peer} waits for {label} from itself, but hasn't sent it")
            if peer in self._departed:
                raise RuntimeError(f"rank {peer} reached the end of its program without sending {label}")
            self._read(peer)
        letter = self._unread[peer, label].popleft()
        if not self._unread[peer, label]:
            del self._unread[peer, label]
        return letter

    def say_farewell(self) -> None:
        """Tell every peer that no more letters will come."""
        for peer in self._group.others:
            self.post(peer, EXIT, None)

    def drain(self) -> None:
        """Read up to every peer's farewell: MPI may not be finalised with messages under way."""
        for peer in self._group.others:
            while peer not in self._departed:
                self._read(peer)
        self._group.wait(request for _, request in self._in_flight)

    def flush(self) -> None:
        """Wait until each peer has taken its letters or departed."""
        gone = set()
        for peer, request in self._in_flight:
            if peer not in gone and self._group.wait_unless_departed(request, True, peer) is not None:
                gone.add(peer)

    def _forget_sent(self) -> None:
        while self._in_flight and self._in_flight[0][1].Test():
            self._in_flight.popleft()
        if not self._in_flight:
            _sending.discard(self)

    def _read(self, peer: int) -> None:
        length = self._fill(peer, np.empty(1, np.int64), idle=True)
        label, note, layout = json.loads(self._fill(peer, np.empty(length[0], np.uint8)).tobytes())
        if label == EXIT:
            self._departed.add(peer)
            return
        array = layout and self._fill(
            peer, lowlevel.empty(tuple(layout[1]), lowlevel.dtypes.as_dtype(layout[0]))
        )
        self._unread[peer, label].append(Letter(note, array))

    def _fill(self, peer: int, array: np.ndarray, *, idle: bool = False) -> np.ndarray:
        self._group.wait(self._group.start_receive(peer, array, MAIL_TAG), idle=idle, peer=peer)
        return array
