"""One exchange: the ranks' gradients of all the tables become their means.

It opens with a note from each rank, from which all draw the same conclusions: which tables are dense, how
many rows will arrive, and which have to catch up.
"""

import math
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
from .ranks import Ranks
from .share import Form, Offer, Share, common_form
from .user_hook import Hook, Probe, gives_mean

_HOOKED = "the communication hook of its DistributedDataParallel does not give the mean"


class _Note(NamedTuple):
    has_joined: bool
    probe: Probe
    offers: list[Offer]  # for each table, as are the readings
    readings: list[Reading]

    def as_numbers(self) -> list[float]:
        return [self.has_joined, *chain(*self.probe, *self.offers, *self.readings)]

    def filled_with(self, numbers: Sequence[float]) -> "_Note":
        has_joined, rest = bool(numbers[0]), iter(numbers[1:])
        probe = Probe(*([*islice(rest, len(part))] for part in self.probe))
        offers = [Offer(*map(int, islice(rest, len(offer)))) for offer in self.offers]
        readings = [Reading(*map(int, islice(rest, len(reading)))) for reading in self.readings]
        return _Note(has_joined, probe, offers, readings)


def exchange(
    tables: Sequence[Tensor], opening: Opening, hook: Hook | None, has_joined: bool, counts_joined: bool
) -> list[Form]:
    """Give each table its gradient, and say what form that has. Call it `without_torch_function`.

    Unless it `counts_joined`, the mean is over the ranks that are still training.
    """
    ranks, shares = opening.ranks, _shares(tables, has_joined)
    replicas = [InStep(share.table, share.rows, has_joined) for share in shares]
    offers, readings = [share.offer() for share in shares], [replica.reading for replica in replicas]
    own = _Note(has_joined, _probe(hook, ranks, shares), offers, readings)
    numbers, enclosed = opening.send(own.as_numbers(), tensors_of([share.rows for share in shares]))
    notes = [*map(own.filled_with, numbers)]

    training = [note for note in notes if not note.has_joined]
    divisor = ranks.size if counts_joined or hook else len(training)  # A hook knows nothing of joining.
    is_mean = gives_mean([note.probe for note in training], divisor)
    forms = {share: common_form([note.offers[i] for note in notes]) for i, share in enumerate(shares)}
    counts = {share: [note.offers[i].n_rows for note in notes] for i, share in enumerate(shares)}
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
        if len(training) == ranks.size:  # A rank that has joined has fallen behind, and will get a copy.
            replicas[i].repair(ranks, readings)
        replicas[i].catch_up(ranks, readings, mean)
    return [*forms.values()]


def _shares(tables: Sequence[Tensor], has_joined: bool) -> list[Share]:
    shares = [Share(table, has_joined) for table in tables]
    sums = all_summed([share.rows for share in shares], [share.sent_dtype for share in shares])
    for share, rows in zip(shares, sums, strict=True):
        share.rows = rows
    return shares


def _probe(hook: Hook | None, ranks: Ranks, shares: Sequence[Share]) -> Probe:
    if hook is None or not hook.is_custom:
        return Probe()
    norm = math.hypot(*(torch.linalg.vector_norm(share.rows.values).item() for share in shares))
    return hook.probe(ranks, shares[0].table, norm)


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
    if enclosed is None:
        parts = {share: parts[share] for share in sparse}
        if crowded:
            owned, lengths = summed_by_owners(ranks, [share.rows for share in crowded])
            parts.update(zip(crowded, owned, strict=True))
            counts = counts | dict(zip(crowded, lengths, strict=True))
    own, lengths = [*parts.values()], [counts[share] for share in parts]
    message = tensors_of(own), lengths + lengths  # of the indices, and then of the values
    tensors = ranks.gather(*message) if enclosed is None else ranks.unpacked(enclosed, *message)
    terms = dict(zip(parts, rows_from(tensors, own), strict=True))
    return {share: terms[share] for share in sparse}


def _means(terms: dict[Share, Rows], forms: dict[Share, Form], divisor: int) -> dict[Share, Rows]:
    for rows in terms.values():
        rows.weights = rows.indices.new_full(rows.indices.shape, 1 / divisor, dtype=torch.float64)
    summed = [share for share in terms if not share.can_take_unsummed(forms[share])]
    sums = all_merged([terms[share] for share in summed], [share.dtype for share in summed])
    return terms | dict(zip(summed, sums, strict=True))
