"""From the integers and texts that users have to keys of 64 bits."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

import numpy as np
from numpy.typing import ArrayLike

from .._base.checks import as_array, element_name
from .._kernels import hash_numpy_texts, hash_objects
from .arrow_texts import arrow_keys

_TEXT = (str, bytes)
_NO_RAGGED = "join ragged lists into one, and give a bag their offsets"


def hash_keys(texts: ArrayLike) -> np.ndarray:
    """Return an int64 key for each text, in the shape of `texts`: the XXH3 hash of its UTF-8 bytes.

    The keys are the same on every platform and in every release.

    >>> hash_keys(["", "68fd1e64"]).tolist()
    [3244421341483603138, 49613333376404301]
    """
    if (hashes := _column_keys(texts, "texts")) is not None:
        return hashes
    items = _as_items(texts, "texts")
    if items.dtype.kind != "O" and items.size:
        raise TypeError(f"texts must be strings or bytes, got dtype {items.dtype}")
    return _hashed(items, "texts")


def as_keys(keys: Any) -> np.ndarray:
    """Integers or texts as C-contiguous int64, which may be the caller's own array."""
    if (hashes := _column_keys(keys, "keys")) is not None:
        return hashes
    items = _as_items(keys, "keys")
    if items.dtype.kind in "iu" or not items.size:
        return np.require(items if items.size else np.empty(items.shape, np.int64), np.int64, ["C", "A"])
    if items.dtype.kind != "O":
        if items.dtype.kind == "f" and np.isnan(items).any():  # what pandas and Arrow make of a null
            _refuse(items, int(np.isnan(items).argmax()), "keys", "an integer")
        raise TypeError(f"keys must be integers or text, got dtype {items.dtype}")
    return _hashed(items, "keys") if isinstance(items.flat[0], _TEXT) else _bits(items)


def _column_keys(given: Any, name: str) -> np.ndarray | None:
    """The keys of text that NumPy or Arrow holds. None for anything that must be read as Python objects."""
    if not isinstance(given, np.ndarray):
        return None if isinstance(given, list) else arrow_keys(given, name)
    if given.dtype.kind not in "SUT":
        return None
    native = None if given.dtype.isnative else given.dtype.newbyteorder()
    texts, keys = np.require(as_array(given, name), native, ["C", "A"]), np.empty(given.size, np.int64)
    return keys.reshape(given.shape) if hash_numpy_texts(texts, keys) == len(keys) else None


def _as_items(given: Any, name: str) -> np.ndarray:
    """An array of numbers or of objects. NumPy would make floats or text of a mixed list."""
    if hasattr(given, "__array__"):
        array = as_array(given, name)
        _check_arrow_nulls(given, name)
        return array.astype(object) if array.dtype.kind in "SUT" else array
    if isinstance(given, Iterable) and not isinstance(given, Sequence):
        raise TypeError(f"{name} must be a list or an array, got a {type(given).__name__}")
    try:
        return np.array(given, dtype=object)
    except ValueError:
        raise TypeError(f"{name} has items of several shapes; {_NO_RAGGED}") from None


def _check_arrow_nulls(given: Any, name: str) -> None:
    """In a chunked column of categories, Arrow would hand NumPy one of the categories for a null."""
    for column in given.itercolumns() if hasattr(given, "itercolumns") else [given]:
        if hasattr(column, "chunks") and column.null_count:
            position = np.argmax(column.is_null())
            raise TypeError(f"{name}[{position}] is null; {name} can't be null, floats or of mixed kinds")


def _hashed(items: np.ndarray, name: str) -> np.ndarray:
    keys = np.empty(items.size, np.int64)
    position = hash_objects(items.reshape(-1).tolist(), keys)
    if position == len(keys):
        return keys.reshape(items.shape)
    if not isinstance(text := items.item(position), str):
        _refuse(items, position, name, "text")
    where = element_name(name, items.shape, position)
    raise ValueError(f"{where} is {text!r:.80}, which UTF-8 can't encode; pass it as bytes")


def _bits(items: np.ndarray) -> np.ndarray:
    numbers = items.reshape(-1).tolist()
    if set(map(type, numbers)) != {int}:
        for position, number in enumerate(numbers):
            if not isinstance(number, int | np.integer) or isinstance(number, bool | np.timedelta64):
                _refuse(items, position, "keys", "an integer" if position else "an integer or text")
        numbers = list(map(int, numbers))
    least, greatest = min(numbers), max(numbers)
    if least < -(2**63) or greatest >= 2**64:
        beyond = greatest if greatest >= 2**64 else least
        where = element_name("keys", items.shape, numbers.index(beyond))
        raise ValueError(f"{where} is {beyond}, which does not fit 64 bits; pass such keys as text")
    if greatest >= 2**63:
        numbers = [number - 2**64 if number >= 2**63 else number for number in numbers]
    return np.array(numbers, np.int64).reshape(items.shape)


def _refuse(items: np.ndarray, position: int, name: str, wanted: str) -> NoReturn:
    where, value = element_name(name, items.shape, position), items.item(position)
    is_ragged = isinstance(value, list | tuple | np.ndarray)
    advice = _NO_RAGGED if is_ragged else f"{name} can't be null, floats or of mixed kinds"
    raise TypeError(f"{where} must be {wanted}, got {value!r:.80}; {advice}")


def owners_of(keys: np.ndarray, size: int) -> np.ndarray:
    """Which of `size` processes holds each of these int64 keys."""
    bits = keys.astype(np.uint64)
    for factor in (0xFF51AFD7ED558CCD, 0xC4CEB9FE1A85EC53):  # of MurmurHash3's finalizer
        bits = (bits ^ (bits >> 33)) * np.uint64(factor)
    return (((bits >> 32) * np.uint64(size)) >> 32).astype(np.int64)
