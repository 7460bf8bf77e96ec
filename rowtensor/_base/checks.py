"""Checks of arguments. Each error names the argument and the value."""

import operator
from collections.abc import Mapping
from typing import Any

import numpy as np

from .. import _kernels
from .._kernels import Outside
from .dtypes import is_bfloat16

_INT64 = np.iinfo(np.int64)
_INT64_MIN, _INT64_MAX = int(_INT64.min), int(_INT64.max)
_ID_TYPES = (np.dtype(np.int64), np.dtype(np.int32))


def as_int(value: Any, name: str, minimum: int | None = None) -> int:
    """`value` as a Python integer. Floats and bools are refused."""
    if isinstance(value, (bool, np.bool_)):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, got {value!r}") from None
    if minimum is not None and number < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {number}")
    return number


def as_int64(value: Any, name: str, minimum: int = _INT64_MIN) -> int:
    """`as_int` for a number that a kernel will take."""
    number = as_int(value, name, minimum)
    if number > _INT64_MAX:
        raise ValueError(f"{name} must be below 2**63, got {number}")
    return number


def as_array(x: Any, name: str) -> np.ndarray:
    """`np.asarray`, but it refuses to drop a mask."""
    if type(x) is np.ndarray:
        return x
    if hasattr(x, "mask") and isinstance(x, np.ndarray):
        raise TypeError(f"{name} is a masked array, whose mask would be ignored; call filled() first")
    try:
        return np.asarray(x)
    except ValueError as error:
        raise ValueError(f"{name} is not a rectangular array: {error}") from None


def _describe(given: Any, array: np.ndarray) -> str:
    """What an argument is, for an error. NumPy wraps what it cannot read in one object."""
    return type(given).__name__ if array.dtype.kind == "O" and not array.ndim else f"dtype {array.dtype}"


def as_values(x: Any, name: str) -> np.ndarray:
    """`x` as an array of numbers, without a copy."""
    array = x if type(x) is np.ndarray else as_array(x, name)
    if array.dtype.kind not in "fiucb" and not is_bfloat16(array.dtype):
        raise TypeError(f"{name} must hold numbers, got {_describe(x, array)}")
    return array


def as_table(table: Any, name: str = "table") -> np.ndarray:
    """`as_values` for an array that has rows."""
    array = as_values(table, name)
    if array.ndim == 0:
        raise ValueError(f"{name} must have at least one dimension, got shape ()")
    return array


def element_name(name: str, shape: tuple[int, ...], flat_position: int) -> str:
    """As in `ids[3, 0]`."""
    if not shape:
        return name
    return f"{name}[{', '.join(str(i) for i in np.unravel_index(flat_position, shape))}]"


def as_ids(ids: Any, name: str = "ids") -> np.ndarray:
    """`ids` as a C-contiguous array of int32 or int64, which may be the caller's own."""
    array = ids if type(ids) is np.ndarray else as_array(ids, name)
    if array.dtype in _ID_TYPES and (flags := array.flags).c_contiguous and flags.aligned:
        return array
    if array.dtype.kind in "fO" and not hasattr(ids, "dtype"):
        # NumPy makes floats or objects of an empty list, and of one with integers beyond int64.
        items = np.array(ids, dtype=object)
        if all(isinstance(item, (int, np.integer)) and not isinstance(item, bool) for item in items.flat):
            return _narrowed(items, name)
    if array.dtype.kind not in "iu":
        raise TypeError(f"{name} must be integers, got {_describe(ids, array)}")
    if array.dtype.kind == "u" and array.dtype.itemsize == 8:
        return _narrowed(array, name)
    return array.astype(np.int64, order="C")


def _narrowed(ids: np.ndarray, name: str) -> np.ndarray:
    # NumPy 2.0 can crash comparing an array with an integer outside its dtype's range.
    below = ids < _INT64_MIN if ids.dtype.kind == "O" else False
    beyond = np.flatnonzero((ids > _INT64_MAX) | below)
    if beyond.size:
        where = element_name(name, ids.shape, beyond[0])
        raise IndexError(f"{where} is {ids.flat[beyond[0]]}, out of range for any table: ids must fit int64")
    return ids.astype(np.int64, order="C")


def first_refused(rows: np.ndarray) -> int:
    """The flat position of the first id that `resolve_ids` refused."""
    return int(np.argmax(rows < -1))


def out_of_range(ids: np.ndarray, position: int, name: str, bounds: str) -> IndexError:
    return IndexError(
        f"{element_name(name, ids.shape, position)} is {ids.flat[position]}, out of range for {bounds}"
    )


def checked_ids(ids: Any, rows: int, name: str = "ids") -> np.ndarray:
    """Our own read-only int64 copy of `ids`, each of which is below `rows` and not negative."""
    array = as_ids(ids, name)
    resolved, indices, _ = _kernels.resolve_ids(array, rows, Outside.REFUSE, 0, None, None, None)
    if indices is None:
        raise out_of_range(array, first_refused(resolved), name, f"{rows} rows")
    return indices.reshape(array.shape)


def arguments_of(scope: Mapping[str, Any]) -> dict[str, Any]:
    """A constructor's arguments, from its `locals()`, so that its signature alone has to list them."""
    return {name: value for name, value in scope.items() if name not in ("self", "__class__")}
