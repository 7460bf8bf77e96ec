# distutils: define_macros=NPY_TARGET_VERSION=NPY_2_0_API_VERSION
"""The keys of texts, read where Python, NumPy or Arrow keeps them.

Each function fills `keys`, a vector of int64, and returns how many texts it hashed. It stops at one that it
can't. Nobody has checked Arrow's offsets, so here each is compared with the size of its buffer.
"""
cimport numpy as cnp
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_GET_SIZE
from cpython.unicode cimport PyUnicode_AsUTF8String, PyUnicode_DATA, PyUnicode_GET_LENGTH
from libc.stdint cimport int32_t, int64_t, uint8_t, uint32_t, uint64_t
from libc.string cimport memcpy

from rowtensor._kernels.memory cimport BYTE, INDEX, indices_of, new_vector

cnp.import_array()


cdef extern from "xxh3.h" nogil:
    int64_t xxh3(const void* text, uint64_t length)


cdef extern from "Python.h" nogil:
    bint PyUnicode_IS_ASCII(object text)
    Py_buffer* buffer_in "PyMemoryView_GET_BUFFER"(object view)


cdef extern from "numpy/arrayobject.h" nogil:
    ctypedef struct npy_static_string:
        size_t size
        const char* buf
    void* NpyString_acquire_allocator(const void* dtype)
    void NpyString_release_allocator(void* allocator)
    int NpyString_load(void* allocator, const void* packed, npy_static_string* text)


cdef enum:
    FEW = 512  # texts that take less time than it may take to get the GIL back
    VIEW = 16  # bytes in an Arrow view: the length, then a short text, or a prefix, a buffer and an offset
    INLINE = 12


cdef struct Bytes:
    const char* data
    int64_t size


cdef struct Job:
    int64_t* keys
    int64_t count
    const char* items  # texts of one width, or Arrow's offsets or views
    int64_t width, length
    const int64_t* picks  # the item for each key, or NULL for one after another
    const Bytes* buffers
    int64_t buffer_count
    void* helper  # room for one text in UTF-8, or the StringDType


ctypedef int64_t (*Loop)(const Job* job) noexcept nogil


cdef int64_t run_job(Loop loop, const Job* job) noexcept:
    if job.count <= FEW:
        return loop(job)
    with nogil:
        return loop(job)


def hash_objects(list texts not None, cnp.ndarray keys not None):
    """Stops at what is neither bytes nor a string that UTF-8 can encode."""
    cdef int64_t* out = indices_of(keys)
    cdef int64_t i = 0
    while i < min(len(texts), keys.shape[0]):
        text = texts[i]
        if isinstance(text, str) and PyUnicode_IS_ASCII(text):
            out[i] = xxh3(PyUnicode_DATA(text), PyUnicode_GET_LENGTH(text))
        else:
            if isinstance(text, str):
                try:
                    text = PyUnicode_AsUTF8String(text)
                except UnicodeError:
                    break
            elif not isinstance(text, bytes):
                break
            out[i] = xxh3(PyBytes_AS_STRING(text), PyBytes_GET_SIZE(text))
        i += 1
    return i


def hash_numpy_texts(cnp.ndarray texts not None, cnp.ndarray keys not None):
    """`texts` is a contiguous, aligned, native array of kind S, U or T. Stops at a surrogate or a null."""
    cdef Job job = Job(indices_of(keys), keys.shape[0], texts.data, texts.itemsize, 0, NULL, NULL, 0, NULL)
    cdef cnp.ndarray room
    if cnp.PyArray_TYPE(texts) == cnp.NPY_STRING:
        return run_job(hash_padded_bytes, &job)
    if cnp.PyArray_TYPE(texts) == cnp.NPY_UNICODE:
        room = new_vector(job.width, BYTE)
        job.helper = room.data
        return run_job(hash_code_points, &job)
    job.helper = cnp.PyArray_DESCR(texts)
    with nogil:  # even for a few: a thread that holds the allocator may be waiting for the GIL
        job.count = hash_packed_strings(&job)
    return job.count


cdef int64_t hash_padded_bytes(const Job* job) noexcept nogil:
    cdef int64_t i, length
    for i in range(job.count):
        text, length = job.items + i * job.width, job.width
        while length and not text[length - 1]:
            length -= 1
        job.keys[i] = xxh3(text, length)
    return job.count


