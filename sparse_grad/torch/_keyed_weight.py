"""A Parameter that gains rows, with the gradients and the optimizer state that follow it.

Autograd expects the gradients of a tensor to have the shape that it had when the first live graph used it. So
all uses of the table send theirs to a collector, as rows of the largest table that there can be, and the
collector hands their sum to the Parameter at its present size.
"""

import copy
import weakref
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from rowtensor.lowlevel import MOST_ROWS, Entries, GrowingState, KeyedStore

from ._accumulation import take_over_accumulation
from ._arrays import HALF_DTYPES, KERNEL_DTYPES, as_array, as_tensor, check_cpu
from ._gradients import collected
from ._guarded import _WITHOUT_VALUES, Guarded
from ._internals import uncompiled, unguarded, without_torch_function
from ._ledger import Ledger
from ._row_gradient import RowGradient
from ._sparse import sparse_tensor, summed_tensor

_NOT_DIFFERENTIATED = _WITHOUT_VALUES | {"__set__", "detach", "data_ptr", "share_memory_", "untyped_storage"}


class KeyedWeight(Guarded, nn.Parameter):
    """The `weight` of a keyed layer. Its gradient is always sparse."""

    _ledger: "KeyedLedger"

    def __new__(cls, store: KeyedStore, requires_grad: bool = True) -> "KeyedWeight":
        self = Tensor._make_subclass(cls, as_tensor(store.read()), True)
        self._ledger = KeyedLedger(self, store)
        self.register_hook(self._ledger.deliver)
        return self.requires_grad_(requires_grad)  # type: ignore[return-value]

    @classmethod
    @uncompiled
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name == "__set__" and func.__self__.__name__ == "grad" and args[1] is None:
            args[0]._ledger.forget_gradient()
        elif name not in _NOT_DIFFERENTIATED and torch.is_grad_enabled():
            args, kwargs = _as_wholes(args), {key: _as_wholes(value) for key, value in (kwargs or {}).items()}
        return super().__torch_function__(func, types, args, kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return KeyedWeight, (self._ledger.synced(), self.requires_grad)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return KeyedWeight(*copy.deepcopy(self.__reduce_ex__(None)[1], memo))


class TensorStore(KeyedStore):
    """A keyed store whose rows a tensor shows."""

    weight: "weakref.ref[KeyedWeight]"

    def _switch_to(self, rows: np.ndarray) -> None:
        before = self.unsettled
        super()._switch_to(rows)
        if rows is not before and (weight := self.weight()) is not None:
            with unguarded():
                weight.data = as_tensor(rows)
                if (
                    (gradient := weight.grad) is not None
                    and gradient.is_sparse
                    and len(rows) >= len(gradient)
                ):
                    gradient.data = _lengthened(gradient, len(rows))
                elif gradient is not None:
                    weight.grad = None


class TensorState(GrowingState):
    """An optimizer's dict for a keyed table. Its tensors remain the same objects as they grow."""

    def __init__(self, tensors: dict[str, Any], names: Iterable[str], initial: dict[str, float]) -> None:
        super().__init__({}, initial)
        self.tensors, self._names = tensors, tuple(names)
        self.unsaved: dict[str, Tensor] = {}  # what a step has allocated, and will store if it is applied

    def current(self) -> dict[str, np.ndarray]:
        names = [name for name in self._names if self.tensors.get(name) is not None]
        return dict(zip(names, self.select(names), strict=True))

    def select(self, names: Iterable[str]) -> list[np.ndarray]:
        with unguarded():
            return [
                as_array(self.unsaved[n] if self.tensors.get(n) is None else self.tensors[n]) for n in names
            ]

    def switch_to(self, arrays: dict[str, np.ndarray]) -> None:
        with unguarded():
            for name, array in arrays.items():
                if (
                    array.shape != self.tensors[name].shape
                    or array.ctypes.data != self.tensors[name].data_ptr()
                ):
                    self.tensors[name].data = as_tensor(array)


class KeyedLedger(Ledger):
    """What belongs to one KeyedWeight, which it does not keep alive."""

    def __init__(self, weight: KeyedWeight, store: KeyedStore) -> None:
        super().__init__()
        assert isinstance(store, TensorStore)
        self._store = self._keyed = store
        store.weight = weakref.ref(weight)
        self._collector: weakref.ref[Tensor] | None = None
        self._undelivered: Tensor | None = None
        self.awaiting_backward: weakref.WeakSet[Claim] = weakref.WeakSet()

    def store(self, table: Tensor) -> KeyedStore:
        return self.synced()

    def synced(self) -> KeyedStore:
        """The store, over the tensor's present memory: `to` and `share_memory_` move that."""
        store, weight = self._keyed, self._keyed.weight()
        assert weight is not None
        with unguarded():
            check_cpu(weight, "weight")
            if weight.shape != store.shape or weight.dtype not in KERNEL_DTYPES:
                raise ValueError(
                    f"a keyed table needs float rows of shape {store.shape}, one for each key, "
                    f"got {weight.dtype} of shape {tuple(weight.shape)}"
                )
            if weight.data_ptr() != store.unsettled.ctypes.data or KERNEL_DTYPES[weight.dtype] != store.dtype:
                store.unsettled = as_array(weight)
        return store

    def collector(self, weight: KeyedWeight) -> Tensor | None:
        """The tensor to which a use of the table sends its gradient, if it is to have one."""
        with without_torch_function():
            if not (weight.requires_grad and torch.is_grad_enabled()):
                return None
            collector = None if self._collector is None else self._collector()
            if collector is None or collector.grad_fn.dtype is not weight.dtype:  # type: ignore[union-attr]
                collector = _Collect.apply(weight)
                self._collector = weakref.ref(collector)
            return collector

    def hand_over(self, gradient: Tensor, expected_shape: torch.Size) -> Tensor:
        """Return what passes autograd's check of shapes. `deliver` then turns that into `gradient`."""
        if gradient.shape == expected_shape:
            return gradient
        self._undelivered = gradient
        return sparse_tensor(np.empty(0, np.int64), gradient._values()[:0], expected_shape, True)

    def deliver(self, arrived: Tensor) -> None:
        """The first hook of the weight. A hook may not return another shape, so it works in place."""
        gradient, self._undelivered = self._undelivered, None
        if gradient is not None:
            if not arrived.is_sparse or arrived._nnz():
                raise RuntimeError("a keyed table grew after this use of its weight; use weight[:] instead")
            arrived.data = gradient

    def forget_gradient(self) -> None:
        """`zero_grad` is all that tells of a step that was skipped, as by GradScaler."""
        self._keyed.roster.end_step(applied=False, still_pending=[c.rows for c in self.awaiting_backward])


class Claim:
    """The rows of a lookup whose graph is alive."""

    def __init__(self, rows: np.ndarray) -> None:
        self.rows = rows


class _Collect(torch.autograd.Function):
    """A stand-in for the table without contents. It is float32 for half precision, so that sums are."""

    @staticmethod
    def forward(ctx: Any, weight: KeyedWeight) -> Tensor:
        ctx.weight, ctx.shape, ctx.dtype = weight, weight.shape, weight.dtype
        dtype = torch.float32 if weight.dtype in HALF_DTYPES else weight.dtype
        return torch.zeros((), dtype=dtype, device="cpu").expand(MOST_ROWS, weight.shape[1])

    @staticmethod
    def backward(ctx: Any, gradient: RowGradient) -> Tensor:
        weight, entries = ctx.weight, gradient.entries()
        assert entries is not None
        take_over_accumulation(weight)
        return weight._ledger.hand_over(summed_tensor(entries.lengthened(len(weight)), ctx.dtype), ctx.shape)


class _Whole(torch.autograd.Function):
    """All the present rows, for any use of the table but a lookup."""

    @staticmethod
    def forward(ctx: Any, collector: Tensor, rows: Tensor) -> Tensor:
        ctx.collector = collector
        return rows.view_as(rows)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor, None]:
        values = as_array(dout.to_dense())
        return collected(Entries(np.arange(len(values)), len(values), values), ctx.collector), None


def _as_wholes(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_as_wholes, value))
    if isinstance(value, KeyedWeight) and (collector := value._ledger.collector(value)) is not None:
        return _Whole.apply(collector, value.detach())
    return value


def _lengthened(gradient: Tensor, n_rows: int) -> Tensor:
    return torch.sparse_coo_tensor(
        gradient._indices(),
        gradient._values(),
        (n_rows, gradient.shape[1]),
        device="cpu",
        is_coalesced=gradient.is_coalesced(),
        check_invariants=False,
    )
