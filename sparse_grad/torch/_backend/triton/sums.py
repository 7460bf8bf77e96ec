"""Summing the duplicates of gradients, in an order that depends on the input alone.

One stable sort serves all the gradients of a launch. Each run of equal keys then goes to one program, which
adds its entries in turn. Where a run fills an aligned *chunk* of the sorted entries, another has summed that.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from .. import Rows
from .ids import check_on_host, checked
from .jobs import (
    END_ITEM,
    FACTORS,
    FIRST_ITEM,
    FIRST_KEY,
    INDICES,
    LENGTH,
    N_ITEMS,
    OUT_INDICES,
    OUT_VALUES,
    RECORD_SIZE,
    SKIPPED_ROW,
    SOURCES,
    VALUES,
    Job,
    Jobs,
    array_at,
    locate,
)
from .launching import TYPES, blocks, kernel, launch, load_wide, store_rounded, tile, wide

_LEAST_CHUNK_BITS, _KEYS_PER_PROGRAM = 6, 512


def add_entries(job: Job, rows: Rows) -> None:
    """Make the entries of `rows` the job's items."""
    if rows.unchecked is not None:
        check_on_host(rows.indices, 0, rows.length, rows.unchecked)
    rows.record_stream()
    job.n_items, job.indices = len(rows.indices), rows.indices.contiguous()
    job.values = rows.values.detach().resolve_neg().contiguous()
    job.sources = None if rows.sources is None else rows.sources.contiguous()
    job.factors = None if rows.weights is None else rows.weights.contiguous()


