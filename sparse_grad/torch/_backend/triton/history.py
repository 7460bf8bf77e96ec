"""The steps that a table's rows are owed, and how a row takes them in registers.

A row replays them with a zero gradient, up to the *horizon* at which any momentum is spent. The later steps
only scale its weights and state. The history has running sums of the logarithms of those factors.
"""

import math
import operator
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from rowtensor.lowlevel import rules

from .formulas import FADES, HAS_M, LAGS, N_SETTINGS, ROLES, settings_of, stepped, traits_of
from .launching import wide

N_LOGS = tl.constexpr(4)  # for w, m, v and x
# A full history is settled in one pass. If every step has to be replayed anyway, that pass adds only its
# reads and writes, and a short history keeps lookups short.
CAPACITY, REPLAYED_CAPACITY = 4096, 256
_LOG_OF_ZERO = -750.0


class OwedStep(NamedTuple):
    """A Rule, as a history needs it."""

    traits: int
    settings: list[float]
    logs: list[float]
    horizon: int

    @staticmethod
    def of(rule: rules.Rule, dtype: torch.dtype) -> "OwedStep":
        traits, drift = traits_of(rule) | LAGS.value, rule.catch_up
        if not isinstance(drift, rules.Drift) or drift.pull or drift.weights <= 0:
            return OwedStep(traits, settings_of(rule), [0.0] * N_LOGS.value, CAPACITY)
        factors = [drift.weights, 1, 1, 1]
        for name, factor in zip(rule.state, drift.state, strict=False):
            factors[1 + ROLES[name]] = factor
        logs = [math.log(factor) if factor > 0 else _LOG_OF_ZERO for factor in factors]
        horizon = 0
        if traits & HAS_M.value:
            divisor = 0 if drift.divisor < 0 else logs[1 + ROLES[rule.state[drift.divisor]]]
            fading, spent = logs[1] - divisor / 2, math.log(torch.finfo(wide(dtype)).eps / 2)
            horizon = math.ceil(spent / fading) if fading * CAPACITY < spent else CAPACITY
        return OwedStep(traits | FADES.value, settings_of(rule), logs, horizon)


class History:
    """The steps are on the device, where the kernel that takes each writes it. Their number is known here."""

    def __init__(self, weight: Tensor) -> None:
        with torch.inference_mode(False):
            # For each row, the number of these steps that it has taken.
            self.stamps = weight.new_zeros(weight.shape[:1], dtype=torch.int16)
            self.settings = weight.new_empty((CAPACITY, N_SETTINGS.value), dtype=wide(weight.dtype))
            self.logs = weight.new_empty((CAPACITY, N_LOGS.value), dtype=torch.float64)
        self.clear()

    def clear(self) -> None:
        self.now = self.horizon = self.traits = 0
        self._logs = [0.0] * N_LOGS.value

    def can_take(self, step: OwedStep) -> bool:
        capacity = CAPACITY if step.traits & FADES.value else REPLAYED_CAPACITY
        return step.traits == self.traits and self.now < capacity

    def logs_after(self, step: OwedStep) -> list[float]:
        return [*map(operator.add, self._logs, step.logs)]

    def count(self, step: OwedStep) -> None:
        self.now, self.traits, self._logs = self.now + 1, step.traits, self.logs_after(step)
        self.horizon = max(self.horizon, step.horizon)


@triton.jit
def write_step(step: tl.tensor, settings: tl.tensor, logs: tl.tensor, now: tl.tensor) -> None:
    """`step` points to the settings, and after them the logarithms."""
    place = tl.arange(0, 16)
    is_setting, is_log = place < N_SETTINGS, place < N_LOGS
    tl.store(settings + now * N_SETTINGS + place, tl.load(step + place, is_setting), is_setting)
    tl.store(logs + now * N_LOGS + place, tl.load(step + N_SETTINGS + place, is_log), is_log)


@triton.jit
def stamps_of(stamps: tl.tensor, row: tl.tensor, is_row: tl.tensor, now: tl.tensor) -> tl.tensor:
    """What is no row is owed nothing."""
    return tl.where(is_row, tl.load(stamps + row, is_row, 0).to(tl.int32), now)


@triton.jit
def replayed(
    w: tl.tensor,
    m: tl.tensor,
    v: tl.tensor,
    x: tl.tensor,
    stamp: tl.tensor,
    settings: tl.tensor,
    logs: tl.tensor,
    now: tl.tensor,
    horizon: tl.tensor,
    WIDTH: tl.constexpr,
    TRAITS: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Rows that have taken `stamp` steps each, after all the `now` steps."""
    end = tl.minimum(stamp + horizon, now)
    if FADES & TRAITS and HAS_M & TRAITS:  # Most rows of a large table have no momentum at all.
        end = tl.where(tl.max((m != 0).to(tl.int32), axis=1, keep_dims=True) > 0, end, stamp)
    zero = tl.full(w.shape, 0, w.dtype)
    for taken in range(tl.max(end - stamp)):
        time = stamp + taken
        of_time = settings + tl.minimum(time, now - 1) * N_SETTINGS
        next_w, next_m, next_v, next_x = stepped(w, zero, m, v, x, of_time, WIDTH, TRAITS)
        w, m = tl.where(time < end, next_w, w), tl.where(time < end, next_m, m)
        v, x = tl.where(time < end, next_v, v), tl.where(time < end, next_x, x)
    if FADES & TRAITS:
        last, before = logs + (now - 1) * N_LOGS, logs + (end - 1) * N_LOGS
        has_rest = end < now
        w *= _product(last, before, has_rest, end, 0).to(w.dtype)
        m *= _product(last, before, has_rest, end, 1).to(w.dtype)
        v *= _product(last, before, has_rest, end, 2).to(w.dtype)
        x *= _product(last, before, has_rest, end, 3).to(w.dtype)
    return w, m, v, x


@triton.jit
def _product(
    last: tl.tensor, before: tl.tensor, has_rest: tl.tensor, end: tl.tensor, PLACE: tl.constexpr
) -> tl.tensor:
    """In float64, since the error of float32's quick exponential could be as large as a step's decay."""
    total = tl.load(last + 0 * end + PLACE, has_rest, 0)
    return tl.exp(total - tl.load(before + PLACE, has_rest & (end > 0), 0))
