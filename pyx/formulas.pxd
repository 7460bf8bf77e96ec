# The optimizers.
from libc.stdint cimport int64_t

from rowtensor._kernels.simd cimport vector

cpdef enum Formula:
    SGD
    MOMENTUM
    NESTEROV
    ADAGRAD
    ROW_WISE_ADAGRAD
    ADAM
    AMSGRAD
    RMSPROP
    RMSPROP_MOMENTUM
    CENTERED_RMSPROP
    CENTERED_RMSPROP_MOMENTUM
    ADADELTA
    FTRL
    FTRL_ANY_POWER
    PROXIMAL_ADAGRAD
    ASSIGN

cdef enum:
    MAX_STATES = 3
    MAX_SETTINGS = 7
    DECAY = MAX_SETTINGS - 1  # every formula's last setting


cdef struct Span:
    # Adjacent elements of a table, of its gradient and of its state, in the computed type.
    int64_t length
    char* weights
    const char* gradient
    char* state[MAX_STATES]
    bint negates, decays  # what to do to the gradient first


cdef struct Block:
    # Spans at some rows of a table and its state. Their gradients follow one another.
    Span origin  # at row 0 and the first gradient
    int64_t weights_stride
    int64_t state_strides[MAX_STATES]
    const int64_t* rows
    const int64_t* upcoming  # as many rows to prefetch
    int64_t count
    char* spare


cdef void apply_formula(Formula formula, const Block* block, const vector* c) noexcept nogil
