"""Lists of source rows, and their division into tasks of equal cost."""
cimport cython
cimport numpy as cnp
from libc.stdint cimport int64_t

from rowtensor._kernels.memory cimport doubles_of, indices_of
from rowtensor._kernels.tasks cimport Split, split_rows


@cython.final
cdef class Groups:
    """Lists of source rows: the bags of a batch, or the entries of a sparse value by row."""

    def __cinit__(
        self, cnp.ndarray rows, cnp.ndarray starts not None, cnp.ndarray members not None, cnp.ndarray weights
    ):
        self.rows, self.starts, self.members, self.weights = rows, starts, members, weights
        self.runs = Runs(
            starts.shape[0] - 1, members.shape[0], indices_of(rows), indices_of(starts), indices_of(members),
            doubles_of(weights),
        )

    def __reduce__(self):
        return Groups, (self.rows, self.starts, self.members, self.weights)


cdef Split split_groups(const Runs* runs, int64_t width) noexcept nogil:
    # A group costs one unit, and each of its members another.
    return split_rows(runs.count + runs.entries, width)


cdef int64_t group_at_cost(const Runs* runs, int64_t cost) noexcept nogil:
    cdef int64_t low = 0, high = runs.count, middle
    while low < high:
        middle = (low + high) // 2
        if runs.starts[middle] + middle < cost:
            low = middle + 1
        else:
            high = middle
    return low
