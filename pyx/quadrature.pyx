"""Gauss quadrature of 1 / (x + e^u) over a discrete measure in u.

That function's poles are at least pi from the real axis, wherever x lies, so one rule serves all x.
"""
from libc.math cimport copysign, exp, fabs, pi, sqrt

cdef double SAFETY = 8  # covers the function's Taylor coefficients, which are near pi^-k


cdef void add_term(Measure* measure, double weight, double log_offset, int most_rows) noexcept nogil:
    """Gragg and Harrod's update by rotations. A row depends only on those above, so `most_rows` suffice."""
    cdef double kept = 1, taken = 0, moved = 0, carried = weight, before, total, change
    cdef int k
    if measure.rows < most_rows:
        measure.diagonal[measure.rows], measure.squares[measure.rows] = log_offset, 0
        measure.rows += 1
    for k in range(measure.rows):
        square, before = measure.squares[k], taken
        total = square + carried
        measure.squares[k] = kept * total
        kept, taken = (square / total, carried / total) if total > 0 else (1.0, 0.0)
        change = taken * (measure.diagonal[k] - log_offset) - kept * moved
        measure.diagonal[k] -= change - moved
        moved = change
        carried = moved * moved / taken if taken > 0 else before * square


cdef void rescale(Measure* measure, double factor, double log_factor) noexcept nogil:
    """Multiply the weights by `factor`, and the offsets by e^`log_factor`."""
    cdef int k
    measure.squares[0] *= factor
    for k in range(measure.rows):
        measure.diagonal[k] += log_factor


cdef int terms_needed(const Measure* measure, double tolerance, int most_rows) noexcept nogil:
    """The fewest terms whose relative error is within `tolerance`, or -1 if the rows at hand are too few."""
    cdef double error = SAFETY
    cdef int count
    for count in range(1, measure.rows):
        error *= measure.squares[count] / (pi * pi)
        if error <= tolerance:
            return count
    return measure.rows if measure.rows < most_rows else -1


cdef Terms gauss_terms(const Measure* measure, int count) noexcept nogil:
    """The nodes are the matrix's eigenvalues, and the weights come from its eigenvectors' first entries."""
    cdef Terms terms
    cdef double nodes[MAX_TERMS]
    cdef double beside[MAX_TERMS]
    cdef double firsts[MAX_TERMS]
    cdef int k, last, _attempt
    for k in range(count):
        nodes[k], firsts[k] = measure.diagonal[k], k == 0
        beside[k] = sqrt(measure.squares[k + 1]) if k + 1 < count else 0
    for last in range(count - 1, 0, -1):
        for _attempt in range(64):
            if not fabs(beside[last - 1]) > 1e-13:
                break
            sweep(nodes, beside, firsts, last)
    terms.count = count
    for k in range(count):
        terms.weights[k], terms.offsets[k] = measure.squares[0] * firsts[k] * firsts[k], exp(nodes[k])
    return terms


cdef void sweep(double* diagonal, double* beside, double* firsts, int last) noexcept nogil:
    """One implicit QR step, with Wilkinson's shift, on the rows up to `last` of a tridiagonal matrix."""
    cdef double gap = (diagonal[last - 1] - diagonal[last]) / 2, square = beside[last - 1] * beside[last - 1]
    cdef double x = diagonal[0] - diagonal[last] + square / (gap + copysign(sqrt(gap * gap + square), gap))
    cdef double bulge = beside[0], length, c, s, upper, lower, between
    cdef int k
    for k in range(last):
        length = sqrt(x * x + bulge * bulge)
        c, s = (x / length, bulge / length) if length > 0 else (1.0, 0.0)
        if k:
            beside[k - 1] = length
        upper, lower, between = diagonal[k], diagonal[k + 1], beside[k]
        diagonal[k] = c * c * upper + 2 * c * s * between + s * s * lower
        diagonal[k + 1] = upper + lower - diagonal[k]
        x = beside[k] = c * s * (lower - upper) + (c * c - s * s) * between
        firsts[k], firsts[k + 1] = c * firsts[k] + s * firsts[k + 1], c * firsts[k + 1] - s * firsts[k]
        if k + 1 < last:
            bulge, beside[k + 1] = s * beside[k + 1], c * beside[k + 1]
