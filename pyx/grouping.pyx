"""Grouping entries by row, so that each row has one owner and one order of summation."""
cimport numpy as cnp
from libc.stdint cimport int64_t, uint64_t

from rowtensor._kernels.groups cimport Groups
from rowtensor._kernels.memory cimport DOUBLE, INDEX, doubles_of, frozen, indices_of, new_vector
from rowtensor._kernels.sorting cimport Keys, bit_length, sort_keys, split_by_thread
from rowtensor._kernels.tasks cimport Split, run, task_range, usable_threads


cdef struct ListJob:
    Split split
    const uint64_t* keys
    int member_bits
    int64_t* firsts  # by task: how many groups open in it, and then how many open before it
    const int64_t* source_rows
    const double* weights
    int64_t* rows
    int64_t* starts
    int64_t* members
    double* sorted_weights


cdef void count_groups_task(void* context, int64_t task, int _slot) noexcept nogil:
    cdef ListJob job = (<ListJob*>context)[0]
    start, stop = task_range(&job.split, task)
    cdef int64_t i, count = start == 0
    for i in range(max(start, 1), stop):
        count += (job.keys[i] ^ job.keys[i - 1]) >> job.member_bits != 0
    job.firsts[task] = count


cdef void list_groups_task(void* context, int64_t task, int _slot) noexcept nogil:
    cdef ListJob job = (<ListJob*>context)[0]
    cdef int64_t i, group = job.firsts[task], end = job.firsts[task + 1]
    cdef uint64_t mask = (<uint64_t>1 << job.member_bits) - 1
    start, stop = task_range(&job.split, task)
    for i in range(start, stop):
        job.members[i] = job.keys[i] & mask
    if job.weights:
        for i in range(start, stop):
            job.sorted_weights[i] = job.weights[job.members[i]]
    if job.source_rows:
        for i in range(start, stop):
            job.members[i] = job.source_rows[job.members[i]]
    if start == 0:
        job.rows[0], job.starts[0] = job.keys[0] >> job.member_bits, 0
        group = start = 1
    cdef uint64_t row, previous = job.keys[start - 1] >> job.member_bits
    while group < end:  # each key is written as if it opened a group, which spares a branch
        row = job.keys[start] >> job.member_bits
        job.rows[group], job.starts[group] = row, start
        group += row != previous
        start, previous = start + 1, row


def group_by_row(
    cnp.ndarray indices not None, int64_t row_count, cnp.ndarray source_rows, int64_t source_count,
    cnp.ndarray weights,
):
    """Group entries by their index, keeping their order. Entry i stands for `source_rows[i]`, or for i.

    Returns None if a row and a member do not fit one key together.
    """
    cdef ListJob job
    cdef int64_t task, count = 0, entries = indices.shape[0]
    # A key carries its source row at once, unless its position is needed to find its weight.
    cdef bint carries_source = source_rows is not None and weights is None
    cdef Keys keys
    keys.indices, keys.payloads = indices_of(indices), indices_of(source_rows if carries_source else None)
    keys.count, keys.row_bits = entries, bit_length(max(row_count - 1, 1))
    keys.member_bits = bit_length(source_count if carries_source else entries)
    if keys.row_bits + keys.member_bits > 63:
        return None
    sorted_keys, members = new_vector(entries, INDEX), new_vector(entries, INDEX)
    sort_keys(keys, <uint64_t*>sorted_keys.data, <uint64_t*>members.data)

    job.split = split_by_thread(entries, usable_threads())
    job.keys, job.member_bits = <uint64_t*>sorted_keys.data, keys.member_bits
    firsts = new_vector(job.split.tasks + 1, INDEX)
    job.firsts = indices_of(firsts)
    run(count_groups_task, &job, &job.split)
    for task in range(job.split.tasks):
        job.firsts[task], count = count, count + job.firsts[task]
    job.firsts[job.split.tasks] = count

    rows, starts = new_vector(count, INDEX), new_vector(count + 1, INDEX)
    sorted_weights = None if weights is None else new_vector(entries, DOUBLE)
    job.source_rows, job.weights = indices_of(None if carries_source else source_rows), doubles_of(weights)
    job.rows, job.starts, job.members = indices_of(rows), indices_of(starts), indices_of(members)
    job.sorted_weights = doubles_of(sorted_weights)
    job.starts[count] = entries
    run(list_groups_task, &job, &job.split)
    return Groups(frozen(rows), starts, members, sorted_weights)
