# The loop over groups for the reductions in products.pxi and extremes.pxi.
cimport numpy as cnp
from libc.stdint cimport int64_t
from simd cimport FLOAT64, real

cpdef enum Operation:
    PROD
    MAX
    MIN
    SUM_WHERE_WON


cdef struct Reduction:
    Split split
    Scratch scratch
    Operation operation
    Runs runs
    Rows data, out
    Rows dout, gradient  # backward only
    int64_t* winners     # bags only: for each output element, the entry that it came from
    const int64_t* bags


cdef struct Buffers:
    char* data
    char* out
    char* dout
    char* gradient
    double* totals  # TOTALS rows


cdef enum:
    TOTALS = 5


cdef inline Buffers buffers_of(const Reduction* job, int slot) noexcept nogil:
    cdef const Scratch* scratch = &job.scratch
    return Buffers(
        buffer_of(scratch, slot, 0), buffer_of(scratch, slot, 1), buffer_of(scratch, slot, 2),
        buffer_of(scratch, slot, 3), <double*>buffer_of(scratch, slot, 4),
    )


cdef inline char* read_member(const Reduction* job, int64_t entry, Buffers* buffers) noexcept nogil:
    return read_rows(&job.data, job.runs.members[entry], 1, buffers.data)


cdef inline char* fetch_member(const Reduction* job, int64_t entry, Buffers* buffers) noexcept nogil:
    """`read_member` for the first pass over a group, which finds it out of cache."""
    prefetch_member(&job.runs, &job.data, entry)
    return read_member(job, entry, buffers)


cdef inline char* open_gradient(const Reduction* job, int64_t entry, Buffers* buffers) noexcept nogil:
    prefetch_member(&job.runs, &job.gradient, entry)
    return place_for(&job.gradient, job.runs.members[entry], buffers.gradient)


cdef inline void close_gradient(const Reduction* job, int64_t entry, Buffers* buffers) noexcept nogil:
    write_rows(&job.gradient, job.runs.members[entry], 1, buffers.gradient, NULL)


cdef inline void reduce_group(
    const Reduction* job, int64_t group, Buffers* buffers, real* out
) noexcept nogil:
    if job.operation == PROD:
        multiply_members(job, group, buffers, out)
    elif job.operation == SUM_WHERE_WON:
        sum_where_won(job, group, buffers, out)
    else:
        find_extreme(job, group, buffers, out)


cdef void forward_task(void* context, int64_t task, int slot) noexcept nogil:
    cdef Reduction* job = <Reduction*>context
    cdef Buffers buffers = buffers_of(job, slot)
    cdef int64_t group, row
    first, end = task_groups(&job.runs, &job.split, task)
    for group in range(first, end):
        row = row_of_group(&job.runs, group)
        if job.data.kind == FLOAT64:
            reduce_group(job, group, &buffers, <double*>place_for(&job.out, row, buffers.out))
        else:
            reduce_group(job, group, &buffers, <float*>place_for(&job.out, row, buffers.out))
        write_rows(&job.out, row, 1, buffers.out, NULL)


cdef inline void pull_back_group(
    const Reduction* job, int64_t group, Buffers* buffers, real* dout
) noexcept nogil:
    if job.operation == PROD:
        product_gradient(job, group, buffers, dout)
    else:
        share_among_ties(job, group, buffers, dout)


cdef void backward_task(void* context, int64_t task, int slot) noexcept nogil:
    cdef Reduction* job = <Reduction*>context
    cdef Buffers buffers = buffers_of(job, slot)
    cdef int64_t group
    cdef char* dout
    first, end = task_groups(&job.runs, &job.split, task)
    for group in range(first, end):
        dout = read_rows(&job.dout, row_of_group(&job.runs, group), 1, buffers.dout)
        if job.data.kind == FLOAT64:
            pull_back_group(job, group, &buffers, <double*>dout)
        else:
            pull_back_group(job, group, &buffers, <float*>dout)


cdef int run_reduction(
    Reduction* job, task_fn task, Operation operation, Groups groups, cnp.ndarray data, cnp.ndarray out
) except -1:
    job.operation, job.runs, job.data, job.out = operation, groups.runs, rows_of(data), rows_of(out)
    job.split = split_groups(&job.runs, job.data.width)
    _memory = reserve(&job.scratch, job.split.threads, 4 + TOTALS, job.data.width)
    run(task, job, &job.split)
    return 0


def reduce_groups(
    Operation operation, Groups groups not None, cnp.ndarray data not None, cnp.ndarray out not None,
    cnp.ndarray winners=None, cnp.ndarray bags=None,
):
    """Reduce each group into its row of `out`. MAX fills `winners`; SUM_WHERE_WON reads them and `bags`."""
    cdef Reduction job
    job.winners, job.bags = indices_of(winners), indices_of(bags)
    run_reduction(&job, forward_task, operation, groups, data, out)


def pull_back_groups(
    Operation operation, Groups groups not None, cnp.ndarray data not None, cnp.ndarray out not None,
    cnp.ndarray dout not None, cnp.ndarray gradient not None,
):
    """Write the gradient of `reduce_groups` to the rows of `gradient` that are members of a group."""
    cdef Reduction job
    job.dout, job.gradient = rows_of(dout), rows_of(gradient)
    run_reduction(&job, backward_task, operation, groups, data, out)
