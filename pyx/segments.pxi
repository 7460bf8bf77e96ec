# Segment reductions. They need no sort: the rows stream by, and each is folded into its segment's tally.
#
# The rows are cut into chunks, by their number alone, and each chunk has tallies of its own. Threads beyond
# the number of chunks divide a chunk's segments. So a tally has one owner, who takes its rows in order.
cimport numpy as cnp
from libc.float cimport DBL_MIN, FLT_MIN
from libc.math cimport INFINITY
from libc.stdint cimport int64_t
from simd cimport FLOAT64, either, finish_streaming, real, stream_bytes

cpdef enum Reduction:
    # What an element's tally holds: a value and, but for a sum, a count.
    SUM
    PROD  # the product of the nonzero factors, not finite once it has left the normal range; the zeros
    MAX   # the extreme, where NaN beats every number; how many rows have it
    MIN

cdef enum Stage:
    TALLY, FINISH, PULL_BACK

cdef enum:
    PICKED_AT_ONCE = 1024
    MOST_CHUNKS = 64


cdef inline bint beats(real x, real best, Reduction reduction) noexcept nogil:
    return (x < best if reduction == MIN else x > best) | ((x != x) & (best == best))


cdef inline bint ties(real x, real best) noexcept nogil:
    return (x == best) | ((x != x) & (best != best))


cdef inline void fold(Reduction reduction, real* value, real* count, real x, real times) noexcept nogil:
    """Merge the tally (x, times) into another."""
    cdef real before = value[0], least = <real>(FLT_MIN if real is float else DBL_MIN), zero = 0
    if reduction == SUM:
        value[0] = before + x
    elif reduction == PROD:
        x *= before
        value[0] = either((-least < x) & (x < least), <real>INFINITY, x)
        count[0] += times
    else:
        count[0] = either(beats(x, before, reduction), times, count[0] + either(ties(x, before), times, zero))
        value[0] = either(beats(x, before, reduction), x, before)


cdef inline void fold_row(
    Reduction reduction, real* values, real* counts, const real* row, int64_t width
) noexcept nogil:
    cdef int64_t j
    cdef real x, zero = 0, one = 1
    for j in range(width):
        x = row[j]
        if reduction == PROD:
            fold(reduction, values + j, counts + j, either(x == 0, one, x), either(x == 0, one, zero))
        else:
            fold(reduction, values + j, counts + j, x, one)


cdef inline real result_of(Reduction reduction, real value, real count, real if_empty) noexcept nogil:
    if reduction == PROD:
        return either(count == 0, value, value * <real>0)
    return value if reduction == SUM else either(count == 0, if_empty, value)


cdef inline real gradient_of(Reduction reduction, real x, real value, real count, real dout) noexcept nogil:
    cdef real zero = 0, one = 1
    if reduction == PROD:
        return dout * either(count == either(x == 0, one, zero), value / either(x == 0, one, x), zero)
    return either(ties(x, value), dout / count, zero)


cdef struct SegmentJob:
    Split split
    Scratch scratch
    Stage stage
    Reduction reduction
    Rows data
    const int64_t* ids
    int64_t segments, chunks, owners
    char* values  # by chunk, segment and column
    char* counts
    # To finish:
    char* out
    double if_empty
    int64_t* unsafe  # by task: how many products left the normal range
    # Backward:
    Rows dout, gradient
    bint streams


