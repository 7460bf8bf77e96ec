"""Bringing the ranks' listed rows together. They stay in rank order, so all ranks get the same sums."""

from collections.abc import Sequence

import torch
from torch import Tensor

from rowtensor.lowlevel import exchange_cost

from .._backend import Rows
from .._gradient.rows import all_summed
from .ranks import Counts, Ranks

_SCATTERER = 2654435761  # Without it, ids that are all even would leave half of the owners idle.


def gathered_terms(ranks: Ranks, parts: Sequence[Rows], counts: Counts) -> list[Rows]:
    """For each table, Rows that add up to the sum of all ranks' summed `parts`, which have `counts` rows.

    Where the parts overlap much, it pays to have each row summed by one *owner* before they are gathered.
    """
    parts, counts = [*parts], [*counts]
    if shared := [i for i, part in enumerate(parts) if _gains_from_owners(part, counts[i])]:
        owned = _summed_by_owners(ranks, [parts[i] for i in shared])
        lengths = ranks.gather_numbers([len(part.indices) for part in owned])
        for number, i in enumerate(shared):
            parts[i], counts[i] = owned[number], [int(of_rank[number]) for of_rank in lengths]
    gathered = ranks.gather([part.indices for part in parts] + [part.values for part in parts], counts * 2)
    return _like(parts, gathered)


def _gains_from_owners(part: Rows, counts: Sequence[int]) -> bool:
    row_bytes = part.values.shape[1:].numel() * part.values.element_size()
    return exchange_cost.choose(counts, part.length, row_bytes, ("allgather", "owner")) == "owner"


def _summed_by_owners(ranks: Ranks, parts: Sequence[Rows]) -> list[Rows]:
    owners = [(part.indices * _SCATTERER >> 16) % ranks.size for part in parts]
    sent = torch.stack([torch.bincount(of_rows, minlength=ranks.size).to(ranks.device) for of_rows in owners])
    (received,) = ranks.trade([sent.T.split(1)], [[1] * ranks.size])
    indices, values = [], []
    for part, of_rows, lengths in zip(parts, owners, sent.tolist(), strict=True):
        order = of_rows.argsort(stable=True)
        indices.append(part.indices[order].split(lengths))
        values.append(part.values.index_select(0, order).split(lengths))
    return all_summed(_like(parts, ranks.trade(indices + values, received.T.tolist() * 2)))


def _like(parts: Sequence[Rows], indices_and_values: Sequence[Tensor]) -> list[Rows]:
    return [Rows(part.length, *indices_and_values[i :: len(parts)]) for i, part in enumerate(parts)]  # type: ignore[arg-type]
