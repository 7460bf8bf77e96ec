"""The coordinates of a COOTensor, and the int64 keys that stand for them."""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .._base.checks import as_ids, as_int
from .base import MAX_LENGTH, as_shape


def checked_coordinates(indices: ArrayLike, shape: tuple[int, ...]) -> np.ndarray:
    """Return an int64 copy of `indices`, checked against `shape`."""
    coordinates = np.array(as_ids(indices, "indices"), np.int64)
    if coordinates.shape == (0,):
        coordinates = np.empty((0, len(shape)), np.int64)
    if coordinates.ndim != 2 or coordinates.shape[1] != len(shape):
        is_transposed = coordinates.ndim == 2 and len(coordinates) == len(shape)
        raise ValueError(
            f"indices must have shape (nnz, {len(shape)}) for shape {shape}, got {coordinates.shape}"
            + ("; if there is one row for each axis, pass np.transpose(indices)" if is_transposed else "")
        )
    outside = coordinates.view(np.uint64) >= np.array(shape, np.uint64)
    if outside.any():
        entry, axis = np.argwhere(outside)[0]
        raise IndexError(
            f"indices[{entry}, {axis}] is {coordinates[entry, axis]}, outside axis {axis} of shape {shape}"
        )
    return coordinates


def keys_of(indices: np.ndarray, shape: tuple[int, ...]) -> tuple[np.ndarray, int, np.ndarray | None]:
    """The key of each entry, the number of possible keys and, if keys are ranks, what they rank."""
    size = math.prod(shape)
    if size <= MAX_LENGTH:
        return ravel(indices, shape), size, None
    distinct, ranks = np.unique(indices, axis=0, return_inverse=True)
    return ranks.reshape(-1), len(distinct), distinct


def ravel(indices: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    flat = np.zeros(len(indices), indices.dtype)
    for coordinate, length in zip(indices.T, shape, strict=True):
        flat *= length
        flat += coordinate
    return flat


def unravel(flat: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    indices = np.empty((len(flat), len(shape)), np.int64)
    for axis in reversed(range(len(shape))):
        quotient = flat // shape[axis]
        indices[:, axis] = flat - quotient * shape[axis]
        flat = quotient
    return indices


def resolve_shape(shape: Any, size: int) -> tuple[int, ...]:
    """Return `shape` with its -1 replaced, so that it has `size` elements."""
    given = tuple(as_int(n, "shape", minimum=-1) for n in (shape if np.iterable(shape) else (shape,)))
    known = math.prod(n for n in given if n != -1)
    lengths = given
    if given.count(-1) == 1 and known > 0:
        lengths = tuple(size // known if n == -1 else n for n in given)
    if -1 in lengths or math.prod(lengths) != size:
        raise ValueError(f"cannot reshape {size} elements to shape {given}")
    return as_shape(lengths, "shape")