cdef inline void tally_rows(
    const SegmentJob* job, Reduction reduction, int64_t width, int64_t task, real* buffer
) noexcept nogil:
    cdef int64_t chunk = task // job.owners, owner = task % job.owners
    cdef int64_t low = job.segments * owner // job.owners, high = job.segments * (owner + 1) // job.owners
    cdef int64_t start = job.data.count * chunk // job.chunks
    cdef int64_t stop = job.data.count * (chunk + 1) // job.chunks
    cdef real* values = <real*>job.values + chunk * job.segments * width
    cdef real* counts = <real*>job.counts + chunk * job.segments * width
    cdef real first = 0 if reduction == SUM else 1 if reduction == PROD else INFINITY
    cdef const int64_t* ids = job.ids
    cdef int64_t picked[PICKED_AT_ONCE]
    cdef int64_t i, at, found
    for i in range(low * width, high * width):
        values[i] = -first if reduction == MAX else first
        if reduction != SUM:
            counts[i] = 0
    while start < stop:
        found = 0
        for i in range(start, min(start + PICKED_AT_ONCE, stop)):
            picked[found] = i
            found += (low <= ids[i]) & (ids[i] < high)
        start += PICKED_AT_ONCE
        for i in range(found):
            if i + AHEAD < found:
                at = ids[picked[i + AHEAD]] * width
                prefetch_bytes(row_at(&job.data, picked[i + AHEAD]), width * job.data.itemsize)
                prefetch_bytes(<char*>(values + at), width * sizeof(real))
                if reduction != SUM:
                    prefetch_bytes(<char*>(counts + at), width * sizeof(real))
            at = ids[picked[i]] * width
            row = <real*>read_rows(&job.data, picked[i], 1, <char*>buffer)
            fold_row(reduction, values + at, counts + at, row, width)


cdef inline void finish_tallies(
    const SegmentJob* job, Reduction reduction, int64_t task, real* out
) noexcept nogil:
    """Merge all chunks' tallies into the first's, and write the results."""
    cdef int64_t i, chunk, other, unsafe = 0
    cdef real* values = <real*>job.values
    cdef real* counts = <real*>job.counts
    cdef real if_empty = <real>job.if_empty
    start, stop = task_range(&job.split, task)
    for chunk in range(1, job.chunks):
        other = chunk * job.split.items
        for i in range(start, stop):
            fold(reduction, values + i, counts + i, values[other + i], counts[other + i])
    for i in range(start, stop):
        out[i] = result_of(reduction, values[i], counts[i], if_empty)
        if reduction == PROD:
            unsafe += values[i] - values[i] != 0
    job.unsafe[task] = unsafe


cdef inline void pull_back_rows(
    const SegmentJob* job, Reduction reduction, int64_t width, int64_t task, int slot, real* buffer
) noexcept nogil:
    cdef int64_t i, j, at
    cdef const real* values = <real*>job.values
    cdef const real* counts = <real*>job.counts
    cdef const real* row
    cdef const real* dout
    cdef real* gradient
    start, stop = task_range(&job.split, task)
    for i in range(start, stop):
        at = job.ids[min(i + AHEAD, stop - 1)]
        prefetch_bytes(<char*>(values + at * width), width * sizeof(real))
        prefetch_bytes(<char*>(counts + at * width), width * sizeof(real))
        prefetch_bytes(row_at(&job.dout, at), width * job.dout.itemsize)
        gradient = buffer if job.streams else <real*>place_for(&job.gradient, i, <char*>buffer)
        at = job.ids[i] * width
        if job.ids[i] < 0:
            for j in range(width):
                gradient[j] = 0
        else:
            row = <real*>read_rows(&job.data, i, 1, buffer_of(&job.scratch, slot, 1))
            dout = <real*>read_rows(&job.dout, job.ids[i], 1, buffer_of(&job.scratch, slot, 2))
            for j in range(width):
                gradient[j] = gradient_of(reduction, row[j], values[at + j], counts[at + j], dout[j])
        if job.streams:
            stream_bytes(row_at(&job.gradient, i), <char*>buffer, job.gradient.row_bytes)
        else:
            write_rows(&job.gradient, i, 1, <char*>buffer, NULL)
    finish_streaming()


cdef inline void run_stage(
    const SegmentJob* job, Reduction reduction, int64_t task, int slot, real* buffer
) noexcept nogil:
    cdef int64_t width = job.data.width
    if job.stage == FINISH:
        finish_tallies(job, reduction, task, <real*>job.out)
    elif job.stage == TALLY and width == 1:  # common enough for loops of its own
        tally_rows(job, reduction, 1, task, buffer)
    elif job.stage == TALLY:
        tally_rows(job, reduction, width, task, buffer)
    elif width == 1:
        pull_back_rows(job, reduction, 1, task, slot, buffer)
    else:
        pull_back_rows(job, reduction, width, task, slot, buffer)


