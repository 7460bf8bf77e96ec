"""The Parameter of a keyed layer."""

import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from rowtensor.lowlevel import Entries, Moment

from .._backend.cpu import numpy_view, tensor_view
from .._internals import uncompiled
from .._nested import replaced
from .._table.guard import WITHOUT_VALUES, Guarded, guarded_in, owner_of, set_owner
from .gradient import collected
from .owner import KeyedTable
from .refusals import refuse_other_keys, refuse_sharing, watch_for_misuse
from .store import TensorStore

_NOT_DIFFERENTIATED = WITHOUT_VALUES | {"__set__", "_is_view", "detach", "data_ptr", "untyped_storage"}
_PAIRING_ROWS = {
    *("add", "iadd", "sub", "isub", "subtract", "mul", "imul", "multiply", "div", "divide", "truediv"),
    *("lerp", "addcmul", "addcdiv", "copy", "maximum", "minimum", "dist", "mse_loss", "l1_loss"),
}


class KeyedWeight(Guarded, nn.Parameter):
    """The `weight` of a keyed layer. Its gradient is always sparse."""

    @property
    def _table(self) -> KeyedTable:
        return owner_of(self)

    def __new__(cls, store: TensorStore, requires_grad: bool = True) -> "KeyedWeight":
        watch_for_misuse(KeyedWeight)
        self = Tensor._make_subclass(cls, tensor_view(store.read()), True)
        set_owner(self, KeyedTable(self, store))
        self.register_hook(self._table.coo.deliver)
        return self.requires_grad_(requires_grad)  # type: ignore[return-value]

    @classmethod
    @uncompiled
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name == "share_memory_":
            refuse_sharing()
        if name == "__set__" and func.__self__.__name__ == "grad":
            args[0]._table.coo.replace_gradient(*args)
        elif name not in _NOT_DIFFERENTIATED:
            kwargs = kwargs or {}
            if name.strip("_") in _PAIRING_ROWS:
                weights = [x for x in guarded_in((*args, *kwargs.values())) if type(x) is KeyedWeight]
                if len(weights) > 1:
                    refuse_other_keys(weights)
            if torch.is_grad_enabled():
                args, kwargs = replaced((args, kwargs), KeyedWeight, _as_whole)
        return super().__torch_function__(func, types, args, kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return KeyedWeight, (self._table.synced(), self.requires_grad)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return KeyedWeight(*copy.deepcopy(self.__reduce_ex__(None)[1], memo))


class _Whole(torch.autograd.Function):
    """All the present rows, for any use of the table but a lookup."""

    @staticmethod
    def forward(ctx: Any, collector: Tensor, rows: Tensor, moment: Moment) -> Tensor:
        ctx.collector, ctx.moment = collector, moment
        return rows.view_as(rows)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor, None, None]:
        values = numpy_view(dout.to_dense())
        entries = Entries(np.arange(len(values)), len(values), values)
        return collected(entries, ctx.moment, ctx.collector), None, None


def _as_whole(weight: KeyedWeight) -> Tensor:
    if (collector := weight._table.collector(weight)) is None:
        return weight
    return _Whole.apply(collector, weight.detach(), weight._table.synced().moment())
