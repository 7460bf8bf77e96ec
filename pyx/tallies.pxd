# What a segment reduction keeps of the rows that it has seen, and the result and gradient that follow.
#
# The functions on a cache line write to local arrays first. Those overlap nothing and have a fixed length, so
# the compiler makes bare vector code of the same formulas.
from libc.float cimport DBL_MIN, FLT_MIN
from libc.math cimport INFINITY
from libc.stdint cimport int64_t

from rowtensor._kernels.formats cimport FLOAT32, real
from rowtensor._kernels.memory cimport LINE
from rowtensor._kernels.simd cimport VECTOR_BYTES, either, floats, lane_count, load, store, stream_bytes

cpdef enum Reduction:
    # What an element's tally holds: a value and, but for a sum, a count.
    SUM
    PROD  # the product of the nonzero factors, not finite once it has left the normal range; the zeros
    MAX   # the extreme, where NaN beats every number; how many rows have it
    MIN

cdef enum:
    LINE_FLOATS = 16


cdef inline void copy_line(void* target, const void* source) noexcept nogil:
    """In whole vectors. GCC splits the moves of `copy_bytes`, and a wider load would wait for those."""
    cdef floats x
    cdef int at
    for at in range(LINE // VECTOR_BYTES):
        load(&x, <char*>source + at * VECTOR_BYTES, lane_count(x), FLOAT32)
        store(<char*>target + at * VECTOR_BYTES, x, lane_count(x))


cdef inline bint beats(real x, real best, Reduction reduction) noexcept nogil:
    return (x < best if reduction == MIN else x > best) | ((x != x) & (best == best))


cdef inline bint ties(real x, real best) noexcept nogil:
    return (x == best) | ((x != x) & (best != best))


cdef inline void fold(Reduction reduction, real* value, real* count, real x, real times) noexcept nogil:
    """Merge the tally (x, times) into another."""
    cdef real before = value[0], least = <real>(FLT_MIN if real is float else DBL_MIN), zero = 0
    if reduction == SUM:
        value[0] = before + x
    elif reduction == PROD:
        x *= before
        value[0] = either((-least < x) & (x < least), <real>INFINITY, x)
        count[0] += times
    else:
        count[0] = either(beats(x, before, reduction), times, count[0] + either(ties(x, before), times, zero))
        value[0] = either(beats(x, before, reduction), x, before)


cdef inline void fold_element(Reduction reduction, real* value, real* count, real x) noexcept nogil:
    cdef real zero = 0, one = 1
    if reduction == PROD:
        fold(reduction, value, count, either(x == 0, one, x), either(x == 0, one, zero))
    else:
        fold(reduction, value, count, x, one)


cdef inline void fold_line(Reduction reduction, real* values, real* counts, const real* row) noexcept nogil:
    cdef real new_values[LINE_FLOATS]
    cdef real new_counts[LINE_FLOATS]
    cdef real value, count
    cdef int64_t j
    for j in range(LINE // <int>sizeof(real)):
        value, count = values[j], counts[j]
        fold_element(reduction, &value, &count, row[j])
        new_values[j], new_counts[j] = value, count
    copy_line(values, <real*>new_values)
    if reduction != SUM:
        copy_line(counts, <real*>new_counts)


cdef inline real result_of(Reduction reduction, real value, real count, real if_empty) noexcept nogil:
    if reduction == PROD:
        return either(count == 0, value, value * <real>0)
    return value if reduction == SUM else either(count == 0, if_empty, value)


cdef inline void close_product(real* value, real* count) noexcept nogil:
    """Swap the sign and the zeros, so that the backward pass reads no counts.

    The value turns negative for one zero and 0 for several. The count becomes the sign, which joins `dout`.
    """
    cdef real zero = 0, one = 1, sign = either(value[0] < 0, -one, one)
    value[0] *= sign * either(count[0] == 0, one, either(count[0] == 1, -one, zero))
    count[0] = sign


cdef inline real share_of(Reduction reduction, real dout, real count) noexcept nogil:
    return dout * count if reduction == PROD else dout / count


cdef inline real gradient_of(Reduction reduction, real x, real value, real share) noexcept nogil:
    cdef real zero = 0, one = 1
    if reduction == PROD:
        return share * either((value < 0) == (x == 0), value / either(x == 0, -one, x), zero)
    return either(ties(x, value), share, zero)


cdef inline void gradient_of_line(
    Reduction reduction, real* gradient, const real* row, const real* values, const real* shares, bint streams
) noexcept nogil:
    cdef real line[LINE_FLOATS]
    cdef int64_t j
    for j in range(LINE // <int>sizeof(real)):
        line[j] = gradient_of(reduction, row[j], values[j], shares[j])
    if streams:
        stream_bytes(<char*>gradient, <char*>line, LINE)
    else:
        copy_line(gradient, <real*>line)
