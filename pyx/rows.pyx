"""An array seen as rows, in any layout."""
cimport numpy as cnp
from libc.stdint cimport int64_t

from rowtensor._kernels.formats cimport (
    BFLOAT16, FLOAT16, FLOAT32, FLOAT64, INT32, INT64, OTHER, Format, computed_format,
)
from rowtensor._kernels.memory cimport LINE
from rowtensor._kernels.simd cimport copy_few

cdef int bfloat16_number = cnp.NPY_NOTYPE  # learned from the first such array: ml_dtypes is slow to import


cdef Format format_of(cnp.ndarray array) noexcept:
    global bfloat16_number
    cdef int number = cnp.PyArray_TYPE(array)
    if number == cnp.NPY_FLOAT32:
        return FLOAT32
    if number == cnp.NPY_FLOAT64:
        return FLOAT64
    if number == cnp.NPY_FLOAT16:
        return FLOAT16
    if cnp.PyArray_ISSIGNED(array):  # C has several names for each of these
        size = cnp.PyArray_ITEMSIZE(array)
        return INT64 if size == 8 else INT32 if size == 4 else OTHER
    if number != bfloat16_number and cnp.PyArray_ISUSERDEF(array):
        scalar = array.dtype.type
        if scalar.__name__ == "bfloat16" and scalar.__module__ == "ml_dtypes":
            bfloat16_number = number
    return BFLOAT16 if number == bfloat16_number else OTHER


cdef Rows rows_of(cnp.ndarray array) noexcept:
    cdef Rows rows
    rows.data, rows.count, rows.stride = array.data, array.shape[0], array.strides[0]
    rows.ndim, rows.shape, rows.strides = array.ndim, array.shape, array.strides
    rows.format, rows.itemsize = format_of(array), cnp.PyArray_ITEMSIZE(array)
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
    rows.direct = rows.packed and rows.format == computed_format(rows.format)
    rows.contiguous = rows.packed and rows.stride == rows.row_bytes
    return rows


def is_packed(cnp.ndarray array not None):
    """Whether the kernels that sum and compare can read the rows of `array` where they lie."""
    return rows_of(array).packed


cdef bint worth_streaming(cnp.ndarray out, int64_t row_bytes) noexcept:
    """Whether to write a new array past the cache. Beyond this size it would not stay there anyway."""
    return cnp.PyArray_NBYTES(out) >= 1 << 23 and row_bytes % 16 == 0 and <int64_t>out.data % LINE == 0


cdef void move_scattered(Rows rows, int64_t row, char* packed, bint into_array) noexcept nogil:
    """Copy a row that is not packed into a buffer, or back."""
    cdef int64_t column, rest, byte, twin
    cdef int axis
    cdef char* element
    for column in range(rows.width):
        element, rest = row_at(&rows, row), column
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
