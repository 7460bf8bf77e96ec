"""What the processor can run. Built for the baseline, so it loads anywhere."""

cdef extern from *:
    """
    #if defined(__x86_64__)
    #define HAS(feature) __builtin_cpu_supports(feature)
    #else
    #define HAS(feature) 0
    #endif
    #define RUNS_AVX2 (HAS("avx2") && HAS("fma") && HAS("bmi") && HAS("bmi2"))
    #define RUNS_AVX512 (RUNS_AVX2 && HAS("avx512f") && HAS("avx512bw") && HAS("avx512dq") && HAS("avx512vl"))
    """
    bint RUNS_AVX2, RUNS_AVX512


def instruction_sets():
    """The instruction sets that this processor has, the narrowest first."""
    return ["baseline"] + ["avx2"] * bool(RUNS_AVX2) + ["avx512"] * bool(RUNS_AVX512)
