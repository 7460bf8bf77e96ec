# Declarations for simd.h and half.h. Cython takes a vector for a number, and C does the arithmetic by lane.
from libc.stdint cimport int64_t, uint16_t, uint32_t, uint64_t


cdef extern from "simd.h" nogil:
    ctypedef enum Kind:
        FLOAT32
        FLOAT64
        FLOAT16
        BFLOAT16
        OTHER

    enum:
        VECTOR_BYTES

    ctypedef float floats
    ctypedef double doubles


ctypedef fused vector:
    floats
    doubles

ctypedef fused real:
    float
    double


cdef extern from "simd.h" nogil:
    void copy_few(char* target, const char* source, int size)
    void stream_bytes(char* target, const char* source, int64_t size)
    void finish_streaming()
    void store_f16(void* target, floats x, int count)
    uint16_t nearest_bf16(float x)
    uint16_t stochastic_bf16(float x, uint32_t noise)
    uint16_t stochastic_f16(float x, uint32_t noise)
    uint32_t noise_at(uint64_t key, uint32_t counter)
    void prefetch "__builtin_prefetch"(const void* address)

    # Macros for either vector type. Cython cannot declare those, so the functions below give them types.
    void simd_load(...)
    void simd_store(...)
    void simd_fill(...)
    double simd_root(...)
    double simd_power(...)
    double simd_if_less(...)
    double simd_either(...)
    double simd_dot(...)


cdef inline int lane_count(vector _x) noexcept nogil:
    return VECTOR_BYTES // (4 if vector is floats else 8)


cdef inline void load(vector* x, const void* source, int count, Kind kind) noexcept nogil:
    simd_load(x, source, count, kind)


cdef inline void store(void* target, vector x, int count) noexcept nogil:
    simd_store(target, x, count)


cdef inline void fill(vector* x, double value) noexcept nogil:
    simd_fill(x, value)


cdef inline vector root(vector x) noexcept nogil:
    return <vector>simd_root(x)


cdef inline vector power(vector x, vector exponent) noexcept nogil:
    return <vector>simd_power(x, exponent)


cdef inline vector if_less(vector a, vector b, vector then, vector otherwise) noexcept nogil:
    return <vector>simd_if_less(a, b, then, otherwise)


cdef inline real either(bint first, real a, real b) noexcept nogil:
    return <real>simd_either(first, a, b)


cdef inline real dot(const real* a, const real* b, int64_t count) noexcept nogil:
    return <real>simd_dot(a, b, count)
