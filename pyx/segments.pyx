"""Segment reductions. They need no sort: the rows stream by, and each is folded into its segment's tally.

The rows are cut into chunks, by their number alone, and each chunk has tallies of its own. Threads beyond
the number of chunks divide a chunk's segments. So a tally has one owner, who takes its rows in order.
"""
cimport numpy as cnp
from libc.math cimport INFINITY
from libc.stdint cimport int64_t
from libc.string cimport memset

from rowtensor._kernels.conversion cimport place_for, read_rows, write_rows
from rowtensor._kernels.formats cimport FLOAT64, real
from rowtensor._kernels.memory cimport (
    INDEX, LINE, Scratch, buffer_of, indices_of, new_rows, new_vector, reserve,
)
from rowtensor._kernels.rows cimport AHEAD, Rows, row_at, rows_of, worth_streaming
from rowtensor._kernels.simd cimport finish_streaming, prefetch, stream_bytes
from rowtensor._kernels.tallies cimport (
    MAX, MIN, PROD, SUM, Reduction, close_product, fold, fold_element, fold_line, gradient_of,
    gradient_of_line, result_of, share_of,
)
from rowtensor._kernels.tasks cimport TASK_ELEMENTS, Split, run, split_into, split_rows, task_range

cdef enum Stage:
    TALLY, FINISH, SHARE, PULL_BACK

cdef enum:
    PICKED_AT_ONCE = 1024
    MOST_CHUNKS = 64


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
    char* shares  # by segment and column: dout, with the count applied
    bint streams


cdef inline void prefetch_tallies(
    Reduction reduction, const real* values, const real* counts_or_shares, int64_t at
) noexcept nogil:
    prefetch(values + at)
    if reduction != SUM:
        prefetch(counts_or_shares + at)


