"""Ranges of addresses that cost no memory until they are written to."""
cimport cython
from cpython.buffer cimport PyBuffer_FillInfo
from posix.mman cimport MAP_ANON, MAP_FAILED, MAP_NORESERVE, MAP_PRIVATE, PROT_READ, PROT_WRITE, mmap, munmap


cdef extern from *:
    """
    #ifdef MADV_HUGEPAGE
    #define prefer_huge_pages(start, size) madvise(start, size, MADV_HUGEPAGE)
    #else
    #define prefer_huge_pages(start, size)
    #endif
    """
    void prefer_huge_pages(void* start, size_t size)


@cython.final
cdef class Addresses:
    """A buffer of `size` zero bytes. The system sets no memory aside for it, here or in a forked child."""

    cdef void* start
    cdef Py_ssize_t size

    def __cinit__(self, Py_ssize_t size):
        start = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON | MAP_NORESERVE, -1, 0)
        if start == MAP_FAILED:
            raise MemoryError(f"cannot reserve {size} bytes of addresses")
        self.start, self.size = start, size
        prefer_huge_pages(start, size)

    def __getbuffer__(self, Py_buffer* view, int flags):
        PyBuffer_FillInfo(view, self, self.start, self.size, False, flags)

    def __dealloc__(self):
        if self.start:
            munmap(self.start, self.size)
