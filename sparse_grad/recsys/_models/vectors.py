"""The two products that factor models spend their time in, each with a gradient of one pass per argument.

The usual batches of the ratings and click models are too small for `sg.fuse`, and without it plain NumPy is
slower than these.
"""

from __future__ import annotations

import numpy as np

import sparse_grad as sg


def _dot(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.einsum("...d,...d->...", a, b)


def _scaled(vectors: np.ndarray, factors: np.ndarray) -> np.ndarray:
    return np.einsum("...d,...->...d", vectors, factors)


dot = sg.custom_op(_dot, lambda a, b, out, dout: (_scaled(b, dout), _scaled(a, dout)))
"""`(a * b).sum(axis=-1)`, for arrays of one shape."""

squared_norm = sg.custom_op(lambda a: _dot(a, a), lambda a, out, dout: (_scaled(a, 2 * dout),))
"""`(a * a).sum(axis=-1)`."""
