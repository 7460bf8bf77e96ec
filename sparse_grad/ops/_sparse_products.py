"""Products of a sparse matrix and a dense one. Each is a weighted bag."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from rowtensor.lowlevel import dtypes
from sparse_grad.autodiff._authoring import (
    TracedSparse,
    cast,
    implements,
    is_sparse,
    make_sparse,
    record,
    source_of,
)

from ._embedding import embedding_bag
from ._shape import as_operand
from ._sparse_plans import planned_product


def sparse_matmul(a: Any, table: Any) -> Any:
    """Return ``a @ table`` for a SciPy sparse matrix or a COOTensor `a`.

    The gradient of `table` is a RowTensor over the columns that `a` uses. The values of a COOTensor may be
    differentiated too. The result has the precision of a floating `table`, whatever that of `a`.
    Passing the same `a` again is quicker, unless it has been changed in between.
    """
    _check_matrix(a)
    return _product(a, as_operand(table), transpose=False)


def _product(a: Any, table: Any, transpose: bool) -> Any:
    shape = a.shape[::-1] if transpose else a.shape
    if not table.ndim or shape[1] != len(table):
        raise ValueError(f"a of shape {shape} needs a table of {shape[1]} rows, got shape {table.shape}")

    def rows() -> tuple[np.ndarray, np.ndarray, Any]:
        return _compressed_rows(_transposed(a) if transpose else a)

    if a.dtype.kind != "c" and not isinstance(a, TracedSparse):
        out, plan = planned_product(a, (transpose, table.shape), source_of(table), rows)
        return record("sparse_matmul", out, (table,), lambda *_: plan.gradient, rule_reads=False)
    columns, offsets, weights = rows()
    if weights.dtype.kind == "c":  # a bag's weights are real
        real, imag = (embedding_bag(table, columns, offsets, weights=w) for w in (weights.real, weights.imag))
        return real + 1j * imag
    return embedding_bag(table, columns, offsets, weights=weights)


@implements(operator.matmul)
def _matmul(a: Any, b: Any) -> Any:
    """Return ``a @ b`` where one of the two is sparse."""
    is_reflected = is_sparse(b) or hasattr(b, "tocsr")
    sparse, dense = (b, as_operand(a)) if is_reflected else (a, as_operand(b))
    _check_matrix(sparse)
    if dense.ndim not in (1, 2):
        raise ValueError(f"@ multiplies a sparse matrix by a vector or a matrix, got shape {dense.shape}")
    product = _product(sparse, dense.T, True).T if is_reflected else _product(sparse, dense, False)
    return cast(product, dtypes.common_dtype(sparse, dense))


def _check_matrix(a: Any) -> None:
    if not (a.indices.ndim == 2 if is_sparse(a) else hasattr(a, "tocsr")):
        raise TypeError(f"a must be a SciPy sparse matrix or a COOTensor, got {type(a).__name__}")
    if a.ndim != 2:
        raise ValueError(f"a must have two axes, got shape {a.shape}")


def _transposed(a: Any) -> Any:
    return make_sparse(a.indices[:, ::-1], a.values, a.shape[::-1]) if is_sparse(a) else a.T


def _compressed_rows(a: Any) -> tuple[np.ndarray, np.ndarray, Any]:
    """Return the columns, row offsets and values of `a` in CSR form."""
    if is_sparse(a):
        a = a.coalesce()
        rows, columns = a.indices.T
        return columns, np.searchsorted(rows, np.arange(a.shape[0] + 1)), a.values
    a = a.tocsr()
    return a.indices[: a.nnz], a.indptr, a.data[: a.nnz]
