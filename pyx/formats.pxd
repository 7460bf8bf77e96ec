# The formats in which values are stored. Kernels compute in a `real`: float64 for float64, else float32.
from libc.stdint cimport uint16_t, uint32_t, uint64_t


cdef extern from "formats.h" nogil:
    ctypedef enum Format:
        FLOAT32
        FLOAT64
        FLOAT16
        BFLOAT16
        INT32
        INT64
        OTHER

    uint16_t nearest_bf16(float x)
    uint16_t stochastic_bf16(float x, uint32_t noise)
    uint16_t stochastic_f16(float x, uint32_t noise)
    uint32_t noise_at(uint64_t key, uint32_t counter)


ctypedef fused real:
    float
    double


cdef inline bint is_half(Format format) noexcept nogil:
    return format == FLOAT16 or format == BFLOAT16


cdef inline Format computed_format(Format stored) noexcept nogil:
    return FLOAT64 if stored == FLOAT64 else FLOAT32


cdef inline int bytes_of(Format format) noexcept nogil:
    """The size of one value, in any format but OTHER."""
    return 2 if is_half(format) else 8 if format == FLOAT64 or format == INT64 else 4
