"""The Euclidean norm of a whole table in the loss, or the sum of its squares, in their usual spellings.

The value comes from the last update's pass over the table, and the gradient is a `Penalty`. Each shortcut
returns NotImplemented to leave the call to PyTorch.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ._gradient.dense_face import RowGradient
from ._gradient.hollow import Hollow
from ._gradient.penalty import Penalty, Snapshot
from ._internals import (
    direct_apply,
    has_storage,
    is_transformed,
    uncompiled,
    without_torch_function,
    wrapper_tensor,
)
from ._table.guard import owner_of, replaces
from ._table.parameter import GuardedParameter

_PRODUCTS = (torch.mul, torch.multiply, Tensor.mul, Tensor.multiply, Tensor.__mul__, Tensor.__rmul__)
_QUOTIENTS = (torch.div, torch.divide, Tensor.div, Tensor.divide, Tensor.__truediv__)
_SUMS, _MEANS = (torch.sum, Tensor.sum), (torch.mean, Tensor.mean)


def _snapshot(table: Any) -> Snapshot | None:
    """That of a table in a differentiated call, if nobody else can write to it."""
    if type(table) is not GuardedParameter or not (table.requires_grad and torch.is_grad_enabled()):
        return None
    if table.dtype not in (torch.float32, torch.float64) or is_transformed():
        return None
    return owner_of(table).snapshot(table)


def _is_two(number: Any) -> bool:
    return isinstance(number, int | float) and number == 2


def _squared_norm(table: Any, snapshot: Snapshot | None, factor: float = 1) -> Any:
    if snapshot is None:
        return NotImplemented
    owner = owner_of(table)
    total = owner.loans.squared_norm = snapshot.squared_norm()
    limits = torch.finfo(table.dtype)
    if not limits.tiny < total < limits.max:  # PyTorch has its own rules for these.
        return NotImplemented
    owner.log.note_penalty()
    return _apply_squared_norm(table, total, factor)


def _norm_of(table: Any, is_euclidean: bool, *options: Any) -> Any:
    if not is_euclidean or any(option is not None and option is not False for option in options):
        return NotImplemented
    total = _squared_norm(table, _snapshot(table))
    return total if total is NotImplemented else total.sqrt()


@replaces(torch.norm, Tensor.norm)
def _norm(
    input: Tensor, p: Any = "fro", dim: Any = None, keepdim: bool = False, out: Any = None, dtype: Any = None
) -> Any:
    return _norm_of(
        input, p is None or _is_two(p) or (type(p) is str and p == "fro"), dim, keepdim, out, dtype
    )


@replaces(torch.linalg.vector_norm)
def _vector_norm(x: Tensor, ord: Any = 2, dim: Any = None, keepdim: bool = False) -> Any:
    return _norm_of(x, _is_two(ord), dim, keepdim)


@replaces(torch.linalg.matrix_norm)
def _matrix_norm(input: Tensor, ord: Any = "fro") -> Any:
    return _norm_of(input, type(ord) is str and ord == "fro" and input.dim() == 2)


@replaces(torch.linalg.norm)
def _any_norm(input: Tensor, ord: Any = None, dim: Any = None, keepdim: bool = False) -> Any:
    # Of a matrix, the norm of order 2 is the largest singular value.
    is_frobenius = type(ord) is str and ord == "fro" and input.dim() == 2
    return _norm_of(input, ord is None or is_frobenius or (_is_two(ord) and input.dim() == 1), dim, keepdim)


@replaces(torch.square, Tensor.square)
def _square(input: Tensor) -> Any:
    snapshot = _snapshot(input)
    return NotImplemented if snapshot is None else _apply_squares(input, snapshot, 1)


@replaces(torch.pow, Tensor.pow, Tensor.__pow__)
def _power(input: Tensor, exponent: Any) -> Any:
    return _square(input) if _is_two(exponent) else NotImplemented


@replaces(*_PRODUCTS)
def _product(input: Tensor, other: Any) -> Any:
    return _square(input) if input is other else NotImplemented


class Squares(Hollow):
    """`factor * table**2`. As a rule it is only summed, so its elements are computed when they are needed."""

    terms: tuple[Tensor, Snapshot, float]
    _elements: Tensor | None = None

    @classmethod
    @uncompiled
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with without_torch_function():
            if not kwargs and (result := _on_terms(func, args)) is not NotImplemented:
                return result
            if getattr(func, "__name__", "") in ("register_hook", "retain_grad", "__set__"):
                for arg in args:  # A shortcut would pass it by.
                    _with_elements(arg)
            if all(issubclass(kind, Squares) or kind is Tensor for kind in types):
                return func(*args, **(kwargs or {}))
            args = _mapped(args, lambda squares: squares.view_as(squares))
            kwargs = _mapped(kwargs or {}, lambda squares: squares.view_as(squares))
        return func(*args, **kwargs)  # Another subclass is to have its turn.

    @classmethod
    @uncompiled
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if torch.Tag.inplace_view in func.tags and isinstance(args[0], Squares):
            raise RuntimeError(f"{func} can't reshape the squares of an accelerated table in place")
        return func(*_with_elements(args), **_with_elements(kwargs or {}))

    def _plain(self) -> Tensor:
        if self._elements is None:
            table, snapshot, factor = self.terms
            with torch.inference_mode(False):
                squares = snapshot.values.square()
                self._elements = squares if factor == 1 else squares.mul_(factor)
            owner_of(table).log.note_whole_use("`pow`")
            del self.terms
        return self._elements


def _with_elements(value: Any) -> Any:
    return _mapped(value, Squares._plain)


def _mapped(value: Any, function: Callable[[Squares], Tensor]) -> Any:
    if type(value) is dict:
        return {key: _mapped(item, function) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_mapped(item, function) for item in value)
    return function(value) if isinstance(value, Squares) else value


def _on_terms(func: Any, args: tuple[Any, ...]) -> Any:
    """Sum the squares or scale them, while they and their table are as they were."""
    squares, *others = args[::-1] if func in _PRODUCTS and type(args[0]) is not Squares else args
    if type(squares) is not Squares or squares._elements is not None or is_transformed():
        return NotImplemented
    table, snapshot, factor = squares.terms
    if not (snapshot.is_live and squares.requires_grad and table.requires_grad):
        return NotImplemented
    if not others and func in (*_SUMS, *_MEANS):
        return _squared_norm(table, snapshot, factor if func in _SUMS else factor / table.numel())
    if len(others) == 1 and isinstance(number := others[0], int | float) and number and math.isfinite(number):
        if func in _PRODUCTS:
            return _apply_squares(table, snapshot, factor * number)
        if func in _QUOTIENTS:
            return _apply_squares(table, snapshot, factor / number)
    return NotImplemented


class _Squares(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, table: Tensor, snapshot: Snapshot, factor: float) -> Tensor:
        ctx.save_for_backward(table)
        ctx.factor = factor
        squares = wrapper_tensor(Squares, table.shape, table.dtype, table.device)
        squares.terms = table, snapshot, factor
        return squares

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor, None, None]:
        return 2 * ctx.factor * dout * ctx.saved_tensors[0], None, None


class _SquaredNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, table: Tensor, total: float, factor: float) -> Tensor:
        ctx.save_for_backward(table)
        ctx.factor = factor
        return torch.full((), total, dtype=table.dtype, device=table.device).mul_(factor)

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor, None, None]:
        (table,) = ctx.saved_tensors
        is_ordinary = not torch.is_grad_enabled() and type(dout) is Tensor and has_storage(dout)
        if is_ordinary and type(table) is GuardedParameter:
            with without_torch_function():
                snapshot = owner_of(table).snapshot(table)
            if snapshot and (penalty := Penalty(snapshot, 2 * ctx.factor * float(dout))).is_moderate():
                return RowGradient.of_penalty(penalty), None, None
        return 2 * ctx.factor * dout * table, None, None


_apply_squares, _apply_squared_norm = direct_apply(_Squares), direct_apply(_SquaredNorm)
