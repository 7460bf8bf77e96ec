"""Rows to and from the type that kernels compute in."""
cimport numpy as cnp
from libc.stdint cimport int64_t, uint16_t, uint32_t, uint64_t

from rowtensor._kernels.formats cimport (
    BFLOAT16, FLOAT16, FLOAT32, Format, nearest_bf16, noise_at, stochastic_bf16, stochastic_f16,
)
from rowtensor._kernels.memory cimport new_vector
from rowtensor._kernels.rows cimport Rows, row_at, rows_of
from rowtensor._kernels.simd cimport VECTOR_BYTES, floats, lane_count, load, store, store_f16
from rowtensor._kernels.tasks cimport TASK_ELEMENTS, Split, run, split_into, task_range


cdef void widen(float* target, const uint16_t* source, int64_t count, Format format) noexcept nogil:
    cdef floats x
    cdef int64_t at = 0
    cdef int lanes = VECTOR_BYTES // 4
    while at < count:
        load(&x, source + at, min(count - at, lanes), FLOAT16 if format == FLOAT16 else BFLOAT16)
        store(target + at, x, min(count - at, lanes))
        at += lane_count(x)


cdef void narrow(uint16_t* target, const float* source, int64_t count, Format format) noexcept nogil:
    cdef floats x
    cdef int64_t at = 0
    cdef int lanes = VECTOR_BYTES // 4
    if format == BFLOAT16:
        for at in range(count):
            target[at] = nearest_bf16(source[at])
        return
    while at < count:
        load(&x, source + at, min(count - at, lanes), FLOAT32)
        store_f16(target + at, x, min(count - at, lanes))
        at += lanes


cdef void narrow_stochastically(
    uint16_t* target, const float* source, int64_t count, Format format, uint64_t key, uint64_t first_element
) noexcept nogil:
    cdef int64_t at
    cdef uint32_t counter = <uint32_t>first_element
    key += (first_element >> 32) * 0x9E3779B97F4A7C15ULL
    if format == BFLOAT16:
        for at in range(count):
            target[at] = stochastic_bf16(source[at], noise_at(key, counter + <uint32_t>at))
    else:
        for at in range(count):
            target[at] = stochastic_f16(source[at], noise_at(key, counter + <uint32_t>at))


cdef struct CastJob:
    Split split
    Rows source, target


cdef void cast_task(void* context, int64_t task, int _slot) noexcept nogil:
    cdef CastJob* job = <CastJob*>context
    start, stop = task_range(&job.split, task)
    cdef void* source = row_at(&job.source, start)
    cdef void* target = row_at(&job.target, start)
    if job.target.format == FLOAT32:
        widen(<float*>target, <uint16_t*>source, stop - start, job.source.format)
    else:
        narrow(<uint16_t*>target, <float*>source, stop - start, job.target.format)


def cast_half(cnp.ndarray source not None, cnp.dtype dtype):
    """Convert a contiguous vector between float32 and half precision."""
    cdef CastJob job
    out = new_vector(source.shape[0], dtype)
    job = CastJob(split_into(source.shape[0], TASK_ELEMENTS), rows_of(source), rows_of(out))
    run(cast_task, &job, &job.split)
    return out
