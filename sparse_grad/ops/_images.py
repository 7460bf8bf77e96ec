"""Resizing and pooling of NCHW images. Each is a sparse matrix, whose transpose gives the gradient."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import scipy

from rowtensor.lowlevel import as_int
from sparse_grad.autodiff._authoring import plain, primitive, record

from ._shape import as_operand
from ._support import as_inexact, narrow, widen

Size = int | tuple[int, int]
_SMALLEST_REGION = 0.1  # pixels, as in R-FCN


def _multiply_along(x: np.ndarray, matrix: Any, axis: int) -> np.ndarray:
    moved = np.moveaxis(widen(x), axis, 0)
    rest = moved.shape[1:]
    product = matrix.astype(moved.real.dtype) @ moved.reshape(len(moved), math.prod(rest))
    return np.moveaxis(product.reshape(len(product), *rest), 0, axis)


@primitive(_multiply_along, "resample")
def _resample(out: Any, x: Any, matrix: Any, axis: int) -> Any:
    return lambda g: _resample(g, matrix.T, axis)


def _matrix(weights: np.ndarray, rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]) -> Any:
    used = weights != 0  # a stored zero would turn an infinite neighbour into NaN
    return scipy.sparse.csr_array((weights[used], (rows[used], columns[used])), shape)


def _check_images(x: Any, name: str) -> None:
    if x.ndim != 4 or 0 in x.shape[2:]:
        raise ValueError(
            f"{name} must have shape (batch, channels, height, width), with pixels; got {x.shape}"
        )


def _height_and_width(size: Any, name: str) -> list[int]:
    pair = list(size) if np.iterable(size) else [size, size]
    if len(pair) != 2:
        raise ValueError(f"{name} must be an integer or (height, width), got {size!r}")
    return [as_int(n, name, 1) for n in pair]


def _corner_aligned(old: int, new: int) -> np.ndarray:
    return np.arange(new) * (old - 1) / max(new - 1, 1)


def _nearest_along(x: Any, axis: int, new: int, align_corners: bool) -> Any:
    old = x.shape[axis]
    # PyTorch rounds the position to float32, which decides some ties between two pixels.
    step = np.float32(old) / np.float32(new)
    position = _corner_aligned(old, new) + 0.5 if align_corners else np.arange(new, dtype=np.float32) * step
    sources = np.minimum(position.astype(np.intp), old - 1)

    def pullback(g: Any) -> Any:
        return _resample(g, _matrix(np.ones(new), sources, np.arange(new), (old, new)), axis)

    return record("resize_nearest", np.take(plain(x), sources, axis), (x,), lambda out, x: pullback)


def resize_nearest(x: Any, size: Size, align_corners: bool = False) -> Any:
    """Resize NCHW images to `size`, (height, width), by copying pixels. The dtype is kept.

    By default this is PyTorch's ``interpolate(mode="nearest")``. With `align_corners` the corner pixels
    coincide, and positions between them are rounded half up.
    """
    x = as_operand(x)
    _check_images(x, "x")
    height, width = _height_and_width(size, "size")
    return _nearest_along(_nearest_along(x, 3, width, align_corners), 2, height, align_corners)


def _interpolation(old: int, new: int, align_corners: bool) -> Any:
    pixels = np.arange(new)
    position = _corner_aligned(old, new) if align_corners else (pixels + 0.5) * old / new - 0.5
    fraction, left = np.modf(np.clip(position, 0, old - 1))
    weights, columns = np.concatenate([1 - fraction, fraction]), np.concatenate([left, left + 1])
    return _matrix(weights, np.tile(pixels, 2), columns.astype(np.intp), (new, old))


def resize_bilinear(x: Any, size: Size, align_corners: bool = False) -> Any:
    """Resize NCHW images to `size`, (height, width), as PyTorch's ``interpolate(mode="bilinear")``."""
    x = as_inexact(x, "x")
    _check_images(x, "x")
    height, width = _height_and_width(size, "size")
    resized = _resample(x, _interpolation(x.shape[3], width, align_corners), 3)
    return narrow(_resample(resized, _interpolation(x.shape[2], height, align_corners), 2), x.dtype)


