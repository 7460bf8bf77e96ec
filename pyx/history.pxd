# The steps that a table's unlisted rows have yet to take, and their closed forms.
cimport cython
cimport numpy as cnp
from libc.stdint cimport int64_t

from rowtensor._kernels.formats cimport Format
from rowtensor._kernels.formulas cimport MAX_SETTINGS, MAX_STATES, Formula
from rowtensor._kernels.quadrature cimport Measure, Terms

cdef enum Method:
    LEAP       # by the closed form, where that is accurate
    REPLAY     # by the formula, once for each step
    LAST_STEP  # by the formula, once: the earlier steps leave no trace


cdef struct Linear:
    # With m the momentum, w becomes `weights * w + push * m`. A state array s becomes `state[i] * s`, and
    # m also gains `pull * w`.
    double weights, push, pull
    double state[MAX_STATES]


cdef struct Step:
    double settings[MAX_SETTINGS]
    Linear linear
    double size, log_eps  # w also loses `size * m / (sqrt(v) + eps)`, for the new m and v
    double fading, log_growth  # what this step does to the weights and offsets of such terms


cdef union Summands:
    Measure measure
    Terms terms


cdef struct Leap:
    # Several steps at once: w also loses `m * weight / (sqrt(v) + offset)` for each term.
    Linear linear
    int count       # of the terms, or -1 if they can't be accurate
    bint is_solved  # whether `sum` holds the terms, or still their measure
    Summands sum


@cython.final
cdef class History:
    cdef readonly int64_t now, capacity  # steps are counted from 1, and row stamps from 0
    cdef Formula formula
    cdef Format format  # of the table
    cdef Method method
    cdef int momentum, divisor  # the places of m and v in the state; -1 for no v
    cdef double tolerance  # the relative error that a leap may have
    cdef Step* steps  # steps[s] leads from stamp s to s + 1
    # leaps[s] leads from stamp s to `planned`, or only to `anchor` if s is below `retired`.
    cdef Leap* leaps
    cdef int64_t planned, anchor, retired
    cdef cnp.ndarray step_memory, leap_memory

    cdef void plan(self) noexcept
    cdef bint plan_recent(self, int most_rows) noexcept
    cdef void retire(self) noexcept


cdef void solve(Leap* leap) noexcept nogil


cdef inline Linear composed(const Linear* first, const Linear* then, int momentum) noexcept nogil:
    cdef Linear both
    cdef int i
    for i in range(MAX_STATES):
        both.state[i] = then.state[i] * first.state[i]
    both.state[momentum] += then.pull * first.push
    both.weights = then.weights * first.weights + then.push * first.pull
    both.push = then.weights * first.push + then.push * first.state[momentum]
    both.pull = then.pull * first.weights + then.state[momentum] * first.pull
    return both
