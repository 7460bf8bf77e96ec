"""What NumPy has gained since 2.0. The gradients are in the op table; here are the corners, and the watch."""

import inspect

import numpy as np
import pytest
from numpy.testing import assert_array_equal, overrides

import sparse_grad as sg
from sparse_grad.autodiff._authoring import registered

WITHOUT_RULE = """
apply_along_axis apply_over_axes arange array array2string array_equiv array_repr array_str asanyarray asarray
ascontiguousarray asfortranarray bitwise_and bitwise_count bitwise_invert bitwise_left_shift bitwise_not
bitwise_or bitwise_right_shift bitwise_xor block busday_count busday_offset can_cast choose common_type
compress cond copyto datetime_as_string delete diagflat divmod ediff1d eig eigvals einsum_path empty extract
eye fill_diagonal fix float_power frexp frombuffer fromfile fromfunction fromiter fromstring full gcd
genfromtxt geomspace heaviside hfft histogram histogram2d histogram_bin_edges histogramdd i0 identity ihfft
insert invert is_busday isnat ix_ lcm ldexp left_shift lexsort loadtxt logspace matrix_rank may_share_memory
min_scalar_type modf nanargmax nanargmin nancumprod nancumsum nanmax nanmedian nanmin nanpercentile nanprod
nanquantile nanstd nanvar nextafter ones packbits piecewise place poly polyadd polyder polydiv polyfit polyint
polymul polysub polyval put put_along_axis putmask ravel_multi_index require resize right_shift roots save
savetxt savez savez_compressed select setdiff1d setxor1d shares_memory sort_complex spacing tensorinv
tensorsolve trapezoid tri trim_zeros union1d unique unique_all unique_counts unique_inverse unique_values
unpackbits unravel_index unwrap vander zeros
"""
REFUSED_KEYWORDS = """
axes axis casting device dtype edge_order hermitian initial keepdims mean order out overwrite_input retstep
returned signature subok weights where
"""
TIED = np.array([1.0, 4.0, np.nan, 4.0, 2.0])


def needs(version):
    return pytest.mark.skipif(np.lib.NumpyVersion(np.__version__) < version, reason=f"needs NumPy {version}")


@needs("2.4.0")  # Earlier releases have functions that are gone since.
def test_a_new_function_gets_a_rule_or_is_listed_here():
    overridable = overrides.get_overridable_numpy_array_functions() | overrides.get_overridable_numpy_ufuncs()
    lacking = overridable - set(registered())
    names = {
        name
        for module in (np, np.linalg, np.fft)
        for name in module.__all__
        if callable(function := getattr(module, name)) and function in lacking
    }
    assert names - set(WITHOUT_RULE.split()) == set()


@needs("2.4.0")  # Before that, compiled functions have no signatures.
def test_a_new_keyword_is_supported_or_listed_here():
    known = REFUSED_KEYWORDS.split()
    unknown = [
        f"{function.__name__}({parameter.name}=)"
        for function, (_, max_positional, keywords) in registered().items()
        if keywords is not None
        and getattr(function, "__module__", None) in ("numpy", "numpy.linalg", "numpy.fft")
        for parameter in list(inspect.signature(function).parameters.values())[max_positional:]
        if parameter.name not in (*keywords, *known) and parameter.kind is not parameter.VAR_KEYWORD
    ]
    assert unknown == []


@needs("2.1.0")
@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda x: np.reshape(x.T, -1, copy=False), "copy"),
        (lambda x: np.astype(x, np.float32, device="cuda"), "cuda"),
        pytest.param(lambda x: np.matvec(x[0], x[0]), r"got \(3,\) and \(3,\)", marks=needs("2.2.0")),
        pytest.param(lambda x: np.vecmat(x[0], x), r"got \(3,\) and \(2, 3\)", marks=needs("2.2.0")),
        pytest.param(lambda x: np.top_k(x, 1, mode="most"), "most", marks=needs("2.6.0")),
        pytest.param(
            lambda x: np.minmax(x, initial=(1, 2, 3)), r"initial.*\(1, 2, 3\)", marks=needs("2.6.0")
        ),
    ],
)
def test_bad_arguments_raise(misuse, message):
    with pytest.raises(ValueError, match=message):
        sg.vjp(misuse, np.ones((2, 3)))


@needs("2.5.0")
def test_a_descending_sort_takes_ties_in_order_and_nan_last():
    out, pullback = sg.vjp(lambda x: np.sort(x, descending=True), TIED)
    assert_array_equal(out, [4, 4, 2, 1, np.nan])
    assert_array_equal(pullback(np.arange(5.0))[0], [3, 0, 4, 1, 2])


@needs("2.6.0")
def test_a_descending_partition_keeps_numpys_order_and_each_entry_its_gradient():
    x = np.random.default_rng(0).normal(size=600)
    out, pullback = sg.vjp(lambda x: np.partition(x, 100, descending=True), x)
    assert_array_equal(out, np.partition(x, 100, descending=True))
    assert_array_equal(pullback(out)[0], x)


@needs("2.6.0")
def test_top_k_gives_plain_indices_which_the_caller_may_change():
    _, expected = np.top_k(TIED, 3)

    def loss(x):
        values, indices = np.top_k(x, 3)
        assert_array_equal(indices, expected, strict=True)
        indices[:] = 0
        return values @ np.array([1.0, 2.0, 3.0])

    assert_array_equal(sg.grad(loss)(TIED), np.bincount(expected, [1, 2, 3], len(TIED)))
