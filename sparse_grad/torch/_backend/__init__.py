"""The seam between the table engine and a device. The back end for a type of device is its namesake here."""

from importlib import import_module
from importlib.util import find_spec
from pkgutil import iter_modules
from typing import Any

import torch
from torch import Tensor

from .protocol import (
    HALF_DTYPES,
    TABLE_DTYPES,
    Backend,
    Bags,
    Lookup,
    Pullback,
    Rows,
    Store,
    Update,
)

__all__ = [
    "HALF_DTYPES",
    "TABLE_DTYPES",
    "Backend",
    "Bags",
    "Lookup",
    "Pullback",
    "Rows",
    "Store",
    "Update",
    "backend_for",
    "backends",
]


class _Backends(dict[torch.device, Any]):
    """Imports a back end when the first tensor on its device appears. None is for a device without one."""

    def __missing__(self, device: torch.device) -> Any:
        name = f"{__name__}.{device.type}"
        return self.setdefault(device, import_module(name) if find_spec(name) else None)


backends: dict[torch.device, Backend | None] = _Backends()


def backend_for(tensor: Tensor, name: str = "the tensor") -> Backend:
    """The back end for an argument, which must be a tensor on a device that has one."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a Tensor, got {type(tensor).__name__}")
    if (backend := backends[tensor.device]) is None:
        known = " and ".join(module.name for module in iter_modules(__path__) if module.name != "protocol")
        raise ValueError(f"{name} is on device '{tensor.device}', but sparse_grad.torch runs on {known} only")
    return backend
