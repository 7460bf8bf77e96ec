"""The check that two engines computed the same thing."""

import numpy as np

from bench.harness.trial import Result


def difference(reference: Result, other: Result) -> float:
    """The largest relative L2 difference between arrays of the same name; integers must be equal.

    It is infinite wherever a comparison would prove nothing: no arrays in common, NaN, or all zeros.
    """
    differences = []
    for name in reference.keys() & other.keys():
        expected, actual = reference[name], other[name]
        if expected.shape != actual.shape or not expected.any():
            return np.inf
        if expected.dtype.kind in "iu":
            differences.append(0.0 if np.array_equal(expected, actual) else np.inf)
        else:  # Not np.linalg.norm: it would leave this process's BLAS threads spinning.
            error = np.square(expected - actual).sum(dtype=np.float64)
            differences.append(np.sqrt(error / np.square(expected).sum(dtype=np.float64)))
    return float(max(differences)) if differences and np.isfinite(differences).all() else np.inf
