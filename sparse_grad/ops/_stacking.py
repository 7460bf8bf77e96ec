"""Joining, splitting and broadcasting that reduce to the ops of `_shape`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from sparse_grad.autodiff._authoring import implements

from ._shape import as_operand


@implements("numpy.unstack")  # by name, since NumPy 2.0 lacks it
def _unstack(x: Any, *, axis: int = 0) -> tuple[Any, ...]:
    return tuple(np.moveaxis(x, axis, 0))


@implements(np.dstack)
def _dstack(tup: Sequence[Any]) -> Any:
    return np.concatenate([np.atleast_3d(a) for a in tup], 2)


def _splitting(axis: int, least_ndim: int) -> Any:
    def split(ary: Any, indices_or_sections: Any) -> list[Any]:
        if ary.ndim < least_ndim:
            raise ValueError(f"ary must have {least_ndim} or more axes, got shape {ary.shape}")
        return np.split(ary, indices_or_sections, min(axis, ary.ndim - 1))

    return split


implements(np.vsplit)(_splitting(0, least_ndim=2))
implements(np.hsplit)(_splitting(1, least_ndim=1))
implements(np.dsplit)(_splitting(2, least_ndim=3))


@implements(np.broadcast_arrays)
def _broadcast_arrays(*args: Any) -> tuple[Any, ...]:
    arrays = [as_operand(a) for a in args]
    shape = np.broadcast_shapes(*(a.shape for a in arrays))
    return tuple(a if a.shape == shape else np.broadcast_to(a, shape) for a in arrays)


@implements(np.meshgrid)
def _meshgrid(*xi: Any, copy: bool = True, sparse: bool = False, indexing: str = "xy") -> tuple[Any, ...]:
    arrays = [as_operand(x) for x in xi]
    lines = np.meshgrid(*(np.empty(x.size) for x in arrays), sparse=True, indexing=indexing)  # type: ignore[call-overload]
    grids = tuple(x.reshape(line.shape) for x, line in zip(arrays, lines, strict=True))
    grids = grids if sparse else _broadcast_arrays(*grids)
    return tuple(grid.copy() for grid in grids) if copy else grids
