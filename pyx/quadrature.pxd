# A long sum of weight / (x + offset), as a few terms that are as good for every x from 0 up.

cdef enum:
    MAX_TERMS = 12


cdef struct Measure:
    # The terms as masses at the logarithms of their offsets: the first rows of that measure's Jacobi matrix.
    int rows
    double diagonal[MAX_TERMS + 1]
    double squares[MAX_TERMS + 1]  # the whole mass, and then the squares of the entries beside the diagonal


cdef struct Terms:
    int count
    double weights[MAX_TERMS]
    double offsets[MAX_TERMS]


cdef void add_term(Measure* measure, double weight, double log_offset, int most_rows) noexcept nogil
cdef void rescale(Measure* measure, double factor, double log_factor) noexcept nogil
cdef int terms_needed(const Measure* measure, double tolerance, int most_rows) noexcept nogil
cdef Terms gauss_terms(const Measure* measure, int count) noexcept nogil
