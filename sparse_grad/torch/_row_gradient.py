"""A tensor that answers as a table's dense gradient would, and holds only the rows that were looked up."""

import copy
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from rowtensor.lowlevel import Entries

from ._arrays import KERNEL_DTYPES, as_array
from ._internals import no_torch_function, storage_users, tensor_users, uncompiled, wrapper_tensor
from ._rows import REDUCTIONS, Rows, elementwise, reduced

aten = torch.ops.aten
T = TypeVar("T", bound=type)
_RAW_READS = ("numpy", "tolist", "__dlpack__", "__reduce_ex__", "__repr__")


def delegate_raw_reads(cls: T, names: tuple[str, ...] = _RAW_READS) -> T:
    """Send the methods that PyTorch refuses to subclasses, or that would leak one, to `self._plain()`."""

    def delegate(name: str) -> Callable[..., Any]:
        return lambda self, *args, **kwargs: getattr(self._plain(), name)(*args, **kwargs)

    for name in names:
        setattr(cls, name, delegate(name))
    return cls


class Content:
    """What a gradient and its aliases hold: Rows, until something needs the dense tensor."""

    def __init__(self, value: Rows | Tensor, cause: str | None = None) -> None:
        self.value, self.cause = value, cause

    def summed(self) -> Rows:
        assert isinstance(self.value, Rows)
        self.value = self.value.summed()
        return self.value

    def dense(self, cause: str) -> Tensor:
        if isinstance(self.value, Rows):
            with torch.inference_mode(False):
                self.value, self.cause = self.summed().to_dense(), cause
        return self.value


class RowGradient(Tensor):
    """The gradient of a Table. An operator that can't work on rows makes it dense for good, and goes on."""

    content: Content
    __torch_function__ = no_torch_function

    @staticmethod
    def holding(content: Content, shape: tuple[int, ...], dtype: torch.dtype) -> "RowGradient":
        gradient = wrapper_tensor(RowGradient, shape, dtype)
        gradient.content = content
        return gradient

    @staticmethod
    def of(rows: Rows, dtype: torch.dtype) -> "RowGradient":
        return RowGradient.holding(Content(rows), rows.shape, dtype)

    @property
    def lists_rows(self) -> bool:
        """Whether this is still some listed rows, and zeros."""
        return _addend(self) is not None

    def entries(self) -> Entries | None:
        """The listed rows, if all others are zero."""
        return rows.entries() if (rows := _addend(self)) else None

    @classmethod
    @uncompiled
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if "out" not in kwargs and (result := _on_rows(func, args, kwargs)) is not NotImplemented:
            return result
        if torch.Tag.inplace_view in func.tags and isinstance(args[0], RowGradient):
            raise RuntimeError(f"{func} can't reshape the gradient of an accelerated table in place")
        cause = f"`{func.overloadpacket.__name__}`"
        return func(*_dense(args, cause), **{key: _dense(value, cause) for key, value in kwargs.items()})

    def _plain(self) -> Tensor:
        return self.content.dense("a direct read of its memory")

    def materialize(self) -> None:
        """Give this tensor real memory, for code that takes it without an operator."""
        self.data = self._plain()

    @property  # type: ignore[override]
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        Tensor.data.__set__(self, value)  # type: ignore[attr-defined]
        is_ours = isinstance(value, RowGradient)
        self.content = value.content if is_ours else Content(value.detach(), "an assignment to `.data`")  # type: ignore[attr-defined]

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return copy.deepcopy(self._plain(), memo)

    def __setitem__(self, key: Any, value: Any) -> None:
        """Zeroing whole rows, as hooks do to freeze them, needs no dense tensor."""
        rows = _addend(self)
        picked = key[0] if type(key) is tuple and key and all(map(_is_everything, key[1:])) else key
        if rows is None or type(value) not in (int, float) or value != 0 or not _picks_rows(picked):
            return super().__setitem__(key, value)
        is_zeroed = torch.zeros(len(self), dtype=torch.bool)
        is_zeroed[picked] = True
        rows = self.content.summed()
        values = rows.values.clone()
        values[is_zeroed[rows.indices.copy()]] = 0
        self.content.value = Rows.listing(rows.indices, len(self), values)


delegate_raw_reads(RowGradient, (*_RAW_READS, "data_ptr", "untyped_storage", "share_memory_", "apply_"))


