"""A Parameter that gains rows, with the gradients and the optimizer state that follow it.

Autograd expects the gradients of a tensor to have the shape that it had when the first live graph used it. So
all uses of the table send theirs to a collector, as rows of the largest table that there can be, and the
collector hands their sum to the Parameter at its present size.
"""

import copy
import weakref
from collections.abc import Callable, Container, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from rowtensor.lowlevel import Entries, GrowingState, KeyedStore, Moment

from ._accumulation import take_over_accumulation
from ._arrays import HALF_DTYPES, KERNEL_DTYPES, as_array, as_tensor, check_cpu
from ._gradients import collected
from ._guarded import _WITHOUT_VALUES, Guarded, guarded_in
from ._internals import uncompiled, unguarded, without_torch_function
from ._keyed_refusals import refuse_other_keys, refuse_sharing, watch_for_misuse
from ._keyed_rows import TrainingLookups
from ._ledger import Ledger
from ._row_gradient import RowGradient
from ._sparse import sparse_tensor, summed_tensor

_NOT_DIFFERENTIATED = _WITHOUT_VALUES | {"__set__", "_is_view", "detach", "data_ptr", "untyped_storage"}
_PAIRING_ROWS = {
    *("add", "iadd", "sub", "isub", "subtract", "mul", "imul", "multiply", "div", "divide", "truediv"),
    *("lerp", "addcmul", "addcdiv", "copy", "maximum", "minimum", "dist", "mse_loss", "l1_loss"),
}
_MOMENT = "_rows_so_far"  # of a gradient that is no longer the weight's, or not yet


