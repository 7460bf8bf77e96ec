"""Cutting lines into columns where nothing is quoted, at several times the speed of a parser."""
from libc.stdint cimport int32_t, int64_t, uint8_t, uint64_t
from libc.string cimport memcpy, memset

import numpy as np

from rowtensor.lowlevel import empty

ctypedef fused offset:
    int32_t
    int64_t


cdef extern from * nogil:
    int trailing_zeros "__builtin_ctzll"(uint64_t bits)


cdef enum:
    WINDOW = 64  # bytes, each with a bit in one word
    SHORT = 16  # bytes that are copied of any cell, since a copy of a fixed size is one instruction
    TILE_CELLS = 4096  # whose text stays in the first cache while each column takes its own


cdef inline uint64_t marks_in(const uint8_t* window, uint8_t separator) noexcept nogil:
    """A bit for each separator and each line feed."""
    cdef uint8_t is_mark[WINDOW]
    cdef uint64_t word, bits = 0
    cdef int i
    for i in range(WINDOW):
        is_mark[i] = (window[i] == separator) | (window[i] == c"\n")
    for i in range(0, WINDOW, 8):
        memcpy(&word, is_mark + i, 8)
        bits |= (word * 0x0102040810204080ULL) >> 56 << i  # the product gathers the eight, if little-endian
    return bits


cdef int64_t find_starts(
    const uint8_t* text, int64_t length, uint8_t separator, int32_t* starts, int64_t most
) noexcept nogil:
    """Note where each cell starts, and the last one ends. Return their number, or stop beyond the `most`."""
    cdef uint8_t last[WINDOW]
    cdef int64_t at = 0, count = 0
    starts[0] = 0
    while at < length and count <= most:
        if at + WINDOW <= length:
            bits = marks_in(text + at, separator)
        else:
            memset(last, 0, WINDOW)
            memcpy(last, text + at, length - at)
            bits = marks_in(last, separator)
        while bits:
            count += 1
            starts[count] = at + trailing_zeros(bits) + 1
            bits &= bits - 1
        at += WINDOW
    return count


cdef bint measure(
    const uint8_t* text, const int32_t* starts, int64_t n_lines, int64_t width, int32_t* sizes
) noexcept nogil:
    """Add up the bytes of each column. Return whether each line ends after `width` cells."""
    cdef int64_t _line, column
    for _line in range(n_lines):
        if text[starts[width] - 1] != c"\n":
            return False
        for column in range(width):
            sizes[column] += starts[column + 1] - starts[column] - 1
        starts += width
    return True


cdef inline void copy_cells(
    const uint8_t* text, int64_t length, const int32_t* starts, int64_t width, int64_t count,
    uint8_t* characters, int32_t* offsets,
) noexcept nogil:
    cdef int64_t i, start, size, end = offsets[0]
    for i in range(count):
        start = starts[i * width]
        size = starts[i * width + 1] - start - 1
        if size <= SHORT and start + SHORT <= length:
            memcpy(characters + end, text + start, SHORT)
        else:
            memcpy(characters + end, text + start, size)
        end += size
        offsets[i + 1] = end


def cut_lines(bytes data not None, uint8_t separator, int64_t width, int64_t n_lines):
    """The offsets and the bytes of each column, or None unless each of the `n_lines` has `width` cells.

    `n_lines` is the number of line feeds.
    """
    cdef const uint8_t* text = data
    cdef int64_t column, line = 0, length = len(data), n_cells = width * n_lines
    if not (min(width, n_lines) > 0 and max(width, n_lines, n_cells) <= length < 1 << 30 and separator):
        return None
    cdef int32_t[::1] starts = empty(n_cells + WINDOW + 1, np.int32), sizes = np.zeros(width, np.int32)
    cdef bint fits
    with nogil:
        fits = find_starts(text, length, separator, &starts[0], n_cells) == n_cells
        fits = fits and starts[n_cells] == length and measure(text, &starts[0], n_lines, width, &sizes[0])
    if not fits:
        return None
    cdef int64_t[::1] firsts = np.append(0, np.cumsum(np.add(sizes, SHORT), dtype=np.int64))
    all_characters, all_offsets = empty(firsts[width], np.uint8), empty((width, n_lines + 1), np.int32)
    all_offsets[:, 0] = 0
    cdef uint8_t[::1] characters = all_characters
    cdef int32_t[:, ::1] offsets = all_offsets
    cdef int64_t height = max(TILE_CELLS // width, 16)
    with nogil:
        while line < n_lines:
            for column in range(width):
                copy_cells(
                    text, length, &starts[line * width + column], width, min(height, n_lines - line),
                    &characters[firsts[column]], &offsets[column, line],
                )
            line += height
    return [(all_offsets[at], all_characters[firsts[at] : firsts[at] + sizes[at]]) for at in range(width)]


def short_cells(const offset[::1] offsets, uint64_t longest):
    """The places of the cells that have from 1 to `longest` bytes."""
    places = np.empty(offsets.shape[0], np.int64)
    cdef int64_t[::1] found = places
    cdef int64_t i, count = 0
    for i in range(offsets.shape[0] - 1):
        found[count] = i
        count += <uint64_t>offsets[i + 1] - <uint64_t>offsets[i] - 1 < longest
    return places[:count]
