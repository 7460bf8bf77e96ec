# The optimizers. Each is a formula on one vector of a row: weights `w`, gradient `g`, its `state` arrays and
# the settings `c` that rowtensor/_rules.py has worked out for this step.
from libc.stdint cimport int64_t, uint64_t
from simd cimport (
    FLOAT32, VECTOR_BYTES, dot, fill, floats, if_less, lane_count, load, power, real, root, store,
    vector,
)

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

cdef enum:
    MAX_STATES = 3
    MAX_SETTINGS = 8
    # Every formula's settings end with these two.
    SIGN = MAX_SETTINGS - 2
    DECAY = MAX_SETTINGS - 1


cdef inline void sgd(vector* w, vector g, vector* _state, const vector* c) noexcept nogil:
    w[0] = w[0] - c[0] * g


cdef inline void momentum(vector* w, vector g, vector* state, const vector* c) noexcept nogil:
    lr, mu, undamped = c[0], c[1], c[2]
    state[0] = mu * state[0] + undamped * g
    w[0] = w[0] - lr * state[0]


cdef inline void nesterov(vector* w, vector g, vector* state, const vector* c) noexcept nogil:
    lr, mu, undamped = c[0], c[1], c[2]
    state[0] = mu * state[0] + undamped * g
    w[0] = w[0] - lr * (g + mu * state[0])


cdef inline void adagrad(vector* w, vector g, vector* state, const vector* c) noexcept nogil:
    lr, eps = c[0], c[1]
    state[0] = state[0] + g * g
    w[0] = w[0] - lr * (g / (root(state[0]) + eps))


cdef inline void adam_moments(vector g, vector* state, const vector* c) noexcept nogil:
    rate1, beta2, rate2 = c[3], c[4], c[5]
    state[0] = state[0] + rate1 * (g - state[0])
    state[1] = beta2 * state[1] + rate2 * g * g


cdef inline void adam(vector* w, vector g, vector* state, const vector* c) noexcept nogil:
    step_size, eps, kept = c[0], c[1], c[2]
    adam_moments(g, state, c)
    w[0] = kept * w[0] - step_size * (state[0] / (root(state[1]) + eps))


cdef inline void amsgrad(vector* w, vector g, vector* state, const vector* c) noexcept nogil:
    step_size, eps, kept = c[0], c[1], c[2]
    adam_moments(g, state, c)
    state[2] = if_less(state[1], state[2], state[2], state[1])
    w[0] = kept * w[0] - step_size * (state[0] / (root(state[2]) + eps))


cdef inline void any_rmsprop(
    vector* w, vector g, vector* squares, vector* velocity, vector* mean, const vector* c
) noexcept nogil:
    lr, eps, alpha, rate, mu = c[0], c[1], c[2], c[3], c[4]
    squares[0] = alpha * squares[0] + rate * g * g
    cdef vector variance = squares[0]
    if mean:
        mean[0] = mean[0] + rate * (g - mean[0])
        variance = variance - mean[0] * mean[0]
    cdef vector change = g / (root(variance) + eps)
    if velocity:
        change = mu * velocity[0] + change
        velocity[0] = change
    w[0] = w[0] - lr * change


cdef inline void rmsprop(vector* w, vector g, vector* state, const vector* c) noexcept nogil:
    any_rmsprop(w, g, state, <vector*>NULL, <vector*>NULL, c)


cdef inline void rmsprop_momentum(vector* w, vector g, vector* state, const vector* c) noexcept nogil:
    any_rmsprop(w, g, state, state + 1, <vector*>NULL, c)


cdef inline void centered_rmsprop(vector* w, vector g, vector* state, const vector* c) noexcept nogil:
    any_rmsprop(w, g, state, <vector*>NULL, state + 1, c)


cdef inline void centered_rmsprop_momentum(
    vector* w, vector g, vector* state, const vector* c
) noexcept nogil:
    any_rmsprop(w, g, state, state + 1, state + 2, c)


cdef inline void adadelta(vector* w, vector g, vector* state, const vector* c) noexcept nogil:
    lr, eps, rho, rate = c[0], c[1], c[2], c[3]
    state[0] = rho * state[0] + rate * g * g
    cdef vector change = root(state[1] + eps) / root(state[0] + eps) * g
    state[1] = rho * state[1] + rate * change * change
    w[0] = w[0] - lr * change


cdef inline void shrink(vector* w, vector x, vector threshold, vector divisor) noexcept nogil:
    """Move `x` towards zero by `threshold`, then divide. Within the threshold the result is exactly 0."""
    cdef vector zero
    fill(&zero, 0)
    x = x - if_less(x, -threshold, -threshold, if_less(threshold, x, threshold, x))
    w[0] = if_less(x, zero, x / divisor, if_less(zero, x, x / divisor, x))


cdef inline void any_ftrl(
    vector* w, vector g, vector* state, const vector* c, bint square_root
) noexcept nogil:
    lr, l1, curvature, shrinkage, exponent = c[0], c[1], c[2], c[3], c[4]
    cdef vector before = root(state[0]) if square_root else power(state[0], exponent)
    state[0] = state[0] + g * g
    cdef vector after = root(state[0]) if square_root else power(state[0], exponent)
    state[1] = state[1] + (g + shrinkage * w[0] - (after - before) / lr * w[0])
    shrink(w, -state[1], l1, after / lr + curvature)


