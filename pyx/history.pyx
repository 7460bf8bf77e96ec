"""What a row must do to get from any earlier step to the present one, when its gradients were zero.

One pass backwards over the recent steps gives that for each of them. Once Adam's momentum from a step has
died out, only linear factors are still to come. Such steps are retired from the pass, so its cost is bounded.
"""
cimport cython
cimport numpy as cnp
from libc.math cimport log, sqrt
from libc.stdint cimport int64_t, uint16_t

from rowtensor._kernels.formats cimport FLOAT64
from rowtensor._kernels.formulas cimport MAX_STATES
from rowtensor._kernels.memory cimport BYTE, indices_of, new_vector
from rowtensor._kernels.quadrature cimport MAX_TERMS, Measure, add_term, gauss_terms, rescale, terms_needed
from rowtensor._kernels.rows cimport format_of
from rowtensor._kernels.rules cimport formula_of, read_settings

cdef enum:
    FEW_ROWS = 4  # enough for three terms, which is what the usual betas need after the first steps
    RETIRE_EVERY = 32  # steps


cdef (Method, int, int) method_of(catch_up) except *:
    """The method for a Rule's `catch_up`, and the places of its momentum and its divisor."""
    if isinstance(catch_up, str):
        return LAST_STEP if catch_up == "last_step" else REPLAY, 0, -1
    return LEAP, catch_up.momentum, catch_up.divisor


@cython.final
cdef class History:
    """Up to `capacity` steps with the formula of `rule` and its way to catch up, on a table like `table`."""

    def __cinit__(self, rule, int64_t capacity, table not None):
        self.formula = formula_of(rule)
        self.method, self.momentum, self.divisor = method_of(rule.catch_up)
        self.capacity, self.format = capacity, format_of(table)
        self.tolerance = 1e-8 if self.format == FLOAT64 else 1e-7
        self.step_memory = new_vector(capacity * sizeof(Step), BYTE)
        self.leap_memory = new_vector((capacity + 1) * sizeof(Leap) if self.method == LEAP else 0, BYTE)
        self.steps, self.leaps = <Step*>self.step_memory.data, <Leap*>self.leap_memory.data

    def can_record(self, rule):
        cdef (Method, int, int) kind = method_of(rule.catch_up)
        return (
            self.now < self.capacity and formula_of(rule) == self.formula
            and kind[0] == self.method and kind[1] == self.momentum and kind[2] == self.divisor
        )

    def record(self, rule, cnp.ndarray stamps not None, cnp.ndarray rows not None):
        """Add a step, and stamp the `rows` that took it."""
        if self.now == self.capacity:
            raise OverflowError(f"the history holds {self.capacity} steps already")
        cdef Step* step = self.steps + self.now
        cdef int i
        read_settings(rule, step.settings)
        if self.method == LEAP:
            drift = rule.catch_up
            step.linear.weights, step.linear.push, step.linear.pull = drift.weights, drift.push, drift.pull
            for i in range(MAX_STATES):
                step.linear.state[i] = drift.state[i] if i < len(drift.state) else 1
            step.size = step.fading = step.log_growth = 0
            if self.divisor >= 0:
                step.size, step.log_eps = drift.size, log(drift.eps)
                step.fading = step.linear.state[self.momentum] / sqrt(step.linear.state[self.divisor])
                step.log_growth = -log(step.linear.state[self.divisor]) / 2
        self.now += 1
        for k in range(rows.shape[0]):
            (<uint16_t*>stamps.data)[indices_of(rows)[k]] = self.now

    cdef void plan(self) noexcept:
        """Bring `leaps` up to the present step."""
        if self.method != LEAP or self.planned == self.now:
            return
        if not self.plan_recent(FEW_ROWS):
            self.plan_recent(MAX_TERMS + 1)
        self.planned = self.now
        if self.now - self.anchor >= RETIRE_EVERY:
            self.retire()

    cdef bint plan_recent(self, int most_rows) noexcept:
        """Give up, and return False, if some leap needs more rows than these and more can be had."""
        cdef Leap* leap = self.leaps + self.now
        cdef const Step* step
        cdef Measure measure
        cdef int64_t stamp
        measure.rows, measure.squares[0] = 0, 0
        leap.linear = Linear(1, 0, 0, [1, 1, 1])
        for stamp in range(self.now - 1, self.retired - 1, -1):
            step, later, leap = self.steps + stamp, &leap.linear, self.leaps + stamp
            if step.size * later.weights > 0:
                add_term(&measure, step.size * later.weights, step.log_eps, most_rows)
            rescale(&measure, step.fading, step.log_growth)
            leap.linear = composed(&step.linear, later, self.momentum)
            leap.count, leap.is_solved = terms_needed(&measure, self.tolerance, most_rows), False
            if leap.count > 0:
                leap.sum.measure = measure
            elif leap.count < 0 and most_rows <= MAX_TERMS:
                return False
        return True

    cdef void retire(self) noexcept:
        """Move the anchor to the present, and retire the steps whose terms have all come."""
        cdef const Linear* since_anchor = &self.leaps[self.anchor].linear
        cdef Leap* leap
        cdef int64_t stamp, alive = self.now
        cdef double left = 1
        cdef int i
        for stamp in range(self.retired):
            leap = self.leaps + stamp
            leap.linear = composed(&leap.linear, since_anchor, self.momentum)
            for i in range(leap.count):
                leap.sum.terms.weights[i] *= since_anchor.weights
        while alive > self.retired:
            left *= self.steps[alive - 1].fading
            if left <= self.tolerance:
                break
            alive -= 1
        for stamp in range(self.retired, alive):
            solve(self.leaps + stamp)
        self.anchor, self.retired = self.now, alive


cdef void solve(Leap* leap) noexcept nogil:
    if leap.count > 0 and not leap.is_solved:
        leap.sum.terms, leap.is_solved = gauss_terms(&leap.sum.measure, leap.count), True
