"""Gathers as in TensorFlow, and the functional forms of ``x[ids] += y`` and ``x[key] = y``."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index
from numpy.typing import ArrayLike

from rowtensor import RowTensor
from rowtensor.lowlevel import as_ids, as_int, checked_ids, dtypes
from sparse_grad.autodiff._authoring import cast, plain, record, select

from ._arithmetic import unchanged
from ._embedding import embedding_lookup
from ._indexing import may_repeat, owned_key, pick
from ._shape import as_operand


def gather(x: Any, indices: ArrayLike, axis: int | None = None, batch_dims: int = 0) -> Any:
    """Take the slices `indices` of `x` along `axis`, by default the first that is not a batch axis.

    The first `batch_dims` axes of `x` and `indices` are matched up. The result has shape
    ``x.shape[:axis] + indices.shape[batch_dims:] + x.shape[axis + 1:]``. Negative indices are an IndexError.
    On axis 0 the gradient is a RowTensor.
    """
    x, rank = as_operand(x), np.ndim(indices)
    if not -rank <= as_int(batch_dims, "batch_dims") <= rank:
        raise ValueError(f"batch_dims must be from {-rank} to {rank}, the axes of indices, got {batch_dims}")
    batch_dims += rank if batch_dims < 0 else 0
    axis = normalize_axis_index(batch_dims if axis is None else axis, x.ndim)
    if axis < batch_dims:
        raise ValueError(f"axis must not be one of the {batch_dims} batch axes, got {axis}")
    if axis == 0:
        return embedding_lookup(x, indices)

    ids = checked_ids(indices, x.shape[axis], "indices")
    batch_shape = x.shape[:batch_dims]
    if ids.shape[:batch_dims] != batch_shape:
        raise ValueError(f"indices must start with the batch shape {batch_shape}, got shape {ids.shape}")
    batches = np.indices(batch_shape + (1,) * (rank - batch_dims), sparse=True)[:batch_dims]
    out = select(x, (*batches, *[slice(None)] * (axis - batch_dims), ids))
    if not batch_dims:
        return out
    # NumPy puts the axes of index arrays first when slices lie between them.
    return np.moveaxis(out, tuple(range(rank, rank + axis - batch_dims)), tuple(range(batch_dims, axis)))


def gather_nd(x: Any, indices: ArrayLike) -> Any:
    """Take the elements or slices of `x` whose leading coordinates are along the last axis of `indices`.

    The result has shape ``indices.shape[:-1] + x.shape[indices.shape[-1]:]``. Negative indices are an
    IndexError. The gradient is a COOTensor, or a RowTensor when only the first axis is indexed.
    """
    x, shape = as_operand(x), np.shape(indices)
    if not shape or shape[-1] > x.ndim:
        raise ValueError(f"the last axis of indices must have length {x.ndim} or less, got shape {shape}")
    coordinates = as_ids(indices, "indices")
    if shape[-1] == 0:
        return np.broadcast_to(x, shape[:-1] + x.shape).copy()
    key = tuple(
        checked_ids(coordinates[..., axis], x.shape[axis], f"indices[..., {axis}]")
        for axis in range(shape[-1])
    )
    return embedding_lookup(x, key[0]) if len(key) == 1 else pick(x, key)


def _writable_copy(x: Any, other: Any, *, widen: bool = False) -> tuple[np.ndarray, np.dtype[Any]]:
    """Return a copy of `x` and the result's dtype: that of `x`, unless `other` is of a higher kind."""
    dtype = x.dtype
    if not np.can_cast(dtypes.accumulator(other.dtype), dtypes.accumulator(dtype), "same_kind"):
        dtype = np.result_type(dtypes.accumulator(dtype), dtypes.accumulator(other.dtype))
    return np.array(plain(x), dtypes.accumulator(dtype) if widen else dtype, order="C"), dtype


def index_add(x: Any, indices: ArrayLike, updates: Any) -> Any:
    """Return a copy of `x` with `updates` added to the rows `indices`. Duplicates add up.

    `updates` must broadcast to ``indices.shape + x.shape[1:]``. Negative indices are an IndexError.
    """
    x, updates = as_operand(x), as_operand(updates)
    if not x.ndim:
        raise ValueError("x must have at least one axis, got shape ()")
    ids = checked_ids(indices, len(x), "indices")
    shape = ids.shape + x.shape[1:]
    try:
        rows = np.broadcast_to(plain(updates), shape).reshape(ids.size, *x.shape[1:])
    except ValueError:
        raise ValueError(f"updates must broadcast to shape {shape}, got {updates.shape}") from None
    out, dtype = _writable_copy(x, updates, widen=True)
    out += RowTensor(ids.reshape(-1), cast(rows, out.dtype), x.shape)
    return record(
        "index_add", cast(out, dtype), (x, updates), lambda *_: (unchanged, lambda g: select(g, ids))
    )


def set_slice(x: Any, key: Any, value: Any) -> Any:
    """Return a copy of `x` with ``x[key]`` replaced by `value`. Of duplicate indices the last one counts."""
    x, value, key = as_operand(x), as_operand(value), owned_key(key)
    out, _ = _writable_copy(x, value)
    out[key] = plain(value)
    value_ndim = value.ndim

    def to_value(g: Any) -> Any:
        chosen = select(g, key, may_repeat(key))
        if may_repeat(key):
            order = np.arange(chosen.size).reshape(chosen.shape)
            writers = np.empty(g.shape, np.intp)
            writers[key] = order
            chosen = np.where(writers[key] == order, chosen, 0)
        return chosen.reshape((1,) * (value_ndim - chosen.ndim) + chosen.shape)

    return record("set_slice", out, (x, value), lambda *_: (lambda g: set_slice(g, key, 0), to_value))