cdef inline void ftrl(vector* w, vector g, vector* state, const vector* c) noexcept nogil:
    any_ftrl(w, g, state, c, True)


cdef inline void ftrl_any_power(vector* w, vector g, vector* state, const vector* c) noexcept nogil:
    any_ftrl(w, g, state, c, False)


cdef inline void proximal_adagrad(vector* w, vector g, vector* state, const vector* c) noexcept nogil:
    lr, l1, l2 = c[0], c[1], c[2]
    cdef vector one, zero
    fill(&one, 1)
    fill(&zero, 0)
    state[0] = state[0] + g * g
    cdef vector rate = if_less(zero, state[0], lr / root(state[0]), state[0])  # no gradient yet: no step
    shrink(w, w[0] - rate * g, rate * l1, one + rate * l2)


cdef struct Span:
    # Adjacent elements of a table, of its gradient and of its state, in the computed type.
    int64_t length
    char* weights
    const char* gradient
    char* state[MAX_STATES]
    char* spare
    bint adjusts  # the gradient is negated, or weight decay is added to it


cdef inline void on_vector(
    void (*formula)(vector*, vector, vector*, const vector*) noexcept nogil, int states, const Span* span,
    const vector* c, int64_t at, int lanes,
) noexcept nogil:
    cdef vector state[MAX_STATES]
    cdef vector w, g
    cdef int i
    load(&w, span.weights + at, lanes, FLOAT32)
    load(&g, span.gradient + at, lanes, FLOAT32)
    for i in range(states):
        load(&state[i], span.state[i] + at, lanes, FLOAT32)
    if span.adjusts:
        g = c[SIGN] * g + c[DECAY] * w
    formula(&w, g, state, c)
    store(span.weights + at, w, lanes)
    for i in range(states):
        store(span.state[i] + at, state[i], lanes)


cdef inline void on_span(
    void (*formula)(vector*, vector, vector*, const vector*) noexcept nogil, int states, const Span* shared,
    const vector* c,
) noexcept nogil:
    cdef Span span = shared[0]  # a copy, which the stores cannot alias
    cdef int lanes = lane_count(c[0])
    cdef int64_t v, whole = <uint64_t>span.length // lanes
    cdef int rest = <uint64_t>span.length % lanes
    for v in range(whole):
        on_vector(formula, states, &span, c, v * VECTOR_BYTES, lanes)
    if rest:
        on_vector(formula, states, &span, c, whole * VECTOR_BYTES, rest)


cdef inline void gradient_into_state(vector* _w, vector g, vector* state, const vector* _c) noexcept nogil:
    state[0] = g


cdef inline real add_mean_square(real* total, real* values, int64_t count) noexcept nogil:
    total[0] += dot(values, values, count) / <real>count
    return total[0]


cdef inline void row_wise_adagrad(const Span* row, const vector* c) noexcept nogil:
    """SGD at the row's own rate. The span is one row, and its state one number."""
    cdef Span span = row[0]
    cdef vector total, rate
    if span.adjusts:
        span.state[0] = span.spare
        on_span(gradient_into_state[vector], 1, &span, c)
        span.gradient, span.adjusts = span.spare, False
    if vector is floats:
        fill(&total, add_mean_square(<float*>row.state[0], <float*>span.gradient, span.length))
    else:
        fill(&total, add_mean_square(<double*>row.state[0], <double*>span.gradient, span.length))
    lr, eps = c[0], c[1]
    rate = lr / (root(total) + eps)
    on_span(sgd[vector], 0, &span, &rate)


cdef void apply_formula(Formula formula, const Span* span, const vector* c) noexcept nogil:
    if formula == SGD:
        on_span(sgd[vector], 0, span, c)
    elif formula == MOMENTUM:
        on_span(momentum[vector], 1, span, c)
    elif formula == NESTEROV:
        on_span(nesterov[vector], 1, span, c)
    elif formula == ADAGRAD:
        on_span(adagrad[vector], 1, span, c)
    elif formula == ROW_WISE_ADAGRAD:
        row_wise_adagrad(span, c)
    elif formula == ADAM:
        on_span(adam[vector], 2, span, c)
    elif formula == AMSGRAD:
        on_span(amsgrad[vector], 3, span, c)
    elif formula == RMSPROP:
        on_span(rmsprop[vector], 1, span, c)
    elif formula == RMSPROP_MOMENTUM:
        on_span(rmsprop_momentum[vector], 2, span, c)
    elif formula == CENTERED_RMSPROP:
        on_span(centered_rmsprop[vector], 2, span, c)
    elif formula == CENTERED_RMSPROP_MOMENTUM:
        on_span(centered_rmsprop_momentum[vector], 3, span, c)
    elif formula == ADADELTA:
        on_span(adadelta[vector], 2, span, c)
    elif formula == FTRL:
        on_span(ftrl[vector], 2, span, c)
    elif formula == FTRL_ANY_POWER:
        on_span(ftrl_any_power[vector], 2, span, c)
    elif formula == PROXIMAL_ADAGRAD:
        on_span(proximal_adagrad[vector], 1, span, c)