class KeyedWeight(Guarded, nn.Parameter):
    """The `weight` of a keyed layer. Its gradient is always sparse."""

    _ledger: "KeyedLedger"

    def __new__(cls, store: KeyedStore, requires_grad: bool = True) -> "KeyedWeight":
        watch_for_misuse(KeyedWeight)
        self = Tensor._make_subclass(cls, as_tensor(store.read()), True)
        self._ledger = KeyedLedger(self, store)
        self.register_hook(self._ledger.deliver)
        return self.requires_grad_(requires_grad)  # type: ignore[return-value]

    @classmethod
    @uncompiled
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name == "share_memory_":
            refuse_sharing()
        if name == "__set__" and func.__self__.__name__ == "grad":
            args = args[0], args[0]._ledger.replacing_gradient(args[1])
        elif name not in _NOT_DIFFERENTIATED:
            kwargs = kwargs or {}
            if name.strip("_") in _PAIRING_ROWS:
                weights = [x for x in guarded_in((*args, *kwargs.values())) if type(x) is KeyedWeight]
                if len(weights) > 1:
                    refuse_other_keys(weights)
            if torch.is_grad_enabled():
                args, kwargs = _as_wholes(args), {key: _as_wholes(value) for key, value in kwargs.items()}
        return super().__torch_function__(func, types, args, kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return KeyedWeight, (self._ledger.synced(), self.requires_grad)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return KeyedWeight(*copy.deepcopy(self.__reduce_ex__(None)[1], memo))


class TensorStore(KeyedStore):
    """A keyed store whose rows a tensor shows."""

    weight: "weakref.ref[KeyedWeight]"

    def moved_to(self, rows: np.ndarray) -> None:
        super()._switch_to(rows)

    def _switch_to(self, rows: np.ndarray) -> None:
        before = self.unsettled
        super()._switch_to(rows)
        if rows is not before and (weight := self.weight()) is not None:
            with unguarded():
                gradient, weight.data = weight.grad, as_tensor(rows)
                if gradient is not None and len(rows) >= len(gradient):
                    _refit(gradient, len(rows), None)
                elif gradient is not None:
                    weight.grad = None

    def restart(self, rows: np.ndarray, spared: Container[GrowingState] = ()) -> None:
        super().restart(rows, spared)
        if len(rows) and (weight := self.weight()) is not None:
            with unguarded():
                torch.autograd.graph.increment_version(weight)  # for a graph that has saved all the rows
                if weight.grad is not None:
                    _refit(weight.grad, len(weight), lambda listed: np.isin(listed, rows))


class TensorState(GrowingState):
    """An optimizer's dict for a keyed table. Its tensors remain the same objects as they grow."""

    def __init__(self, tensors: dict[str, Any], names: Iterable[str], initial: dict[str, float]) -> None:
        super().__init__({}, initial)
        self.tensors, self._names = tensors, tuple(names)
        self.in_use: dict[str, Tensor] = {}  # by the last step, and so by the steps that rows are owed

    def current(self) -> dict[str, np.ndarray]:
        with unguarded():
            return {n: as_array(self.tensors[n]) for n in self._names if self.tensors.get(n) is not None}

    def select(self, names: Iterable[str]) -> list[np.ndarray]:
        with unguarded():
            return [as_array(self.in_use[name]) for name in names]

    def was_replaced(self) -> bool:
        return any(self.tensors.get(name) is not tensor for name, tensor in self.in_use.items())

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
        self.lookups = TrainingLookups()

    def store(self, table: Tensor) -> KeyedStore:
        return self.synced()

    def synced(self) -> KeyedStore:
        """The store, over the tensor's present memory: `to` may move that."""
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
                store.moved_to(as_array(weight))
        for state in store._states:
            if state.was_replaced():  # the steps that are owed need the tensors that they had
                store.settle()
                state.in_use = {}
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
            self.date(arrived)

    def replacing_gradient(self, new: Tensor | None) -> Tensor | None:
        """Date the present gradient, which the user may keep, and bring a dated one up to the present."""
        store, weight = self._keyed, self._keyed.weight()
        assert weight is not None
        with unguarded():
            if weight.grad is not None:
                self.date(weight.grad)
            moment: Any = None if new is None else vars(new).get(_MOMENT)
            if (
                new is not None
                and getattr(moment, "tenancy", None) is store.tenancy
                and moment.n_rows <= len(weight)
            ):
                _refit(new, len(weight), moment.lost)
        return new

    def date(self, gradient: Tensor) -> Tensor:
        store = self._keyed
        vars(gradient)[_MOMENT] = Moment(len(gradient), store.tenancy, store.tenancy.changes, None)
        return gradient

    def release_if_dropped(self, weight: KeyedWeight) -> None:
        """An empty `weight.grad` is all that tells of a step that was skipped, as by GradScaler."""
        with unguarded():
            if (gradient := weight.grad) is None or (gradient.is_sparse and not gradient._nnz()):
                self.lookups.forget_gradient()


class _Collect(torch.autograd.Function):
    """A stand-in for the table without contents. It is float32 for half precision, so that sums are."""

    @staticmethod
    def forward(ctx: Any, weight: KeyedWeight) -> Tensor:
        ctx.weight, ctx.shape, ctx.dtype = weight, weight.shape, weight.dtype
        dtype = torch.float32 if weight.dtype in HALF_DTYPES else weight.dtype
        return torch.zeros((), dtype=dtype, device="cpu").expand(KeyedStore.MOST_ROWS, weight.shape[1])

    @staticmethod
    def backward(ctx: Any, gradient: RowGradient) -> Tensor:
        weight, entries = ctx.weight, gradient.entries()
        assert entries is not None
        take_over_accumulation(weight)
        total = weight._ledger.date(summed_tensor(entries.lengthened(len(weight)), ctx.dtype))
        return weight._ledger.hand_over(total, ctx.shape)


class _Whole(torch.autograd.Function):
    """All the present rows, for any use of the table but a lookup."""

    @staticmethod
    def forward(ctx: Any, collector: Tensor, rows: Tensor, moment: Moment) -> Tensor:
        ctx.collector, ctx.moment = collector, moment
        return rows.view_as(rows)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor, None, None]:
        values = as_array(dout.to_dense())
        entries = Entries(np.arange(len(values)), len(values), values, moment=ctx.moment).as_of(ctx.moment)
        return collected(entries, ctx.collector), None, None


def _as_wholes(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_as_wholes, value))
    if isinstance(value, KeyedWeight) and (collector := value._ledger.collector(value)) is not None:
        return _Whole.apply(collector, value.detach(), value._ledger.synced().moment())
    return value


def _refit(gradient: Tensor, n_rows: int, lost: Callable[[np.ndarray], np.ndarray | None] | None) -> None:
    """Lengthen a gradient in place, and take out the rows that `lost` picks from those that it lists."""
    listed = gradient._indices()[0].numpy() if gradient.is_sparse else np.arange(len(gradient))
    is_lost = None if lost is None else lost(listed)
    kept: Any = slice(None) if is_lost is None else torch.from_numpy(~is_lost)
    if is_lost is None and n_rows == len(gradient):
        return
    if gradient.is_sparse:
        gradient.data = torch.sparse_coo_tensor(
            gradient._indices()[:, kept],
            gradient._values()[kept],
            (n_rows, gradient.shape[1]),
            device="cpu",
            is_coalesced=gradient.is_coalesced(),
            check_invariants=False,
        )
    else:
        fitted = gradient.new_zeros(n_rows, gradient.shape[1])
        fitted[: len(gradient)][kept] = gradient.detach()[kept]
        gradient.data = fitted
