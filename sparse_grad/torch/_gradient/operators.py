"""The operators under which a RowGradient stays sparse. Each returns NotImplemented where it can't."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from .._backend import Rows
from .._internals import storage_users, tensor_users
from .dense_face import Content, RowGradient, dense, listed_rows
from .rows import add, add_into

F = TypeVar("F", bound=Callable[..., Any])
aten = torch.ops.aten

_HANDLERS: dict[Any, Callable[..., Any]] = {}
_UNSCALE = aten._amp_foreach_non_finite_check_and_unscale_.default
_SUMS = (aten.sum.default, aten.mean.default, aten.count_nonzero.default)
_EXTREMES = tuple(getattr(aten, name).default for name in ("max", "min", "any", "all", "_is_any_true"))
_REDUCTIONS = frozenset((*_SUMS, *_EXTREMES, aten.linalg_vector_norm.default))


def _on_rows(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if (handler := _HANDLERS.get(func)) and (result := handler(*args, **kwargs)) is not NotImplemented:
        return result
    if func.overloadpacket.__name__.startswith("_foreach_"):
        return _for_each(func, args, kwargs)
    gradients = [arg for arg in args if isinstance(arg, RowGradient)]
    if not gradients or not all(isinstance(gradient.content.value, Rows) for gradient in gradients):
        return NotImplemented
    if func in _REDUCTIONS:
        return _reduced(func, args[0].content, args[1:], kwargs)
    is_cast = func is aten._to_copy.default and kwargs.get("device", args[0].device) == args[0].device
    if not (is_cast or torch.Tag.pointwise in func.tags) or len(func._schema.returns) != 1:
        return NotImplemented
    if torch.Tag.nondeterministic_seeded in func.tags:
        return NotImplemented
    return _elementwise(func, gradients, args, kwargs)


RowGradient.on_rows = _on_rows


def _elementwise(func: Any, gradients: list[RowGradient], args: Any, kwargs: dict[str, Any]) -> Any:
    """Apply an operator to single numbers and to gradients that list the same rows."""
    first, is_in_place = gradients[0], func._schema.is_mutable
    if is_in_place and args[0] is not first:
        return NotImplemented
    for arg in (*(arg for arg in args if not isinstance(arg, RowGradient)), *kwargs.values()):
        if isinstance(arg, Tensor) and (arg.numel() != 1 or arg.dim() > first.dim()):
            return NotImplemented
    rows = first.content.summed()
    for other in gradients[1:]:
        if other.shape != first.shape or not torch.equal(other.content.summed().indices, rows.indices):
            return NotImplemented

    def apply(pick: Callable[[Content], Tensor]) -> Tensor:
        operands = [pick(arg.content) if isinstance(arg, RowGradient) else arg for arg in args]
        if is_in_place:
            operands[0] = operands[0].clone()
        return func(*operands, **kwargs)

    result = first.content if is_in_place else Content(rows)
    result.set_values(apply(lambda content: content.summed().values), apply(Content.filler))
    return first if is_in_place else RowGradient.of(result.summed(), result.fill)


def _reduced(func: Any, content: Content, args: Any, kwargs: dict[str, Any]) -> Any:
    """Reduce all elements to one number."""
    rows, fill = content.summed(), content.fill
    values, size = rows.values, math.prod(rows.shape)
    unlisted = size - values.numel()
    if func in _SUMS:
        total = aten.sum.default if func is aten.mean.default else func
        result = total(values, **kwargs)
        if fill is not None and unlisted:
            result += total(fill, **kwargs) * unlisted
        return result / size if func is aten.mean.default else result
    if func not in _EXTREMES:
        dim, keepdim = (*args[1:], None, False)[:2]
        if dim is not None or keepdim or fill is not None:
            return NotImplemented
    # One element can stand for all the unlisted ones.
    elements = torch.cat([values.flatten(), content.filler().flatten()]) if unlisted else values
    return func(elements, *args, **kwargs)


def _for_each(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run the `_foreach_` operators of clipping and `zero_grad` on one tensor at a time."""
    name = func.overloadpacket.__name__.removeprefix("_foreach_")
    if name not in ("norm", "mul_", "div_", "clamp_min_", "clamp_max_", "zero_"):
        return NotImplemented
    single = torch.linalg.vector_norm if name == "norm" else getattr(Tensor, name)
    if name == "norm" and len(args) > 2:
        args, kwargs = args[:2], {"dtype": args[2]}
    results = [
        single(*(arg[number] if isinstance(arg, list | tuple) else arg for arg in args), **kwargs)
        for number in range(len(args[0]))
    ]
    return results if name == "norm" else None


