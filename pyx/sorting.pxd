# A stable radix sort of keys that pack (row, member), over the row's bits only.
from libc.stdint cimport int64_t, uint64_t

from rowtensor._kernels.tasks cimport Split


cdef struct Keys:
    # Key i is `indices[i] << member_bits | payloads[i]`. Without payloads the member is i.
    const int64_t* indices
    const int64_t* payloads
    int64_t count
    int member_bits, row_bits


cdef int sort_keys(Keys keys, uint64_t* sorted, uint64_t* spare) except -1
cdef Split split_by_thread(int64_t keys, int threads) noexcept nogil


cdef inline int bit_length(uint64_t value) noexcept nogil:
    cdef int bits = 0
    while value >> bits:
        bits += 1
    return bits
