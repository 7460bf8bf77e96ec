# Lists of source rows, and their division into tasks of equal cost.
cimport cython
cimport numpy as cnp
from libc.stdint cimport int64_t

from rowtensor._kernels.tasks cimport Split, task_range


cdef struct Runs:
    # Group g has the members `members[starts[g]:starts[g + 1]]`, which are rows of a source array.
    int64_t count, entries
    const int64_t* rows  # the row that each group stands for; NULL if that is its number
    const int64_t* starts
    const int64_t* members
    const double* weights  # one for each member, or NULL


@cython.final
cdef class Groups:
    cdef readonly cnp.ndarray rows, starts, members, weights
    cdef Runs runs


cdef Split split_groups(const Runs* runs, int64_t width) noexcept nogil
cdef int64_t group_at_cost(const Runs* runs, int64_t cost) noexcept nogil


cdef inline (int64_t, int64_t) task_groups(const Runs* runs, const Split* split, int64_t task) noexcept nogil:
    start, stop = task_range(split, task)
    return group_at_cost(runs, start), group_at_cost(runs, stop)