def _handles(*operators: Any) -> Callable[[F], F]:
    def register(handler: F) -> F:
        _HANDLERS.update(dict.fromkeys(operators, handler))
        return handler

    return register


@_handles(aten.detach.default, aten.alias.default)
def _alias(gradient: RowGradient) -> RowGradient:
    return RowGradient.holding(gradient.content, gradient)


@_handles(aten.clone.default)
def _clone(gradient: RowGradient, memory_format: Any = None) -> Any:
    rows = gradient.content.value
    if isinstance(rows, Rows) and memory_format in (None, torch.preserve_format, torch.contiguous_format):
        return RowGradient.of(rows, gradient.content.fill)
    return NotImplemented


@_handles(aten.new_empty_strided.default)
def _new_like(gradient: RowGradient, size: list[int], stride: list[int], **options: Any) -> Any:
    """With `_copy`, this is how autograd clones a gradient that someone else still holds."""
    is_alike = all(options.get(name) in (None, getattr(gradient, name)) for name in ("dtype", "device"))
    if is_alike and (tuple(size), tuple(stride)) == (gradient.shape, gradient.stride()):
        return _clone(gradient)
    return NotImplemented


@_handles(aten.copy_.default)
def _copy(target: RowGradient, source: Tensor, non_blocking: bool = False) -> Any:
    if not (listed_rows(target) and (rows := listed_rows(source)) and _are_alike(target, source)):
        return NotImplemented
    target.content.value = rows
    return target


@_handles(aten.zero_.default)
def _zero(gradient: RowGradient) -> Any:
    value = gradient.content.value
    if isinstance(value, Tensor) and (tensor_users(value) > 1 or storage_users(value.untyped_storage()) > 2):
        return NotImplemented  # A view of the dense tensor must see the zeros too.
    values = torch.empty((0, *gradient.shape[1:]), dtype=gradient.dtype, device=gradient.device)
    indices = values.new_empty(0, dtype=torch.int64)
    gradient.content.value, gradient.content.fill = Rows(len(gradient), indices, values, is_summed=True), None
    return gradient


@_handles(aten.add_.Tensor)
def _add_in_place(total: Any, addend: Tensor, alpha: float = 1) -> Any:
    if alpha != 1 or not (rows := listed_rows(addend)) or not _are_alike(total, addend):
        return NotImplemented
    if earlier := listed_rows(total):
        total.content.value = add(earlier, rows) if earlier.values.numel() else rows
    elif type(total) is Tensor and total.layout is torch.strided and total.is_contiguous():
        add_into(total, rows)
    else:
        return NotImplemented
    return total


@_handles(aten.add.Tensor)
def _add(first: Tensor, second: Tensor, alpha: float = 1) -> Any:
    if alpha != 1 or not _are_alike(first, second):
        return NotImplemented
    if not listed_rows(second):
        first, second = second, first
    return _add_in_place(first.clone(), second) if listed_rows(second) else NotImplemented


@_handles(_UNSCALE)
def _unscale(gradients: list[Any], found_inf: Tensor, inverse_scale: Tensor) -> None:
    """The operator of GradScaler."""
    for gradient in gradients:
        if listed_rows(gradient):
            values = gradient.content.summed().values.clone()
            _UNSCALE([values], found_inf, inverse_scale)
            gradient.content.set_values(values)
        else:
            _UNSCALE([dense(gradient, "`GradScaler`")], found_inf, inverse_scale)


def _are_alike(first: Any, second: Any) -> bool:
    if not (isinstance(first, Tensor) and isinstance(second, Tensor)):
        return False
    return (first.shape, first.dtype, first.device) == (second.shape, second.dtype, second.device)
