"""An optimizer's step, in one launch for all the tables that are alike in width, types and formula.

A sweep is a deferred step that is settled at once, so one kernel updates listed rows in every case.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from ..._internals import without_torch_function
from .. import Rows, Update
from .formulas import LAGS, SIGN, settings_of, stepped, traits_of
from .history import N_LOGS, History, OwedStep, replayed, stamps_of, write_step
from .jobs import FIRST_ITEM, STEP, VALUES, Job, Jobs, array_at, locate, own_tile
from .launching import TYPES, kernel, load_wide, wide
from .store import (
    Store,
    arrays_of,
    catch_up,
    constants_for,
    history_of,
    load_rows,
    lock,
    prepared_settling,
    store_rows,
)
from .sums import Runs, add_entries, rows_at, run_sums

_WIDEST_WHOLE_ROW = 2**16  # It has to fit the registers of one program.


class _Kind(NamedTuple):
    """What the updates of one launch have in common."""

    turn: int  # Parameters that share memory take turns, as they may overlap.
    device: torch.device
    dtype: torch.dtype
    value_type: torch.dtype
    width: int
    traits: int
    is_dense: bool
    is_swept: bool


def prepare_updates(updates: Sequence[Update]) -> Callable[[], None]:
    for update in updates:
        _check(update)
    with lock:
        plan = _Plan(updates)

    def apply() -> None:
        with lock:
            # Another thread, or a signal's handler, may have read a table since.
            (plan if plan.is_current() else _Plan(updates)).apply()

    return apply


class _Plan:
    """The launches of a step, and what is left to do after them."""

    def __init__(self, updates: Sequence[Update]) -> None:
        self._jobs: dict[_Kind, list[tuple[Job, OwedStep | None]]] = defaultdict(list)
        self._afterwards: list[Callable[[], Any]] = []
        self._turns: Counter[int] = Counter()
        self._steps: dict[tuple[int, torch.dtype], OwedStep] = {}
        tables = [(update, store := self._store(update), self._step(update, store)) for update in updates]
        in_the_way = [store for _, store, step in tables if not store.can_take(step)]
        catch_up(in_the_way, [None] * len(in_the_way))
        self._moments = [(store, store.now) for _, store, _ in tables]
        for table in tables:
            self._add(*table)
        kinds = sorted(self._jobs, key=lambda kind: kind.turn)
        self._launches = [launch for kind in kinds for launch in _launches_for(kind, self._jobs[kind])]

    def is_current(self) -> bool:
        return all(store.now == now for store, now in self._moments)

    def apply(self) -> None:
        for action in self._launches + self._afterwards:
            action()

    def _store(self, update: Update) -> Store:
        if isinstance(update.store, Store):
            return update.store
        state = {name: self._contiguous(tensor) for name, tensor in update.state.items()}
        return Store(self._contiguous(update.weight), state)

    def _contiguous(self, tensor: Tensor) -> Tensor:
        plain = tensor.detach()
        if plain.is_contiguous():
            return plain
        self._afterwards.append(partial(plain.copy_, copy := plain.contiguous()))
        return copy

    def _step(self, update: Update, store: Store) -> OwedStep | None:
        """The step that its unlisted rows will be owed, if only for a moment."""
        rule = update.rule
        if update.unlisted == "stay" or not (rule.moves_unlisted_rows and isinstance(update.gradient, Rows)):
            return None
        if (key := (id(rule), store.weight.dtype)) not in self._steps:
            self._steps[key] = OwedStep.of(rule, store.weight.dtype)
        return self._steps[key]

    def _add(self, update: Update, store: Store, step: OwedStep | None) -> None:
        rule, gradient, width = update.rule, update.gradient, store.width
        is_swept = step is not None and (update.unlisted == "sweep" or update.store is None)
        if step is None:
            job, traits = store.job(), traits_of(rule)
            job.step = settings_of(rule) + [0.0] * N_LOGS.value
        else:
            history = store.history = store.history or History(store.weight)
            job, traits = store.job(), step.traits
            job.step = step.settings + history.logs_after(step)
            self._afterwards.append(history.clear if is_swept else partial(history.count, step))
            store.note_stream()
        if isinstance(gradient, Rows):
            add_entries(job, gradient)
        else:
            job.values = gradient.detach().resolve_neg().contiguous()
            if not rule.row_wise:  # Then one kernel serves all shapes.
                job.n_items, width = store.weight.numel(), 1
        assert job.values is not None
        memory = store.weight.untyped_storage().data_ptr()
        self._turns[memory] += 1
        types = store.weight.dtype, job.values.dtype
        traits |= job.alignment()
        kind = _Kind(self._turns[memory], job.device, *types, width, traits, job.indices is None, is_swept)
        self._jobs[kind].append((job, step))


def _launches_for(kind: _Kind, listed: list[tuple[Job, OwedStep | None]]) -> Iterator[Callable[[], None]]:
    jobs = [job for job, _ in listed]
    of_table = constants_for(kind.dtype, kind.width, kind.traits, kind.is_dense)
    constants = {"VALUE_TYPE": TYPES[kind.value_type], **of_table}
    if kind.is_dense:
        yield Jobs(jobs, constants["ROWS"]).prepared(_update_all, **constants)
        return
    runs = Runs(jobs, wide(kind.dtype), constants)
    yield runs.jobs.prepared(_update_listed, *runs.arguments, **constants)
    if kind.is_swept:
        passes = [
            replace(job, n_items=job.length, now=job.now + 1, horizon=max(job.horizon, step.horizon))
            for job, step in listed
            if step
        ]
        yield prepared_settling(passes, kind.dtype, kind.width, kind.traits, is_pass=True)


def _check(update: Update) -> None:
    """The kernels get bare addresses, so nothing else would notice."""
    weight, name = update.store.weight if isinstance(update.store, Store) else update.weight, update.name
    gradient, shape, device = update.gradient, weight.shape, weight.device
    values = gradient.values if isinstance(gradient, Rows) else gradient
    if tuple(gradient.shape) != shape or values.device != device:
        raise ValueError(
            f"the gradient of {name} must have its shape, {tuple(shape)}, and its device, '{device}', "
            f"got {tuple(gradient.shape)} and '{values.device}'"
        )
    if values.dtype not in TYPES:
        raise TypeError(f"the gradient of {name} must be of floats, got {values.dtype}")
    if update.rule.row_wise:
        if (width := shape[1:].numel()) > _WIDEST_WHOLE_ROW:
            raise ValueError(
                f"{name} has rows of {width} numbers; on a GPU, row-wise state allows {_WIDEST_WHOLE_ROW}"
            )
        shape = shape[:1]
    dtype = wide(weight.dtype)
    with without_torch_function():
        for key, state in update.state.items():
            if (state.dtype, state.shape, state.device) != (dtype, shape, device):
                raise ValueError(
                    f"the state {key!r} of {name} must be {dtype} of shape {tuple(shape)} on '{device}', "
                    f"got {state.dtype} of shape {tuple(state.shape)} on '{state.device}'"
                )


@kernel
def _update_listed(
    records: tl.tensor,
    n_jobs: tl.int32,
    keys: tl.tensor,
    order: tl.tensor,
    chunks: tl.tensor,
    chunk_bits: tl.int32,
    VALUE_TYPE: tl.constexpr,
    TYPE: tl.constexpr,
    WIDE: tl.constexpr,
    TRAITS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Each listed row takes the steps that it is owed and then this one, which joins the history."""
    start = tl.program_id(0).to(tl.int64) * ROWS
    job, item = locate(records, n_jobs, start), start + tl.arange(0, ROWS)[:, None]
    row, is_row = rows_at(job, keys, item)
    step = (job + STEP).to(tl.pointer_type(tl.float64))
    if LAGS & TRAITS:
        stamps, settings, logs, now, horizon = history_of(job, WIDE)
        stamp = stamps_of(stamps, row, is_row, now)
        if start == tl.load(job + FIRST_ITEM):
            write_step(step, settings, logs, now)
    if tl.max(is_row.to(tl.int32)) > 0:
        weights, ms, vs, xs = arrays_of(job, TYPE, WIDE, TRAITS)
        values = array_at(tl.load(job + VALUES), VALUE_TYPE, TRAITS)
        for first_column in range(0, WIDTH, COLUMNS):
            column = first_column + tl.arange(0, COLUMNS)[None, :]
            w, m, v, x = load_rows(weights, ms, vs, xs, row, is_row, column, WIDTH, TRAITS)
            g = run_sums(job, values, keys, order, chunks, chunk_bits, item, is_row, column, WIDTH)
            if LAGS & TRAITS:
                w, m, v, x = replayed(w, m, v, x, stamp, settings, logs, now, horizon, WIDTH, TRAITS)
            w, m, v, x = stepped(w, tl.load(step + SIGN).to(WIDE) * g, m, v, x, step, WIDTH, TRAITS)
            store_rows(weights, ms, vs, xs, w, m, v, x, row, is_row, column, WIDTH, TRAITS)
        if LAGS & TRAITS:
            tl.store(stamps + row, now + 1, is_row)


@kernel
def _update_all(
    records: tl.tensor,
    n_jobs: tl.int32,
    VALUE_TYPE: tl.constexpr,
    TYPE: tl.constexpr,
    WIDE: tl.constexpr,
    TRAITS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The step for a dense gradient. A row is a single number, unless the state is row-wise."""
    job, row, is_row = own_tile(records, n_jobs, ROWS)
    column, step = tl.arange(0, COLUMNS)[None, :], (job + STEP).to(tl.pointer_type(tl.float64))
    weights, ms, vs, xs = arrays_of(job, TYPE, WIDE, TRAITS)
    w, m, v, x = load_rows(weights, ms, vs, xs, row, is_row, column, WIDTH, TRAITS)
    values = array_at(tl.load(job + VALUES), VALUE_TYPE, TRAITS)
    g = load_wide(values + row * WIDTH + column, is_row & (column < WIDTH)).to(WIDE)
    w, m, v, x = stepped(w, tl.load(step + SIGN).to(WIDE) * g, m, v, x, step, WIDTH, TRAITS)
    store_rows(weights, ms, vs, xs, w, m, v, x, row, is_row, column, WIDTH, TRAITS)
