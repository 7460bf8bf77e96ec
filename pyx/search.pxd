# Binary search.
from libc.stdint cimport int64_t


cdef inline int64_t count_at_most(const int64_t* ascending, int64_t length, int64_t value) noexcept nogil:
    cdef int64_t low = 0, middle
    while low < length:
        middle = (low + length) // 2
        if ascending[middle] <= value:
            low = middle + 1
        else:
            length = middle
    return low
