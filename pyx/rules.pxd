from rowtensor._kernels.formulas cimport Formula


cdef Formula formula_of(rule) except *
cdef int read_settings(rule, double* settings) except -1
