"""One exchange: the ranks' gradients of all the tables become their means.

It opens with a note from each rank, from which all draw the same conclusions: which tables are dense, how
many rows will arrive, and which have to catch up.
"""

from collections.abc import Sequence
from itertools import chain, islice
from typing import NamedTuple

import torch
from torch import Tensor

from .._backend import Rows
from .._gradient.rows import all_merged, all_summed
from .in_step import InStep, Reading
from .opening import Opening
from .owners import gains_from_owners, rows_from, summed_by_owners, tensors_of
from .share import Form, Offer, Share, common_form
from .user_hook import Hook, Probe, gives_mean

_HOOKED = "the communication hook of its DistributedDataParallel does not give the mean"


class _Note(NamedTuple):
    has_joined: bool
    probe: Probe
    offers: list[Offer]  # for each table, as are the readings
    readings: list[Reading]

    def as_numbers(self) -> list[float]:
        return [self.has_joined, *self.probe, *chain(*self.offers, *self.readings)]

    def filled_with(self, numbers: Sequence[float]) -> "_Note":
        has_joined, given, result, *rest = numbers
        integers = map(int, rest)
        offers = [Offer(*islice(integers, len(offer))) for offer in self.offers]
        readings = [Reading(*islice(integers, len(reading))) for reading in self.readings]
        return _Note(bool(has_joined), Probe(given, result), offers, readings)


class Exchange:
    """Use it without gradients, and `without_torch_function`."""

    def __init__(self, tables: Sequence[Tensor], has_joined: bool = False) -> None:
        self._has_joined = has_joined
        self._shares = shares = [Share(table, has_joined) for table in tables]
        sums = all_summed([share.rows for share in shares], [share.sent_dtype for share in shares])
        for share, rows in zip(shares, sums, strict=True):
            share.rows = rows

    def largest_number(self) -> float:
        """The largest magnitude in this rank's sparse gradients."""
        values = [share.rows.values for share in self._shares if share.rows.values.numel()]
        return max((float(torch.linalg.vector_norm(part, torch.inf)) for part in values), default=0)

    def run(self, opening: Opening, counts_joined: bool, hook: Hook | None, probe: Probe) -> list[Form]:
        """Give each table its gradient, and say what form that has.

        Unless it `counts_joined`, the mean is over the ranks that are still training.
        """
        ranks, shares = opening.ranks, self._shares
        replicas = [InStep(share.table, share.rows) for share in shares]
        readings = [Reading() if self._has_joined else replica.reading for replica in replicas]
        own = _Note(self._has_joined, probe, [share.offer() for share in shares], readings)
        numbers, enclosed = opening.send(own.as_numbers(), tensors_of([share.rows for share in shares]))
        notes = [*map(own.filled_with, numbers)]

        probes = [note.probe for note in notes if not note.has_joined]
        divisor = ranks.size if counts_joined else len(probes)
        is_mean = hook is None or gives_mean(probes, divisor)
        offers = {share: [note.offers[i] for note in notes] for i, share in enumerate(shares)}
        forms = {share: common_form(offers[share]) for share in shares}
        counts = {share: [offer.n_rows for offer in offers[share]] for share in shares}
        sparse = [share for share in shares if is_mean and forms[share].lists_rows]
        means = _means(_gathered(opening, counts, sparse, enclosed), forms, divisor)

        for i, (share, form) in enumerate(forms.items()):
            mean: Rows | Tensor | None = means.get(share)
            if isinstance(mean, Rows):
                share.take_rows(mean, form)
            elif form is not Form.NONE:
                dense = share.dense(None if is_mean else _HOOKED)
                mean = hook.reduced(dense, share.table, i) if hook else ranks.sum(dense.div_(divisor))
                share.take_dense(mean, form)
            readings = [note.readings[i] for note in notes]
            if len(probes) == ranks.size:  # A rank that has joined has fallen behind, and will get a copy.
                replicas[i].repair(ranks, readings)
            replicas[i].catch_up(ranks, readings, mean)
        return [*forms.values()]


def _gathered(
    opening: Opening, counts: dict[Share, list[int]], sparse: list[Share], enclosed: list[Tensor] | None
) -> dict[Share, Rows]:
    """For the `sparse` tables, the rows of all ranks in rank order. They may have come with the notes."""
    ranks, parts = opening.ranks, {share: share.rows for share in counts}
    crowded = [share for share in sparse if gains_from_owners(share.rows, counts[share])]
    if crowded or not sparse:
        opening.leave_no_room()
    if not sparse:
        return {}
    if enclosed is not None:
        tensors = ranks.unpacked(enclosed, tensors_of([*parts.values()]), [*counts.values()] * 2)
    else:
        if crowded:
            owned, lengths = summed_by_owners(ranks, [share.rows for share in crowded])
            parts.update(zip(crowded, owned, strict=True))
            counts = counts | dict(zip(crowded, lengths, strict=True))
        parts = {share: parts[share] for share in sparse}
        tensors = ranks.gather(tensors_of([*parts.values()]), [counts[share] for share in parts] * 2)
    terms = dict(zip(parts, rows_from(tensors, [*parts.values()]), strict=True))
    return {share: terms[share] for share in sparse}


def _means(terms: dict[Share, Rows], forms: dict[Share, Form], divisor: int) -> dict[Share, Rows]:
    for rows in terms.values():
        rows.weights = rows.indices.new_full(rows.indices.shape, 1 / divisor, dtype=torch.float64)
    summed = [share for share in terms if not share.can_take_unsummed(forms[share])]
    sums = all_merged([terms[share] for share in summed], [share.dtype for share in summed])
    return terms | dict(zip(summed, sums, strict=True))
