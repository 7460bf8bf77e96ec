# An array seen as rows, in any layout, and its conversion to and from the type that kernels compute in:
# float64 for float64, and float32 for the rest.
cimport numpy as cnp
from libc.stdint cimport int64_t, uint16_t, uint32_t, uint64_t
from libc.string cimport memcpy
from simd cimport (
    BFLOAT16, FLOAT16, FLOAT32, FLOAT64, OTHER, VECTOR_BYTES, Kind, copy_few, floats, lane_count, load,
    nearest_bf16, noise_at, prefetch, stochastic_bf16, stochastic_f16, store, store_f16,
)

import ml_dtypes
import numpy as np

cdef int BFLOAT16_NUMBER = np.dtype(ml_dtypes.bfloat16).num

cdef enum:
    AHEAD = 16  # rows between a prefetch and its use
    BLOCK_BYTES = 2048
    MOST_BLOCK_ROWS = 32


cdef struct Rows:
    char* data
    int64_t count, width, stride, itemsize, row_bytes
    Kind kind
    bint packed      # the elements of a row are adjacent, aligned and in native byte order
    bint direct      # packed, and already of the type that kernels compute in
    bint contiguous  # packed, and each row follows the last
    # To find the elements of a row that is not packed:
    int ndim, swapped_bytes
    cnp.npy_intp* shape
    cnp.npy_intp* strides


cdef Kind kind_of(cnp.ndarray array) noexcept:
    cdef int number = cnp.PyArray_TYPE(array)
    if number == cnp.NPY_FLOAT32:
        return FLOAT32
    if number == cnp.NPY_FLOAT64:
        return FLOAT64
    if number == cnp.NPY_FLOAT16:
        return FLOAT16
    return BFLOAT16 if number == BFLOAT16_NUMBER else OTHER


cdef Rows rows_of(cnp.ndarray array) noexcept:
    cdef Rows rows
    rows.data, rows.count, rows.stride = array.data, array.shape[0], array.strides[0]
    rows.ndim, rows.shape, rows.strides = array.ndim, array.shape, array.strides
    rows.kind, rows.itemsize = kind_of(array), cnp.PyArray_ITEMSIZE(array)
    rows.swapped_bytes = 0
    if cnp.PyArray_ISBYTESWAPPED(array):
        rows.swapped_bytes = rows.itemsize // 2 if cnp.PyArray_ISCOMPLEX(array) else rows.itemsize
    rows.packed = cnp.PyArray_ISALIGNED(array) and not rows.swapped_bytes
    rows.width = 1
    for axis in reversed(range(1, rows.ndim)):
        if rows.shape[axis] > 1 and rows.strides[axis] != rows.width * rows.itemsize:
            rows.packed = False
        rows.width *= rows.shape[axis]
    rows.row_bytes = rows.width * rows.itemsize
    rows.packed |= rows.width == 0 or rows.count == 0
    rows.direct = rows.packed and (rows.kind == FLOAT32 or rows.kind == FLOAT64)
    rows.contiguous = rows.packed and rows.stride == rows.row_bytes
    return rows


def is_packed(cnp.ndarray array not None):
    """Whether the kernels that sum and compare can read the rows of `array` where they lie."""
    return rows_of(array).packed


cdef inline char* row_at(const Rows* rows, int64_t row) noexcept nogil:
    return rows.data + row * rows.stride


cdef inline int64_t computed_bytes(const Rows* rows) noexcept nogil:
    return rows.width * (8 if rows.kind == FLOAT64 else 4)


cdef inline void prefetch_tail(const char* start, int64_t size) noexcept nogil:
    """Fetch all lines but the first. Their number depends on the size alone, so the loop predicts well."""
    cdef int64_t at = LINE
    size = min(size, 16 * LINE)  # further on, the hardware has caught up
    while at < size:
        prefetch(start + at)
        at += LINE
    prefetch(start + size - 1)


cdef inline void prefetch_bytes(const char* start, int64_t size) noexcept nogil:
    prefetch(start)
    if size > 8:
        prefetch_tail(start, size)


