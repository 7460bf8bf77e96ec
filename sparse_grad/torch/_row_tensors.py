"""Conversion between RowTensor and PyTorch's sparse tensors."""

import torch
from torch import Tensor

import rowtensor as rt

from ._backend import cpu
from ._gradient.coo import as_coo, rows_of


def from_torch(tensor: Tensor) -> rt.RowTensor:
    """Return a sparse CPU tensor, such as `weight.grad`, as a RowTensor outside autograd.

    A COO tensor with one sparse dimension keeps its duplicates and shares its values. Any other sparse
    tensor is copied into whole rows.
    """
    cpu.check_tensor(tensor, "tensor")
    if tensor.layout is torch.strided:
        raise TypeError("tensor must be sparse, got a dense one; RowTensor.from_dense takes dense arrays")
    if tensor.dim() == 0:
        raise ValueError("tensor must have rows, got shape ()")
    return cpu.as_row_tensor(
        rows_of(tensor if tensor.is_sparse else tensor.detach().to_sparse_coo(), "tensor")
    )


def to_torch(value: rt.RowTensor) -> Tensor:
    """Return a RowTensor as a COO tensor with one sparse dimension, fit to be a `weight.grad`.

    The tensor has memory of its own, since PyTorch changes gradients in place.
    """
    if not isinstance(value, rt.RowTensor):
        raise TypeError(f"value must be a RowTensor, got {type(value).__name__}")
    return as_coo(cpu.copy_of_row_tensor(value))
