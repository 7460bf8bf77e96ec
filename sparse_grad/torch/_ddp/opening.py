"""The first message of an exchange, and as a rule the only one.

A message's size must be known before it is sent, and only the notes in this one tell how many rows there are.
So it has room for as many as recent exchanges had. If more are listed, they follow in a message of their own.
"""

from collections import deque
from collections.abc import Sequence

import torch
from torch import Tensor

from .ranks import Ranks

_REMEMBERED, _MARGIN = 8, 1.02


class Opening:
    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks
        self.leave_no_room()

    def send(
        self, note: Sequence[float], tensors: Sequence[Tensor]
    ) -> tuple[list[list[float]], list[Tensor] | None]:
        """Return all ranks' notes, and for `Ranks.unpacked` their tensors, if all had room.

        On a GPU, this waits for the device.
        """
        ranks, size = self.ranks, sum(tensor.nbytes for tensor in tensors)
        rooms = [int(max(sizes) * _MARGIN / 8) * 8 for sizes in zip(*self._recent, strict=True)]
        room, head = rooms[ranks.rank], torch.tensor([size, *note], dtype=torch.float64, device=ranks.device)
        body, spare = (tensors, room - size) if size <= room else ((), room)
        message = head, *body, head.new_zeros(spare, dtype=torch.uint8)
        arrived = ranks.deliver([message] * ranks.size, [head.nbytes + room for room in rooms])

        heads = [message[: head.nbytes].view(head.dtype) for message in arrived]
        heads[ranks.rank] = head
        numbers = torch.stack(heads).tolist()
        self._recent.append(sizes := [int(of_rank.pop(0)) for of_rank in numbers])
        had_room = all(size <= room for size, room in zip(sizes, rooms, strict=True))
        return numbers, [message[head.nbytes :] for message in arrived] if had_room else None

    def leave_no_room(self) -> None:
        """For when the next exchange is unlikely to gather the rows as they are."""
        self._recent = deque([[0] * self.ranks.size], _REMEMBERED)  # the bytes of each rank's tensors
