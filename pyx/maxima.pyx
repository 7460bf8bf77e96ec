"""Bags in max mode. The first of equal rows wins, and NaN beats every number."""
cimport numpy as cnp
from libc.stdint cimport int64_t
from libc.string cimport memcpy, memset

from rowtensor._kernels.conversion cimport place_for, read_rows, write_rows
from rowtensor._kernels.formats cimport FLOAT64, real
from rowtensor._kernels.groups cimport Groups, Runs, split_groups, task_groups
from rowtensor._kernels.memory cimport Scratch, buffer_of, indices_of, reserve
from rowtensor._kernels.rows cimport AHEAD, Rows, prefetch_row, rows_of
from rowtensor._kernels.simd cimport either
from rowtensor._kernels.tallies cimport MAX, beats
from rowtensor._kernels.tasks cimport Split, run


cdef struct MaxJob:
    Split split
    Scratch scratch
    Runs runs
    Rows source, out
    int64_t* winners     # for each element of each bag, the entry that it came from
    const int64_t* bags  # of each entry; NULL in the forward pass


cdef inline void find_winners(const MaxJob* job, int64_t bag, char* buffer, real* best) noexcept nogil:
    cdef int64_t entry, j, width = job.source.width
    cdef int64_t start = job.runs.starts[bag], stop = job.runs.starts[bag + 1]
    cdef int64_t* winners = job.winners + bag * width
    cdef const real* row
    for j in range(width):
        winners[j] = start if start < stop else -1
    if start == stop:
        memset(best, 0, width * sizeof(real))
    for entry in range(start, stop):
        prefetch_row(&job.source, job.runs.members[min(entry + AHEAD, job.runs.entries - 1)])
        row = <real*>read_rows(&job.source, job.runs.members[entry], 1, buffer)
        if entry == start:
            memcpy(best, row, width * sizeof(real))
            continue
        for j in range(width):
            winners[j] += (entry - winners[j]) & -<int64_t>beats(row[j], best[j], MAX)
            best[j] = either(beats(row[j], best[j], MAX), row[j], best[j])


cdef inline void sum_where_won(const MaxJob* job, int64_t group, char* buffer, real* total) noexcept nogil:
    """One table row's gradient. The group's members are the entries that name the row."""
    cdef int64_t i, entry, j, width = job.source.width
    cdef const int64_t* winners
    cdef const real* dout
    memset(total, 0, width * sizeof(real))
    for i in range(job.runs.starts[group], job.runs.starts[group + 1]):
        entry = job.runs.members[i]
        winners = job.winners + job.bags[entry] * width
        dout = <real*>read_rows(&job.source, job.bags[entry], 1, buffer)
        for j in range(width):
            total[j] += either(winners[j] == entry, dout[j], <real>0)


cdef inline void max_group(const MaxJob* job, int64_t group, char* buffer, real* out) noexcept nogil:
    if job.bags:
        sum_where_won(job, group, buffer, out)
    else:
        find_winners(job, group, buffer, out)


cdef void max_task(void* context, int64_t task, int slot) noexcept nogil:
    cdef const MaxJob* job = <MaxJob*>context
    cdef char* source = buffer_of(&job.scratch, slot, 0)
    cdef char* out = buffer_of(&job.scratch, slot, 1)
    cdef int64_t group
    first, end = task_groups(&job.runs, &job.split, task)
    for group in range(first, end):
        if job.source.format == FLOAT64:
            max_group(job, group, source, <double*>place_for(&job.out, group, out))
        else:
            max_group(job, group, source, <float*>place_for(&job.out, group, out))
        write_rows(&job.out, group, 1, out, NULL)


def max_bags(
    Groups groups not None, cnp.ndarray source not None, cnp.ndarray out not None,
    cnp.ndarray winners not None, cnp.ndarray bags,
):
    """Write the maximum of each bag of `source` to `out`, and fill `winners`.

    With `bags` it is the backward pass: `source` is dout, and `groups` has the entries by table row.
    """
    cdef MaxJob job
    job.runs, job.source, job.out = groups.runs, rows_of(source), rows_of(out)
    job.winners, job.bags = indices_of(winners), indices_of(bags)
    job.split = split_groups(&job.runs, job.source.width)
    _memory = reserve(&job.scratch, job.split.threads, 2, job.source.width)
    run(max_task, &job, &job.split)
