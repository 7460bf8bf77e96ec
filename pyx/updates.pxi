# Walking a table with a formula: over the listed rows, over all rows, or along a dense gradient.
cimport cython
cimport numpy as cnp
from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memset
from simd cimport FLOAT64, doubles, fill, floats

cdef enum:
    # Scratch buffers of an UpdateJob. The state's come last.
    GRADIENT_BUFFER, ZERO_BUFFER, WEIGHT_BUFFER, SPARE_BUFFER, STATE_BUFFER


cdef struct UpdateJob:
    Split split
    Scratch scratch
    Formula formula
    double settings[MAX_SETTINGS]
    int states
    Rows table
    Rows state[MAX_STATES]
    Sums sums     # a dense gradient is its `source` alone
    int64_t run   # how many adjacent rows the formula may take at once
    bint direct   # the formula can work in place on all the arrays
    bint rounds_stochastically
    uint64_t rounding_key


cdef struct Updater:
    # What one task needs, on its own stack.
    const UpdateJob* job
    int slot
    Span span
    floats narrow_settings[MAX_SETTINGS]
    doubles wide_settings[MAX_SETTINGS]


cdef inline void start_task(Updater* updater, const UpdateJob* job, int slot) noexcept nogil:
    cdef int i
    updater.job, updater.slot = job, slot
    updater.span.spare = buffer_of(&job.scratch, slot, SPARE_BUFFER)
    updater.span.adjusts = job.settings[SIGN] != 1 or job.settings[DECAY] != 0
    for i in range(MAX_SETTINGS):
        fill(&updater.narrow_settings[i], job.settings[i])
        fill(&updater.wide_settings[i], job.settings[i])


cdef inline void apply_to_span(Updater* updater) noexcept nogil:
    if updater.job.table.kind == FLOAT64:
        apply_formula(updater.job.formula, &updater.span, &updater.wide_settings[0])
    else:
        apply_formula(updater.job.formula, &updater.span, &updater.narrow_settings[0])


cdef void update_through_buffers(Updater* updater, int64_t row, int64_t count) noexcept nogil:
    cdef const UpdateJob* job = updater.job
    cdef Span* span = &updater.span
    cdef int i
    span.weights = read_rows(&job.table, row, count, buffer_of(&job.scratch, updater.slot, WEIGHT_BUFFER))
    for i in range(job.states):
        buffer = buffer_of(&job.scratch, updater.slot, STATE_BUFFER + i)
        span.state[i] = read_rows(&job.state[i], row, count, buffer)
    apply_to_span(updater)
    write_rows(&job.table, row, count, span.weights, &job.rounding_key if job.rounds_stochastically else NULL)
    for i in range(job.states):
        write_rows(&job.state[i], row, count, span.state[i], NULL)


cdef inline void update_rows(
    Updater* updater, int64_t row, int64_t count, const char* gradient
) noexcept nogil:
    cdef const UpdateJob* job = updater.job
    cdef int i
    updater.span.length, updater.span.gradient = count * job.table.width, gradient
    if not job.direct:
        update_through_buffers(updater, row, count)
        return
    updater.span.weights = row_at(&job.table, row)
    for i in range(job.states):
        updater.span.state[i] = row_at(&job.state[i], row)
    apply_to_span(updater)


cdef inline void prefetch_operands(const UpdateJob* job, int64_t row) noexcept nogil:
    cdef int i
    prefetch_row(&job.table, row)
    for i in range(job.states):
        prefetch_row(&job.state[i], row)


cdef void listed_rows_task(void* context, int64_t task, int slot) noexcept nogil:
    cdef const UpdateJob* job = <UpdateJob*>context
    cdef const Runs* runs = &job.sums.runs
    cdef char* gradient = buffer_of(&job.scratch, slot, GRADIENT_BUFFER)
    cdef Updater updater
    cdef int64_t group
    start_task(&updater, job, slot)
    first, end = task_groups(runs, &job.split, task)
    for group in range(first, min(first + AHEAD, end)):
        prefetch_operands(job, runs.rows[group])
    for group in range(first, end):
        if group + AHEAD < end:
            prefetch_operands(job, runs.rows[group + AHEAD])
        sum_group(&job.sums, group, gradient)
        update_rows(&updater, runs.rows[group], 1, gradient)


