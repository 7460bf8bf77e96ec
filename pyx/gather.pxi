# Kernels with one output for each id.
cimport numpy as cnp
from libc.stdint cimport int64_t
from libc.string cimport memset
from simd cimport FLOAT64, dot, finish_streaming, stream_bytes


cdef struct GatherJob:
    Split split
    Rows table
    const int64_t* rows
    char* out
    bint streams


cdef inline void gather_range(
    const GatherJob* job, int64_t start, int64_t stop, int64_t size, bint streams
) noexcept nogil:
    cdef Rows table = job.table
    cdef const int64_t* rows = job.rows
    cdef char* out = job.out + start * size
    cdef int64_t i, block = rows_per_block(&table), last = job.split.items - 1
    while start < stop:
        prefetch_heads(&table, rows, start + 2 * block, min(start + 3 * block, last))
        for i in range(start, min(start + block, stop)):
            if size > 8:  # a smaller row is one line
                prefetch_tail(row_at(&table, rows[min(i + block, last)]), size)
            if rows[i] < 0:
                memset(out, 0, size)
            elif streams:
                stream_bytes(out, row_at(&table, rows[i]), size)
            else:
                copy_bytes(out, row_at(&table, rows[i]), size)
            out += size
        start += block
    if streams:
        finish_streaming()


cdef void gather_packed(const GatherJob* job, int64_t start, int64_t stop) noexcept nogil:
    cdef int64_t size = job.table.row_bytes
    if size == 4:  # with a constant size, the shortest rows copy without a loop
        gather_range(job, start, stop, 4, False)
    elif size == 8:
        gather_range(job, start, stop, 8, False)
    elif job.streams:
        gather_range(job, start, stop, size, True)
    elif size == LINE:
        gather_range(job, start, stop, LINE, False)
    else:
        gather_range(job, start, stop, size, False)


cdef void gather_task(void* context, int64_t task, int _slot) noexcept nogil:
    cdef GatherJob* job = <GatherJob*>context
    cdef int64_t i, size = job.table.row_bytes
    start, stop = task_range(&job.split, task)
    if job.table.packed:
        gather_packed(job, start, stop)
        return
    memset(job.out + start * size, 0, (stop - start) * size)
    for i in range(start, stop):
        if job.rows[i] >= 0:
            move_scattered(&job.table, job.rows[i], job.out + i * size, False)


def gather(cnp.ndarray table not None, cnp.ndarray rows not None, cnp.dtype native_dtype):
    """`table[rows]`, with zeros for a negative row. Any dtype and layout."""
    cdef GatherJob job
    out = new_rows(rows.shape[0], table, native_dtype)
    job.table, job.rows, job.out = rows_of(table), indices_of(rows), out.data
    job.split = split_rows(rows.shape[0], job.table.width)
    job.streams = worth_streaming(out, job.table.row_bytes)
    run(gather_task, &job, &job.split)
    return out


cdef struct DotJob:
    Split split
    Scratch scratch
    Rows left, right
    const int64_t* left_rows
    const int64_t* right_rows
    double* out


cdef inline double dot_rows(const char* a, const char* b, int64_t count, bint wide) noexcept nogil:
    if wide:
        return dot(<const double*>a, <const double*>b, count)
    return dot(<const float*>a, <const float*>b, count)


cdef void dot_task(void* context, int64_t task, int slot) noexcept nogil:
    cdef DotJob* job = <DotJob*>context
    cdef int64_t i
    start, stop = task_range(&job.split, task)
    for i in range(start, stop):
        prefetch_row(&job.left, job.left_rows[min(i + AHEAD, stop - 1)])
        job.out[i] = dot_rows(
            read_rows(&job.left, job.left_rows[i], 1, buffer_of(&job.scratch, slot, 0)),
            read_rows(&job.right, job.right_rows[i], 1, buffer_of(&job.scratch, slot, 1)),
            job.left.width,
            job.left.kind == FLOAT64,
        )


def row_dots(cnp.ndarray left, cnp.ndarray left_rows, cnp.ndarray right, cnp.ndarray right_rows):
    """The dot product of `left[left_rows[i]]` and `right[right_rows[i]]` for each i, as float64."""
    cdef DotJob job
    job.left, job.left_rows = rows_of(left), indices_of(left_rows)
    job.right, job.right_rows = rows_of(right), indices_of(right_rows)
    job.split = split_rows(left_rows.shape[0], job.left.width)
    _memory = reserve(&job.scratch, job.split.threads, 2, job.left.width)
    out = new_vector(job.split.items, DOUBLE)
    job.out = doubles_of(out)
    run(dot_task, &job, &job.split)
    return out
