# Rows to and from the type that kernels compute in.
from libc.stdint cimport int64_t, uint16_t, uint64_t

from rowtensor._kernels.formats cimport Format, is_half
from rowtensor._kernels.rows cimport Rows, move_scattered, row_at

cdef void widen(float* target, const uint16_t* source, int64_t count, Format format) noexcept nogil
cdef void narrow(uint16_t* target, const float* source, int64_t count, Format format) noexcept nogil
cdef void narrow_stochastically(
    uint16_t* target, const float* source, int64_t count, Format format, uint64_t key, uint64_t first_element
) noexcept nogil


cdef inline char* upper_half(const Rows* rows, char* buffer) noexcept nogil:
    # Scratch has eight bytes an element, so a half-precision row fits behind its float32 form.
    return buffer + rows.width * 4


cdef inline char* read_rows(const Rows* rows, int64_t row, int64_t count, char* buffer) noexcept nogil:
    """The rows in the computed type: in place if possible, else in `buffer`. Several must be contiguous."""
    cdef char* stored = row_at(rows, row)
    if rows.direct:
        return stored
    if not is_half(rows.format):
        move_scattered(rows[0], row, buffer, False)
        return buffer
    if not rows.packed:
        stored = upper_half(rows, buffer)
        move_scattered(rows[0], row, stored, False)
    widen(<float*>buffer, <uint16_t*>stored, count * rows.width, rows.format)
    return buffer


cdef inline char* place_for(const Rows* rows, int64_t row, char* buffer) noexcept nogil:
    """Where to compute a row that `write_rows` will then store."""
    return row_at(rows, row) if rows.direct else buffer


cdef inline void write_rows(
    const Rows* rows, int64_t row, int64_t count, char* buffer, const uint64_t* rounding_key
) noexcept nogil:
    """Store what `read_rows` or `place_for` gave. Without a key, half precision rounds to nearest."""
    cdef char* stored
    if rows.direct:
        return
    stored = buffer
    if is_half(rows.format):
        stored = row_at(rows, row) if rows.packed else upper_half(rows, buffer)
        if rounding_key:
            narrow_stochastically(
                <uint16_t*>stored, <float*>buffer, count * rows.width, rows.format, rounding_key[0],
                row * rows.width,
            )
        else:
            narrow(<uint16_t*>stored, <float*>buffer, count * rows.width, rows.format)
    if not rows.packed:
        move_scattered(rows[0], row, stored, True)
