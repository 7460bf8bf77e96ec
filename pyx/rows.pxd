# An array seen as rows, in any layout.
cimport numpy as cnp
from libc.stdint cimport int64_t

from rowtensor._kernels.formats cimport Format, bytes_of, computed_format
from rowtensor._kernels.memory cimport LINE
from rowtensor._kernels.simd cimport GAINS_FROM_BURSTS, prefetch

cdef enum:
    AHEAD = 16  # rows between a prefetch and its use
    BLOCK_BYTES = 2048
    MOST_BLOCK_ROWS = 32
    RUN_ELEMENTS = 1024  # of a contiguous array, taken at once


cdef struct Rows:
    char* data
    int64_t count, width, stride, itemsize, row_bytes
    Format format
    bint packed      # the elements of a row are adjacent, aligned and in native byte order
    bint direct      # packed, and already of the type that kernels compute in
    bint contiguous  # packed, and each row follows the last
    # To find the elements of a row that is not packed:
    int ndim, swapped_bytes
    cnp.npy_intp* shape
    cnp.npy_intp* strides


cdef Format format_of(cnp.ndarray array) noexcept
cdef Rows rows_of(cnp.ndarray array) noexcept
cdef bint worth_streaming(cnp.ndarray out, int64_t row_bytes) noexcept
# By value: a `Rows` whose address left its module could no longer stay in the registers of a loop.
cdef void move_scattered(Rows rows, int64_t row, char* packed, bint into_array) noexcept nogil


cdef inline char* row_at(const Rows* rows, int64_t row) noexcept nogil:
    return rows.data + row * rows.stride


cdef inline int64_t computed_bytes(const Rows* rows) noexcept nogil:
    return rows.width * bytes_of(computed_format(rows.format))


cdef inline int64_t rows_per_block(const Rows* rows) noexcept nogil:
    """How many scattered rows to take at once, while the next as many are fetched."""
    return min(max(BLOCK_BYTES // max(rows.row_bytes, 1), 1), MOST_BLOCK_ROWS)


cdef inline void prefetch_bytes(const char* start, int64_t size) noexcept nogil:
    """The number of lines that this fetches depends on the size alone, so its loop predicts well."""
    cdef int64_t at = LINE
    prefetch(start)
    if size <= 8:  # one aligned element lies in one line
        return
    size = min(size, 16 * LINE)  # further on, the hardware has caught up
    while at < size:
        prefetch(start + at)
        at += LINE
    prefetch(start + size - 1)


cdef inline void prefetch_row(const Rows* rows, int64_t row) noexcept nogil:
    prefetch_bytes(row_at(rows, row), rows.row_bytes)


cdef inline void prefetch_heads(
    const Rows* rows, const int64_t* numbers, int64_t start, int64_t stop
) noexcept nogil:
    """Fetch the first line of several rows in one burst, well before the rest, on processors that gain."""
    cdef int64_t i
    if GAINS_FROM_BURSTS:
        for i in range(start, stop):
            prefetch(row_at(rows, numbers[i]))
