# The optimizers. These three enums have the names of rowtensor/_rules.py in capitals; rules.pyx binds them.
from libc.stdint cimport int64_t

from rowtensor._kernels.simd cimport vector

cpdef enum Formula:
    SGD
    SGD_MOMENTUM
    SGD_NESTEROV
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

# The place of each setting. Names that no formula uses together share one, so that a step stays small.
cpdef enum:
    LR = 0
    EPS = 1, UNDAMPED = 1, L1 = 1
    MOMENTUM = 2, KEPT = 2, CURVATURE = 2, L2 = 2
    RATE = 3, RATE1 = 3, SHRINKAGE = 3
    ALPHA = 4, BETA2 = 4, RHO = 4, EXPONENT = 4
    RATE2 = 5

# The place of each state array, likewise. An array moves up if a formula has none in a place before it.
cpdef enum:
    SUM = 0, EXP_AVG = 0, SQUARE_AVG = 0, ACCUMULATOR = 0
    MOMENTUM_BUFFER = 1, EXP_AVG_SQ = 1, ACC_DELTA = 1, LINEAR = 1
    MAX_EXP_AVG_SQ = 2, GRAD_AVG = 2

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