cdef inline int64_t rows_per_block(const Rows* rows) noexcept nogil:
    """How many scattered rows to take at once, while the next as many are fetched."""
    return min(max(BLOCK_BYTES // max(rows.row_bytes, 1), 1), MOST_BLOCK_ROWS)


cdef inline void prefetch_heads(
    const Rows* rows, const int64_t* numbers, int64_t start, int64_t stop
) noexcept nogil:
    """Fetch the first line of several rows. In one burst, their TLB misses are served side by side."""
    cdef int64_t i
    for i in range(start, stop):
        prefetch(row_at(rows, numbers[i]))


cdef inline void prefetch_row(const Rows* rows, int64_t row) noexcept nogil:
    prefetch_bytes(row_at(rows, row), rows.row_bytes)


cdef bint worth_streaming(cnp.ndarray out, int64_t row_bytes) noexcept:
    """Whether to write a new array past the cache. Beyond this size it would not stay there anyway."""
    return cnp.PyArray_NBYTES(out) >= 1 << 23 and row_bytes % 16 == 0 and <int64_t>out.data % LINE == 0


cdef inline void copy_bytes(char* target, const char* source, int64_t size) noexcept nogil:
    cdef int64_t at = 0
    if size < VECTOR_BYTES:
        copy_few(target, source, size & (VECTOR_BYTES - 1))
        return
    while at < size - VECTOR_BYTES:
        memcpy(target + at, source + at, VECTOR_BYTES)
        at += VECTOR_BYTES
    memcpy(target + size - VECTOR_BYTES, source + size - VECTOR_BYTES, VECTOR_BYTES)


cdef void move_scattered(const Rows* rows, int64_t row, char* packed, bint into_array) noexcept nogil:
    """Copy a row that is not packed into a buffer, or back."""
    cdef int64_t column, rest, byte, twin
    cdef int axis
    cdef char* element
    for column in range(rows.width):
        element, rest = row_at(rows, row), column
        for axis in reversed(range(2, rows.ndim)):
            element += rest % rows.shape[axis] * rows.strides[axis]
            rest //= rows.shape[axis]
        if rows.ndim > 1:
            element += rest * rows.strides[1]
        if rows.swapped_bytes:
            for byte in range(rows.itemsize):
                twin = byte + rows.swapped_bytes - 1 - 2 * (byte % rows.swapped_bytes)
                if into_array:
                    element[twin] = packed[byte]
                else:
                    packed[byte] = element[twin]
        elif into_array:
            copy_few(element, packed, rows.itemsize)
        else:
            copy_few(packed, element, rows.itemsize)
        packed += rows.itemsize


cdef void widen(float* target, const uint16_t* source, int64_t count, Kind kind) noexcept nogil:
    cdef floats x
    cdef int64_t at = 0
    cdef int lanes = VECTOR_BYTES // 4
    while at < count:
        load(&x, source + at, min(count - at, lanes), FLOAT16 if kind == FLOAT16 else BFLOAT16)
        store(target + at, x, min(count - at, lanes))
        at += lane_count(x)


cdef void narrow(uint16_t* target, const float* source, int64_t count, Kind kind) noexcept nogil:
    cdef floats x
    cdef int64_t at = 0
    cdef int lanes = VECTOR_BYTES // 4
    if kind == BFLOAT16:
        for at in range(count):
            target[at] = nearest_bf16(source[at])
        return
    while at < count:
        load(&x, source + at, min(count - at, lanes), FLOAT32)
        store_f16(target + at, x, min(count - at, lanes))
        at += lanes


cdef void narrow_stochastically(
    uint16_t* target, const float* source, int64_t count, Kind kind, uint64_t key, uint64_t first_element
) noexcept nogil:
    cdef int64_t at
    cdef uint32_t counter = <uint32_t>first_element
    key += (first_element >> 32) * 0x9E3779B97F4A7C15ULL
    if kind == BFLOAT16:
        for at in range(count):
            target[at] = stochastic_bf16(source[at], noise_at(key, counter + <uint32_t>at))
    else:
        for at in range(count):
            target[at] = stochastic_f16(source[at], noise_at(key, counter + <uint32_t>at))


cdef inline char* upper_half(const Rows* rows, char* buffer) noexcept nogil:
    # Scratch has eight bytes an element, so a half-precision row fits behind its float32 form.
    return buffer + rows.width * 4


cdef inline char* read_rows(const Rows* rows, int64_t row, int64_t count, char* buffer) noexcept nogil:
    """The rows in the computed type: in place if possible, else in `buffer`. Several must be contiguous."""
    cdef char* stored = row_at(rows, row)
    if rows.direct:
        return stored
    if rows.itemsize > 2:
        move_scattered(rows, row, buffer, False)
        return buffer
    if not rows.packed:
        stored = upper_half(rows, buffer)
        move_scattered(rows, row, stored, False)
    widen(<float*>buffer, <uint16_t*>stored, count * rows.width, rows.kind)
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
    if rows.itemsize == 2:
        stored = row_at(rows, row) if rows.packed else upper_half(rows, buffer)
        if rounding_key:
            narrow_stochastically(
                <uint16_t*>stored, <float*>buffer, count * rows.width, rows.kind, rounding_key[0],
                row * rows.width,
            )
        else:
            narrow(<uint16_t*>stored, <float*>buffer, count * rows.width, rows.kind)
    if not rows.packed:
        move_scattered(rows, row, stored, True)


cdef struct CastJob:
    Split split
    Rows source, target


cdef void cast_task(void* context, int64_t task, int _slot) noexcept nogil:
    cdef CastJob* job = <CastJob*>context
    start, stop = task_range(&job.split, task)
    cdef void* source = row_at(&job.source, start)
    cdef void* target = row_at(&job.target, start)
    if job.target.kind == FLOAT32:
        widen(<float*>target, <uint16_t*>source, stop - start, job.source.kind)
    else:
        narrow(<uint16_t*>target, <float*>source, stop - start, job.target.kind)


def cast_half(cnp.ndarray source not None, cnp.dtype dtype):
    """Convert a contiguous vector between float32 and half precision."""
    cdef CastJob job
    out = new_vector(source.shape[0], dtype)
    job = CastJob(split_into(source.shape[0], TASK_ELEMENTS), rows_of(source), rows_of(out))
    run(cast_task, &job, &job.split)
    return out
