# The product of a group's members, and its gradient. Running products are float64.
from libc.float cimport DBL_MIN
from libc.math cimport INFINITY, NAN, copysign, fabs, frexp, isfinite, isinf, isnan, ldexp
from libc.stdint cimport int64_t
from simd cimport real


cdef void multiply_members(const Reduction* job, int64_t group, Buffers* buffers, real* out) noexcept nogil:
    cdef double* products = buffers.totals
    cdef int64_t entry, j, width = job.data.width
    cdef const real* values
    for j in range(width):
        products[j] = 1
    for entry in range(job.runs.starts[group], job.runs.starts[group + 1]):
        values = <real*>fetch_member(job, entry, buffers)
        for j in range(width):
            products[j] *= values[j]
    for j in range(width):
        out[j] = <real>products[j]


cdef struct Factors:
    # A product that can neither underflow nor overflow, and from which any factor can be taken out again.
    double fraction
    int64_t exponent, zeros, infinities, nans


cdef inline void count_factor(Factors* product, double x, int times) noexcept nogil:
    """Multiply by `x` if `times` is 1, and undo that if it is -1."""
    cdef int exponent
    if isnan(x):
        product.nans += times
    elif x == 0 or isinf(x):
        product.zeros += times * (x == 0)
        product.infinities += times * (x != 0)
        product.fraction *= copysign(1, x)
    else:
        x = frexp(x, &exponent)
        product.exponent += times * exponent
        product.fraction = frexp(product.fraction * x if times > 0 else product.fraction / x, &exponent)
        product.exponent += exponent


cdef inline double product_without(Factors product, double x, double dout) noexcept nogil:
    count_factor(&product, x, -1)
    count_factor(&product, dout, 1)
    if product.nans or (product.zeros and product.infinities):
        return NAN
    if product.zeros or product.infinities:
        return copysign(0 if product.zeros else INFINITY, product.fraction)
    return ldexp(product.fraction, <int>max(-4000, min(product.exponent, 4000)))


cdef void careful_product_gradient(
    const Reduction* job, int64_t group, Buffers* buffers, const real* dout
) noexcept nogil:
    cdef Factors* products = <Factors*>buffers.totals
    cdef int64_t entry, j, width = job.data.width
    cdef const real* values
    cdef real* gradient
    for j in range(width):
        products[j] = Factors(1, 0, 0, 0, 0)
    for entry in range(job.runs.starts[group], job.runs.starts[group + 1]):
        values = <real*>read_member(job, entry, buffers)
        for j in range(width):
            count_factor(&products[j], values[j], 1)
    for entry in range(job.runs.starts[group], job.runs.starts[group + 1]):
        values, gradient = <real*>read_member(job, entry, buffers), <real*>open_gradient(job, entry, buffers)
        for j in range(width):
            gradient[j] = <real>product_without(products[j], values[j], dout[j])
        close_gradient(job, entry, buffers)


cdef void product_gradient(
    const Reduction* job, int64_t group, Buffers* buffers, const real* dout
) noexcept nogil:
    """Divide the product of the nonzero members by each, unless that product left the normal range."""
    cdef int64_t entry, j, width = job.data.width, unsafe = 0
    cdef double* products = buffers.totals
    cdef double* zeros = products + width
    cdef double* smallest = zeros + width
    cdef double x, others
    cdef const real* values
    cdef real* gradient
    for j in range(width):
        products[j], zeros[j], smallest[j] = 1, 0, 1
    for entry in range(job.runs.starts[group], job.runs.starts[group + 1]):
        values = <real*>fetch_member(job, entry, buffers)
        for j in range(width):
            x = values[j]
            zeros[j] += 1.0 if x == 0 else 0.0
            products[j] *= 1.0 if x == 0 else x
            smallest[j] = min(fabs(products[j]), smallest[j])
    for j in range(width):
        unsafe += (smallest[j] < DBL_MIN) | (not isfinite(products[j]))
    if unsafe:
        careful_product_gradient(job, group, buffers, dout)
        return
    for entry in range(job.runs.starts[group], job.runs.starts[group + 1]):
        values, gradient = <real*>read_member(job, entry, buffers), <real*>open_gradient(job, entry, buffers)
        for j in range(width):
            x = values[j]
            others = products[j] / (1.0 if x == 0 else x)
            gradient[j] = <real>(dout[j] * (others if zeros[j] == (1.0 if x == 0 else 0.0) else 0.0))
        close_gradient(job, entry, buffers)
