"""Walking a table with a formula: over the listed rows, over all rows, or along a dense gradient."""
cimport cython
cimport numpy as cnp
from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memcpy, memset

from rowtensor._kernels.conversion cimport read_rows, write_rows
from rowtensor._kernels.formats cimport FLOAT64
from rowtensor._kernels.formulas cimport (
    DECAY, MAX_SETTINGS, MAX_STATES, ROW_WISE_ADAGRAD, Block, Formula, Span, apply_formula,
)
from rowtensor._kernels.groups cimport Groups, Runs, split_groups, task_groups
from rowtensor._kernels.memory cimport BYTE, DOUBLE, LINE, Scratch, buffer_of, doubles_of, new_vector, reserve
from rowtensor._kernels.rows cimport (
    MOST_BLOCK_ROWS, RUN_ELEMENTS, Rows, computed_bytes, prefetch_heads, prefetch_row, row_at, rows_of,
    rows_per_block,
)
from rowtensor._kernels.rules cimport formula_of, read_settings
from rowtensor._kernels.search cimport count_at_most
from rowtensor._kernels.simd cimport dot_rows, doubles, fill, finish_streaming, floats, stream_bytes
from rowtensor._kernels.sums cimport Sums, prepare_sums, sum_chunks, sum_some_groups
from rowtensor._kernels.tasks cimport TASK_ELEMENTS, Split, run, split_into, task_fn, task_range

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
    int64_t run   # how many rows the formula takes at once
    bint direct   # the formula can work in place on all the arrays
    bint maximizes, rounds_stochastically
    uint64_t rounding_key
    char* before     # if set, a sweep copies the table here as it was
    double* squares  # and each task leaves the sum of its new weights' squares here


cdef struct Updater:
    # What one task needs, on its own stack.
    const UpdateJob* job
    int slot
    Block block
    floats narrow_settings[MAX_SETTINGS]
    doubles wide_settings[MAX_SETTINGS]


cdef int64_t ROW_ZERO = 0


cdef inline void start_task(Updater* updater, const UpdateJob* job, int slot) noexcept nogil:
    cdef Block* block = &updater.block
    cdef int i
    updater.job, updater.slot = job, slot
    for i in range(MAX_SETTINGS):
        fill(&updater.narrow_settings[i], job.settings[i])
        fill(&updater.wide_settings[i], job.settings[i])
    block.origin.negates, block.origin.decays = job.maximizes, job.settings[DECAY] != 0
    block.origin.length = job.table.width
    block.origin.weights, block.weights_stride = job.table.data, job.table.stride
    for i in range(job.states):
        block.origin.state[i], block.state_strides[i] = job.state[i].data, job.state[i].stride
    # A run's last vector is read first, which misleads the processor's prefetching. So fetch the next run.
    block.rows, block.upcoming, block.count = &ROW_ZERO, &job.run, 1
    block.spare = buffer_of(&job.scratch, slot, SPARE_BUFFER)


cdef inline void apply_to_block(Updater* updater) noexcept nogil:
    if updater.job.table.format == FLOAT64:
        apply_formula(updater.job.formula, &updater.block, &updater.wide_settings[0])
    else:
        apply_formula(updater.job.formula, &updater.block, &updater.narrow_settings[0])


cdef void update_rows(Updater* updater, int64_t row, int64_t count, const char* gradient) noexcept nogil:
    """Update adjacent rows, through buffers where an array's type or layout needs that."""
    cdef const UpdateJob* job = updater.job
    cdef Span* span = &updater.block.origin
    cdef int i
    span.length, span.gradient = count * job.table.width, gradient
    span.weights = read_rows(&job.table, row, count, buffer_of(&job.scratch, updater.slot, WEIGHT_BUFFER))
    for i in range(job.states):
        buffer = buffer_of(&job.scratch, updater.slot, STATE_BUFFER + i)
        span.state[i] = read_rows(&job.state[i], row, count, buffer)
    apply_to_block(updater)
    write_rows(&job.table, row, count, span.weights, &job.rounding_key if job.rounds_stochastically else NULL)
    for i in range(job.states):
        write_rows(&job.state[i], row, count, span.state[i], NULL)


cdef void listed_rows_task(void* context, int64_t task, int slot) noexcept nogil:
    cdef const UpdateJob* job = <UpdateJob*>context
    cdef const int64_t* rows = job.sums.runs.rows
    cdef char* gradients = buffer_of(&job.scratch, slot, GRADIENT_BUFFER)
    cdef int64_t i, count, upcoming, heads, total = job.sums.runs.count
    cdef int s
    cdef Updater updater
    start_task(&updater, job, slot)
    first, end = task_groups(&job.sums.runs, &job.split, task)
    while first < end:
        count = min(job.run, end - first)
        upcoming = min(first + job.run, total - count)
        heads = upcoming + job.run
        prefetch_heads(&job.table, rows, heads, min(heads + count, total))
        for s in range(job.states):
            prefetch_heads(&job.state[s], rows, heads, min(heads + count, total))
        sum_some_groups(&job.sums, first, count, gradients)
        if job.direct:
            updater.block.rows, updater.block.upcoming = rows + first, rows + upcoming
            updater.block.count, updater.block.origin.gradient = count, gradients
            apply_to_block(&updater)
        else:
            for i in range(count):
                prefetch_row(&job.table, rows[upcoming + i])
                for s in range(job.states):
                    prefetch_row(&job.state[s], rows[upcoming + i])
                update_rows(&updater, rows[first + i], 1, gradients + i * computed_bytes(&job.table))
        first += count