cdef void run_specialised(const SegmentJob* job, int64_t task, int slot, real* buffer) noexcept nogil:
    if job.reduction == SUM:
        run_stage(job, SUM, task, slot, buffer)
    elif job.reduction == PROD:
        run_stage(job, PROD, task, slot, buffer)
    elif job.reduction == MAX:
        run_stage(job, MAX, task, slot, buffer)
    else:
        run_stage(job, MIN, task, slot, buffer)


cdef void segment_task(void* context, int64_t task, int slot) noexcept nogil:
    cdef const SegmentJob* job = <SegmentJob*>context
    if job.data.kind == FLOAT64:
        run_specialised(job, task, slot, <double*>buffer_of(&job.scratch, slot, 0))
    else:
        run_specialised(job, task, slot, <float*>buffer_of(&job.scratch, slot, 0))


def reduce_segments(
    Reduction reduction, cnp.ndarray data not None, cnp.ndarray ids not None, cnp.ndarray out not None,
    double if_empty,
):
    """Reduce the rows of `data` into `out`, which is contiguous and of the computed type.

    Returns the flat values and counts of the tallies, and whether a product left the normal range.
    """
    cdef SegmentJob job
    cdef int64_t size = cnp.PyArray_SIZE(out)
    job.reduction, job.data, job.ids = reduction, rows_of(data), indices_of(ids)
    job.segments, job.out, job.if_empty = out.shape[0], out.data, if_empty
    cdef Split work = split_rows(job.data.count, job.data.width)
    # With the square root of the rows a segment has, the extra tallies stay a small part of the work.
    job.chunks = 1
    while 2 * job.chunks <= min(work.tasks, MOST_CHUNKS) and 4 * job.chunks**2 * job.segments <= work.items:
        job.chunks *= 2
    job.owners = (work.threads + job.chunks - 1) // job.chunks
    cdef bint in_place = reduction == SUM and job.chunks == 1
    cdef cnp.ndarray values = out if in_place else new_vector(job.chunks * size, out.dtype)
    cdef cnp.ndarray counts = values if reduction == SUM else new_vector(job.chunks * size, out.dtype)
    job.values, job.counts = values.data, counts.data

    job.stage, job.split = TALLY, split_into(job.chunks * job.owners, 1)
    cdef Split finishing = split_into(size, TASK_ELEMENTS // 4)
    _memory = reserve(&job.scratch, max(job.split.threads, finishing.threads), 1, job.data.width)
    run(segment_task, &job, &job.split)
    if in_place:
        return values, counts, False
    unsafe = new_vector(finishing.tasks, INDEX)
    job.stage, job.split, job.unsafe = FINISH, finishing, indices_of(unsafe)
    run(segment_task, &job, &job.split)
    return values[:size], counts[:size], reduction == PROD and unsafe.any()


def pull_back_segments(
    Reduction reduction, cnp.ndarray data not None, cnp.ndarray ids not None, cnp.ndarray values not None,
    cnp.ndarray counts not None, cnp.ndarray dout not None, cnp.dtype native_dtype,
):
    """The gradient of a product or an extreme, from the tallies that `reduce_segments` returned."""
    cdef SegmentJob job
    gradient = new_rows(data.shape[0], data, native_dtype)
    job.stage, job.reduction, job.data, job.ids = PULL_BACK, reduction, rows_of(data), indices_of(ids)
    job.values, job.counts = values.data, counts.data
    job.dout, job.gradient = rows_of(dout), rows_of(gradient)
    job.streams = job.gradient.direct and worth_streaming(gradient, job.gradient.row_bytes)
    job.split = split_rows(job.data.count, job.data.width)
    _memory = reserve(&job.scratch, job.split.threads, 3, job.data.width)
    run(segment_task, &job, &job.split)
    return gradient
