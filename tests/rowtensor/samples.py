"""Inputs for the tests. Values are small whole numbers, so that every order of summation is exact."""

import subprocess
import sys
import tracemalloc
from contextlib import contextmanager
from os import environ
from pathlib import Path

import ml_dtypes
import numpy as np

import rowtensor as rt

ROOT = Path(__file__).parents[2]
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
HALVES = [np.dtype("float16"), BFLOAT16]
FLOATS = [np.dtype("float32"), np.dtype("float64"), *HALVES]
DTYPES = [*FLOATS, *map(np.dtype, ["int8", "uint8", "int32", "int64", "complex64", "complex128"])]
ID_DTYPES = ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64", ">i4", ">i8", ">u8"]


def values(rng, shape, dtype=np.float32, limit=3):
    dtype = np.dtype(dtype)
    drawn = rng.integers(0 if dtype.kind in "ub" else -limit, limit + 1, shape)
    if dtype.kind == "c":
        drawn = drawn + 1j * rng.integers(-limit, limit + 1, shape)
    return np.asarray(drawn).astype(dtype)


def offsets_for(rng, n_ids, n_bags):
    """Ragged bags, some of them empty."""
    return np.concatenate([[0], np.sort(rng.integers(0, n_ids + 1, n_bags - 1)), [n_ids]])


def _read_only(a):
    a = a.copy()
    a.flags.writeable = False
    return a


def _spaced(axis):
    def layout(a):
        shape = list(a.shape)
        shape[axis] *= 2
        view = np.ones(shape, a.dtype).swapaxes(0, axis)[::2].swapaxes(0, axis)
        view[...] = a
        return view

    return layout


def _padded(a):
    view = np.ones((*a.shape[:-1], a.shape[-1] + 3), a.dtype)[..., 1:-2]
    view[...] = a
    return view


def _unaligned(a):
    view = np.ndarray(a.shape, a.dtype, np.zeros(a.nbytes + 1, np.uint8), offset=1)
    view[...] = a
    return view


def _record_field(a):
    """Strides that are no multiple of the item size."""
    view = np.zeros(a.shape, [("value", a.dtype), ("flag", np.uint8)])["value"]
    view[...] = a
    return view


# Each gives an equal array, of at least one dimension, in new memory.
LAYOUTS = {
    "contiguous": np.copy,
    "read-only": _read_only,
    "fortran": lambda a: np.array(a, order="F"),
    "spaced rows": _spaced(0),
    "spaced columns": _spaced(-1),
    "padded rows": _padded,
    "reversed rows": lambda a: a[::-1].copy()[::-1],
    "reversed": lambda a: np.flip(np.flip(a).copy()),
    "byte-swapped": lambda a: a.copy() if a.dtype == BFLOAT16 else a.astype(a.dtype.newbyteorder()),
    "unaligned": _unaligned,
    "record field": _record_field,
}
WRITABLE_LAYOUTS = [name for name in LAYOUTS if name != "read-only"]


def assert_same(actual, expected):
    """Equal shape, dtype (in either byte order) and values."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert actual.shape == expected.shape, (actual.shape, expected.shape)
    assert actual.dtype.name == expected.dtype.name, (actual.dtype, expected.dtype)
    if actual.dtype == BFLOAT16:
        actual, expected = actual.astype(np.float32), expected.astype(np.float32)
    if not np.array_equal(actual, expected):
        np.testing.assert_array_equal(actual, expected)


def assert_close(actual, expected, scale=1.0):
    """As `assert_same`, but for a few roundings of terms of about the size `scale`."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    if expected.dtype.kind in "iub":
        return assert_same(actual, expected)
    assert actual.shape == expected.shape, (actual.shape, expected.shape)
    assert actual.dtype.name == expected.dtype.name, (actual.dtype, expected.dtype)
    tolerance = {"bfloat16": 2**-7, "float16": 2**-10, "float32": 1e-5, "complex64": 1e-5}.get(
        expected.dtype.name, 1e-13
    )
    actual, expected = actual.astype(np.complex128), expected.astype(np.complex128)
    if not np.array_equal(actual, expected):
        np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance * scale)


@contextmanager
def allocating_less_than(n_bytes):
    tracemalloc.start()
    try:
        yield
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < n_bytes


@contextmanager
def threads(count):
    before = rt.get_num_threads()
    rt.set_num_threads(count)
    try:
        yield
    finally:
        rt.set_num_threads(before)


def run_python(code, **variables):
    """Run `code` in a new interpreter and return what it prints. A variable given as None is unset."""
    merged = {**environ, "OPENBLAS_NUM_THREADS": "1", **variables}
    result = subprocess.run(
        [sys.executable, "-c", code],
        cwd=ROOT,
        env={name: value for name, value in merged.items() if value is not None},
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()