cdef inline void copy_past_cache(char* target, const char* source, int64_t size) noexcept nogil:
    """For a copy that is unlikely to be read. Whole lines are written without being fetched first."""
    cdef int64_t head = min(<int64_t>(-<uint64_t>target % LINE), size), lines = (size - head) // LINE * LINE
    memcpy(target, source, head)
    stream_bytes(target + head, source + head, lines)
    memcpy(target + head + lines, source + head + lines, size - head - lines)


cdef void all_rows_task(void* context, int64_t task, int slot) noexcept nogil:
    cdef const UpdateJob* job = <UpdateJob*>context
    cdef const Runs* runs = &job.sums.runs
    cdef char* gradient = buffer_of(&job.scratch, slot, GRADIENT_BUFFER)
    cdef char* zeros = buffer_of(&job.scratch, slot, ZERO_BUFFER)
    cdef Updater updater
    start_task(&updater, job, slot)
    memset(zeros, 0, job.run * computed_bytes(&job.table))
    row, stop = task_range(&job.split, task)
    cdef int64_t size = job.table.row_bytes
    cdef double squares = 0
    cdef int64_t count, listed, group = count_at_most(runs.rows, runs.count, row - 1)
    while row < stop:
        listed = min(runs.rows[group], stop) if group < runs.count else stop
        count = 1 if row == listed else min(listed - row, job.run)
        if row == listed:
            sum_some_groups(&job.sums, group, 1, gradient)
            group += 1
        weights = row_at(&job.table, row)
        if job.before:
            copy_past_cache(job.before + row * size, weights, count * size)
        update_rows(&updater, row, count, gradient if row == listed else zeros)
        if job.before:
            squares += dot_rows(weights, weights, count * job.table.width, job.table.format)
        row += count
    if job.before:
        job.squares[task] = squares
        finish_streaming()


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
        self, rule, cnp.ndarray table not None, tuple state, Groups groups, cnp.ndarray source not None,
        double scale, bint sweeps, rounding_key,
    ):
        cdef UpdateJob* job = &self.job
        cdef int i
        self.groups, self.source, self.operands = groups, source, (table, state)
        job.formula, job.table, job.states = formula_of(rule), rows_of(table), len(state)
        read_settings(rule, job.settings)
        job.maximizes = rule.maximize
        job.rounds_stochastically, job.rounding_key = rounding_key is not None, rounding_key or 0

        cdef bint adjacent = job.table.contiguous and job.formula != ROW_WISE_ADAGRAD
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
            self.task, job.run = listed_rows_task, min(2 * rows_per_block(&job.table), MOST_BLOCK_ROWS)
            job.sums.ahead = job.sums.ahead * 5 // 8  # the table's prefetches use the same queue
            job.split = split_groups(&groups.runs, width)
        self.memory = reserve(&job.scratch, job.split.threads, STATE_BUFFER + job.states, job.run * width)

    def record(self, cnp.ndarray before not None):
        """Have a sweep copy the table into `before`. The result gets parts of its new squared norm."""
        cdef UpdateJob* job = &self.job
        cdef Rows copy = rows_of(before)
        if not (
            self.task == all_rows_task and job.table.direct and job.table.contiguous and copy.contiguous
            and (copy.count, copy.width, copy.format) == (job.table.count, job.table.width, job.table.format)
        ):
            raise ValueError("only a sweep of a contiguous table can be recorded, into an array like it")
        squares = new_vector(job.split.tasks if job.table.width else 0, DOUBLE)
        job.before, job.squares = copy.data, doubles_of(squares)
        self.operands += before, squares
        return squares

    cdef int detach_source(self) except -1:
        self.source = self.source.copy()
        self.job.sums.source = rows_of(self.source)
        return 0


cdef struct Extent:
    int64_t low, high  # addresses


cdef Extent extent_of(const Rows* rows) noexcept nogil:
    cdef Extent extent = Extent(<int64_t>rows.data, <int64_t>rows.data + rows.itemsize)
    cdef int64_t reach
    cdef int axis
    for axis in range(rows.ndim):
        reach = (rows.shape[axis] - 1) * rows.strides[axis]
        extent.low += min(reach, 0)
        extent.high += max(reach, 0)
    return extent


cdef int detach_overlapping_gradients(list updates) except -1:
    """Copy each gradient that views an updated array: it must be read as it was before the step."""
    cdef cnp.ndarray memory = new_vector(len(updates) * (1 + MAX_STATES) * sizeof(Extent), BYTE)
    cdef Extent* written = <Extent*>memory.data
    cdef Extent read
    cdef Update update
    cdef int64_t i, overlaps, count = 0
    for update in updates:
        written[count] = extent_of(&update.job.table)
        for i in range(update.job.states):
            written[count + 1 + i] = extent_of(&update.job.state[i])
        count += 1 + update.job.states
    for update in updates:
        read, overlaps = extent_of(&update.job.sums.source), 0
        for i in range(count):
            overlaps += (read.low < written[i].high) & (written[i].low < read.high)
        if overlaps:
            update.detach_source()
    return 0


def apply_updates(list updates):
    """Run the updates in order. Nothing can raise after the first write, not even Ctrl-C."""
    cdef Update update
    detach_overlapping_gradients(updates)
    for update in updates:
        if update.job.table.width:
            sum_chunks(&update.job.sums)
            run(update.task, &update.job, &update.job.split)
