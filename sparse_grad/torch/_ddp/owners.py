"""Where the ranks' rows overlap much, it pays to have each summed by one *owner* before they are gathered."""

from collections.abc import Sequence

import torch
from torch import Tensor

from rowtensor.lowlevel import exchange_cost

from .._backend import Rows
from .._gradient.rows import all_summed
from .ranks import Ranks

_SCATTERER = 2654435761  # Without it, ids that are all even would leave half of the owners idle.


def gains_from_owners(part: Rows, counts: Sequence[int]) -> bool:
    """`counts` has the number of rows that each rank lists."""
    row_bytes = part.values.shape[1:].numel() * part.values.element_size()
    return exchange_cost.choose(counts, part.length, row_bytes, ("allgather", "owner")) == "owner"


def summed_by_owners(ranks: Ranks, parts: Sequence[Rows]) -> tuple[list[Rows], list[list[int]]]:
    """For each table, the sums of the rows that this rank owns, and how many each rank has."""
    owners = [(part.indices * _SCATTERER >> 16) % ranks.size for part in parts]
    sent = torch.stack([torch.bincount(of_rows, minlength=ranks.size).to(ranks.device) for of_rows in owners])
    one_each = [[1] * ranks.size]
    (received,) = ranks.trade([sent.T.split(1)], one_each)
    indices, values = [], []
    for part, of_rows, lengths in zip(parts, owners, sent.tolist(), strict=True):
        order = of_rows.argsort(stable=True)
        indices.append(part.indices[order].split(lengths))
        values.append(part.values.index_select(0, order).split(lengths))
    owned = all_summed(rows_from(ranks.trade(indices + values, received.T.tolist() * 2), parts))
    (counts,) = ranks.gather([sent.new_tensor([[len(part.indices) for part in owned]])], one_each)
    return owned, counts.T.tolist()


def tensors_of(parts: Sequence[Rows]) -> list[Tensor]:
    return [part.indices for part in parts] + [part.values for part in parts]


def rows_from(tensors: Sequence[Tensor], like: Sequence[Rows]) -> list[Rows]:
    """The reverse of `tensors_of`."""
    return [Rows(part.length, tensors[i], tensors[len(like) + i]) for i, part in enumerate(like)]
