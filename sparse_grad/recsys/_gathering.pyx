"""A batch of clicks as a small table of its distinct keys: numbering them, and adding up their rows.

Ids are (fields, examples), and the loops take a field at a time, since its few rows stay in the first cache.
"""
from libc.stdint cimport int32_t, int64_t, uint32_t, uint64_t
from libc.string cimport memset

import secrets

import numpy as np

cdef uint64_t FACTOR = secrets.randbits(64) | 1  # so that nobody can choose keys that collide


def number_keys(const int64_t[:, :] keys, int32_t first):
    """Number the distinct keys of each field, from `first` on, in order of appearance.

    Return them, how often each occurs, each key's number, and how many each field has.
    """
    cdef int64_t field, i, key, n_fields = keys.shape[0], length = keys.shape[1]
    if first < 0 or first + n_fields * length >= 2**31:
        raise ValueError(f"a batch holds fewer than 2**31 values, got {n_fields} times {length}")
    cdef int bits = int(2 * length + 1).bit_length()
    found, numbered = np.empty(n_fields * length + 1, np.int64), np.empty((n_fields, length), np.int32)
    counted, tallied = np.empty(n_fields, np.int64), np.empty(len(found), np.int32)
    cdef int32_t[::1] uses = tallied
    cdef int64_t[::1] distinct = found, counts = counted
    cdef int32_t[:, ::1] ids = numbered
    cdef int32_t[::1] slots = np.empty(1 << bits, np.int32)  # a key's place in `distinct`, or 0
    cdef uint64_t at, mask = slots.shape[0] - 1
    cdef int32_t before, count = 0
    with nogil:
        for field in range(n_fields):
            before = count
            memset(&slots[0], 0, slots.shape[0] * sizeof(int32_t))
            for i in range(length):
                key = keys[field, i]
                at = (<uint64_t>key * FACTOR) >> (64 - bits)
                while slots[at] and distinct[slots[at]] != key:
                    at = (at + 1) & mask
                if not slots[at]:
                    count += 1
                    slots[at], distinct[count], uses[count] = count, key, 0
                uses[slots[at]] += 1
                ids[field, i] = first + slots[at] - 1
            counts[field] = count - before
    return found[1 : count + 1], tallied[1 : count + 1], numbered, counted


cdef inline bint add_rows(
    float* table, uint32_t n_rows, const int32_t* ids, int64_t length, float* sums, int64_t width,
    bint to_table,
) noexcept nogil:
    cdef int64_t i, j
    cdef float* source
    cdef float* target
    for i in range(length):
        if <uint32_t>ids[i] >= n_rows:
            return False
        source, target = table + ids[i] * width, sums + i * width
        if to_table:
            source, target = target, source
        for j in range(width):
            target[j] += source[j]
    return True


cdef int add_fields(
    const float[:, ::1] table, const int32_t[:, ::1] ids, const float[:, ::1] sums, bint to_table
) except -1:
    cdef int64_t field, length = ids.shape[1], width = table.shape[1]
    cdef uint32_t n_rows = min(table.shape[0], 2**31)
    if sums.shape[0] != length or sums.shape[1] != width:
        raise ValueError(f"sums must have shape {length, width}, got {sums.shape[0], sums.shape[1]}")
    cdef float* rows = <float*>&table[0, 0]
    cdef float* each = <float*>&sums[0, 0]
    cdef bint are_rows = True
    with nogil:
        for field in range(ids.shape[0]):
            if width == 1:  # the usual widths get loops of their own
                are_rows &= add_rows(rows, n_rows, &ids[field, 0], length, each, 1, to_table)
            elif width == 8:
                are_rows &= add_rows(rows, n_rows, &ids[field, 0], length, each, 8, to_table)
            else:
                are_rows &= add_rows(rows, n_rows, &ids[field, 0], length, each, width, to_table)
    if not are_rows:
        raise IndexError(f"an id is not among the {n_rows} rows of the table")
    return 0


def sum_fields(table, ids):
    """For each example, the sum of its fields' rows of a float32 `table`."""
    sums = np.zeros((ids.shape[1], table.shape[1]), np.float32)
    add_fields(table, ids, sums, False)
    return sums


def spread_to_fields(sums, ids, n_rows):
    """The transpose of `sum_fields`: for each row of the table, the sum over the examples that use it."""
    table = np.zeros((n_rows, sums.shape[1]), np.float32)
    add_fields(table, ids, sums, True)
    return table
