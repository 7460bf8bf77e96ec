"""Messages between the ranks of a process group, through collectives that both gloo and NCCL have."""

from collections.abc import Sequence

import torch
from torch import Tensor, distributed

#: For each tensor of a message, how many of its rows come from each rank.
Counts = Sequence[Sequence[int]]


class Ranks:
    def __init__(self, group: distributed.ProcessGroup, device: torch.device) -> None:
        self.group, self.device = group, device
        self.rank, self.size = group.rank(), group.size()

    def trade(self, outgoing: Sequence[Sequence[Tensor]], counts: Counts) -> list[Tensor]:
        """Send `outgoing[i][r]` to rank r. For each i, join what all ranks have for this one, in rank order.

        It takes one message for each other rank, however many tensors there are.
        """
        others = [rank for rank in range(self.size) if rank != self.rank]
        own = [pieces[self.rank] for pieces in outgoing]
        row_bytes = [piece.shape[1:].numel() * piece.element_size() for piece in own]
        sent, received, lengths = [0] * self.size, [0] * self.size, []
        for rank in others:
            of_rank = [count[rank] * size for count, size in zip(counts, row_bytes, strict=True)]
            sent[rank], received[rank] = sum(pieces[rank].nbytes for pieces in outgoing), sum(of_rank)
            lengths += of_rank
        inbox = torch.empty(sum(received), dtype=torch.uint8, device=self.device)
        if others:
            outbox = torch.cat([self._bytes(pieces[rank]) for rank in others for pieces in outgoing])
            distributed.all_to_all_single(inbox, outbox, received, sent, group=self.group)

        arrived, joined = inbox.split(lengths), []
        for number, (piece, count) in enumerate(zip(own, counts, strict=True)):
            parts = [*arrived[number :: len(own)]]
            parts.insert(self.rank, self._bytes(piece))
            whole = piece.new_empty((sum(count), *piece.shape[1:]), device=self.device)
            torch.cat(parts, out=self._bytes(whole))
            joined.append(whole.to(piece.device))
        return joined

    def gather(self, tensors: Sequence[Tensor], counts: Counts) -> list[Tensor]:
        """Join each tensor with its like on all other ranks."""
        return self.trade([[tensor] * self.size for tensor in tensors], counts)

    def gather_numbers(self, numbers: Sequence[float]) -> list[list[float]]:
        """Each rank's, of which all have as many. On a GPU, this waits for the device."""
        own = torch.tensor([numbers], dtype=torch.float64, device=self.device)
        return self.gather([own], [[1] * self.size])[0].tolist()

    def sum(self, tensor: Tensor) -> Tensor:
        """In place."""
        distributed.all_reduce(tensor, group=self.group)
        return tensor

    def overwrite(self, tensor: Tensor) -> None:
        """Give it the values that it has on the group's first rank."""
        distributed.broadcast(tensor, distributed.get_global_rank(self.group, 0), group=self.group)

    def _bytes(self, tensor: Tensor) -> Tensor:
        flat = tensor.to(self.device).contiguous().as_strided((tensor.numel(),), (1,))
        return flat.view(torch.uint8)
