"""The gradient of a Parameter that gains rows.

Autograd expects the gradients of a tensor to have the shape that it had when the first live graph used it. So
all uses of the table send theirs to a collector, as rows of the largest table that there can be, and the
collector hands their sum to the Parameter at its present size.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rowtensor.lowlevel import Entries, KeyedStore, Moment

from .._backend import Rows
from .._backend.cpu import ARRAY_DTYPES, EntryRows
from .._gradient.coo import as_coo, coo_tensor, empty_coo
from .._gradient.coo_face import CooFace
from .._gradient.dense_face import RowGradient
from .._gradient.rows import summed
from .._internals import unguarded

_MOMENT = "_keyed_moment"  # of a gradient that is no longer the weight's, or not yet


class KeyedCooFace(CooFace):
    def __init__(self, store: KeyedStore) -> None:
        super().__init__()
        self._store = store
        self._undelivered: Tensor | None = None

    def collected_shape(self, weight: Tensor) -> Sequence[int]:
        return KeyedStore.MOST_ROWS, self._store.shape[1]

    def hand_over(self, total: Rows, weight: Tensor, expected_shape: torch.Size) -> Tensor:
        """Return what passes autograd's check of shapes. `deliver` then turns that into the gradient."""
        total = summed(total)
        gradient = self._dated(as_coo(Rows(len(weight), total.indices, total.values, is_summed=True)))
        if gradient.shape == expected_shape:
            return gradient
        self._undelivered = gradient
        return empty_coo(gradient, expected_shape)

    def deliver(self, arrived: Tensor) -> None:
        """The first hook of the weight. A hook may not return another shape, so it works in place."""
        gradient, self._undelivered = self._undelivered, None
        if gradient is not None:
            if not arrived.is_sparse or arrived._nnz():
                raise RuntimeError("a keyed table grew after this use of its weight; use weight[:] instead")
            arrived.data = gradient
            self._dated(arrived)

    def replace_gradient(self, weight: Tensor, new: Tensor | None) -> None:
        """Date the present gradient, which the user may keep, and bring a dated one up to the present."""
        with unguarded():
            if weight.grad is not None:
                self._dated(weight.grad)
            moment = None if new is None else vars(new).get(_MOMENT)
            is_of_this_table = getattr(moment, "tenancy", None) is self._store.tenancy
            if new is not None and moment is not None and is_of_this_table and len(new) <= len(weight):
                refit(new, len(weight), moment.lost)

    def _dated(self, gradient: Tensor) -> Tensor:
        vars(gradient)[_MOMENT] = self._store.moment(claimed=False)
        return gradient


def collected(entries: Entries, moment: Moment, collector: Tensor) -> RowGradient:
    """A gradient for the collector, less the rows that have passed to other keys since `moment`."""
    kept = entries.dated(moment).as_of(moment).lengthened(len(collector))
    return RowGradient.of(EntryRows(kept.summed(ARRAY_DTYPES[collector.dtype])))


def refit(gradient: Tensor, n_rows: int, lost: Callable[[np.ndarray], np.ndarray | None] | None) -> None:
    """Lengthen a gradient in place, and take out the rows that `lost` picks from those that it lists."""
    listed = gradient._indices()[0].numpy() if gradient.is_sparse else np.arange(len(gradient))
    is_lost = None if lost is None else lost(listed)
    kept: Any = slice(None) if is_lost is None else torch.from_numpy(~is_lost)
    if is_lost is None and n_rows == len(gradient):
        return
    shape = n_rows, gradient.shape[1]
    if gradient.is_sparse:
        indices, values = gradient._indices()[:, kept], gradient._values()[kept]
        gradient.data = coo_tensor(indices, values, shape, gradient.is_coalesced())
    else:
        fitted = gradient.new_zeros(shape)
        fitted[: len(gradient)][kept] = gradient.detach()[kept]
        gradient.data = fitted
