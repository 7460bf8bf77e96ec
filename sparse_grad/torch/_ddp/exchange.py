"""One exchange: the ranks' gradients of all the tables become their means.

It opens with a note from each rank, from which all draw the same conclusions: which tables are dense, how
many rows will arrive, and which have to catch up.
"""

from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor

from .._backend import Rows
from .._gradient.rows import all_merged, all_summed
from .in_step import InStep, Reading
from .ranks import Ranks
from .share import Form, Offer, Share, common_form
from .sums import gathered_terms
from .user_hook import Hook, Probe, gives_mean

_HOOKED = "the communication hook of its DistributedDataParallel does not give the mean"


class _Note(NamedTuple):
    has_joined: bool
    probe: Probe
    offers: list[Offer]  # for each table, as are the readings
    readings: list[Reading]

    def gathered(self, ranks: Ranks) -> list["_Note"]:
        parts = (self.has_joined,), self.probe, *self.offers, *self.readings
        return [*map(self._filled_with, ranks.gather_numbers([number for part in parts for number in part]))]

    def _filled_with(self, numbers: Sequence[float]) -> "_Note":
        has_joined, given, result, *rest = numbers
        integers = map(int, rest)
        offers = [Offer(*islice(integers, len(offer))) for offer in self.offers]
        readings = [Reading(*islice(integers, len(reading))) for reading in self.readings]
        return _Note(bool(has_joined), Probe(given, result), offers, readings)


class Exchange:
    """Use it without gradients, and `without_torch_function`."""

    def __init__(self, tables: Sequence[Tensor], has_joined: bool = False) -> None:
        self._has_joined, self._shares = (
            has_joined,
            (shares := [Share(table, has_joined) for table in tables]),
        )
        sums = all_summed([share.rows for share in shares], [share.sent_dtype for share in shares])
        for share, rows in zip(shares, sums, strict=True):
            share.rows = rows

    def largest_number(self) -> float:
        """The largest magnitude in this rank's sparse gradients."""
        values = [share.rows.values for share in self._shares if share.rows.values.numel()]
        return max((float(torch.linalg.vector_norm(part, torch.inf)) for part in values), default=0)

    def run(self, ranks: Ranks, counts_joined: bool, hook: Hook | None, probe: Probe) -> list[Form]:
        """Give each table its gradient, and say what form that has.

        Unless it `counts_joined`, the mean is over the ranks that are still training.
        """
        shares = self._shares
        replicas = [InStep(share.table, share.rows) for share in shares]
        readings = [Reading() if self._has_joined else replica.reading for replica in replicas]
        notes = _Note(self._has_joined, probe, [share.offer() for share in shares], readings).gathered(ranks)
        probes = [note.probe for note in notes if not note.has_joined]
        divisor = ranks.size if counts_joined else len(probes)
        offers = [*zip(*(note.offers for note in notes), strict=True)]
        forms = [*map(common_form, offers)]

        means: dict[Share, Rows | Tensor] = {}
        if is_mean := hook is None or gives_mean(probes, divisor):
            sparse = {shares[i]: offers[i] for i, form in enumerate(forms) if form in (Form.ROWS, Form.COO)}
            means.update(zip(sparse, _means_of_rows(ranks, sparse, divisor), strict=True))
        for i, (share, form) in enumerate(zip(shares, forms, strict=True)):
            if form is not Form.NONE:
                if share not in means:
                    whole = share.dense(None if is_mean else _HOOKED)
                    means[share] = (
                        hook.reduced(whole, share.table, i) if hook else ranks.sum(whole.div_(divisor))
                    )
                share.take(means[share], form)
            readings = [note.readings[i] for note in notes]
            if len(probes) == ranks.size:  # A rank that has joined has fallen behind, and will get a copy.
                replicas[i].repair(ranks, readings)
            replicas[i].catch_up(ranks, readings, means.get(share))
        return forms


def _means_of_rows(ranks: Ranks, offers: dict[Share, tuple[Offer, ...]], divisor: int) -> list[Rows]:
    if not offers:
        return []
    parts = [share.rows for share in offers]
    counts = [[offer.n_rows for offer in of_table] for of_table in offers.values()]
    terms = gathered_terms(ranks, parts, counts)
    for rows in terms:
        rows.weights = rows.indices.new_full(rows.indices.shape, 1 / divisor, dtype=torch.float64)
    return all_merged(terms, [share.dtype for share in offers])
