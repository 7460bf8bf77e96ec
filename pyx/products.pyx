"""Segment products that leave the range of their type on the way, or meet an infinity or a NaN."""
cimport numpy as cnp
from libc.math cimport INFINITY, NAN, copysign, fabs, frexp, isfinite, ldexp
from libc.stdint cimport int64_t

from rowtensor._kernels.groups cimport Groups
from rowtensor._kernels.memory cimport DOUBLE, doubles_of, new_rows
from rowtensor._kernels.rows cimport rows_of
from rowtensor._kernels.tasks cimport Split, run, split_rows, task_range


cdef struct Factors:
    # A product that can neither underflow nor overflow, and from which any factor can be taken out again.
    double fraction
    int64_t exponent, zeros, infinities, nans


cdef inline bint is_moderate(double x) noexcept nogil:
    # Two such numbers have a product and a quotient in the normal range.
    return 1e-150 < fabs(x) < 1e150


cdef inline void count_factor(Factors* product, double x, int times) noexcept nogil:
    """Multiply by `x` if `times` is 1, and undo that if it is -1."""
    cdef int exponent
    if not is_moderate(x):
        product.nans += times * (x != x)
        product.zeros += times * (x == 0)
        product.infinities += times * (fabs(x) == INFINITY)
        if x == 0 or not isfinite(x):
            x = copysign(1, x)
        x = frexp(x, &exponent)
        product.exponent += times * exponent
    product.fraction = product.fraction * x if times > 0 else product.fraction / x
    if not is_moderate(product.fraction):
        product.fraction = frexp(product.fraction, &exponent)
        product.exponent += exponent


cdef inline double value_of(Factors product) noexcept nogil:
    if product.nans or (product.zeros and product.infinities):
        return NAN
    if product.infinities or (product.exponent > 2000 and not product.zeros):
        return copysign(INFINITY, product.fraction)
    if product.zeros or product.exponent < -2000:
        return copysign(0, product.fraction)
    return ldexp(product.fraction, <int>product.exponent) if product.exponent else product.fraction


cdef enum:
    COLUMNS_AT_ONCE = 8  # a cache line


cdef struct ProductJob:
    Split split  # of the blocks of columns of all segments
    int64_t width, blocks
    const int64_t* starts
    const int64_t* members
    const double* data
    const double* dout  # NULL in the forward pass
    double* out


cdef void product_task(void* context, int64_t task, int _slot) noexcept nogil:
    cdef ProductJob job = (<ProductJob*>context)[0]
    cdef Factors products[COLUMNS_AT_ONCE]
    cdef Factors others
    cdef int64_t block, segment, first, columns, entry, at, j
    start, stop = task_range(&job.split, task)
    for block in range(start, stop):
        segment, first = block // job.blocks, block % job.blocks * COLUMNS_AT_ONCE
        columns = min(job.width - first, <int64_t>COLUMNS_AT_ONCE)
        for j in range(columns):
            products[j] = Factors(1, 0, 0, 0, 0)
        for entry in range(job.starts[segment], job.starts[segment + 1]):
            at = job.members[entry] * job.width + first
            for j in range(columns):
                count_factor(&products[j], job.data[at + j], 1)
        at = segment * job.width + first
        for j in range(columns):
            if job.dout:
                count_factor(&products[j], job.dout[at + j], 1)
            else:
                job.out[at + j] = value_of(products[j])
        if not job.dout:
            continue
        for entry in range(job.starts[segment], job.starts[segment + 1]):
            at = job.members[entry] * job.width + first
            for j in range(columns):
                others = products[j]
                count_factor(&others, job.data[at + j], -1)
                job.out[at + j] = value_of(others)


def careful_products(Groups groups not None, cnp.ndarray data not None, cnp.ndarray dout):
    """Each group's product or, given `dout`, the gradient of `data`. All are contiguous float64."""
    cdef ProductJob job
    out = new_rows(groups.runs.count if dout is None else data.shape[0], data, DOUBLE)
    job.width, job.starts, job.members = rows_of(data).width, groups.runs.starts, groups.runs.members
    job.data, job.dout, job.out = doubles_of(data), doubles_of(dout), doubles_of(out)
    job.blocks = (job.width + COLUMNS_AT_ONCE - 1) // COLUMNS_AT_ONCE
    mean_length = groups.runs.entries // max(groups.runs.count, 1)
    job.split = split_rows(groups.runs.count * job.blocks, 8 * COLUMNS_AT_ONCE * mean_length)
    run(product_task, &job, &job.split)
    return out
