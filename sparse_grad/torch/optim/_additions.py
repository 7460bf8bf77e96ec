"""Plain SGD by a short way. A model may have many small tables, and the general way costs as much as each."""

import torch
from torch import Tensor, nn

from rowtensor.lowlevel import Addition, Update, apply_updates, short_addition

from .._guarded import Table
from .._row_gradient import RowGradient
from .._sparse import row_entries

# Up to this many numbers in a dense gradient, preparing a call of our kernels costs more than they save.
_SMALL_GRADIENT = 2**20
_DTYPES = (torch.float32, torch.float64)


class Additions:
    """`parameter += factor * gradient` for many parameters."""

    def __init__(self, factor: float) -> None:
        self._factor = factor
        self._tables: list[Tensor] = []
        self._short: list[Addition] = []
        self._long: list[Update] = []
        self._parameters: list[Tensor] = []
        self._gradients: list[Tensor] = []

    def take(self, parameter: Tensor, gradient: Tensor) -> bool:
        """Accept an update if it is of the usual kind, and so can't fail later."""
        if type(parameter) is Table and type(gradient) is RowGradient:
            return self._take_rows(parameter, gradient)
        if type(parameter) is not nn.Parameter:
            return False
        dtype = parameter.dtype
        if dtype not in _DTYPES or gradient.dtype is not dtype or gradient.shape != parameter.shape:
            return False
        if not (parameter.is_cpu and parameter.layout is torch.strided and parameter.is_contiguous()):
            return False
        if gradient.requires_grad or parameter.is_inference():
            return False
        if gradient.is_sparse:
            return gradient.sparse_dim() == 1 and self._take_sparse(parameter, gradient)
        if gradient.layout is not torch.strided or gradient.numel() > _SMALL_GRADIENT:
            return False
        self._parameters.append(parameter)
        self._gradients.append(gradient)
        return True

    def _take_sparse(self, parameter: Tensor, gradient: Tensor) -> bool:
        table, ids = parameter.numpy(force=True), gradient._indices().numpy()
        if short := short_addition(table, ids, gradient._values().numpy(force=True), self._factor):
            self._short.append(short)
        else:
            try:
                self._long.append(row_entries(gradient, "gradient").addition(table, self._factor))
            except IndexError:
                return False  # The general way says whose gradient it is.
        self._tables.append(parameter)
        return True

    def _take_rows(self, table: Table, gradient: RowGradient) -> bool:
        entries, ledger = gradient.entries(), table._ledger
        if entries is None or not entries.is_plain or (store := ledger.store(table)) is None:
            return False
        if entries.n_rows != store.shape[0]:
            return False
        if not (short := short_addition(store.read(), entries.indices, entries.source, self._factor)):
            return False
        ledger.note_update(None)
        self._short.append(short)
        self._tables.append(table)
        return True

    def apply(self) -> None:
        for addition in self._short:
            addition.apply()
        if self._long:
            apply_updates(self._long)
        torch.autograd.graph.increment_version(self._tables)
        if self._parameters:
            with torch.no_grad():
                torch._foreach_add_(self._parameters, self._gradients, alpha=self._factor)
