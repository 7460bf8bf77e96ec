"""Dense tensors as NumPy arrays and back, over the same memory."""

import numpy as np
import torch
from torch import Tensor

from rowtensor.lowlevel import dtypes

KERNEL_DTYPES: dict[torch.dtype, np.dtype] = {
    torch.float32: np.dtype(np.float32),
    torch.float64: np.dtype(np.float64),
    torch.float16: np.dtype(np.float16),
    torch.bfloat16: dtypes.bfloat16,
}
HALF_DTYPES = (torch.float16, torch.bfloat16)


def check_cpu(tensor: Tensor, name: str) -> None:
    """Raise unless `tensor` is a tensor in main memory."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a Tensor, got {type(tensor).__name__}")
    if not tensor.is_cpu:
        raise ValueError(f"{name} is on device '{tensor.device}', but sparse_grad.torch runs on the CPU only")


def as_array(tensor: Tensor) -> np.ndarray:
    """View a CPU tensor. Don't keep the view: `share_memory_` frees the memory under it."""
    if tensor.dtype is torch.bfloat16:
        return tensor.detach().resolve_neg().view(torch.int16).numpy().view(dtypes.bfloat16)
    return tensor.numpy(force=True)


def as_tensor(array: np.ndarray) -> Tensor:
    """View a writable array."""
    if array.dtype == dtypes.bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)
