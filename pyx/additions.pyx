"""Adding a few rows to a table, where sorting them and planning an `Update` would be most of the work."""
cimport cython
cimport numpy as cnp
from libc.stdint cimport int16_t, int64_t, uint64_t
from libc.string cimport memcpy, memset

from rowtensor._kernels.formats cimport FLOAT32, FLOAT64, INT64, real
from rowtensor._kernels.memory cimport BYTE, new_vector
from rowtensor._kernels.rows cimport Rows, format_of, prefetch_row, row_at, rows_of

cdef enum:
    MOST_ENTRIES = 1023  # `Update` sums a longer run in chunks, and so gives other bits
    MOST_ELEMENTS = 32768  # with more, threads gain
    SLOTS = 4096

cdef uint64_t GOLDEN_RATIO = 0x9E3779B97F4A7C15


cdef inline void add_scaled(real* target, const real* source, real factor, int64_t width) noexcept nogil:
    cdef int64_t i
    for i in range(width):
        target[i] += factor * source[i]


cdef inline void add_row(const Rows* like, char* target, const char* source, double factor) noexcept nogil:
    if like.format == FLOAT64:
        add_scaled(<double*>target, <const double*>source, factor, like.width)
    else:
        add_scaled(<float*>target, <const float*>source, <float>factor, like.width)


@cython.final
cdef class Addition:
    """The distinct rows of a gradient and their sums, in memory of its own. `short_addition` makes it."""

    cdef Rows table
    cdef int64_t count
    cdef int64_t* rows
    cdef char* sums
    cdef double factor
    cdef cnp.ndarray owner, memory

    cdef bint sum_entries(self, const int64_t* ids, const Rows* values) noexcept:
        """Add up duplicates in their order, through a hash table. False if an id is out of range."""
        cdef int16_t places[SLOTS]  # in `rows`; -1 for a free slot
        cdef int64_t i, row, slot, size = self.table.row_bytes
        memset(places, -1, sizeof(places))
        for i in range(values.count):
            row = ids[i]
            if not 0 <= row < self.table.count:
                return False
            slot = (<uint64_t>row * GOLDEN_RATIO >> 52) % SLOTS
            while places[slot] >= 0 and self.rows[places[slot]] != row:
                slot = (slot + 1) % SLOTS
            if places[slot] >= 0:
                add_row(&self.table, self.sums + places[slot] * size, row_at(values, i), 1)
            else:
                prefetch_row(&self.table, row)
                places[slot], self.rows[self.count] = self.count, row
                memcpy(self.sums + self.count * size, row_at(values, i), size)
                self.count += 1
        return True

    def apply(self):
        """Write to the table. This can't fail."""
        cdef int64_t i, size = self.table.row_bytes
        for i in range(self.count):
            add_row(&self.table, row_at(&self.table, self.rows[i]), self.sums + i * size, self.factor)


def short_addition(
    cnp.ndarray table not None, cnp.ndarray ids not None, cnp.ndarray values not None, double factor
):
    """Prepare `table[ids] += factor * values`, with the result of an `Update`. `ids` may have any shape.

    Unlike other kernels this checks its operands. It returns None for any that are bad, unusual or large.
    """
    if not (table.ndim and values.ndim and cnp.PyArray_ISWRITEABLE(table)):
        return None
    cdef Rows target = rows_of(table), source = rows_of(values)
    if not (
        target.format in (FLOAT32, FLOAT64) and target.packed and source.packed
        and source.format == target.format and source.width == target.width
        and source.count <= MOST_ENTRIES and 0 < source.count * source.width <= MOST_ELEMENTS
        and format_of(ids) == INT64 and cnp.PyArray_ISCARRAY_RO(ids) and cnp.PyArray_SIZE(ids) == source.count
    ):
        return None
    cdef Addition addition = Addition.__new__(Addition)
    addition.table, addition.owner, addition.factor = target, table, factor
    addition.memory = new_vector(source.count * (sizeof(int64_t) + target.row_bytes), BYTE)
    addition.rows = <int64_t*>addition.memory.data
    addition.sums = <char*>(addition.rows + source.count)
    return addition if addition.sum_entries(<int64_t*>ids.data, &source) else None
