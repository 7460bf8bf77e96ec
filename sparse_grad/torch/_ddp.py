"""All that the engine knows of DistributedDataParallel."""

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ._internals import is_held

DENSE = "DistributedDataParallel averages its whole gradient"


def has_ranks() -> bool:
    """Whether this process is one of a `torch.distributed` job."""
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def needs_dense_gradient(parameter: Tensor) -> bool:
    """NCCL can't reduce a sparse one."""
    return parameter.is_cuda and has_ranks() and "nccl" in torch.distributed.get_backend()


def wraps_part_of(model: nn.Module) -> bool:
    return any(isinstance(module, DistributedDataParallel) for module in model.modules())


def may_hold(parameter: Tensor) -> bool:
    """Whether a wrapper's reducer may have `parameter`. It can't be told from PyTorch's other holders."""
    return has_ranks() and is_held(parameter)


def is_running_with(parameter: Tensor) -> bool:
    """Whether the forward pass of a wrapper that reduces `parameter` is under way."""
    wrapper = getattr(DistributedDataParallel, "_active_ddp_module", None)
    return any(other is parameter for other in getattr(wrapper, "_module_parameters", ()))
