"""Bringing rows up to the present step: in one leap, or by replaying their steps within the cache."""
cimport numpy as cnp
from libc.math cimport fabs
from libc.stdint cimport int64_t, uint16_t, uint64_t
from libc.string cimport memcpy, memset

from rowtensor._kernels.conversion cimport read_rows, write_rows
from rowtensor._kernels.formats cimport FLOAT32, FLOAT64, computed_format
from rowtensor._kernels.formulas cimport (
    AMSGRAD, DECAY, EXP_AVG_SQ, MAX_EXP_AVG_SQ, MAX_SETTINGS, MAX_STATES, ROW_WISE_ADAGRAD, Block, Formula,
    apply_formula,
)
from rowtensor._kernels.history cimport LAST_STEP, LEAP, History, Leap, Linear, Step, composed, solve
from rowtensor._kernels.memory cimport BYTE, Scratch, buffer_of, indices_of, new_vector, reserve
from rowtensor._kernels.quadrature cimport MAX_TERMS
from rowtensor._kernels.rows cimport AHEAD, RUN_ELEMENTS, Rows, computed_bytes, prefetch_row, row_at, rows_of
from rowtensor._kernels.simd cimport (
    VECTOR_BYTES, doubles, fill, floats, if_less, lane_count, load, prefetch, root, store, vector,
)
from rowtensor._kernels.tasks cimport (
    Split, run_tasks, split_into, split_rows, task_range, usable_threads,
)

cdef enum:
    MAX_ARRAYS = 1 + MAX_STATES  # the table, then its state. Each has a scratch buffer, and these follow:
    ZERO_BUFFER = MAX_ARRAYS, SPARE_BUFFER, BUFFERS
    MOST_REPLAYED_ROWS = 256  # in one task
    LEAP_AHEAD = 4  # rows between a prefetch and its use

cdef enum:
    # The factors of one row's leap. A weight and an offset for each term come last.
    WEIGHTS_KEPT, MOMENTA_KEPT, SQUARES_KEPT, PUSH, PULL, TERMS


cdef struct Coasting:
    char* weights
    char* momenta
    char* squares
    char* upcoming[3]  # the same of a row to prefetch
    int64_t width
    bint pulls


cdef struct Stale:
    int64_t row, stamp


cdef struct Job:
    Split split
    Scratch scratch
    Rows arrays[MAX_ARRAYS]
    int array_count
    Stale* stale
    int64_t run  # how many rows are replayed at once
    bint is_scattered, starts_at_zero
    const uint64_t* rounding_key
    # From the History:
    Formula formula
    int momentum, divisor
    const Step* steps
    const Leap* leaps
    int64_t now, anchor, retired


cdef inline void fill_factor(vector* x, double factor) noexcept nogil:
    # Products that end in subnormal numbers are slow, and mean nothing beside the next gradient.
    fill(x, 0 if vector is floats and fabs(factor) < 1e-30 else factor)


cdef inline void scale(char* values, int64_t width, double factor, vector x) noexcept nogil:
    cdef vector by
    cdef int lanes = lane_count(x)
    if factor == 1:
        return
    fill_factor(&by, factor)
    while width > 0:
        load(&x, values, min(width, lanes), FLOAT32)
        store(values, x * by, min(width, lanes))
        values, width = values + VECTOR_BYTES, width - lanes


cdef inline void keep_maximum(char* maxima, char* values, int64_t width, double by, vector x) noexcept nogil:
    cdef vector factor, largest
    cdef int lanes = lane_count(x)
    fill(&factor, by)
    while width > 0:
        load(&x, values, min(width, lanes), FLOAT32)
        load(&largest, maxima, min(width, lanes), FLOAT32)
        store(maxima, if_less(x * factor, largest, largest, x * factor), min(width, lanes))
        maxima, values, width = maxima + VECTOR_BYTES, values + VECTOR_BYTES, width - lanes