def _bins(first: np.ndarray, last: np.ndarray, count: int, scale: float, limit: int) -> tuple[Any, Any]:
    """Return the first pixel and the length, each (regions, count), of the bins along one axis."""
    first, last = (np.trunc(corner + np.copysign(0.5, corner))[:, None] for corner in (first, last))
    edges = (
        first * scale
        + np.maximum((last + 1 - first) * scale, _SMALLEST_REGION) * np.arange(count + 1) / count
    )
    start = np.floor(edges[:, :-1]).clip(0, limit).astype(np.intp)
    return start, np.ceil(edges[:, 1:]).clip(0, limit).astype(np.intp) - start


def _pooling(rois: np.ndarray, scale: float, grid: tuple[int, ...]) -> Any:
    """Return the matrix that averages each bin of each region from a flattened `grid`.

    The axes of the grid are the image, the bin's row and column, and the pixel's row and column.
    """
    _, rows, columns, height, width = grid
    top, heights = _bins(rois[:, 2], rois[:, 4], rows, scale, height)
    left, widths = _bins(rois[:, 1], rois[:, 3], columns, scale, width)
    areas = (heights[:, :, None] * widths[:, None, :]).ravel()
    bins = np.repeat(np.arange(areas.size), areas)
    region, i, j = np.unravel_index(bins, (len(rois), rows, columns))
    down, across = np.divmod(np.arange(bins.size) - (np.cumsum(areas) - areas)[bins], widths[region, j])
    pixels = (rois[region, 0].astype(np.intp), i, j, top[region, i] + down, left[region, j] + across)
    return _matrix(1 / areas[bins], bins, np.ravel_multi_index(pixels, grid), (areas.size, math.prod(grid)))


def ps_roi_pool(features: Any, rois: Any, output_size: Size, spatial_scale: float = 1.0) -> Any:
    """Position-sensitive average pooling of regions (R-FCN), differentiable in `features`.

    `features` is NCHW with ``k * rows * columns`` channels for an `output_size` of (rows, columns), and the
    result has shape (regions, k, rows, columns). Bin (i, j) of output channel c is the mean of input channel
    ``(c * rows + i) * columns + j`` over that bin, or 0 if the bin lies outside the image.

    A row of `rois` is (image, x1, y1, x2, y2). The corners are rounded to whole pixels, both belong to the
    region, and `spatial_scale` takes them to the scale of `features`.
    """
    features = as_inexact(features, "features")
    _check_images(features, "features")
    rows, columns = _height_and_width(output_size, "output_size")
    images, channels, height, width = features.shape
    kept, left_over = divmod(channels, rows * columns)
    if left_over:
        raise ValueError(f"features has {channels} channels, not a multiple of {rows} * {columns} bins")
    if not 0 < spatial_scale < math.inf:
        raise ValueError(f"spatial_scale must be positive and finite, got {spatial_scale}")
    rois = np.asarray(plain(rois), np.float64)
    if rois.ndim != 2 or rois.shape[1] != 5:
        raise ValueError(f"rois must have shape (regions, 5), got {rois.shape}")
    if (bad := np.flatnonzero(~np.isfinite(rois).all(axis=1))).size:
        raise ValueError(f"rois must be finite, got {rois[bad[0]]} in row {bad[0]}")
    if (bad := np.flatnonzero(~np.isin(rois[:, 0], np.arange(images)))).size:
        raise IndexError(f"row {bad[0]} of rois names image {rois[bad[0], 0]:g} of a batch of {images}")
    grid = (images, rows, columns, height, width)
    by_channel = features.reshape(images, kept, math.prod(grid[1:])).swapaxes(1, 2)
    pooled = _resample(by_channel.reshape(math.prod(grid), kept), _pooling(rois, spatial_scale, grid), 0)
    return narrow(np.moveaxis(pooled.reshape(len(rois), rows, columns, kept), -1, 1), features.dtype)