class Runs:
    """The sorted entries of several jobs. Padding, and entries that are dropped, come last in each."""

    def __init__(self, listed: list[Job], dtype: torch.dtype, constants: dict[str, Any]) -> None:
        """They are to be summed in `dtype`, by a kernel with these `constants`."""
        longest = max(job.n_items for job in listed)
        # A program then has at most a few times the root of the entries to add.
        chunk_bits = max(_LEAST_CHUNK_BITS, longest.bit_length() // 2 - 1)
        has_chunks = longest >> chunk_bits > 0
        self.jobs = jobs = Jobs(listed, max(constants["ROWS"], 1 << chunk_bits if has_chunks else 1))

        keys = jobs.records.new_empty(jobs.n_items, dtype=torch.int32 if jobs.n_keys < 2**31 else torch.int64)
        grid = blocks(max(job.end_item - job.first_item for job in listed), _KEYS_PER_PROGRAM), len(listed)
        launch(_write_keys, grid, jobs.records, keys, SIZE=_KEYS_PER_PROGRAM)
        self.keys, order = keys.sort(stable=True)

        chunks = keys.new_empty((jobs.n_items >> chunk_bits, constants["WIDTH"]), dtype=dtype)
        self.arguments = self.keys, order, chunks, chunk_bits
        if has_chunks:
            shape = tile(constants["WIDTH"], is_pass=True)
            own = {name: constants[name] for name in ("VALUE_TYPE", "TRAITS")}
            launch(_sum_chunks, (len(chunks), 1), jobs.records, len(listed), *self.arguments, **own, **shape)


def sum_duplicates(
    gradients: Sequence[Rows], summed_as: Sequence[torch.dtype], skipped_row: int | None = None
) -> list[Rows]:
    results, launches = [], defaultdict(list)
    for rows, dtype in zip(gradients, summed_as, strict=True):
        # How many rows are distinct is known only on the device.
        size, row_shape = min(len(rows.indices), rows.length), rows.values.shape[1:]
        indices, values = rows.indices.new_empty(size), rows.values.new_empty((size, *row_shape), dtype=dtype)
        results.append(Rows(rows.length, indices, values, is_summed=size < 2, has_spares=size >= 2))
        job = Job(values.device, rows.length, 0, out_indices=indices, out_values=values)
        job.skipped_row = -1 if skipped_row is None else skipped_row
        add_entries(job, rows)
        launches[job.device, rows.values.dtype, dtype, row_shape.numel(), job.alignment()].append(job)

    for (_, value_type, dtype, width, traits), listed in launches.items():
        constants = {"VALUE_TYPE": TYPES[value_type], "TYPE": TYPES[dtype], "TRAITS": traits, **tile(width)}
        runs = Runs(listed, wide(torch.promote_types(value_type, dtype)), constants)
        runs_ended = (runs.keys[:-1] != runs.keys[1:]).cumsum(0)
        runs.jobs.prepared(_write_sums, *runs.arguments, runs_ended, **constants)()
    return results


@kernel
def _write_keys(records: tl.tensor, keys: tl.tensor, SIZE: tl.constexpr) -> None:
    job = records + tl.program_id(1) * RECORD_SIZE
    entry = tl.program_id(0).to(tl.int64) * SIZE + tl.arange(0, SIZE)
    indices, length = tl.load(job + INDICES).to(tl.pointer_type(tl.int64)), tl.load(job + LENGTH)
    is_entry = entry < tl.load(job + N_ITEMS)
    row, is_row = checked(tl.load(indices + entry, is_entry, 0), is_entry, length)
    row = tl.where(is_row & (row != tl.load(job + SKIPPED_ROW)), row, length)
    item = tl.load(job + FIRST_ITEM) + entry
    tl.store(keys + item, tl.load(job + FIRST_KEY) + row, item < tl.load(job + END_ITEM))


@kernel
def _sum_chunks(
    records: tl.tensor,
    n_jobs: tl.int32,
    keys: tl.tensor,
    order: tl.tensor,
    chunks: tl.tensor,
    chunk_bits: tl.int32,
    VALUE_TYPE: tl.constexpr,
    TRAITS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    chunk, size = tl.program_id(0).to(tl.int64), 1 << chunk_bits
    start = chunk * size
    key = tl.load(keys + start)
    if key == tl.load(keys + start + size - 1):
        job = locate(records, n_jobs, start)
        if key - tl.load(job + FIRST_KEY) < tl.load(job + LENGTH):
            values = array_at(tl.load(job + VALUES), VALUE_TYPE, TRAITS)
            for first_column in range(0, WIDTH, COLUMNS):
                column = first_column + tl.arange(0, COLUMNS)[None, :]
                sums = tl.full((ROWS, COLUMNS), 0, chunks.dtype.element_ty)
                for first in range(0, size, ROWS):
                    place = first + tl.arange(0, ROWS)[:, None]
                    sums = _with_entries(
                        sums, job, values, order + start + place, place < size, column, WIDTH
                    )
                tl.store(
                    chunks + chunk * WIDTH + column, tl.sum(sums, axis=0, keep_dims=True), column < WIDTH
                )


@kernel
def _write_sums(
    records: tl.tensor,
    n_jobs: tl.int32,
    keys: tl.tensor,
    order: tl.tensor,
    chunks: tl.tensor,
    chunk_bits: tl.int32,
    runs_ended: tl.tensor,
    VALUE_TYPE: tl.constexpr,
    TYPE: tl.constexpr,
    TRAITS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Write each run's sum at that run's number, and spares after the last."""
    start = tl.program_id(0).to(tl.int64) * ROWS
    job, item = locate(records, n_jobs, start), start + tl.arange(0, ROWS)[:, None]
    row, starts_run = rows_at(job, keys, item)
    first, end, length = tl.load(job + FIRST_ITEM), tl.load(job + END_ITEM), tl.load(job + LENGTH)
    earlier_runs = tl.load(runs_ended + first - 1, first > 0, 0)
    place = tl.load(runs_ended + item - 1, item > 0, 0) - earlier_runs
    n_runs, spare = tl.load(runs_ended + end - 2, end > 1, 0) - earlier_runs, item - first
    is_spare = (spare >= n_runs) & (spare < tl.minimum(tl.load(job + N_ITEMS), length))
    first_row = tl.load(keys + first) - tl.load(job + FIRST_KEY)
    first_row = tl.where(n_runs > 0, first_row, tl.maximum(tl.load(job + SKIPPED_ROW), 0))

    out_indices = tl.load(job + OUT_INDICES).to(tl.pointer_type(tl.int64))
    tl.store(out_indices + place, row, starts_run)
    tl.store(out_indices + spare, first_row, is_spare)
    values, out = (
        array_at(tl.load(job + VALUES), VALUE_TYPE, TRAITS),
        array_at(tl.load(job + OUT_VALUES), TYPE, TRAITS),
    )
    for first_column in range(0, WIDTH, COLUMNS):
        column = first_column + tl.arange(0, COLUMNS)[None, :]
        sums = run_sums(job, values, keys, order, chunks, chunk_bits, item, starts_run, column, WIDTH)
        store_rounded(out + place * WIDTH + column, sums, starts_run & (column < WIDTH))
        store_rounded(
            out + spare * WIDTH + column, tl.full(sums.shape, 0, sums.dtype), is_spare & (column < WIDTH)
        )


@triton.jit
def rows_at(job: tl.tensor, keys: tl.tensor, item: tl.tensor) -> tuple[tl.tensor, ...]:
    """The row of each sorted entry, and whether the entry is that row's first."""
    key = tl.load(keys + item)
    row = key - tl.load(job + FIRST_KEY)
    return row, (row < tl.load(job + LENGTH)) & (key != tl.load(keys + item - 1, item > 0, -1))


@triton.jit
def run_sums(
    job: tl.tensor,
    values: tl.tensor,
    keys: tl.tensor,
    order: tl.tensor,
    chunks: tl.tensor,
    chunk_bits: tl.tensor,
    item: tl.tensor,
    starts_run: tl.tensor,
    column: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Each run ends at the job's padding, if not before."""
    key, size, is_open = tl.load(keys + item), 1 << chunk_bits, starts_run
    sums = tl.full((item.shape[0], column.shape[1]), 0, chunks.dtype.element_ty)
    while tl.max(is_open.to(tl.int32)) > 0:
        may_fill = is_open & ((item & (size - 1)) == 0) & (item + size <= tl.load(job + END_ITEM))
        fills = tl.load(keys + item + size - 1, may_fill, -1) == key
        sums += tl.load(chunks + (item >> chunk_bits) * WIDTH + column, fills & (column < WIDTH), 0)
        sums = _with_entries(sums, job, values, order + item, is_open & ~fills, column, WIDTH)
        item += tl.where(fills, size, 1)
        is_open = tl.load(keys + item, is_open, -1) == key
    return sums


@triton.jit
def _with_entries(
    sums: tl.tensor,
    job: tl.tensor,
    values: tl.tensor,
    order: tl.tensor,
    is_entry: tl.tensor,
    column: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Add the entries to whose places before the sort `order` points."""
    entry = tl.load(order, is_entry, 0) - tl.load(job + FIRST_ITEM)
    sources = tl.where(is_entry, tl.load(job + SOURCES), 0)  # the address, or 0 if there is none
    factors = tl.where(is_entry, tl.load(job + FACTORS), 0)
    source = tl.load(sources.to(tl.pointer_type(tl.int64)) + entry, sources != 0, 0)
    source = tl.where(sources != 0, source, entry)
    factor = tl.load(factors.to(tl.pointer_type(tl.float64)) + entry, factors != 0, 1)
    terms = load_wide(values + source * WIDTH + column, is_entry & (column < WIDTH))
    return sums + factor.to(sums.dtype) * terms.to(sums.dtype)