cdef inline void coast_vector(
    const Coasting* row, const vector* c, int terms, int64_t at, int count
) noexcept nogil:
    cdef vector w, m, v, divisor, rate = c[PUSH]
    cdef int i
    prefetch(row.upcoming[0] + at)
    prefetch(row.upcoming[1] + at)
    load(&w, row.weights + at, count, FLOAT32)
    load(&m, row.momenta + at, count, FLOAT32)
    if terms:
        prefetch(row.upcoming[2] + at)
        load(&v, row.squares + at, count, FLOAT32)
        store(row.squares + at, c[SQUARES_KEPT] * v, count)
        divisor = root(v)
        for i in range(terms):
            rate = rate - c[TERMS + 2 * i] / (divisor + c[TERMS + 2 * i + 1])
    store(row.weights + at, c[WEIGHTS_KEPT] * w + rate * m, count)
    m = c[MOMENTA_KEPT] * m
    store(row.momenta + at, m + c[PULL] * w if not terms and row.pulls else m, count)


cdef inline void coast_by(Coasting row, const vector* c, int terms) noexcept nogil:
    cdef int lanes = lane_count(c[0])
    cdef int64_t at = 0
    while row.width >= lanes:
        coast_vector(&row, c, terms, at, lanes)
        at, row.width = at + VECTOR_BYTES, row.width - lanes
    if row.width:
        coast_vector(&row, c, terms, at, row.width)


cdef inline void coast(
    const Job* job, char** rows, int64_t upcoming, const Linear* linear, const Leap* leap, double later,
    vector lane,
) noexcept nogil:
    """Move the weights by their momentum. `later` is what they have been multiplied by since `leap`."""
    cdef vector c[TERMS + 2 * MAX_TERMS]
    cdef int i, momentum = 1 + job.momentum, divisor = 1 + job.divisor, terms = leap.count
    cdef Coasting row = Coasting(
        rows[0], rows[momentum], rows[divisor],
        [
            row_at(job.arrays, upcoming), row_at(job.arrays + momentum, upcoming),
            row_at(job.arrays + divisor, upcoming),
        ],
        job.arrays[0].width, linear.pull != 0,
    )
    fill_factor(&c[WEIGHTS_KEPT], linear.weights)
    fill_factor(&c[PUSH], linear.push)
    fill_factor(&c[PULL], linear.pull)
    fill_factor(&c[MOMENTA_KEPT], linear.state[job.momentum])
    fill_factor(&c[SQUARES_KEPT], linear.state[max(job.divisor, 0)])
    for i in range(terms):
        fill(&c[TERMS + 2 * i], leap.sum.terms.weights[i] * later)
        fill(&c[TERMS + 2 * i + 1], leap.sum.terms.offsets[i])
    if terms == 0:  # these get loops of their own, with the terms in registers
        coast_by(row, &c[0], 0)
    elif terms == 2:
        coast_by(row, &c[0], 2)
    elif terms == 3:
        coast_by(row, &c[0], 3)
    else:
        coast_by(row, &c[0], terms)


cdef inline Linear linear_since(const Job* job, int64_t stamp) noexcept nogil:
    if stamp < job.retired:
        return composed(&job.leaps[stamp].linear, &job.leaps[job.anchor].linear, job.momentum)
    return job.leaps[stamp].linear


cdef inline void leap_row(
    const Job* job, Stale stale, int64_t upcoming, int slot, vector lane
) noexcept nogil:
    cdef Linear linear = linear_since(job, stale.stamp)
    cdef double later = job.leaps[job.anchor].linear.weights if stale.stamp < job.retired else 1
    cdef bint is_at_rest = job.starts_at_zero and stale.stamp == 0 and linear.pull == 0
    cdef int i, count = 1 if is_at_rest else job.array_count
    cdef int64_t width = job.arrays[0].width
    cdef char* rows[MAX_ARRAYS]
    cdef double beta2
    for i in range(count):
        rows[i] = read_rows(&job.arrays[i], stale.row, 1, buffer_of(&job.scratch, slot, i))
    if job.formula == AMSGRAD and count > 1:  # v only falls from here, so one step decides its maximum
        beta2 = job.steps[stale.stamp].linear.state[EXP_AVG_SQ]
        keep_maximum(rows[1 + MAX_EXP_AVG_SQ], rows[1 + EXP_AVG_SQ], width, beta2, lane)
    # Without a momentum, the state has no part in the weights: not even as 0 times an infinite square.
    if count == 1 or not (linear.push or linear.pull or job.leaps[stale.stamp].count):
        if job.is_scattered:
            for i in range(job.array_count):
                prefetch_row(job.arrays + i, upcoming)
        for i in range(count):
            scale(rows[i], width, linear.state[i - 1] if i else linear.weights, lane)
    else:
        coast(job, rows, upcoming, &linear, job.leaps + stale.stamp, later, lane)
        for i in range(count - 1):
            if i != job.momentum and not (i == job.divisor and job.leaps[stale.stamp].count):
                prefetch_row(job.arrays + 1 + i, upcoming)
                scale(rows[1 + i], width, linear.state[i], lane)
    for i in range(count):
        write_rows(&job.arrays[i], stale.row, 1, rows[i], job.rounding_key)