def _on_rows(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The result of an operator without a dense tensor, or NotImplemented."""
    if (handler := _HANDLERS.get(func)) and (result := handler(*args, **kwargs)) is not NotImplemented:
        return result
    if func.overloadpacket.__name__.startswith("_foreach_"):
        return _for_each(func, args, kwargs)
    gradients = [arg for arg in args if isinstance(arg, RowGradient)]
    if not gradients or not all(isinstance(gradient.content.value, Rows) for gradient in gradients):
        return NotImplemented
    if func in REDUCTIONS:
        result = reduced(func, args[0].content.summed(), args[1:], kwargs)
        return NotImplemented if result is None else result
    is_cast = func is aten._to_copy.default and kwargs.get("device", args[0].device) == args[0].device
    is_in_place = func._schema.is_mutable
    if not (is_cast or torch.Tag.pointwise in func.tags) or len(func._schema.returns) != 1:
        return NotImplemented
    if torch.Tag.nondeterministic_seeded in func.tags or (is_in_place and args[0] is not gradients[0]):
        return NotImplemented
    rows = elementwise(func, [a.content.summed() if isinstance(a, RowGradient) else a for a in args], kwargs)
    if rows is None:
        return NotImplemented
    if is_in_place:
        args[0].content.value = rows
        return args[0]
    return RowGradient.of(rows, rows.values.dtype)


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


def _alias(gradient: RowGradient) -> RowGradient:
    return RowGradient.holding(gradient.content, gradient.shape, gradient.dtype)


def _clone(gradient: RowGradient, memory_format: Any = None) -> Any:
    rows = gradient.content.value
    keeps_layout = memory_format in (None, torch.preserve_format, torch.contiguous_format)
    return RowGradient.of(rows, gradient.dtype) if isinstance(rows, Rows) and keeps_layout else NotImplemented


def _new_like(gradient: RowGradient, size: list[int], stride: list[int], **options: Any) -> Any:
    """With `_copy`, this is how autograd clones a gradient that someone else still holds."""
    is_alike = options.get("dtype") in (None, gradient.dtype) and options.get("device") in (
        None,
        gradient.device,
    )
    if is_alike and (tuple(size), tuple(stride)) == (gradient.shape, gradient.stride()):
        return _clone(gradient)
    return NotImplemented


def _copy(target: Tensor, source: Tensor, non_blocking: bool = False) -> Any:
    if not (_addend(target) and (rows := _addend(source)) and _are_alike(target, source)):
        return NotImplemented
    target.content.value = rows  # type: ignore[attr-defined]
    return target


def _zero(gradient: RowGradient) -> Any:
    value = gradient.content.value
    if isinstance(value, Tensor) and (tensor_users(value) > 1 or storage_users(value.untyped_storage()) > 2):
        return NotImplemented  # A view of the dense tensor must see the zeros too.
    nothing = torch.empty((0, *gradient.shape[1:]), dtype=gradient.dtype, device="cpu")
    gradient.content.value = Rows.listing(np.empty(0, np.int64), len(gradient), nothing)
    return gradient


def _add_in_place(total: Tensor, addend: Tensor, alpha: float = 1) -> Any:
    if alpha != 1 or not (rows := _addend(addend)) or not _are_alike(total, addend):
        return NotImplemented
    if earlier := _addend(total):
        total.content.value = earlier.plus(rows)  # type: ignore[attr-defined]
    elif type(total) is Tensor and total.layout is torch.strided and total.is_contiguous():
        rows.entries().add_into(as_array(total))
    else:
        return NotImplemented
    return total


def _add(first: Tensor, second: Tensor, alpha: float = 1) -> Any:
    if alpha != 1 or not _are_alike(first, second):
        return NotImplemented
    if not _addend(second):
        first, second = second, first
    return _add_in_place(first.clone(), second) if _addend(second) else NotImplemented


def _unscale(gradients: list[Tensor], found_inf: Tensor, inverse_scale: Tensor) -> None:
    """The operator of GradScaler."""
    unscale = aten._amp_foreach_non_finite_check_and_unscale_.default
    for gradient in gradients:
        if isinstance(gradient, RowGradient) and _addend(gradient):
            rows = gradient.content.summed()
            values = rows.values.clone()
            unscale([values], found_inf, inverse_scale)
            gradient.content.value = Rows.listing(rows.indices, len(gradient), values)
        else:
            unscale([_dense(gradient, "`GradScaler`")], found_inf, inverse_scale)


_HANDLERS: dict[Any, Callable[..., Any]] = {
    aten.detach.default: _alias,
    aten.alias.default: _alias,
    aten.clone.default: _clone,
    aten.new_empty_strided.default: _new_like,
    aten.copy_.default: _copy,
    aten.zero_.default: _zero,
    aten.add_.Tensor: _add_in_place,
    aten.add.Tensor: _add,
    aten._amp_foreach_non_finite_check_and_unscale_.default: _unscale,
}


def _addend(tensor: Any) -> Rows | None:
    """The Rows of a float gradient whose unlisted rows are zero."""
    if isinstance(tensor, RowGradient) and tensor.dtype in KERNEL_DTYPES:
        rows = tensor.content.value
        if isinstance(rows, Rows) and rows.fill is None:
            return rows
    return None


def _are_alike(first: Any, second: Any) -> bool:
    if not (isinstance(first, Tensor) and isinstance(second, Tensor)):
        return False
    return (first.shape, first.dtype, first.device) == (second.shape, second.dtype, second.device)


def _dense(value: Any, cause: str) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_dense(item, cause) for item in value)
    return value.content.dense(cause) if isinstance(value, RowGradient) else value


def _is_everything(key: Any) -> bool:
    return key is ... or (type(key) is slice and key == slice(None))


def _picks_rows(key: Any) -> bool:
    if type(key) is list:
        return all(type(item) is int for item in key)
    return type(key) in (int, slice) or (type(key) is Tensor and key.dim() <= 1)
