"""Losses that compare two arrays of predictions or values."""

from __future__ import annotations

from typing import Any

import numpy as np

from sparse_grad.autodiff._authoring import cast, plain
from sparse_grad.ops import relu, softplus
from sparse_grad.ops._support import as_floating, as_inexact, widen

from ._common import Reduction, check_pair, reduced

_SMALLEST_SQUARED_LENGTH = 1e-12  # PyTorch's


def mse(prediction: Any, target: Any, *, weights: Any = None, reduction: Reduction = "mean") -> Any:
    """Return the squared error, ``|prediction - target|²``."""
    prediction, target = widen(as_inexact(prediction, "prediction")), as_inexact(target, "target")
    check_pair(prediction, target, "prediction and target")
    dtype = np.promote_types(prediction.dtype, np.complex64) if target.dtype.kind == "c" else prediction.dtype
    error = prediction - cast(target, dtype)
    squared = np.square(error.real) + np.square(error.imag) if dtype.kind == "c" else np.square(error)
    return reduced(squared, weights, reduction)


def bpr(positive: Any, negative: Any, *, weights: Any = None, reduction: Reduction = "mean") -> Any:
    """Return the Bayesian personalised ranking loss of two scores, ``-log(sigmoid(positive - negative))``."""
    positive, negative = widen(as_floating(positive, "positive")), widen(as_floating(negative, "negative"))
    check_pair(positive, negative, "positive and negative")
    return reduced(softplus(negative - positive), weights, reduction)


def cosine_embedding(
    a: Any, b: Any, target: Any, margin: float = 0, *, weights: Any = None, reduction: Reduction = "mean"
) -> Any:
    """Return ``1 - cos(a, b)`` where `target` is 1, and ``max(cos(a, b) - margin, 0)`` where it is -1.

    The vectors lie along the last axis.
    """
    a, b, target = widen(as_floating(a, "a")), widen(as_floating(b, "b")), np.asarray(plain(target))
    if a.ndim == 0 or a.shape[-1:] != b.shape[-1:]:
        raise ValueError(f"a and b must hold vectors of one length, got shapes {a.shape} and {b.shape}")
    if (wrong := target[(target != 1) & (target != -1)]).size:
        raise ValueError(f"target must hold 1 or -1, got {wrong[0]}")
    length_a, length_b = (np.sqrt(np.square(x).sum(-1) + _SMALLEST_SQUARED_LENGTH) for x in (a, b))
    cosine = (a * b).sum(-1) / (length_a * length_b)
    check_pair(cosine, target, "the cosines and target")
    return reduced(np.where(target == 1, 1 - cosine, relu(cosine - float(margin))), weights, reduction)
