"""What the rules of several families share: masks, safe division and working precision."""

from __future__ import annotations

from typing import Any

import numpy as np

from rowtensor import lowlevel
from rowtensor.lowlevel import dtypes
from sparse_grad.autodiff._authoring import cast, plain, primitive, record

from ._shape import as_operand

_SAME_WIDTH_INTEGERS = {2: np.uint16, 4: np.uint32, 8: np.uint64}
_WHERE_UP_TO = 2048  # elements


def _mask(x: Any, keep: Any) -> Any:
    x = np.asarray(x)
    integers = _SAME_WIDTH_INTEGERS.get(x.itemsize)
    if integers is None or x.size <= _WHERE_UP_TO or not x.dtype.isnative:
        return np.where(keep, x, np.zeros((), x.dtype))
    # np.where branches on each element, which is slow for a random mask, and a product of floats would
    # turn inf into NaN. A product of the bit patterns does neither.
    out = lowlevel.empty(np.broadcast_shapes(x.shape, np.shape(keep)), x.dtype)
    np.multiply(x.view(integers), keep, out=out.view(integers))
    return out


@primitive(_mask)
def masked(out: Any, x: Any, keep: Any) -> Any:
    """Return `x` where the plain booleans `keep` are true and 0 elsewhere, even if `x` is not finite."""
    return lambda g: masked(g, keep)


def divide_or_zero(numerator: Any, denominator: Any) -> Any:
    """Divide, with 0 for the quotient and all its derivatives where the denominator is 0."""
    nonzero = plain(denominator) != 0
    if nonzero.all():
        return numerator / denominator
    return masked(numerator / np.where(nonzero, denominator, 1), nonzero)


def as_inexact(x: Any, name: str) -> Any:
    """Return `x` as a floating or complex array, traced or not. Integers become float64."""
    x = as_operand(x)
    if dtypes.is_inexact(x.dtype):
        return x
    if x.dtype.kind not in "biu":
        raise TypeError(f"{name} must hold numbers, got dtype {x.dtype}")
    return x.astype(np.float64)


def as_floating(x: Any, name: str) -> Any:
    """As `as_inexact`, refusing complex values."""
    x = as_inexact(x, name)
    if x.dtype.kind == "c":
        raise TypeError(f"{name} must be real, got dtype {x.dtype}")
    return x


def widen(x: Any) -> Any:
    """Return half-precision values in float32, and others as they are."""
    return cast(x, dtypes.accumulator(x.dtype)) if dtypes.is_half(x.dtype) else x


def narrow(result: Any, dtype: np.dtype[Any]) -> Any:
    """Undo `widen` for a result that was computed from values of `dtype`."""
    return cast(result, dtype) if dtypes.is_half(dtype) else result


def along(axis: int, key: Any) -> tuple[Any, ...]:
    """Return the index that applies `key` to the non-negative `axis`."""
    return (*[slice(None)] * axis, key)


def with_value(name: str, value: Any, formula: Any) -> Any:
    """Return the plain `value` with the derivatives of `formula`, which equals it but for rounding."""
    return record(name, value, (formula,), lambda *_: lambda g: g)


def entries_where(a: Any, where: Any) -> np.ndarray:
    """Return the `where` of a reduction in the shape of `a`. It is a copy: the caller may refill its own."""
    mask = np.array(plain(where))
    if mask.dtype != bool:
        raise TypeError(f"where must hold booleans, got dtype {mask.dtype}")
    try:
        return np.broadcast_to(mask, a.shape)
    except ValueError:
        raise ValueError(f"where of shape {mask.shape} does not broadcast to shape {a.shape}") from None
