"""Embedding layers over one table."""

from __future__ import annotations

from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from rowtensor.lowlevel import as_int
from sparse_grad.autodiff import Parameter
from sparse_grad.ops._embedding import embedding_bag, lookup

from ._init import DEFAULT_INIT, Init, Seed, new_table
from ._module import Module

T = TypeVar("T", bound="TableLayer")


def checked_mode(mode: str) -> str:
    """Return `mode` if it is a way to reduce a bag."""
    if mode not in ("sum", "mean", "max"):
        raise ValueError(f"mode must be 'sum', 'mean' or 'max', got {mode!r}")
    return mode


def checked_padding(padding_idx: int | None) -> int | None:
    """Return `padding_idx` as an int or None. It need not be a row of the table."""
    return None if padding_idx is None else as_int(padding_idx, "padding_idx")


def zero_padding_row(table: np.ndarray, padding_idx: int | None) -> None:
    """Make the stored row agree with what a lookup of it gives."""
    if padding_idx is not None and 0 <= padding_idx < len(table):
        table[padding_idx] = 0


class TableLayer(Module):
    """A layer whose only Parameter is the table `weight`."""

    weight: Parameter
    padding_idx: int | None

    @classmethod
    def _around(cls: type[T], weight: Any, padding_idx: int | None) -> T:
        layer = cls.__new__(cls)
        layer.weight = weight if isinstance(weight, Parameter) else Parameter(weight)
        layer.padding_idx = checked_padding(padding_idx)
        if not layer.weight.ndim:
            raise ValueError("weight must have at least one axis, got shape ()")
        return layer

    def __repr__(self) -> str:
        settings = {key: getattr(self, key, None) for key in ("mode", "padding_idx")}
        shown = "".join(f", {key}={value!r}" for key, value in settings.items() if value is not None)
        sizes = getattr(self, "rows_per_field", len(self.weight)), *self.weight.shape[1:]
        return f"{type(self).__name__}({', '.join(map(str, sizes))}{shown}, dtype={self.weight.dtype})"


class Embedding(TableLayer):
    """A table `weight` of `rows` vectors of length `dim`, looked up by id. Its gradient is a RowTensor.

    `init` is the deviation of the normal initial values, or a function ``init(rng, shape)`` that is called
    for each block of rows. An id equal to `padding_idx`, which may be -1, gives zeros and no gradient.
    """

    def __init__(
        self,
        rows: int,
        dim: int,
        *,
        padding_idx: int | None = None,
        init: Init = DEFAULT_INIT,
        dtype: DTypeLike = np.float32,
        seed: Seed = None,
    ) -> None:
        self.padding_idx = checked_padding(padding_idx)
        self.weight = Parameter(new_table(rows, dim, init, dtype, seed))
        zero_padding_row(self.weight.data, self.padding_idx)

    @classmethod
    def from_weight(cls, weight: Any, *, padding_idx: int | None = None) -> Embedding:
        """Return a layer that shares a Parameter, or wraps an array or memory map without a copy."""
        return cls._around(weight, padding_idx)

    def forward(self, ids: ArrayLike) -> Any:
        """Return the vectors of `ids`, in shape ``ids.shape + (dim,)``."""
        return lookup(self.weight, ids, None, self.padding_idx)


class EmbeddingBag(TableLayer):
    """A table whose vectors are reduced over bags of ids by `mode`: ``"sum"``, ``"mean"`` or ``"max"``.

    The other arguments are those of `Embedding`. Padding does not count in a mean.
    """

    def __init__(
        self,
        rows: int,
        dim: int,
        *,
        mode: str = "sum",
        padding_idx: int | None = None,
        init: Init = DEFAULT_INIT,
        dtype: DTypeLike = np.float32,
        seed: Seed = None,
    ) -> None:
        self.mode = checked_mode(mode)
        self.padding_idx = checked_padding(padding_idx)
        self.weight = Parameter(new_table(rows, dim, init, dtype, seed))
        zero_padding_row(self.weight.data, self.padding_idx)

    @classmethod
    def from_weight(cls, weight: Any, *, mode: str = "sum", padding_idx: int | None = None) -> EmbeddingBag:
        """Return a layer that shares a Parameter, or wraps an array or memory map without a copy."""
        layer = cls._around(weight, padding_idx)
        layer.mode = checked_mode(mode)
        return layer

    def forward(self, ids: ArrayLike, offsets: ArrayLike | None = None, weights: Any = None) -> Any:
        """Return one vector for each bag: ``ids[offsets[b]:offsets[b + 1]]``, or a row of 2-D `ids`."""
        return embedding_bag(
            self.weight, ids, offsets, mode=self.mode, weights=weights, padding_idx=self.padding_idx
        )
