"""Settling a module's tables when it is scripted, since `torch.jit.save` then reads their memory directly."""

import weakref
from functools import partial
from typing import Any

from torch import nn

from .owner import settle


def settled(module: nn.Module) -> nn.Module:
    """Serves as a module's `__prepare_scriptable__`."""
    settle(module.parameters(recurse=False))
    return module


def settle_when_scripted(module: nn.Module) -> None:
    if not hasattr(module, "__prepare_scriptable__"):
        vars(module)["__prepare_scriptable__"] = _Preparation(module)


class _Preparation:
    """`settled` for a module of someone else's class. It neither keeps that alive nor enters its pickle."""

    def __init__(self, module: nn.Module) -> None:
        self._module: Any = weakref.ref(module)

    def __call__(self) -> nn.Module:
        return settled(self._module())

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (nn.Module.apply, self._module(), id)  # which just returns the copy of the module
