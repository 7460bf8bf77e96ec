"""The sum, mean or max of bags of rows.

Rows that are owed steps are first read one by one, since a bag's program would replay them all in turn.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from .. import Bags, BagsPullback, Rows
from .ids import check_on_host, checked
from .jobs import alignment_of, array_at
from .launching import blocks, kernel, launch, load_wide, store_rounded, wide
from .lookups import read, store_to_read
from .store import constants_for
from .sums import sum_duplicates


@dataclass(slots=True)
class _Pullback:
    length: int
    padding_idx: int | None
    ids_shape: torch.Size
    rows: Tensor  # of each id
    bags: Tensor  # of each id
    sizes: Tensor | None = None  # of each bag, for a mean
    winners: Tensor | None = None  # the place among the ids of each number of a max
    sample_weights: Tensor | None = None
    rows_read: Tensor | None = None  # beside sample weights, if the table's own lagged

    def table_gradient(self, dout: Tensor, summed_as: torch.dtype | None) -> Rows:
        values, padding = dout.detach().to(wide(dout.dtype)), self.padding_idx
        sources: Tensor | None = self.bags
        if self.winners is not None:
            places = torch.arange(len(self.bags), device=dout.device)[:, None]
            values, sources = torch.where(self.winners[self.bags] == places, values[self.bags], 0), None
        elif self.sizes is not None:
            values = values / self.sizes[:, None]
        if summed_as is not None:
            rows = Rows(self.length, self.rows, values, sources, self.sample_weights)
            return sum_duplicates([rows], [summed_as], padding)[0]
        weights = self.sample_weights
        if sources is not None and padding is not None:  # Its entries take a row of zeros.
            is_padding = self.rows == padding
            sources = sources.masked_fill(is_padding, len(values))
            weights = None if weights is None else weights.masked_fill(is_padding, 0)
            values = torch.cat([values, values.new_zeros((1, values.shape[1]))])
        elif self.sizes is None and self.winners is None:
            values = values.clone(memory_format=torch.contiguous_format)
        return Rows(self.length, self.rows, values, sources, weights)

    def sample_weights_gradient(self, weight: Tensor, dout: Tensor) -> Tensor:
        rows = weight.detach()[self.rows] if self.rows_read is None else self.rows_read
        gradient = (rows * dout.detach().to(wide(dout.dtype))[self.bags]).sum(1)
        if self.padding_idx is not None:
            gradient.masked_fill_(self.rows == self.padding_idx, 0)
        return gradient.to(weight.dtype).view(self.ids_shape)


def pool(bags: Sequence[Bags]) -> list[tuple[Tensor, BagsPullback]]:
    return [_pool_one(*request) for request in bags]


def _pool_one(
    weight: Tensor,
    given_store: Any,
    ids: Tensor,
    offsets: Tensor | None,
    include_last_offset: bool,
    mode: str,
    sample_weights: Tensor | None,
    padding_idx: int | None,
) -> tuple[Tensor, _Pullback]:
    store, n_ids = store_to_read(weight, given_store), ids.numel()
    if mode not in ("sum", "mean", "max"):
        raise ValueError(f"mode must be 'sum', 'mean' or 'max', got {mode!r}")
    check_on_host(ids, 0, store.length, "ids")
    n_bags = len(ids) if offsets is None else _count_bags(offsets, include_last_offset, n_ids)
    dtype, address = store.weight.dtype, store.weight.data_ptr()
    constants = constants_for(dtype, store.width, alignment_of([address]))
    out = ids.new_empty((n_bags, store.width), dtype=dtype)
    rows, bags = (ids.new_empty(n_ids, dtype=torch.int64) for _ in range(2))
    way_back = _Pullback(store.length, padding_idx, ids.shape, rows, bags)
    rows_read = read(store, ids.flatten(), wide(dtype))[0] if store.is_behind else None
    if mode == "mean":
        way_back.sizes = ids.new_empty(n_bags, dtype=wide(dtype))
    elif mode == "max":
        way_back.winners = ids.new_empty(out.shape, dtype=torch.int64)
    elif sample_weights is not None:
        way_back.sample_weights = sample_weights.detach().flatten().to(torch.float64, copy=True).contiguous()
        way_back.rows_read = rows_read
    launch(
        _pool,
        (blocks(n_bags, constants["ROWS"]), 1),
        *(ids.contiguous(), n_ids, None if offsets is None else offsets.contiguous(), n_bags),
        *(address, rows_read, store.length, -1 if padding_idx is None else padding_idx),
        *(way_back.sample_weights, out, rows, bags, way_back.sizes, way_back.winners),
        **constants,
    )
    return out, way_back


def _count_bags(offsets: Tensor, include_last_offset: bool, n_ids: int) -> int:
    n_bags = len(offsets) - include_last_offset
    if n_bags < 0 or (n_ids and not n_bags):
        raise ValueError(f"offsets must start a bag for the {n_ids} ids, got {len(offsets)} offsets")
    if offsets.is_cpu and n_bags:  # The interpreter passes over assertions.
        bounds = offsets.tolist() + [n_ids] * (not include_last_offset)
        if bounds[0] or bounds[-1] != n_ids or bounds != sorted(bounds):
            raise ValueError(f"offsets must rise from 0 to the {n_ids} ids, got {offsets}")
    return n_bags


@kernel
def _pool(
    ids: tl.tensor,
    n_ids: tl.int64,
    offsets: tl.tensor,
    n_bags: tl.int64,
    weights_at: tl.int64,
    rows_read: tl.tensor,
    length: tl.int64,
    padding_idx: tl.int64,
    sample_weights: tl.tensor,
    out: tl.tensor,
    out_rows: tl.tensor,
    out_bags: tl.tensor,
    out_sizes: tl.tensor,
    out_winners: tl.tensor,
    TYPE: tl.constexpr,
    WIDE: tl.constexpr,
    TRAITS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """With `out_sizes` it takes the mean, and with `out_winners` the max."""
    bag = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    is_bag = bag < n_bags
    if offsets is None:
        start = bag * (n_ids // n_bags)
        end = start + n_ids // n_bags
    else:  # As in PyTorch on CUDA, the first bag starts with the ids and the last ends with them.
        start = tl.load(offsets + bag, is_bag & (bag > 0), 0).to(tl.int64)
        end = tl.where(bag + 1 < n_bags, tl.load(offsets + bag + 1, bag + 1 < n_bags, 0).to(tl.int64), n_ids)
    is_good = is_bag & (start >= 0) & (start <= end) & (end <= n_ids)
    tl.device_assert(is_good == is_bag, "the offsets of bags must rise, and stay within the ids")
    end, weights = tl.where(is_good, end, start), array_at(weights_at, TYPE, TRAITS)

    for first_column in range(0, max(WIDTH, 1), COLUMNS):
        column = first_column + tl.arange(0, COLUMNS)[None, :]
        result, size = tl.full((ROWS, COLUMNS), 0, WIDE), tl.full((ROWS, 1), 0, tl.int64)
        winner = tl.full((ROWS, COLUMNS), -1, tl.int64)
        for taken in range(tl.max(end - start)):
            place = start + taken
            row, is_row = checked(tl.load(ids + place, place < end, 0), place < end, length)
            tl.store(out_rows + place, row, (place < end) & (first_column == 0))
            tl.store(out_bags + place, bag, (place < end) & (first_column == 0))
            is_row &= row != padding_idx
            source = weights + row * WIDTH if rows_read is None else rows_read + place * WIDTH
            term = load_wide(source + column, is_row & (column < WIDTH))
            if sample_weights is not None:
                term *= tl.load(sample_weights + place, is_row, 0).to(WIDE)
            if out_winners is None:
                result += term
            else:
                wins = is_row & ((size == 0) | (term > result) | ((term != term) & (result == result)))
                result, winner = tl.where(wins, term, result), tl.where(wins, place, winner)
            size += is_row.to(tl.int64)

        at, mask = bag * WIDTH + column, is_bag & (column < WIDTH)
        if out_sizes is not None:
            divisor = tl.maximum(size, 1).to(WIDE)
            tl.store(out_sizes + bag, divisor, is_bag)
            result /= divisor
        if out_winners is not None:
            tl.store(out_winners + at, winner, mask)
        store_rounded(out + at, result, mask)