cdef void leap_task(void* context, int64_t task, int slot) noexcept nogil:
    cdef const Job* job = <Job*>context
    cdef floats narrow
    cdef doubles wide
    cdef int64_t k, ahead
    cdef int i
    fill(&narrow, 0)
    fill(&wide, 0)
    start, stop = task_range(&job.split, task)
    for k in range(start, stop):
        if job.is_scattered and (k - start) % AHEAD == 0:  # in one burst, TLB misses are served side by side
            for ahead in range(k + AHEAD * (k > start), min(k + 2 * AHEAD, stop)):
                prefetch(job.leaps + job.stale[ahead].stamp)
                for i in range(job.array_count):
                    prefetch(row_at(job.arrays + i, job.stale[ahead].row))
        upcoming = job.stale[min(k + LEAP_AHEAD, stop - 1)].row
        if job.arrays[0].format == FLOAT64:
            leap_row(job, job.stale[k], upcoming, slot, wide)
        else:
            leap_row(job, job.stale[k], upcoming, slot, narrow)


cdef inline void replay(
    const Job* job, const Stale* stale, int64_t count, int slot, vector* c
) noexcept nogil:
    """Take the steps on rows in the buffers. They are sorted by stamp, and each joins in at its own."""
    cdef int64_t numbers[MOST_REPLAYED_ROWS]
    cdef int64_t stamp, active = 0, width = job.arrays[0].width
    cdef Block block
    cdef int i
    block.origin.weights, block.weights_stride = buffer_of(&job.scratch, slot, 0), computed_bytes(job.arrays)
    for i in range(1, job.array_count):
        block.origin.state[i - 1] = buffer_of(&job.scratch, slot, i)
        block.state_strides[i - 1] = computed_bytes(&job.arrays[i])
    block.origin.gradient, block.origin.negates = buffer_of(&job.scratch, slot, ZERO_BUFFER), False
    block.rows, block.upcoming, block.spare = numbers, numbers, buffer_of(&job.scratch, slot, SPARE_BUFFER)
    for stamp in range(stale[0].stamp, job.now):
        while active < count and stale[active].stamp <= stamp:
            numbers[active] = active
            active += 1
        block.count, block.origin.length = 1, active * width
        if job.formula == ROW_WISE_ADAGRAD:
            block.count, block.origin.length = active, width
        for i in range(MAX_SETTINGS):
            fill(c + i, job.steps[stamp].settings[i])
        block.origin.decays = job.steps[stamp].settings[DECAY] != 0
        apply_formula(job.formula, &block, c)


cdef void move_rows(const Job* job, const Stale* stale, int64_t count, int slot, bint back) noexcept nogil:
    """Copy rows side by side into the buffers, or back."""
    cdef char* spare = buffer_of(&job.scratch, slot, SPARE_BUFFER)
    cdef const Rows* rows
    cdef int64_t k
    cdef int i
    for i in range(job.array_count):
        rows = &job.arrays[i]
        for k in range(count):
            place, size = buffer_of(&job.scratch, slot, i) + k * computed_bytes(rows), computed_bytes(rows)
            if back:
                memcpy(row_at(rows, stale[k].row) if rows.direct else spare, place, size)
                write_rows(rows, stale[k].row, 1, spare, job.rounding_key)
            else:
                memcpy(place, read_rows(rows, stale[k].row, 1, spare), size)


cdef void replay_task(void* context, int64_t task, int slot) noexcept nogil:
    cdef const Job* job = <Job*>context
    cdef floats narrow_settings[MAX_SETTINGS]
    cdef doubles wide_settings[MAX_SETTINGS]
    cdef int64_t k, j, count
    start, stop = task_range(&job.split, task)
    for k in range(start + 1, stop):
        j = k
        while j > start and job.stale[j - 1].stamp > job.stale[j].stamp:
            job.stale[j - 1], job.stale[j] = job.stale[j], job.stale[j - 1]
            j -= 1
    memset(buffer_of(&job.scratch, slot, ZERO_BUFFER), 0, job.run * computed_bytes(job.arrays))
    while start < stop:
        count = min(job.run, stop - start)
        move_rows(job, job.stale + start, count, slot, False)
        if job.arrays[0].format == FLOAT64:
            replay(job, job.stale + start, count, slot, &wide_settings[0])
        else:
            replay(job, job.stale + start, count, slot, &narrow_settings[0])
        move_rows(job, job.stale + start, count, slot, True)
        start += count


