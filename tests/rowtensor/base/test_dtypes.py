"""The kernels' half-precision conversions, against NumPy's and ml_dtypes' own."""

import numpy as np
import pytest

from rowtensor._base.dtypes import bfloat16, cast

pytestmark = [
    pytest.mark.parametrize("dtype", [np.dtype(np.float16), bfloat16], ids=str),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
]


def assert_same_bits(actual, expected):
    is_nan = np.isnan(expected)
    assert np.array_equal(np.isnan(actual), is_nan)
    assert actual[~is_nan].tobytes() == expected[~is_nan].tobytes()


def test_every_value_widens_exactly(dtype):
    halves = np.arange(2**16, dtype=np.uint16).view(dtype)
    assert_same_bits(cast(halves, np.float32), halves.astype(np.float32))


def test_narrowing_rounds_to_nearest_even(dtype):
    exact = np.arange(2**16, dtype=np.uint16).view(dtype).astype(np.float32)
    ties = (exact[:-1] / 2 + exact[1:] / 2).astype(np.float32)
    noise = np.random.default_rng(0).integers(2**32, size=200_001, dtype=np.uint32).view(np.float32)
    edges = np.float32([65519.99, 65520, 3.4e38, 2.0**-25, 1e-45])
    floats = np.concatenate(
        [exact, ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf), noise, edges]
    )
    assert_same_bits(cast(floats, dtype), floats.astype(dtype))
