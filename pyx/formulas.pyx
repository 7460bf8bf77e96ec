"""The optimizers.

Each is a formula on one vector of a row: weights `w`, gradient `g`, its `state` arrays and the settings `c`
that rowtensor/_rules.py has worked out for this step.
"""
from libc.math cimport sqrt
from libc.stdint cimport int64_t

from rowtensor._kernels.formats cimport FLOAT32, real
from rowtensor._kernels.simd cimport (
    VECTOR_BYTES, dot, fill, first_lane, floats, if_less, lane_count, load, power, prefetch, root, store,
    vector,
)


cdef inline void assign(vector* w, vector g, vector* _state, const vector* _c) noexcept nogil:
    w[0] = g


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


cdef inline Span span_at(const Block* block, int states, int64_t row) noexcept nogil:
    cdef Span span = block.origin
    cdef int i
    span.weights += row * block.weights_stride
    for i in range(states):
        span.state[i] += row * block.state_strides[i]
    return span


cdef inline void prefetch_at(const Span* span, int states, int64_t at) noexcept nogil:
    cdef int i
    prefetch(span.weights + at)
    for i in range(states):
        prefetch(span.state[i] + at)


cdef inline void compute_vector(
    void (*formula)(vector*, vector, vector*, const vector*) noexcept nogil, int states, const Span* span,
    const vector* c, int64_t at, int lanes, vector* results,
) noexcept nogil:
    """The results are the weights, and then the state."""
    cdef vector g
    cdef int i
    load(results, span.weights + at, lanes, FLOAT32)
    load(&g, span.gradient + at, lanes, FLOAT32)
    for i in range(states):
        load(results + 1 + i, span.state[i] + at, lanes, FLOAT32)
    if span.negates:
        g = -g
    if span.decays:
        g = g + c[DECAY] * results[0]
    formula(results, g, results + 1, c)


cdef inline void store_vector(
    int states, const Span* span, int64_t at, int lanes, vector* results
) noexcept nogil:
    cdef int i
    store(span.weights + at, results[0], lanes)
    for i in range(states):
        store(span.state[i] + at, results[1 + i], lanes)


cdef inline void on_span(
    void (*formula)(vector*, vector, vector*, const vector*) noexcept nogil, int states, Span span,
    Span upcoming, const vector* c,
) noexcept nogil:
    cdef vector results[1 + MAX_STATES]
    cdef vector last_results[1 + MAX_STATES]
    cdef int lanes = lane_count(c[0])
    cdef int64_t at = 0, last = max((span.length - lanes) * (VECTOR_BYTES // lanes), 0)
    prefetch_at(&upcoming, states, last)
    prefetch_at(&upcoming, states, last + VECTOR_BYTES - 1)
    if span.length < lanes:
        compute_vector(formula, states, &span, c, 0, span.length, &results[0])
        store_vector(states, &span, 0, span.length, &results[0])
        return
    # The last vector may overlap the one before it, so it is read first.
    compute_vector(formula, states, &span, c, last, lanes, &last_results[0])
    while at < last:
        prefetch_at(&upcoming, states, at)
        compute_vector(formula, states, &span, c, at, lanes, &results[0])
        store_vector(states, &span, at, lanes, &results[0])
        at += VECTOR_BYTES
    store_vector(states, &span, last, lanes, &last_results[0])


cdef inline void on_block(
    void (*formula)(vector*, vector, vector*, const vector*) noexcept nogil, int states, Block block,
    const vector* c,
) noexcept nogil:
    cdef int64_t i
    for i in range(block.count):
        upcoming = span_at(&block, states, block.upcoming[i])
        on_span(formula, states, span_at(&block, states, block.rows[i]), upcoming, c)
        block.origin.gradient += block.origin.length * (VECTOR_BYTES // lane_count(c[0]))


cdef inline void gradient_into_state(vector* _w, vector g, vector* state, const vector* _c) noexcept nogil:
    state[0] = g


cdef inline real rate_of_row(const Span* span, real* total, double lr, double eps) noexcept nogil:
    """Add the mean square of the gradient to `total`. A scalar's root costs a sixth of a vector's."""
    cdef const real* gradient = <const real*>span.gradient
    total[0] += dot(gradient, gradient, span.length) / <real>span.length
    return <real>lr / (<real>sqrt(total[0]) + <real>eps)


cdef inline void row_wise_adagrad(Block block, const vector* c) noexcept nogil:
    """SGD at each row's own rate. A span is one row, and its state one number."""
    cdef vector rate
    cdef int64_t i
    cdef double lr = first_lane(c[0]), eps = first_lane(c[1])
    for i in range(block.count):
        span, upcoming = span_at(&block, 1, block.rows[i]), span_at(&block, 1, block.upcoming[i])
        total = span.state[0]
        prefetch(upcoming.state[0])
        if span.negates or span.decays:
            span.state[0] = block.spare
            on_span(gradient_into_state[vector], 1, span, span, c)
            span.gradient, span.negates, span.decays = block.spare, False, False
        if vector is floats:
            fill(&rate, rate_of_row(&span, <float*>total, lr, eps))
        else:
            fill(&rate, rate_of_row(&span, <double*>total, lr, eps))
        on_span(sgd[vector], 0, span, upcoming, &rate)
        block.origin.gradient += span.length * (VECTOR_BYTES // lane_count(rate))


cdef void apply_formula(Formula formula, const Block* block, const vector* c) noexcept nogil:
    if formula == SGD:
        on_block(sgd[vector], 0, block[0], c)
    elif formula == MOMENTUM:
        on_block(momentum[vector], 1, block[0], c)
    elif formula == NESTEROV:
        on_block(nesterov[vector], 1, block[0], c)
    elif formula == ADAGRAD:
        on_block(adagrad[vector], 1, block[0], c)
    elif formula == ROW_WISE_ADAGRAD:
        row_wise_adagrad(block[0], c)
    elif formula == ADAM:
        on_block(adam[vector], 2, block[0], c)
    elif formula == AMSGRAD:
        on_block(amsgrad[vector], 3, block[0], c)
    elif formula == RMSPROP:
        on_block(rmsprop[vector], 1, block[0], c)
    elif formula == RMSPROP_MOMENTUM:
        on_block(rmsprop_momentum[vector], 2, block[0], c)
    elif formula == CENTERED_RMSPROP:
        on_block(centered_rmsprop[vector], 2, block[0], c)
    elif formula == CENTERED_RMSPROP_MOMENTUM:
        on_block(centered_rmsprop_momentum[vector], 3, block[0], c)
    elif formula == ADADELTA:
        on_block(adadelta[vector], 2, block[0], c)
    elif formula == FTRL:
        on_block(ftrl[vector], 2, block[0], c)
    elif formula == FTRL_ANY_POWER:
        on_block(ftrl_any_power[vector], 2, block[0], c)
    elif formula == PROXIMAL_ADAGRAD:
        on_block(proximal_adagrad[vector], 1, block[0], c)
    elif formula == ASSIGN:
        on_block(assign[vector], 0, block[0], c)
