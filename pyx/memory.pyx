"""Aligned arrays and scratch space.

Freed batch-sized blocks are kept for reuse, because the page faults of a fresh output cost more than the
kernel that fills it.
"""
cimport cython
cimport numpy as cnp
from cpython.buffer cimport PyBuffer_FillInfo
from cpython.ref cimport Py_INCREF
from libc.stdint cimport int64_t, uintptr_t

import numpy as np

cnp.import_array()


cdef extern from *:
    """
    #include <sys/mman.h>
    static void advise_huge_pages(char *start, size_t size) {
    #ifdef MADV_HUGEPAGE
        size_t skipped = -(uintptr_t)start % 65536;
        if (size >= 1 << 22) madvise(start + skipped, size - skipped, MADV_HUGEPAGE);
    #endif
    }
    #ifndef EXACT_ALLOCATIONS
    #define EXACT_ALLOCATIONS 0
    #endif
    """
    void advise_huge_pages(char* start, size_t size)
    bint EXACT_ALLOCATIONS  # for sanitizers, from which padding and reuse would hide a stray access
    object PyArray_NewFromDescr(
        type subtype, cnp.dtype dtype, int ndim, cnp.npy_intp* shape, void* strides, void* data, int flags,
        void* parent,
    )


cdef enum:
    PAGE = 4096
    LEAST_KEPT = 1 << 16
    MOST_KEPT = 1 << 28  # for all kept blocks together
    MOST_BLOCKS = 32
    FEW_ELEMENTS = 2048

cdef list kept_blocks = []  # the oldest first; guarded by the GIL
cdef int64_t kept_bytes = 0
BYTE, INDEX, DOUBLE = np.dtype(np.uint8), np.dtype(np.int64), np.dtype(np.float64)


@cython.final
@cython.no_gc
cdef class Lease:
    """The base of an array on a reusable block, which it hands back when the last view is gone."""

    cdef cnp.ndarray block

    def __getbuffer__(self, Py_buffer* view, int flags):
        PyBuffer_FillInfo(view, self, self.block.data, self.block.shape[0], False, flags)

    def __dealloc__(self):
        global kept_bytes
        if self.block is None:
            return
        kept_blocks.append(self.block)
        kept_bytes += self.block.shape[0]
        while kept_bytes > MOST_KEPT or len(kept_blocks) > MOST_BLOCKS:
            take_block(0)


cdef cnp.ndarray take_block(Py_ssize_t position):
    global kept_bytes
    cdef cnp.ndarray block = kept_blocks.pop(position)
    kept_bytes -= block.shape[0]
    return block


cdef cnp.ndarray new_block(cnp.npy_intp size, bint zeroed):
    cdef cnp.ndarray block
    try:
        if zeroed:
            block = cnp.PyArray_ZEROS(1, &size, cnp.NPY_UINT8, 0)
        else:
            block = cnp.PyArray_EMPTY(1, &size, cnp.NPY_UINT8, 0)
    except MemoryError:
        if not kept_blocks:
            raise
        while kept_blocks:
            take_block(0)
        return new_block(size, zeroed)
    advise_huge_pages(block.data, size)
    return block


cdef cnp.ndarray reusable_block(int64_t size):
    cdef Py_ssize_t position
    for position in reversed(range(len(kept_blocks))):  # the newest is the likeliest to be in cache
        if size <= (<cnp.ndarray>kept_blocks[position]).shape[0] <= size + size // 2:
            return take_block(position)
    return new_block(size + size // 8, False)  # ragged batches vary a little in size


cdef cnp.ndarray allocate(int ndim, cnp.npy_intp* shape, cnp.dtype dtype, bint zeroed):
    cdef double estimate = dtype.itemsize
    cdef int64_t size = dtype.itemsize
    cdef cnp.ndarray block, array
    for axis in range(ndim):
        estimate *= shape[axis]
        size *= shape[axis]
    if estimate > 2.0**62:
        raise MemoryError(f"cannot allocate an array of shape {tuple([shape[i] for i in range(ndim)])}")
    if EXACT_ALLOCATIONS:
        return (np.zeros if zeroed else np.empty)([shape[i] for i in range(ndim)], dtype)
    # NumPy's large arrays start just after a page boundary. A load from one would wait for the last store to
    # an output that is a little further into its page, so ours start in the middle.
    cdef uintptr_t period = LINE if zeroed or size < LEAST_KEPT else PAGE, start = PAGE // 2
    size += period
    if zeroed or not LEAST_KEPT <= size <= MOST_KEPT // 2:
        base = block = new_block(size, zeroed)
    else:
        block = reusable_block(size)
        base = Lease.__new__(Lease)
        (<Lease>base).block = block
    Py_INCREF(dtype)  # NumPy takes over a reference
    array = PyArray_NewFromDescr(
        np.ndarray, dtype, ndim, shape, NULL, block.data + (start - <uintptr_t>block.data) % period,
        cnp.NPY_ARRAY_CARRAY, NULL,
    )
    cnp.set_array_base(array, base)
    return array


cdef cnp.ndarray new_vector(cnp.npy_intp length, cnp.dtype dtype):
    if length >= FEW_ELEMENTS:  # aligning fewer would cost more than using them
        return allocate(1, &length, dtype, False)
    Py_INCREF(dtype)
    return PyArray_NewFromDescr(cnp.ndarray, dtype, 1, &length, NULL, NULL, 0, NULL)


cdef cnp.ndarray new_rows(cnp.npy_intp count, cnp.ndarray like, cnp.dtype dtype):
    """`count` rows, each shaped as a row of `like`."""
    cdef cnp.npy_intp shape[64]
    for axis in range(like.ndim):
        shape[axis] = like.shape[axis]
    shape[0] = count
    return allocate(like.ndim, shape, dtype, False)


def new_array(shape, cnp.dtype dtype, bint zeroed):
    cdef cnp.npy_intp sizes[64]
    if len(shape) > 64 or (shape and min(shape) < 0):
        raise ValueError(f"shape must have at most 64 sizes, none negative, got {shape}")
    for axis in range(len(shape)):
        sizes[axis] = shape[axis]
    return allocate(len(shape), sizes, dtype, zeroed)


def array_at(uintptr_t address, cnp.npy_intp length, cnp.dtype dtype):
    """A vector over memory that the caller keeps alive."""
    Py_INCREF(dtype)
    return PyArray_NewFromDescr(
        cnp.ndarray, dtype, 1, &length, NULL, <void*>address, cnp.NPY_ARRAY_CARRAY, NULL
    )


cdef cnp.ndarray reserve(Scratch* scratch, int threads, int buffers, int64_t width):
    """Point `scratch` at new memory, which lives as long as the array that is returned."""
    cdef cnp.npy_intp shape[3]
    shape[:] = [threads, buffers, (width // 16 + 1) * 16]  # threads stay two cache lines apart
    cdef cnp.ndarray memory = allocate(3, shape, DOUBLE, False)
    scratch[0] = Scratch(memory.data, shape[2] * sizeof(double), buffers)
    return memory
