"""Norms, finite checks and clipping, on any mix of dense and sparse gradients."""

import math
from collections.abc import Callable, Iterator, ValuesView
from typing import Any

import numpy as np

from rowtensor import COOTensor, RowTensor
from rowtensor.lowlevel import Entries, as_values, dtypes, from_entries, measure
from sparse_grad.autodiff import Gradients
from sparse_grad.autodiff._tree import leaves, map_tree
from sparse_grad.optim._arguments import widened
from sparse_grad.optim._settings import as_number

from ._reducer import Reducer
from ._spread import check_needs_no_reducer

_SMALLEST_FLOAT32 = float(np.finfo(np.float32).smallest_normal)


def clip_by_global_norm(grads: Any, max_norm: float, *, reducer: Reducer | None = None) -> tuple[Any, float]:
    """Scale gradients down so that their joint L2 norm is at most `max_norm`. Return them and their old norm.

    Duplicates are summed before they are squared, and a sparse gradient's values are not copied. If the norm
    is inf or NaN, the gradients come back unscaled. With sharded Parameters, the norm is of all ranks' rows:
    pass the `reducer` that returned `grads`.

    >>> (clipped,), norm = clip_by_global_norm([RowTensor([1, 1], [3.0, 5.0], (2,))], 2.0)
    >>> norm, clipped.to_dense()
    (8.0, array([0., 2.]))
    """
    max_norm = as_number(max_norm, "max_norm", "at least 0")
    grads = _mapped(grads, _checked)
    norms = [0.0 if grad is None else norm_of(grad) for grad in leaves(grads)]
    norm = _over_ranks(grads, norms, reducer, "clip_by_global_norm")
    if max_norm < norm < math.inf:
        grads = _mapped(grads, lambda grad: scaled(grad, max_norm / norm))
    return grads, norm


def clip_by_value(grads: Any, low: float | None, high: float | None) -> Any:
    """Limit each element to [low, high], after summing duplicates. None is no bound; NaN stays NaN.

    For sparse gradients the range must hold 0, the value of all that they don't list.
    """
    low = -math.inf if low is None else as_number(low, "low", "a number")
    high = math.inf if high is None else as_number(high, "high", "a number")
    if low > high:
        raise ValueError(f"low must not exceed high, got low={low} and high={high}")

    def clipped_array(array: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):  # a bound beyond the dtype's range is no bound
            return dtypes.cast(np.asarray(np.clip(widened(array), low, high)), array.dtype)

    def clipped(grad: Any) -> Any:
        grad = _checked(grad)
        if grad.dtype.kind == "c":
            raise TypeError(f"complex numbers have no order to clip by, got a gradient of {grad.dtype}")
        if isinstance(grad, np.ndarray):
            return clipped_array(grad)
        if not low <= 0 <= high:
            raise ValueError(f"low={low} and high={high} exclude 0, so a sparse gradient would turn dense")
        sums = Entries.of(grad).summed()
        return from_entries(sums.with_row_values(clipped_array(sums.values())), like=grad)

    return _mapped(grads, clipped)


def all_finite(grads: Any, *, reducer: Reducer | None = None) -> bool:
    """Whether no gradient holds an inf or a NaN, once its duplicates are summed.

    With sharded Parameters the answer is for all ranks: pass the `reducer` that returned `grads`.
    """
    grads = _mapped(grads, _checked)
    marks = [0.0 if grad is None or _measured(grad)[1] else math.inf for grad in leaves(grads)]
    return _over_ranks(grads, marks, reducer, "all_finite") == 0


def _over_ranks(grads: Any, norms: list[float], reducer: Reducer | None, call: str) -> float:
    if reducer is None:
        check_needs_no_reducer(grads, call)
        return math.hypot(*norms)
    if not isinstance(grads, Gradients):
        raise TypeError(f"with a reducer, grads must be a Gradients, got {type(grads).__name__}")
    return reducer.summarize(grads.params, norms, 0.0)[0]


def norm_of(grad: Any) -> float:
    """The L2 norm, which is finite only if every element is."""
    norm, finite = _measured(grad)
    return norm if finite or math.isnan(norm) else math.inf


def scaled(grad: Any, factor: float) -> Any:
    """`grad * factor` in the dtype of `grad`. A sparse gradient keeps its values and its grouping."""
    if not isinstance(grad, np.ndarray):
        return from_entries(Entries.of(grad).scaled(factor), like=grad)
    # A Python float would be rounded to float32 first, and a tiny one would lose its digits there.
    exact = np.float64(factor) if factor < _SMALLEST_FLOAT32 else factor
    return dtypes.cast(np.asarray(widened(grad) * exact), grad.dtype)


def _measured(grad: Any) -> tuple[float, bool]:
    """The norm, and whether every element is finite."""
    if isinstance(grad, COOTensor):  # as a column, so that no row is filled in
        grad = from_entries(Entries.of(grad))
    return measure(grad)


def _checked(grad: Any) -> Any:
    if not isinstance(grad, RowTensor | COOTensor):
        grad = as_values(grad, "each gradient")
    return grad if dtypes.is_inexact(grad.dtype) else grad.astype(np.float64)


def _mapped(grads: Any, function: Callable[[Any], Any]) -> Any:
    """Apply `function` to each gradient but None. An iterator, or the values of a dict, becomes a list."""

    def visit(leaf: Any) -> Any:
        if isinstance(leaf, Iterator | ValuesView):
            return map_tree(visit, list(leaf))
        return None if leaf is None else function(leaf)

    return map_tree(visit, grads)
