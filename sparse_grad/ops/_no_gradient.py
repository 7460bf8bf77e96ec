"""Functions that are constant almost everywhere, or that only describe an array. They give plain values."""

from __future__ import annotations

from typing import Any

import numpy as np

from sparse_grad.autodiff._authoring import implements, is_traced, no_gradient, plain

no_gradient(np.equal, np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal)
no_gradient(np.isclose, np.allclose, np.array_equal, np.isin, np.intersect1d)
no_gradient(np.logical_and, np.logical_or, np.logical_xor, np.logical_not, np.all, np.any)
no_gradient(np.isfinite, np.isinf, np.isnan, np.isposinf, np.isneginf, np.signbit, np.iscomplex, np.isreal)
no_gradient(np.floor, np.ceil, np.trunc, np.rint, np.round, np.around, np.floor_divide)
no_gradient(np.argmax, np.argmin, np.argsort, np.argpartition, np.searchsorted, np.digitize)
no_gradient(np.nonzero, np.flatnonzero, np.argwhere, np.count_nonzero)
no_gradient(np.shape, np.ndim, np.size, np.result_type, np.iscomplexobj, np.isrealobj)
no_gradient(np.tril_indices_from, np.triu_indices_from, np.diag_indices_from)
no_gradient(np.zeros_like, np.ones_like, np.empty_like)


@implements(np.full_like)
def _full_like(a: Any, fill_value: Any, dtype: Any = None, *, shape: Any = None) -> Any:
    full = np.full_like(plain(a), plain(fill_value), dtype, shape=shape)
    return np.broadcast_to(fill_value, full.shape).astype(full.dtype) if is_traced(fill_value) else full