cdef int describe(Job* job, History history, list arrays, int64_t row_count) except -1:
    """The arrays have been in their owners' hands since the last step, so they are checked again."""
    cdef int i
    job.array_count = len(arrays)
    for i in range(job.array_count):
        if (<cnp.ndarray?>arrays[i]).ndim == 0:
            raise ValueError("a table or its state has lost its rows while updates were deferred")
        job.arrays[i] = rows_of(arrays[i])
        width = 1 if i and history.formula == ROW_WISE_ADAGRAD else job.arrays[0].width
        format = computed_format(job.arrays[0].format) if i else history.format
        if job.arrays[i].count != row_count or job.arrays[i].width != width or job.arrays[i].format != format:
            raise ValueError("a table or its state has changed its shape or type while updates were deferred")
    history.plan()
    job.formula, job.momentum, job.divisor = history.formula, history.momentum, history.divisor
    job.steps, job.leaps = history.steps, history.leaps
    job.now, job.anchor, job.retired = history.now, history.anchor, history.retired
    return 0


def catch_up(
    History history not None, list arrays, cnp.ndarray stamps not None, cnp.ndarray rows, int64_t start,
    int64_t stop, bint starts_at_zero, rounding_key,
):
    """Bring `rows[start:stop]` of a table and its state up to date, or without `rows`, that range of rows.

    `stamps` (uint16) has the step that each row is at. With `starts_at_zero`, the state is zero at stamp 0.
    The GIL is kept, so no other thread, and no forked child, ever sees a row that is half caught up.
    """
    cdef Job job
    cdef uint64_t key = rounding_key or 0
    cdef int threads = usable_threads()
    describe(&job, history, arrays, stamps.shape[0])
    cdef int64_t width = max(job.arrays[0].width, 1)
    job.run = min(max(RUN_ELEMENTS // width, 1), MOST_REPLAYED_ROWS)
    job.rounding_key = NULL if rounding_key is None else &key
    job.is_scattered, job.starts_at_zero = rows is not None, starts_at_zero
    _scratch = reserve(&job.scratch, threads, BUFFERS, job.run * width)
    cdef cnp.ndarray memory = new_vector((stop - start) * sizeof(Stale), BYTE)

    # Rows that leap are listed from the front, and rows that replay from the back.
    cdef Stale* front = <Stale*>memory.data
    cdef Stale* back = front + (stop - start)
    cdef const int64_t* listed = indices_of(rows)
    cdef uint16_t* stamp_of = <uint16_t*>stamps.data
    cdef int64_t k, row, stamp, leaping = 0, replaying = 0
    cdef bint zeros_stay = False
    if starts_at_zero and history.method == LEAP and job.now:
        linear = linear_since(&job, 0)
        zeros_stay = linear.weights == 1 and linear.pull == 0
    for k in range(start, stop):
        if listed and k + AHEAD < stop:
            prefetch(stamp_of + listed[k + AHEAD])
        row = listed[k] if listed else k
        stamp, stamp_of[row] = stamp_of[row], job.now
        if stamp == job.now or (stamp == 0 and zeros_stay):
            continue
        if history.method == LEAP and history.leaps[stamp].count >= 0:
            solve(history.leaps + stamp)
            front[leaping] = Stale(row, stamp)
            leaping += 1
        else:
            replaying += 1
            back[-replaying] = Stale(row, job.now - 1 if history.method == LAST_STEP else stamp)

    if job.arrays[0].width:
        job.stale, job.split = front, split_rows(leaping, width * job.array_count)
        run_tasks(leap_task, &job, job.split.tasks, min(threads, job.split.threads))
        job.stale, job.split = back - replaying, split_into(replaying, min(4 * job.run, MOST_REPLAYED_ROWS))
        run_tasks(replay_task, &job, job.split.tasks, min(threads, job.split.threads))
