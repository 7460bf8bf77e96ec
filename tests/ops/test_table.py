"""Every row of the op table against its oracle and against finite differences."""

import operator
from dataclasses import replace

import numpy as np
import pytest

import sparse_grad as sg
from rowtensor import to_dense
from rowtensor._base.dtypes import bfloat16
from sparse_grad.autodiff._authoring import registered
from sparse_grad.autodiff._tree import leaves, map_tree
from tests.ops import table, table_ops
from tests.ops.plain_table import PLAIN_ROWS
from tests.ops.rows import Input

ROWS = table.ROWS + table_ops.ROWS
STEP = 1e-6

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def cases(real, complex_):
    """Group the rows by function, to keep the number of tests, and so their overhead, down."""
    groups = {}
    for row in ROWS:
        for dtype in (real, complex_) if row.takes_complex else (real,):
            groups.setdefault((row.name, np.dtype(dtype).name), []).append(row)
    params = [pytest.param(rows, dtype, id=f"{name}-{dtype}") for (name, dtype), rows in groups.items()]
    return pytest.mark.parametrize(("rows", "dtype"), params)


def results(out):
    return list(out) if isinstance(out, list | tuple) else [out]


def dense(gradient):
    return gradient.to_dense() if hasattr(gradient, "to_dense") else gradient


def noise(like, rng):
    values = rng.standard_normal(np.shape(like))
    return values + 1j * rng.standard_normal(np.shape(like)) if np.iscomplexobj(like) else values


def inner(xs, ys):
    return sum(np.sum(np.real(dense(x) * np.conj(y))) for x, y in zip(xs, ys, strict=True))


def difference(function, inputs, directions):
    ahead, behind = (
        function(*(x + step * v for x, v in zip(inputs, directions, strict=True))) for step in (STEP, -STEP)
    )
    return [(a - b) / (2 * STEP) for a, b in zip(results(ahead), results(behind), strict=True)]


def scalar_of(function, inputs, rng):
    """Reduce the result to a number nonlinearly, so that at second order the rule's `g` is traced too."""
    offsets = [noise(out, rng) for out in results(function(*inputs))]

    def scalar(*xs):
        shifted = [out + offset for out, offset in zip(results(function(*xs)), offsets, strict=True)]
        return inner(shifted, shifted)

    return scalar


def assert_gradient(scalar, inputs, positions, rng, row):
    directions = [noise(x, rng) * (i in positions) for i, x in enumerate(inputs)]
    value, gradients = sg.value_and_grad(scalar, wrt=positions)(*inputs)
    (expected,) = difference(scalar, inputs, directions)
    found = inner(gradients, [directions[i] for i in positions])
    assert found == pytest.approx(expected, rel=1e-5, abs=1e-7 * (1 + abs(value))), row


@cases(np.float64, np.complex128)
def test_forward_and_first_order(rows, dtype):
    rng = np.random.default_rng(0)
    for row in rows:
        inputs, function, reference = row.draw(rng, dtype)
        out, _ = sg.vjp(function, *inputs)
        for found, expected in zip(results(out), results(reference(*inputs)), strict=True):
            np.testing.assert_allclose(found, expected, rtol=1e-9, atol=1e-12, strict=True, err_msg=str(row))
        for position in range(len(inputs)):
            assert_gradient(scalar_of(function, inputs, rng), inputs, [position], rng, row)


@pytest.mark.parametrize("small_bytes", [0, 4096], ids=["large", "small"])
@cases(np.float64, np.complex128)
def test_overwriting_arguments_and_results_changes_no_gradient(rows, dtype, small_bytes, monkeypatch):
    monkeypatch.setattr("sparse_grad.autodiff._trace.SMALL_BYTES", small_bytes)

    def gradient(row, position, overwrites):
        row, rng = replace(row, args=copied(row.args), kwargs=copied(row.kwargs)), np.random.default_rng(0)
        inputs, function, _ = row.draw(rng, dtype)
        inputs = [x.copy() for x in inputs]
        out, pullback = sg.vjp(function, *inputs, wrt=position)
        douts = map_tree(lambda x: noise(x, rng), out)
        for array in leaves([inputs, out, row.args, row.kwargs]) if overwrites else ():
            if isinstance(array, np.ndarray) and array.flags.writeable:
                array[...] = ~array if array.dtype == bool else 0
            elif hasattr(array, "tocsr"):
                array.data[...] = 0
        return dense(pullback(douts)[0])

    for row in rows:
        for position in range(len(row.draw(np.random.default_rng(0), dtype)[0])):
            np.testing.assert_array_equal(*(gradient(row, position, x) for x in (True, False)), str(row))


def copied(tree):
    return map_tree(lambda x: x.copy() if hasattr(x, "copy") else x, tree, lambda x: isinstance(x, Input))


