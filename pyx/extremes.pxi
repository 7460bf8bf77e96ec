# The largest or smallest of a group's members, and the gradients. NaN beats every number.
from libc.stdint cimport int64_t
from libc.string cimport memcpy, memset
from simd cimport real


cdef inline bint beats(real x, real best, real sign) noexcept nogil:
    return (sign * x > sign * best) | ((x != x) & (best == best))


cdef inline bint ties(real x, real best) noexcept nogil:
    return (x == best) | (x != x)


cdef void find_extreme(const Reduction* job, int64_t group, Buffers* buffers, real* best) noexcept nogil:
    cdef int64_t entry, j, width = job.data.width
    cdef int64_t start = job.runs.starts[group], stop = job.runs.starts[group + 1]
    cdef int64_t* winners = job.winners + group * width if job.winners else NULL
    cdef real sign = -1 if job.operation == MIN else 1
    cdef const real* values
    cdef bint better
    if winners:
        for j in range(width):
            winners[j] = start if start < stop else -1
    if start == stop:
        memset(best, 0, width * sizeof(real))
        return
    memcpy(best, fetch_member(job, start, buffers), width * sizeof(real))
    for entry in range(start + 1, stop):
        values = <real*>fetch_member(job, entry, buffers)
        if winners:
            for j in range(width):
                better = beats(values[j], best[j], sign)
                winners[j] += (entry - winners[j]) & -<int64_t>better
        for j in range(width):
            best[j] = either(beats(values[j], best[j], sign), values[j], best[j])


cdef inline real either(bint first, real a, real b) noexcept nogil:
    # Both are loaded before the choice, which lets the compiler blend instead of branch.
    return a if first else b


cdef void share_among_ties(
    const Reduction* job, int64_t group, Buffers* buffers, const real* dout
) noexcept nogil:
    cdef int64_t entry, j, width = job.data.width
    cdef const real* best = <real*>read_rows(&job.out, row_of_group(&job.runs, group), 1, buffers.out)
    cdef double* counts = buffers.totals
    cdef real* shares = <real*>(counts + width)
    cdef const real* values
    cdef real* gradient
    memset(counts, 0, width * sizeof(double))
    for entry in range(job.runs.starts[group], job.runs.starts[group + 1]):
        values = <real*>fetch_member(job, entry, buffers)
        for j in range(width):
            counts[j] += ties(values[j], best[j])
    for j in range(width):
        shares[j] = dout[j] / <real>counts[j]
    for entry in range(job.runs.starts[group], job.runs.starts[group + 1]):
        values, gradient = <real*>read_member(job, entry, buffers), <real*>open_gradient(job, entry, buffers)
        for j in range(width):
            gradient[j] = either(ties(values[j], best[j]), shares[j], <real>0)
        close_gradient(job, entry, buffers)


cdef void sum_where_won(const Reduction* job, int64_t group, Buffers* buffers, real* total) noexcept nogil:
    """One table row's gradient under `max` bags. The members are places among the ids; `data` is dout."""
    cdef int64_t entry, place, j, width = job.data.width
    cdef const int64_t* winners
    cdef const real* dout
    memset(total, 0, width * sizeof(real))
    for entry in range(job.runs.starts[group], job.runs.starts[group + 1]):
        place = job.runs.members[entry]
        winners = job.winners + job.bags[place] * width
        dout = <real*>read_rows(&job.data, job.bags[place], 1, buffers.data)
        for j in range(width):
            total[j] += either(winners[j] == place, dout[j], <real>0)
