# Kernels with one output for each id.
cimport numpy as cnp
from libc.stdint cimport int64_t
from libc.string cimport memset
from simd cimport FLOAT64, dot


cdef struct GatherJob:
    Split split
    Rows table
    const int64_t* rows
    char* out


cdef inline void gather_range(GatherJob job, int64_t start, int64_t stop, int64_t size) noexcept nogil:
    cdef int64_t i, row
    for i in range(start - AHEAD, stop):
        if i + AHEAD < stop:
            prefetch_bytes(row_at(&job.table, job.rows[i + AHEAD]), size)
        if i < start:
            continue
        row = job.rows[i]
        if row < 0:
            memset(job.out + i * size, 0, size)
        elif job.table.packed:
            copy_bytes(job.out + i * size, row_at(&job.table, row), size)
        else:
            move_scattered(&job.table, row, job.out + i * size, False)


cdef void gather_task(void* context, int64_t task, int _slot) noexcept nogil:
    cdef GatherJob* job = <GatherJob*>context
    start, stop = task_range(&job.split, task)
    gather_range(job[0], start, stop, job.table.row_bytes)


def gather(cnp.ndarray table not None, cnp.ndarray rows not None, cnp.dtype native_dtype):
    """`table[rows]`, with zeros for a negative row. Any dtype and layout."""
    cdef GatherJob job
    out = new_rows(rows.shape[0], table, native_dtype)
    job.table, job.rows, job.out = rows_of(table), indices_of(rows), out.data
    job.split = split_rows(rows.shape[0], job.table.width)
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
