"""Scaled dot-product attention."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from sparse_grad.autodiff._authoring import plain

from ._activations import softmax
from ._support import as_floating, narrow, widen


def attention(
    query: Any,
    key: Any,
    value: Any,
    mask: ArrayLike | None = None,
    causal: bool = False,
    scale: float | None = None,
) -> Any:
    """Return ``softmax(scale * query @ key.mT) @ value``. `scale` defaults to ``1 / sqrt(d)``.

    The shapes are (..., n, d), (..., m, d) and (..., m, e); leading axes, such as batch and head, broadcast.
    A query attends only to keys for which the boolean `mask`, broadcast to (..., n, m), is True. With
    `causal`, query i also attends to no key after the i-th. A query that is left with no key gives zeros.
    """
    query, key, value = as_floating(query, "query"), as_floating(key, "key"), as_floating(value, "value")
    are_matrices = min(query.ndim, key.ndim, value.ndim) >= 2
    if not are_matrices or query.shape[-1] != key.shape[-1] or key.shape[-2] != value.shape[-2]:
        raise ValueError(
            "query, key and value must have shapes (..., n, d), (..., m, d) and (..., m, e), "
            f"got {query.shape}, {key.shape} and {value.shape}"
        )
    scale = 1 / math.sqrt(query.shape[-1] or 1) if scale is None else float(scale)
    scores = (widen(query) * scale) @ widen(key).mT
    allowed = None if mask is None else _checked_mask(mask, scores.shape)
    if causal:
        earlier = np.tri(query.shape[-2], key.shape[-2], dtype=bool)
        allowed = earlier if allowed is None else allowed & earlier
    if allowed is not None:
        scores = np.where(allowed, scores, -np.inf)
    result = softmax(scores) @ widen(value)
    return narrow(result, query.dtype) if query.dtype == key.dtype == value.dtype else result


def _checked_mask(mask: ArrayLike, shape: tuple[int, ...]) -> np.ndarray:
    mask = np.asarray(plain(mask))
    if mask.dtype != bool:
        raise TypeError(f"mask must hold booleans, True where a query may attend; got dtype {mask.dtype}")
    lengths = zip(mask.shape[::-1], shape[::-1], strict=False)
    if mask.ndim > len(shape) or any(n not in (1, m) for n, m in lengths):
        raise ValueError(f"mask of shape {mask.shape} does not broadcast to that of the scores, {shape}")
    return mask
