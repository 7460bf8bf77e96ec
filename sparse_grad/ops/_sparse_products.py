"""Products of a sparse matrix and a dense one. Each is a weighted bag."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from rowtensor._elementwise import common_dtype
from sparse_grad.autodiff._authoring import cast, implements, is_sparse, make_sparse

from ._embedding import embedding_bag
from ._shape import as_operand


def sparse_matmul(a: Any, table: Any) -> Any:
    """Return ``a @ table`` for a SciPy sparse matrix or a COOTensor `a`.

    The gradient of `table` is a RowTensor over the columns that `a` uses. The values of a COOTensor may be
    differentiated too. The result has the precision of a floating `table`, whatever that of `a`.
    """
    _check_matrix(a)
    table = as_operand(table)
    if not table.ndim or a.shape[1] != len(table):
        raise ValueError(f"a of shape {a.shape} needs a table of {a.shape[1]} rows, got shape {table.shape}")
    columns, offsets, weights = _compressed_rows(a)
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
    product = sparse_matmul(_transposed(sparse), dense.T).T if is_reflected else sparse_matmul(sparse, dense)
    return cast(product, common_dtype(sparse, dense))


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
