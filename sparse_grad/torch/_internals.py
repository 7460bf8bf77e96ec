"""What we ask of PyTorch's private names. A release that lacks one gets a slower, public way instead."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch

_optimizer_module = import_module("torch.optim.optimizer")
# Where we can't look, we assume that something is watching, and so leave the work to PyTorch's own methods.
global_pre_hooks = getattr(_optimizer_module, "_global_optimizer_pre_hooks", True)
global_post_hooks = getattr(_optimizer_module, "_global_optimizer_post_hooks", True)
may_be_profiling: Callable[[], bool] = getattr(torch.autograd, "_profiler_enabled", lambda: True)


class _Probe(torch.autograd.Function):
    """Like our other functions it has no `setup_context`, which `torch.func` is documented to require."""

    @staticmethod
    def forward(ctx: Any) -> None:
        pass


def _refuses_our_functions() -> bool:
    try:
        _Probe.apply()
    except RuntimeError:
        return True
    return False


is_in_func_transform: Callable[[], bool] = getattr(
    torch._C, "_are_functorch_transforms_active", _refuses_our_functions
)