cdef void all_rows_task(void* context, int64_t task, int slot) noexcept nogil:
    cdef const UpdateJob* job = <UpdateJob*>context
    cdef const Runs* runs = &job.sums.runs
    cdef char* gradient = buffer_of(&job.scratch, slot, GRADIENT_BUFFER)
    cdef char* zeros = buffer_of(&job.scratch, slot, ZERO_BUFFER)
    cdef Updater updater
    start_task(&updater, job, slot)
    memset(zeros, 0, job.run * computed_bytes(&job.table))
    row, stop = task_range(&job.split, task)
    cdef int64_t count, listed, group = count_at_most(runs.rows, runs.count, row - 1)
    while row < stop:
        listed = min(runs.rows[group], stop) if group < runs.count else stop
        count = 1 if row == listed else min(listed - row, job.run)
        if row == listed:
            sum_group(&job.sums, group, gradient)
            group += 1
        update_rows(&updater, row, count, gradient if row == listed else zeros)
        row += count


cdef void dense_task(void* context, int64_t task, int slot) noexcept nogil:
    cdef const UpdateJob* job = <UpdateJob*>context
    cdef char* buffer = buffer_of(&job.scratch, slot, GRADIENT_BUFFER)
    cdef Updater updater
    cdef int64_t count
    start_task(&updater, job, slot)
    row, stop = task_range(&job.split, task)
    while row < stop:
        count = min(stop - row, job.run)
        update_rows(&updater, row, count, read_rows(&job.sums.source, row, count, buffer))
        row += count


@cython.final
cdef class Update:
    """One table's update with everything allocated, so that running it cannot fail.

    The gradient is `scale` times the sums of `groups` over `source`; without groups it is `source` itself.
    With `sweeps`, the rows that no group lists are updated with a zero gradient.
    """

    cdef UpdateJob job
    cdef task_fn task
    cdef Groups groups
    cdef cnp.ndarray source, chunks, memory
    cdef tuple operands

    def __cinit__(
        self, Formula formula, tuple settings, double sign, double decay, cnp.ndarray table not None,
        tuple state, Groups groups, cnp.ndarray source not None, double scale, bint sweeps, rounding_key,
    ):
        cdef UpdateJob* job = &self.job
        cdef int i
        self.groups, self.source, self.operands = groups, source, (table, state)
        job.formula, job.table, job.states = formula, rows_of(table), len(state)
        for i in range(len(settings)):
            job.settings[i] = settings[i]
        job.settings[SIGN], job.settings[DECAY] = sign, decay
        job.rounds_stochastically, job.rounding_key = rounding_key is not None, rounding_key or 0

        cdef bint adjacent = job.table.contiguous and formula != ROW_WISE_ADAGRAD
        job.direct = job.table.direct
        for i in range(job.states):
            job.state[i] = rows_of(state[i])
            job.direct &= job.state[i].direct
            adjacent &= job.state[i].contiguous
        if groups is None:
            job.sums.source = rows_of(source)
            adjacent &= job.sums.source.contiguous
        else:
            self.chunks = prepare_sums(&job.sums, groups, source, scale)

        cdef int64_t width = max(job.table.width, 1)
        if groups is None or sweeps:
            self.task = dense_task if groups is None else all_rows_task
            job.run = max(1, RUN_ELEMENTS // width) if adjacent else 1
            job.split = split_into(job.table.count, max(1, TASK_ELEMENTS // width))
        else:
            self.task, job.run = listed_rows_task, 1
            job.split = split_groups(&groups.runs, width)
        self.memory = reserve(&job.scratch, job.split.threads, STATE_BUFFER + job.states, job.run * width)

    cdef bint writes_to(self, Extent extent) noexcept:
        cdef int i
        for i in range(self.job.states):
            if overlap(extent_of(&self.job.state[i]), extent):
                return True
        return overlap(extent_of(&self.job.table), extent)

    cdef int detach_source(self) except -1:
        self.source = self.source.copy()
        self.job.sums.source = rows_of(self.source)
        return 0


cdef struct Extent:
    const char* low
    const char* high


cdef Extent extent_of(const Rows* rows) noexcept nogil:
    cdef Extent extent = Extent(rows.data, rows.data + rows.itemsize)
    cdef int64_t reach
    cdef int axis
    for axis in range(rows.ndim):
        reach = (rows.shape[axis] - 1) * rows.strides[axis]
        extent.low += min(reach, 0)
        extent.high += max(reach, 0)
    return extent


cdef inline bint overlap(Extent a, Extent b) noexcept nogil:
    return a.low < b.high and b.low < a.high


def apply_updates(list updates):
    """Run the updates in order. Nothing can raise after the first write, not even Ctrl-C."""
    cdef Update update, other
    cdef Extent gradient
    for update in updates:  # a gradient that views an updated array must be read as it was before the step
        gradient = extent_of(&update.job.sums.source)
        for other in updates:
            if other.writes_to(gradient):
                update.detach_source()
                break
    for update in updates:
        if update.job.table.width:
            sum_chunks(&update.job.sums)
            run(update.task, &update.job, &update.job.split)
