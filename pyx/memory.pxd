# Aligned arrays and scratch space.
cimport numpy as cnp
from libc.stdint cimport int64_t

cdef enum:
    LINE = 64  # bytes in a cache line

cdef cnp.dtype BYTE, INDEX, DOUBLE


cdef struct Scratch:
    # `buffers` working rows for each thread.
    char* data
    int64_t buffer_bytes, buffers


cdef cnp.ndarray new_vector(cnp.npy_intp length, cnp.dtype dtype)
cdef cnp.ndarray new_rows(cnp.npy_intp count, cnp.ndarray like, cnp.dtype dtype)
cdef cnp.ndarray reserve(Scratch* scratch, int threads, int buffers, int64_t width)


cdef inline char* buffer_of(const Scratch* scratch, int slot, int number) noexcept nogil:
    return scratch.data + (slot * scratch.buffers + number) * scratch.buffer_bytes


cdef inline cnp.ndarray frozen(cnp.ndarray array):
    cnp.PyArray_CLEARFLAGS(array, cnp.NPY_ARRAY_WRITEABLE)
    return array


cdef inline int64_t* indices_of(cnp.ndarray array) noexcept:
    return NULL if array is None else <int64_t*>array.data


cdef inline double* doubles_of(cnp.ndarray array) noexcept:
    return NULL if array is None else <double*>array.data
