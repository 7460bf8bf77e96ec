"""A tensor that answers as a table's dense gradient would, and holds only the rows that were looked up."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from .._backend import TABLE_DTYPES, Rows
from .._callers import user_line
from .._internals import no_torch_function, uncompiled, wrapper_tensor
from .._nested import replaced
from .hollow import Hollow
from .penalty import Penalty
from .rows import all_merged, merged, summed

_DETACH = torch.ops.aten.detach.default


class Content:
    """What a gradient and its aliases hold: listed rows, until something needs the dense tensor."""

    __slots__ = ("cause", "fill", "penalty", "value")

    def __init__(
        self, value: Rows | Tensor, fill: Tensor | None = None, penalty: Penalty | None = None
    ) -> None:
        self.value = value
        self.fill = fill  # of the unlisted rows: one element in as many dimensions, or None for zero
        self.penalty = penalty  # a term that is added to all rows; never together with a fill
        self.cause: str | None = None  # what gave it a fill, or made it dense

    def copy(self) -> "Content":
        """Of listed rows, to which nobody writes."""
        content = Content(self.value, self.fill, self.penalty)
        content.cause = self.cause
        return content

    def merged(self) -> Rows:
        assert isinstance(self.value, Rows)
        self.value = rows = merged(self.value)
        return rows

    def summed(self) -> Rows:
        assert isinstance(self.value, Rows)
        self.value = rows = summed(self.value)
        return rows

    def filler(self) -> Tensor:
        values = self.merged().values
        return values.new_zeros((1,) * values.dim()) if self.fill is None else self.fill

    def set_values(self, values: Tensor, fill: Tensor | None = None) -> None:
        """Give the merged rows other values. With a `fill` they must have been summed."""
        self.value = self.merged().with_values(values)
        self.fill = fill if fill is not None and fill.any() else None
        if self.fill is not None:
            self.cause = f"the rows of its gradient that were not looked up were changed, at {user_line()}"

    def dense(self, cause: str) -> Tensor:
        if isinstance(self.value, Rows):
            with torch.inference_mode(False):
                rows = self.merged()
                if rows.has_spares:
                    dense = rows.values.new_zeros(rows.shape).index_add_(0, rows.indices, rows.values)
                elif self.penalty is None:
                    dense = self.filler().expand(rows.shape).clone(memory_format=torch.contiguous_format)
                    dense.index_copy_(0, rows.indices, rows.values)
                else:
                    dense = self.penalty.dense_with(rows)
            if self.fill is None:
                self.cause = f"its whole gradient was needed by {cause}, at {user_line()}"
            self.value, self.fill, self.penalty = dense, None, None
        return self.value


class RowGradient(Hollow):
    """The gradient of a guarded table. An operator that can't work on rows makes it dense, and goes on."""

    content: Content
    #: Gives an operator's result without a dense tensor, or NotImplemented. `operators.py` sets it.
    on_rows: ClassVar[Callable[[Any, Any, dict[str, Any]], Any]]
    __torch_function__ = no_torch_function

    @staticmethod
    def holding(content: Content, like: Tensor, shape: Sequence[int] | None = None) -> "RowGradient":
        gradient = wrapper_tensor(RowGradient, shape or like.shape, like.dtype, like.device)
        gradient.content = content
        return gradient

    @staticmethod
    def of(rows: Rows) -> "RowGradient":
        return RowGradient.holding(Content(rows), rows.values, rows.shape)

    @staticmethod
    def of_penalty(penalty: Penalty) -> "RowGradient":
        table = penalty.table.values
        return RowGradient.holding(Content(no_rows(table), None, penalty), table)

    @classmethod
    @uncompiled
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is _DETACH:  # Autograd does this to each gradient that it stores.
            return RowGradient.holding(args[0].content, args[0])
        kwargs = kwargs or {}
        if "out" not in kwargs and (result := RowGradient.on_rows(func, args, kwargs)) is not NotImplemented:
            return result
        if torch.Tag.inplace_view in func.tags and isinstance(args[0], RowGradient):
            raise RuntimeError(f"{func} can't reshape the gradient of an accelerated table in place")
        cause = f"`{func.overloadpacket.__name__}`"
        return func(*dense(args, cause), **dense(kwargs, cause))

    def _plain(self) -> Tensor:
        return self.content.dense("a direct read of its memory")

    @property  # type: ignore[override]
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        Tensor.data.__set__(self, value)  # type: ignore[attr-defined]
        if isinstance(value, RowGradient):
            self.content = value.content
        else:
            self.content = Content(value.detach())
            self.content.cause = f"its gradient was assigned, at {user_line()}"

    def __setitem__(self, key: Any, value: Any) -> None:
        """Zeroing whole rows, as hooks do to freeze them, needs no dense tensor."""
        picked = key[0] if type(key) is tuple and key and all(map(_is_everything, key[1:])) else key
        is_zero = type(value) in (int, float) and value == 0
        if not (is_zero and listed_rows(self) and _picks_rows(picked)):
            return super().__setitem__(key, value)
        is_zeroed = torch.zeros(len(self), dtype=torch.bool, device=self.device)
        is_mask = type(picked) is Tensor and picked.dtype is torch.bool
        is_zeroed[picked] = True if is_mask else is_zeroed.new_ones(())  # A GPU waits for the other two ways.
        rows = self.content.merged()
        is_entry_zeroed = is_zeroed[rows.indices].view(-1, *[1] * (self.dim() - 1))
        self.content.set_values(rows.values.masked_fill(is_entry_zeroed, 0))


def sparse_content(gradient: Any) -> Content | None:
    """That of a RowGradient of floats, if its unlisted rows are zero, or only penalized."""
    if type(gradient) is RowGradient:
        content = gradient.content
        if isinstance(content.value, Rows) and content.fill is None and gradient.dtype in TABLE_DTYPES:
            return content
    return None


def listed_rows(gradient: Any) -> Any:
    """The Rows of a RowGradient of floats if all its other rows are zero, or else None."""
    content = sparse_content(gradient)
    return content.value if content and content.penalty is None else None


def merge_together(gradients: Sequence[Any]) -> None:
    """Merge the rows of the RowGradients among these in one call, before each would do so by itself."""
    contents = [content for content in map(sparse_content, gradients) if content]
    for content, rows in zip(contents, all_merged([content.value for content in contents]), strict=True):  # type: ignore[misc]
        content.value = rows


def no_rows(like: Tensor, dtype: torch.dtype | None = None) -> Rows:
    values = torch.empty((0, *like.shape[1:]), dtype=dtype or like.dtype, device=like.device)
    return Rows(like.shape[0], values.new_empty(0, dtype=torch.int64), values, is_summed=True)


def dense(value: Any, cause: str) -> Any:
    """`value`, or nested arguments, with plain tensors in the place of RowGradients."""
    return replaced(value, RowGradient, lambda gradient: gradient.content.dense(cause))


def _is_everything(key: Any) -> bool:
    return key is ... or (type(key) is slice and key == slice(None))


def _picks_rows(key: Any) -> bool:
    if type(key) is list:
        return all(type(item) is int for item in key)
    return type(key) in (int, slice) or (type(key) is Tensor and key.dim() <= 1)
