"""The back end for NVIDIA's GPUs. It only queues work: no call reads a value on the device."""

import functools
import os
from collections.abc import Sequence

import torch
from torch import Tensor
from triton.testing import get_dram_gbps

from ..._internals import is_sent_between_processes
from .. import Lookup, Rows, is_triton_forced
from .bags import pool
from .lookups import look_up
from .store import catch_up, open_store
from .sums import sum_duplicates
from .updates import prepare_updates

__all__ = ["catch_up", "look_up", "open_store", "pool", "prepare_updates", "sum_duplicates"]

runs_ahead = True
# Our time is the host's. On an H100 a pass over this many numbers took 0.11 ms, and a sparse step 1.5 to
# 3 ms, with 0.35 ms more for each further table.
_LEAST_SIZE_PER_GB_PER_SECOND = 18_000
_PASSES_LIKE_A_STEP, _PASSES_LIKE_A_TABLE = 18, 3


def check_device(device: torch.device) -> None:
    """Raise if the kernels can't run there, so that its tables stay dense and no step fails."""
    if torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0):
        name = torch.cuda.get_device_name(device)
        raise RuntimeError(f"the kernels need an NVIDIA card of compute capability 8.0 or more, got {name}")
    if os.environ.get("TRITON_INTERPRET", "0") not in ("", "0"):
        raise RuntimeError("its interpreter, which TRITON_INTERPRET asks for, can't reach a GPU's memory")
    _least_size(device)
    _try_a_kernel(device)


def _try_a_kernel(device: torch.device) -> None:
    """It takes a C compiler, Python's headers, a cache to write to, and a driver that suits Triton."""
    table, ids = zeros((1, 1), torch.float32, device), zeros((1,), torch.int64, device)
    look_up([Lookup(table, None, ids)])


def least_size(device: torch.device, gradient: Rows | None = None) -> int:
    if is_triton_forced():
        return 0
    # An id costs us less time than it costs PyTorch, but it takes a row of memory.
    listed = 0 if gradient is None else len(gradient.indices) * gradient.values.shape[1:].numel()
    return max(_least_size(device), listed)


def least_traffic(device: torch.device, n_tables: int) -> int:
    return (_PASSES_LIKE_A_STEP + n_tables * _PASSES_LIKE_A_TABLE) * least_size(device)


@functools.cache
def _least_size(device: torch.device) -> int:
    with torch.cuda.device(device):
        return int(_LEAST_SIZE_PER_GB_PER_SECOND * get_dram_gbps())


def zeros(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.zeros(shape, dtype=dtype, device=device)


def empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty(shape, dtype=dtype, device=device)


def is_shared(storage: torch.UntypedStorage) -> bool:
    """PyTorch calls all of a GPU's memory shared, since any of it can be sent."""
    if storage.device.type == "cpu":
        return storage.is_shared()
    return storage.is_cuda and is_sent_between_processes(storage)
