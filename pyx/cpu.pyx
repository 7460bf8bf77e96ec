"""What the processor can run. Built for the baseline, so it loads anywhere."""

cdef extern from *:
    """
    #ifdef __x86_64__
    #include <cpuid.h>
    /* __builtin_cpu_supports knows this feature only in recent compilers. */
    static int has_f16c(void) {
        unsigned a, b, c, d;
        return __get_cpuid(1, &a, &b, &c, &d) && c & bit_F16C;
    }
    #endif
    """
    dict TEST_BUILT_SETS()  # setup.py defines it, from the features that it compiles each set with


def built_sets():
    """For each instruction set of this build, the narrowest first: whether this processor runs it."""
    return TEST_BUILT_SETS()
