# The sum of each group's members: a bag's forward pass, and every gradient's backward pass.
cimport numpy as cnp
from libc.stdint cimport int64_t

from rowtensor._kernels.groups cimport Groups, Runs
from rowtensor._kernels.rows cimport Rows


cdef struct Sums:
    Runs runs
    Rows source  # packed
    double scale
    int64_t ahead  # entries between a prefetch and its use
    char* chunks  # the sum of the chunk that starts at entry e is number e // CHUNK


cdef cnp.ndarray prepare_sums(Sums* sums, Groups groups, cnp.ndarray source, double scale)
cdef void sum_chunks(Sums* sums) noexcept
cdef void sum_some_groups(const Sums* sums, int64_t first, int64_t count, char* out) noexcept nogil