cdef int64_t hash_code_points(const Job* job) noexcept nogil:
    cdef int64_t i, length
    for i in range(job.count):
        points, length = <const uint32_t*>(job.items + i * job.width), job.width // 4
        while length and not points[length - 1]:
            length -= 1
        length = encode(points, length, <uint8_t*>job.helper)
        if length < 0:
            return i
        job.keys[i] = xxh3(job.helper, length)
    return job.count


cdef inline int64_t encode(const uint32_t* points, int64_t count, uint8_t* out) noexcept nogil:
    """Write UTF-8, and return its length, or -1 if a code point has none."""
    cdef int64_t i, length = 0
    cdef uint32_t point
    cdef int more
    for i in range(count):
        point = points[i]
        if point < 0x80:
            out[length] = point
            length += 1
            continue
        if 0xD800 <= point < 0xE000 or point > 0x10FFFF:
            return -1
        more = 1 + (point >= 0x800) + (point >= 0x10000)
        out[length] = <uint8_t>(0xFF80 >> more | point >> 6 * more)
        length += 1
        while more:
            more -= 1
            out[length] = 0x80 | (point >> 6 * more & 0x3F)
            length += 1
    return length


cdef int64_t hash_packed_strings(const Job* job) noexcept nogil:
    cdef npy_static_string text
    cdef int64_t i = 0
    allocator = NpyString_acquire_allocator(job.helper)
    while i < job.count and NpyString_load(allocator, <const void*>(job.items + i * job.width), &text) == 0:
        job.keys[i] = xxh3(text.buf, text.size)
        i += 1
    NpyString_release_allocator(allocator)
    return i


def hash_arrow_texts(
    list buffers not None, int64_t width, int64_t first, int64_t length, cnp.ndarray picks,
    cnp.ndarray keys not None,
):
    """`buffers` are those of an Arrow array, after its nulls: offsets or views of `width` bytes, and text.

    The array is the `length` items from `first` on. Stops at a pick or a text that is out of bounds.
    """
    held = [memoryview(b"" if buffer is None else buffer) for buffer in buffers]
    cdef cnp.ndarray room = new_vector(2 * len(held), INDEX)
    cdef Bytes* spans = <Bytes*>room.data
    cdef Py_ssize_t i
    for i in range(len(held)):
        spans[i] = Bytes(<const char*>buffer_in(held[i]).buf, buffer_in(held[i]).len)
    if first < 0 or length > spans[0].size // width - first - (width != VIEW):
        return 0
    cdef Job job = Job(
        indices_of(keys), keys.shape[0], spans[0].data + first * width, width, length, indices_of(picks),
        spans + 1, len(held) - 1, NULL,
    )
    return run_job(hash_views if width == VIEW else hash_between_offsets, &job)


cdef inline int64_t integer_at(const char* address, int64_t width) noexcept nogil:
    """Arrow's buffers need not be aligned."""
    cdef int32_t narrow
    cdef int64_t wide
    if width == 4:
        memcpy(&narrow, address, 4)
        return narrow
    memcpy(&wide, address, 8)
    return wide


cdef int64_t hash_between_offsets(const Job* job) noexcept nogil:
    cdef Bytes text = job.buffers[0]
    cdef int64_t i, item, start, end, width = job.width
    for i in range(job.count):
        item = job.picks[i] if job.picks else i
        if not 0 <= item < job.length:
            return i
        start = integer_at(job.items + item * width, width)
        end = integer_at(job.items + (item + 1) * width, width)
        if not 0 <= start <= end <= text.size:
            return i
        job.keys[i] = xxh3(text.data + start, end - start)
    return job.count


cdef int64_t hash_views(const Job* job) noexcept nogil:
    cdef int64_t i, item, length, buffer, start
    for i in range(job.count):
        item = job.picks[i] if job.picks else i
        if not 0 <= item < job.length:
            return i
        view = job.items + item * VIEW
        length = integer_at(view, 4)
        if 0 <= length <= INLINE:
            job.keys[i] = xxh3(view + 4, length)
            continue
        buffer, start = integer_at(view + 8, 4), integer_at(view + 12, 4)
        if not (0 <= buffer < job.buffer_count and 0 <= start <= start + length <= job.buffers[buffer].size):
            return i
        job.keys[i] = xxh3(job.buffers[buffer].data + start, length)
    return job.count
