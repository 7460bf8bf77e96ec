"""The two loops that every number of a click log goes through: from text to a value, and on to its range."""
from libc.math cimport NAN, fabs
from libc.stdint cimport int32_t, int64_t, uint8_t, uint64_t

ctypedef fused offset:
    int32_t
    int64_t

cdef enum:
    RECENT_BITS = 11
    EXACT_DIGITS = 15  # these and their power of ten are exact as doubles, so their quotient is rounded once

cdef double[EXACT_DIGITS + 1] POWERS = [
    1e0, 1e1, 1e2, 1e3, 1e4, 1e5, 1e6, 1e7, 1e8, 1e9, 1e10, 1e11, 1e12, 1e13, 1e14, 1e15
]


cdef inline bint parse(const uint8_t* cell, int64_t length, double* value) noexcept nogil:
    cdef bint is_negative = cell[0] == c"-"
    cdef int64_t i, point = -1
    cdef uint64_t digits = 0
    cdef uint8_t digit
    for i in range(is_negative, length):
        digit = cell[i] - c"0"
        if digit < 10:
            digits = 10 * digits + digit
        elif cell[i] == c"." and point < 0:
            point = i
        else:
            return False
    if not 1 <= length - is_negative - (point >= 0) <= EXACT_DIGITS:
        return False
    value[0] = <int64_t>digits if point < 0 else <int64_t>digits / POWERS[length - 1 - point]
    if is_negative:
        value[0] = -value[0]
    return True


def parse_plain(const offset[::1] offsets, const uint8_t[::1] text, double[::1] values):
    """Fill `values` from cells such as -12.5, with NaN for empty ones. Return False at any other cell."""
    if offsets.shape[0] != values.shape[0] + 1:
        raise ValueError(f"{values.shape[0]} values need one more offset, got {offsets.shape[0]}")
    cdef int64_t i, start, stop
    cdef bint is_plain = True
    with nogil:
        for i in range(values.shape[0]):
            start, stop = offsets[i], offsets[i + 1]
            if start == stop:
                values[i] = NAN
            elif not (0 <= start < stop <= text.shape[0] and parse(&text[start], stop - start, &values[i])):
                is_plain = False
                break
    return is_plain


cdef inline int64_t place_of(double value, const double* knots, int64_t count) noexcept nogil:
    if value != value:
        return 2 * count - 1
    cdef int64_t half, near, above = 0, left = count
    while left > 1:
        half = left >> 1
        above += half * (knots[above + half - 1] < value)
        left -= half
    if knots[above] == value:
        return 2 * above + 1
    # A trip through float32, in training or since, would put an edge on its wrong side.
    cdef float rounded = <float>value
    near = above
    while near and <float>knots[near - 1] == rounded:
        near -= 1
    cdef double knot = knots[near]
    if <float>knot == rounded and fabs(knot) < 1 << 24 and (knot == rounded or value == rounded):
        return 2 * near + 1
    return 2 * above


cdef void place_all(
    const double* values, int64_t length, const double* knots, int64_t count, int64_t first, int64_t* places
) noexcept nogil:
    """Most columns repeat their values, and a search takes far longer than a look at the recent ones."""
    cdef uint64_t recent[1 << RECENT_BITS]
    cdef int64_t recent_places[1 << RECENT_BITS]
    cdef int bits = RECENT_BITS if length >> RECENT_BITS else 1
    cdef int64_t i, at, of_zero = 2 * first + place_of(0, knots, count)
    for i in range(1 << bits):
        recent[i], recent_places[i] = 0, of_zero
    for i in range(length):
        pattern = (<const uint64_t*>values)[i]
        at = ((pattern ^ (pattern >> 32)) * 0x9E3779B97F4A7C15ULL) >> (64 - bits)
        if recent[at] != pattern:
            recent[at], recent_places[at] = pattern, 2 * first + place_of(values[i], knots, count)
        places[i] = recent_places[at]


def find_places(
    const double[:, ::1] values, const double[::1] knots, const int64_t[::1] starts, int64_t[:, ::1] places
):
    """Place row i of `values` among the ascending `knots[starts[i]:starts[i + 1]]`, which end in infinity.

    A value at knot k has the place 2k + 1, and one just below it 2k. NaN counts as infinity.
    """
    cdef int64_t field, first, count
    if starts.shape[0] <= values.shape[0] or (places.shape[0], places.shape[1]) != (
        values.shape[0], values.shape[1]
    ):
        raise ValueError("values, starts and places differ in their shapes")
    for field in range(values.shape[0]):
        if not 0 <= starts[field] < starts[field + 1] <= knots.shape[0]:
            raise ValueError(f"field {field} has no knots")
    with nogil:
        for field in range(values.shape[0]):
            first, count = starts[field], starts[field + 1] - starts[field]
            place_all(&values[field, 0], values.shape[1], &knots[first], count, first, &places[field, 0])
