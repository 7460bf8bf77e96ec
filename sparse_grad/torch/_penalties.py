"""The Euclidean norm of a whole table in the loss, or the sum of its squares, in their usual spellings.

The value comes from the last update's pass over the table. The gradient of a sum is one number, expanded
without memory, and that of the squares turns it into a `Penalty`. Each shortcut returns NotImplemented to
leave the call to PyTorch.
"""

import math
from typing import Any

import torch
from torch import Tensor

from ._backend import FULL_DTYPES
from ._gradient.dense_face import RowGradient
from ._gradient.hollow import Hollow
from ._gradient.penalty import Penalty, Snapshot
from ._internals import (
    direct_apply,
    has_saved_tensor_hooks,
    has_storage,
    is_transformed,
    uncompiled,
    without_torch_function,
    wrapper_tensor,
)
from ._nested import replaced
from ._table.guard import Guarded, owner_of, replaces
from ._table.parameter import GuardedParameter

_PRODUCTS = (torch.mul, torch.multiply, Tensor.mul, Tensor.multiply, Tensor.__mul__, Tensor.__rmul__)
_QUOTIENTS = (torch.div, torch.divide, Tensor.div, Tensor.divide, Tensor.__truediv__)
_MEANS, _SUM = (torch.mean, Tensor.mean), torch.ops.aten.sum.default


def _snapshot(table: Any) -> Snapshot | None:
    """That of a table in a differentiated call, if nobody else can write to it."""
    if type(table) is not GuardedParameter or not (table.requires_grad and torch.is_grad_enabled()):
        return None
    # Activation checkpointing needs both of its runs to save the same tensors.
    if table.dtype not in FULL_DTYPES or is_transformed() or has_saved_tensor_hooks():
        return None
    owner = owner_of(table)
    owner.log.note_penalty()
    return owner.snapshot(table)


def _is_two(number: Any) -> bool:
    return isinstance(number, int | float) and number == 2


def _has_ordinary_norm(snapshot: Snapshot) -> bool:
    """PyTorch has its own rules for zero, and for sums that overflow or vanish."""
    limits = torch.finfo(snapshot.values.dtype)
    return limits.tiny < snapshot.squared_norm() < limits.max


def _norm_of(table: Any, is_euclidean: bool, *options: Any) -> Any:
    if not is_euclidean or any(option is not None and option is not False for option in options):
        return NotImplemented
    if (snapshot := _snapshot(table)) is None or not _has_ordinary_norm(snapshot):
        return NotImplemented
    return _apply_squares(table, snapshot).sum().sqrt()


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
    return NotImplemented if snapshot is None else _apply_squares(input, snapshot)


@replaces(torch.pow, Tensor.pow, Tensor.__pow__)
def _power(input: Tensor, exponent: Any) -> Any:
    return _square(input) if _is_two(exponent) else NotImplemented


@replaces(*_PRODUCTS)
def _product(input: Tensor, other: Any) -> Any:
    return _square(input) if input is other else NotImplemented


class Squares(Hollow):
    """`factor * table**2`. As a rule it is only summed, so its elements are computed when they are needed."""

    _terms: tuple[Snapshot, float] | None  # until then
    _elements: Tensor

    @staticmethod
    def of(snapshot: Snapshot, factor: float) -> "Squares":
        table = snapshot.values
        squares = wrapper_tensor(Squares, table.shape, table.dtype, table.device)
        squares._terms = snapshot, factor
        return squares

    @classmethod
    @uncompiled
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(issubclass(kind, Guarded) for kind in types):
            return NotImplemented  # The guard has to see it.
        with without_torch_function():
            if not kwargs and (result := _scaled(func, args)) is not NotImplemented:
                return result
            if all(kind in (Squares, Tensor) for kind in types):
                return func(*args, **(kwargs or {}))
            args, kwargs = replaced((args, kwargs or {}), Squares, lambda squares: squares.view_as(squares))
        return func(*args, **kwargs)  # Another subclass is to have its turn.

    @classmethod
    @uncompiled
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is _SUM and not kwargs and (terms := args[0]._terms) and _has_ordinary_norm(terms[0]):
            snapshot, factor = terms
            return snapshot.values.new_full((), snapshot.squared_norm()).mul_(factor)
        if torch.Tag.inplace_view in func.tags and isinstance(args[0], Squares):
            raise RuntimeError(f"{func} can't reshape the squares of an accelerated table in place")
        args, kwargs = replaced((args, kwargs or {}), Squares, Squares._plain)
        return func(*args, **kwargs)

    def _plain(self) -> Tensor:
        if self._terms is not None:
            snapshot, factor = self._terms
            with torch.inference_mode(False):
                squares = snapshot.values.square()
                self._elements, self._terms = squares if factor == 1 else squares.mul_(factor), None
        return self._elements

    @property  # type: ignore[override]
    def data(self) -> Tensor:
        return self._plain().data

    @data.setter
    def data(self, value: Tensor) -> None:
        with without_torch_function():
            Tensor.data.__set__(self, value)  # type: ignore[attr-defined]
        self._elements, self._terms = value.detach(), None


def _scaled(func: Any, args: tuple[Any, ...]) -> Any:
    """A mean, or a product with a number. PyTorch's own would fill in the expanded gradient."""
    squares, *others = args[::-1] if func in _PRODUCTS and type(args[0]) is not Squares else args
    if type(squares) is not Squares or squares._terms is None or is_transformed():
        return NotImplemented
    if not others and func in _MEANS:
        return squares.sum() / squares.numel()
    if len(others) == 1 and isinstance(number := others[0], int | float) and number and math.isfinite(number):
        if func in _PRODUCTS:
            return _apply_scaling(squares, number)
        if func in _QUOTIENTS:
            return _apply_scaling(squares, 1 / number)
    return NotImplemented


def _number_in(dout: Tensor) -> Tensor | None:
    """The one element of a gradient that is expanded from it."""
    if torch.is_grad_enabled() or type(dout) is not Tensor or dout.is_sparse or not has_storage(dout):
        return None
    is_expanded = all(size == 1 or not stride for size, stride in zip(dout.shape, dout.stride(), strict=True))
    return dout.as_strided((), ()) if is_expanded and dout.numel() else None


class _Scaling(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, squares: Any, number: float) -> Tensor:
        (snapshot, factor), ctx.number = squares._terms, number
        return Squares.of(snapshot, factor * number)

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor, None]:
        number = _number_in(dout)
        return dout * ctx.number if number is None else (number * ctx.number).expand(dout.shape), None


class _Squares(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, table: Tensor, snapshot: Snapshot) -> Tensor:
        ctx.save_for_backward(table)
        ctx.owner = owner_of(table)
        return Squares.of(snapshot, 1)

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor, None]:
        (table,) = ctx.saved_tensors
        if (number := _number_in(dout)) is not None and type(table) is GuardedParameter:
            with without_torch_function():
                snapshot = owner_of(table).snapshot(table)
            if snapshot and (penalty := Penalty(snapshot, 2 * float(number))).is_moderate():
                return RowGradient.of_penalty(penalty), None
        ctx.owner.log.note_dense_penalty()
        return 2 * dout * table, None


_apply_squares, _apply_scaling = direct_apply(_Squares), direct_apply(_Scaling)
