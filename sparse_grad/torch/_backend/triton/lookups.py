"""Reading rows as if they had taken every step. The table is only read, so repeated ids can't race."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from .. import HALF_DTYPES, Lookup, LookupPullback, Rows
from .formulas import LAGS
from .history import replayed, stamps_of
from .ids import check_on_host, checked
from .jobs import addresses_of, alignment_of, array_at
from .launching import blocks, kernel, launch, store_rounded
from .store import Store, constants_for, load_rows, lock
from .sums import sum_duplicates


def look_up(lookups: Sequence[Lookup]) -> list[tuple[Tensor, LookupPullback]]:
    results: list[Any] = []
    for weight, given_store, ids, padding_idx, by_frequency, wraps in lookups:
        store = store_to_read(weight, given_store)
        out, rows = read(store, ids, store.weight.dtype, wraps)
        results.append((out, _Pullback(rows, store.shape, padding_idx, by_frequency)))
    return results


def store_to_read(weight: Tensor, store: Any) -> Store:
    if store is None:
        return Store(weight.detach().resolve_neg().contiguous(), {})
    store.note_stream()
    return store


def read(store: Store, ids: Tensor, dtype: torch.dtype, wraps: bool = False) -> tuple[Tensor, Tensor]:
    """The values for the ids, and a flat list of their rows."""
    check_on_host(ids, -store.length if wraps else 0, store.length, "ids")
    count = ids.numel()
    out = ids.new_empty(ids.shape + store.shape[1:], dtype=dtype)
    rows = ids.new_empty(count, dtype=torch.int64)
    arrays = addresses_of((store.weight, *store.state))
    traits, owed = alignment_of(arrays), [0] * 5
    with lock:
        if (history := store.history) is not None and history.now:
            traits |= history.traits
            owed = [
                *addresses_of((history.stamps, history.settings, history.logs)),
                history.now,
                history.horizon,
            ]
        constants = constants_for(store.weight.dtype, store.width, traits)
        arguments = ids.contiguous(), count, out, rows, store.length, *arrays, *owed
        launch(_read, (blocks(count, constants["ROWS"]), 1), *arguments, WRAPS=wraps, **constants)
    return out, rows


class _Pullback(NamedTuple):
    rows: Tensor
    table_shape: torch.Size
    padding_idx: int | None
    by_frequency: bool

    def ids(self) -> Tensor:
        return self.rows.clone()

    def table_gradient(self, dout: Tensor, summed_as: torch.dtype | None) -> Rows:
        rows, (length, *row_shape), padding = self.rows, self.table_shape, self.padding_idx
        values = dout.detach().reshape(len(rows), *row_shape)
        weights = _shares(rows) if self.by_frequency else None
        if summed_as is not None and (padding is not None or weights is not None or summed_as in HALF_DTYPES):
            return sum_duplicates([Rows(length, rows, values, None, weights)], [summed_as], padding)[0]
        values = values.to(summed_as or values.dtype, memory_format=torch.contiguous_format, copy=True)
        if padding is not None:
            values.masked_fill_((rows == padding).view(-1, *[1] * len(row_shape)), 0)
        return Rows(length, rows if summed_as is None else rows.clone(), values, None, weights)


def _shares(rows: Tensor) -> Tensor:
    """One over the number of times that each is listed."""
    ordered = rows.sort().values
    return 1 / (torch.searchsorted(ordered, rows, right=True) - torch.searchsorted(ordered, rows)).double()


@kernel
def _read(
    ids: tl.tensor,
    n_ids: tl.int64,
    out: tl.tensor,
    out_rows: tl.tensor,
    length: tl.int64,
    weights_at: tl.int64,
    ms_at: tl.int64,
    vs_at: tl.int64,
    xs_at: tl.int64,
    stamps_at: tl.int64,
    settings_at: tl.int64,
    logs_at: tl.int64,
    now: tl.int32,
    horizon: tl.int32,
    WRAPS: tl.constexpr,
    TYPE: tl.constexpr,
    WIDE: tl.constexpr,
    TRAITS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    place = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    is_id = place < n_ids
    given = tl.load(ids + place, is_id, 0).to(tl.int64)
    if WRAPS:
        given = tl.where(given < 0, given + length, given)
    row, is_row = checked(given, is_id, length)
    tl.store(out_rows + place, row, is_id)
    weights, ms = array_at(weights_at, TYPE, TRAITS), array_at(ms_at, WIDE, TRAITS)
    vs, xs = array_at(vs_at, WIDE, TRAITS), array_at(xs_at, WIDE, TRAITS)
    if LAGS & TRAITS:
        settings, logs = array_at(settings_at, WIDE, 0), array_at(logs_at, tl.float64, 0)
        stamp = stamps_of(array_at(stamps_at, tl.int16, 0), row, is_row, now)
    for first_column in range(0, WIDTH, COLUMNS):
        column = first_column + tl.arange(0, COLUMNS)[None, :]
        w, m, v, x = load_rows(weights, ms, vs, xs, row, is_row, column, WIDTH, TRAITS)
        if LAGS & TRAITS:
            w, m, v, x = replayed(w, m, v, x, stamp, settings, logs, now, horizon, WIDTH, TRAITS)
        store_rounded(out + place * WIDTH + column, w, is_id & (column < WIDTH))