@cases(np.float64, np.complex128)
def test_second_order(rows, dtype):
    rng = np.random.default_rng(1)
    for row in rows:
        inputs, function, _ = row.draw(rng, dtype)
        positions = list(range(len(inputs)))
        gradient = sg.grad(scalar_of(function, inputs, rng), wrt=positions)
        directions = [noise(x, rng) for x in inputs]
        assert_gradient(lambda *xs: inner(gradient(*xs), directions), inputs, positions, rng, row)  # noqa: B023


@cases(np.float64, np.complex128)
def test_forward_mode(rows, dtype):
    rng = np.random.default_rng(2)
    for row in rows:
        inputs, function, _ = row.draw(rng, dtype)
        directions = [noise(x, rng) for x in inputs]
        _, tangents = sg.jvp(function, inputs, directions)
        for found, expected in zip(results(tangents), difference(function, inputs, directions), strict=True):
            np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-6, err_msg=str(row))


def with_gradients(function, inputs):
    out, pullback = sg.vjp(lambda *xs: results(function(*xs)), *inputs)
    return out, [
        to_dense(g) for g in pullback([np.cos(np.arange(np.size(x))).reshape(np.shape(x)) for x in out])
    ]


@cases(np.float32, np.complex64)
def test_single_precision_stays_single(rows, dtype):
    rng = np.random.default_rng(3)
    for row in rows:
        inputs, function, _ = row.draw(rng, dtype)
        out, gradients = with_gradients(function, inputs)
        if row.reference is None:
            assert [x.dtype for x in out] == [x.dtype for x in results(function(*inputs))], row
        else:
            assert {x.dtype.name for x in out} <= {"float32", "complex64"}, row
        assert [(g.shape, g.dtype) for g in gradients] == [(x.shape, x.dtype) for x in inputs], row
        _, exact = with_gradients(function, [x.astype(np.promote_types(x.dtype, float)) for x in inputs])
        for found, expected in zip(gradients, exact, strict=True):
            np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-3, err_msg=str(row))


# What NumPy itself has no loop for. Nothing else may refuse half precision.
REFUSED = {
    "float16": {
        *("cholesky", "det", "inv", "slogdet", "solve", "eigh", "eigvalsh", "svd", "svdvals", "qr", "pinv"),
        *("lstsq", "matrix_power", "norm", "matrix_norm"),
    },
    "bfloat16": {f"{kind}fft{axes}" for kind in ("", "i", "r", "ir") for axes in ("", "2", "n")},
}
# bfloat16 can't be put in descending order.
REFUSED["bfloat16"] |= {row.name for row in ROWS if row.kwargs.get("descending") or row.name == "top_k"}


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.dtype(np.float16), 0.004), (bfloat16, 0.03)], ids=str)
@np.errstate(invalid="ignore")  # NumPy 2.0's own sinc divides 0 by 0 in float16
def test_half_precision_keeps_its_dtype_and_follows_double_precision(dtype, tolerance):
    rng, refused = np.random.default_rng(5), set()
    for row in ROWS:
        inputs, function, _ = row.draw(rng, np.float32)
        inputs = [x.astype(dtype) for x in inputs]
        try:
            out, gradients = with_gradients(function, inputs)
        except TypeError:
            refused.add(row.name)
            with pytest.raises(TypeError):  # and so does the plain call
                function(*inputs)
            continue
        _, exact = with_gradients(function, [x.astype(np.float64) for x in inputs])
        for found, expected in zip(gradients, exact, strict=True):
            assert found.dtype == dtype, row
            atol = tolerance * (1 + np.abs(expected).max(initial=0))
            np.testing.assert_allclose(
                found.astype(np.float64), expected, rtol=0, atol=atol, err_msg=str(row)
            )
        # In bfloat16 the plain einsum depends on `optimize`, and SciPy's sparse product refuses it.
        if dtype != bfloat16 or row.function not in (np.einsum, operator.matmul):
            assert [x.dtype for x in out] == [x.dtype for x in results(function(*inputs))], row
    assert refused == REFUSED[dtype.name]


@pytest.mark.parametrize("row", PLAIN_ROWS, ids=lambda row: row.name)
def test_functions_without_gradient_give_plain_values(row):
    inputs, function, reference = row.draw(np.random.default_rng(4), np.float64)

    def loss(*xs):
        found, expected = function(*xs), reference(*inputs)
        assert type(found) is type(expected)
        np.testing.assert_equal(found, expected)
        return xs[0].sum()

    np.testing.assert_array_equal(sg.grad(loss)(*inputs), 1)


def test_every_rule_has_a_row():
    covered = {getattr(row.function, "checks", row.function) for row in ROWS + PLAIN_ROWS}
    public = {getattr(module, name) for module in (sg.ops, sg.losses) for name in module.__all__}
    assert sorted(function.__name__ for function in {*registered(), *public} - covered) == []
