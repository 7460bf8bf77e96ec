"""Sparse matrices in the form that the bag kernels take, kept from one product to the next.

A graph model multiplies by one adjacency matrix at every step, and checking it and grouping it by column
cost about as much as the products. Its owner may change it in place, so a plan is reused only while a
checksum of the matrix holds. Whether one is reused never changes a bit of the result.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_128

from rowtensor import RowTensor
from rowtensor.lowlevel import BagPlan, Entries, RowStore, dtypes, from_entries
from sparse_grad.autodiff._authoring import is_sparse, is_traced, make_sparse, select

_MOST_PLANS = 8  # each takes up to 40 bytes an entry, and a program may hold all its batches as matrices
_SUM_FROM = 2  # entries a column


class Plan:
    """A real sparse matrix, ready to multiply tables of one shape."""

    def __init__(self, bags: Any) -> None:
        self.bags = bags
        self._entries: Entries | None = None  # of a gradient, without values; its versions share a grouping

    def multiply(self, table: Any) -> np.ndarray:
        """Return the product with an array or a RowStore."""
        store = RowStore.of(table)
        with store.reading(self.bags.indices):
            return self.bags.pool(store.unsettled)  # type: ignore[no-any-return]

    def gradient(self, g: Any) -> Any:
        """Return the table's gradient, given that of the product."""
        bags = self.bags
        if is_traced(g):
            weights = bags.weights.reshape(-1, *[1] * (g.ndim - 1))
            return make_sparse(bags.indices, select(g, bags.bags) * weights, bags.table_shape)
        entries = Entries.of(bags.gradient(g))
        if self._entries is None:
            self._entries = entries.with_source(np.empty((len(g), 0)))
        return _compact(self._entries.with_source(entries.source))


def _compact(entries: Entries) -> RowTensor:
    """Sum the entries if they outnumber the rows: joined to another gradient, they would be grouped anew."""
    if entries.count < _SUM_FROM * entries.n_rows:
        return from_entries(entries)
    sums = entries.summed(dtypes.accumulator(entries.dtype))
    return from_entries(
        Entries(sums.indices, sums.n_rows, sums.source, dtype=entries.dtype, is_coalesced=True)
    )


class _Kept(NamedTuple):
    matrix: weakref.ref[Any]  # whose callback drops the plan
    checksum: bytes
    plan: Plan


_kept: dict[tuple[Any, ...], _Kept] = {}  # the last used comes last


def planned_product(a: Any, use: tuple[Any, ...], table: Any, rows: Callable[[], Any]) -> tuple[Any, Plan]:
    """Return the product of `table` and the CSR arrays that ``rows()`` makes of `a`, and its plan.

    `use` tells apart the plans of one matrix.
    """
    key, checksum = (id(a), *use), _checksum(a)
    kept = _kept.pop(key, None)
    if kept is not None and kept.checksum == checksum:
        out = kept.plan.multiply(table)
    else:
        columns, offsets, weights = rows()
        out, bags = BagPlan.run(table, columns, offsets, weights=weights)
        forget = _kept.pop  # the module's names may be gone when the callback runs at exit
        kept = _Kept(weakref.ref(a, lambda _: forget(key, None)), checksum, Plan(bags))
    _kept[key] = kept
    for old in list(_kept)[:-_MOST_PLANS]:
        _kept.pop(old, None)
    return out, kept.plan


def _checksum(a: Any) -> bytes:
    arrays: tuple[np.ndarray, ...]
    if is_sparse(a):
        layout, arrays = "tensor", (a.indices, a.values)
    elif a.format == "coo":
        layout, arrays = a.format, (*a.coords, a.data)
    else:
        a = a if a.format == "csc" else a.tocsr()
        layout, arrays = a.format, (a.indptr, a.indices, a.data)
    checksum = xxh3_128(repr((layout, a.shape, [(x.dtype, x.shape) for x in arrays])).encode())
    for array in arrays:
        checksum.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return checksum.digest()
