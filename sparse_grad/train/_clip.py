"""Norms, finite checks and clipping, on any mix of dense and sparse gradients."""

import math
from collections.abc import Callable, Iterator, Mapping, ValuesView
from typing import Any

import numpy as np

from rowtensor import COOTensor, RowTensor
from rowtensor._checks import as_values
from rowtensor._dtypes import cast, is_inexact
from rowtensor._measure import Measure, measure
from sparse_grad.autodiff import Gradients
from sparse_grad.autodiff._tree import tuple_like
from sparse_grad.optim._arguments import widened
from sparse_grad.optim._settings import as_number

_SEQUENCES = (list, tuple, Iterator, ValuesView)
_SMALLEST_FLOAT32 = float(np.finfo(np.float32).smallest_normal)


def clip_by_global_norm(grads: Any, max_norm: float) -> tuple[Any, float]:
    """Scale gradients down so that their joint L2 norm is at most `max_norm`. Return them and their old norm.

    Duplicates are summed before they are squared, and a sparse gradient's values are not copied. If the norm
    is inf or NaN, the gradients come back unscaled.

    >>> (clipped,), norm = clip_by_global_norm([RowTensor([1, 1], [3.0, 5.0], (2,))], 2.0)
    >>> norm, clipped.to_dense()
    (8.0, array([0., 2.]))
    """
    max_norm = as_number(max_norm, "max_norm", "at least 0")
    grads = _mapped(grads, _checked)
    norm = math.hypot(*map(norm_of, _leaves(grads)))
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
            return cast(np.asarray(np.clip(widened(array), low, high)), array.dtype)

    def clipped(grad: Any) -> Any:
        grad = _checked(grad)
        if grad.dtype.kind == "c":
            raise TypeError(f"complex numbers have no order to clip by, got a gradient of {grad.dtype}")
        if isinstance(grad, np.ndarray):
            return clipped_array(grad)
        if not low <= 0 <= high:
            raise ValueError(f"low={low} and high={high} exclude 0, so a sparse gradient would turn dense")
        sums = grad._entries.summed()
        return grad._with_values(sums, clipped_array(sums.values()))

    return _mapped(grads, clipped)


def all_finite(grads: Any) -> bool:
    """Whether no gradient holds an inf or a NaN, once its duplicates are summed."""
    return all(_measured(_checked(grad)).finite for grad in _leaves(grads))


def norm_of(grad: Any) -> float:
    """The L2 norm, which is finite only if every element is."""
    norm, finite = _measured(grad)
    return norm if finite or math.isnan(norm) else math.inf


def scaled(grad: Any, factor: float) -> Any:
    """`grad * factor` in the dtype of `grad`. A sparse gradient keeps its values and its grouping."""
    if not isinstance(grad, np.ndarray):
        return grad._like(grad._entries.scaled(factor))
    # A Python float would be rounded to float32 first, and a tiny one would lose its digits there.
    exact = np.float64(factor) if factor < _SMALLEST_FLOAT32 else factor
    return cast(np.asarray(widened(grad) * exact), grad.dtype)


def _measured(grad: Any) -> Measure:
    if isinstance(grad, COOTensor):  # as a column, so that no row is filled in
        grad = RowTensor._wrap(grad._entries)
    return measure(grad)


def _checked(grad: Any) -> Any:
    if not isinstance(grad, RowTensor | COOTensor):
        grad = as_values(grad, "each gradient")
    return grad if is_inexact(grad.dtype) else grad.astype(np.float64)


def _leaves(grads: Any) -> Iterator[Any]:
    if isinstance(grads, (Mapping, *_SEQUENCES)):
        for item in grads.values() if isinstance(grads, Mapping) else grads:
            yield from _leaves(item)
    elif grads is not None:
        yield grads


def _mapped(grads: Any, function: Callable[[Any], Any]) -> Any:
    """Apply `function` to each gradient but None, in containers of the same kinds."""
    if isinstance(grads, Mapping):
        return {key: _mapped(item, function) for key, item in grads.items()}
    if not isinstance(grads, _SEQUENCES):
        return None if grads is None else function(grads)
    items = [_mapped(item, function) for item in grads]
    if isinstance(grads, Gradients):
        return Gradients(items, grads.params)
    return tuple_like(grads, items) if isinstance(grads, tuple) else items