cdef inline void tally_rows(
    const SegmentJob* job, Reduction reduction, int64_t whole, int64_t width, int64_t task, real* buffer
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
    cdef Rows data = job.data
    cdef int64_t i, j, line, at, found, soon, soon_at, per_line = LINE // sizeof(real)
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
            soon = picked[min(i + AHEAD, found - 1)]
            at, soon_at = ids[picked[i]] * width, ids[soon] * width
            row = <real*>read_rows(&data, picked[i], 1, <char*>buffer)
            for line in range(whole // per_line):
                j = line * per_line
                prefetch(row_at(&data, soon) + j * data.itemsize)
                prefetch_tallies(reduction, values, counts, soon_at + j)
                fold_line(reduction, values + at + j, counts + at + j, row + j)
            if whole < width:
                prefetch(row_at(&data, soon) + whole * data.itemsize)
                prefetch_tallies(reduction, values, counts, soon_at + whole)
            if whole + 1 < width:
                prefetch_tallies(reduction, values, counts, soon_at + width - 1)
            for j in range(whole, width):
                fold_element(reduction, values + at + j, counts + at + j, row[j])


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
            close_product(values + i, counts + i)
    job.unsafe[task] = unsafe


cdef inline void share_out(
    const SegmentJob* job, Reduction reduction, int64_t width, int64_t task, real* buffer
) noexcept nogil:
    cdef const real* counts = <real*>job.counts
    cdef real* shares = <real*>job.shares
    cdef Rows douts = job.dout
    cdef int64_t segment, j
    start, stop = task_range(&job.split, task)
    for segment in range(start, stop):
        dout = <real*>read_rows(&douts, segment, 1, <char*>buffer)
        for j in range(width):
            shares[segment * width + j] = share_of(reduction, dout[j], counts[segment * width + j])


cdef inline void pull_back_rows(
    const SegmentJob* job, Reduction reduction, int64_t whole, int64_t width, int64_t task, int slot,
    real* buffer,
) noexcept nogil:
    cdef int64_t i, j, line, at, soon, soon_at, per_line = LINE // sizeof(real)
    cdef const real* values = <real*>job.values
    cdef const real* shares = <real*>job.shares
    cdef const int64_t* ids = job.ids
    cdef Rows data = job.data, gradients = job.gradient
    cdef bint streams_lines = job.streams and whole == width, streams_rows = job.streams and whole < width
    cdef char* row_buffer = buffer_of(&job.scratch, slot, 1)
    start, stop = task_range(&job.split, task)
    for i in range(start, stop):
        if ids[i] < 0:
            memset(row_at(&gradients, i), 0, gradients.row_bytes)
            continue
        soon = min(i + AHEAD, data.count - 1)
        at, soon_at = ids[i] * width, ids[soon] * width
        row = <real*>read_rows(&data, i, 1, row_buffer)
        gradient = buffer if streams_rows else <real*>place_for(&gradients, i, <char*>buffer)
        for line in range(whole // per_line):
            j = line * per_line
            prefetch(row_at(&data, soon) + j * data.itemsize)
            prefetch_tallies(reduction, values, shares, soon_at + j)
            gradient_of_line(
                reduction, gradient + j, row + j, values + at + j, shares + at + j, streams_lines
            )
        if whole < width:
            prefetch_tallies(reduction, values, shares, soon_at + whole)
        if whole + 1 < width:
            prefetch_tallies(reduction, values, shares, soon_at + width - 1)
        for j in range(whole, width):
            gradient[j] = gradient_of(reduction, row[j], values[at + j], shares[at + j])
        if streams_rows:
            stream_bytes(row_at(&gradients, i), <char*>buffer, gradients.row_bytes)
        else:
            write_rows(&gradients, i, 1, <char*>buffer, NULL)
    finish_streaming()


cdef inline void run_on_rows(
    const SegmentJob* job, Reduction reduction, int64_t whole, int64_t width, int64_t task, int slot,
    real* buffer,
) noexcept nogil:
    """The first `whole` of a row's `width` elements go by cache lines, each beside its prefetches."""
    if job.stage == TALLY:
        tally_rows(job, reduction, whole, width, task, buffer)
    elif reduction != SUM and job.stage == SHARE:
        share_out(job, reduction, width, task, buffer)
    elif reduction != SUM:
        pull_back_rows(job, reduction, whole, width, task, slot, buffer)


cdef inline void run_stage(
    const SegmentJob* job, Reduction reduction, int64_t task, int slot, real* buffer
) noexcept nogil:
    cdef int64_t width = job.data.width, whole = width - width % <int64_t>(LINE // sizeof(real))
    if job.stage == FINISH:
        finish_tallies(job, reduction, task, <real*>job.out)
    elif width == 1:  # each of these cases compiles to loops of its own
        run_on_rows(job, reduction, 0, 1, task, slot, buffer)
    elif whole == 0:
        run_on_rows(job, reduction, 0, width, task, slot, buffer)
    elif whole == width:
        run_on_rows(job, reduction, width, width, task, slot, buffer)
    else:
        run_on_rows(job, reduction, whole, width, task, slot, buffer)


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
    if job.data.format == FLOAT64:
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
    job.reduction, job.data, job.ids = reduction, rows_of(data), indices_of(ids)
    cdef cnp.ndarray shares = new_vector(values.shape[0], values.dtype)
    job.values, job.counts, job.shares = values.data, counts.data, shares.data
    job.dout, job.gradient = rows_of(dout), rows_of(gradient)
    job.streams = job.gradient.direct and worth_streaming(gradient, job.gradient.row_bytes)
    cdef Split by_row = split_rows(job.data.count, job.data.width)
    job.stage, job.split = SHARE, split_rows(job.dout.count, job.data.width)
    _memory = reserve(&job.scratch, max(job.split.threads, by_row.threads), 2, job.data.width)
    run(segment_task, &job, &job.split)
    job.stage, job.split = PULL_BACK, by_row
    run(segment_task, &job, &job.split)
    return gradient
