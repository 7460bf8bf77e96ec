"""Conversion between RowTensor and PyTorch's sparse tensors."""

import numpy as np
import torch
from torch import Tensor

import rowtensor as rt
from rowtensor.lowlevel import Entries, checked_ids, from_entries

from ._arrays import KERNEL_DTYPES, as_array, as_tensor, check_cpu


def from_torch(tensor: Tensor) -> rt.RowTensor:
    """Return a sparse CPU tensor, such as `weight.grad`, as a RowTensor outside autograd.

    A COO tensor with one sparse dimension keeps its duplicates and shares its values. Any other sparse
    tensor is copied into whole rows.
    """
    check_cpu(tensor, "tensor")
    if tensor.layout is torch.strided:
        raise TypeError("tensor must be sparse, got a dense one; RowTensor.from_dense takes dense arrays")
    if tensor.dim() == 0:
        raise ValueError("tensor must have rows, got shape ()")
    return as_rows(tensor if tensor.is_sparse else tensor.detach().to_sparse_coo(), "tensor")


def to_torch(value: rt.RowTensor) -> Tensor:
    """Return a RowTensor as a COO tensor with one sparse dimension, fit to be a `weight.grad`.

    The tensor has memory of its own, since PyTorch changes gradients in place.
    """
    if not isinstance(value, rt.RowTensor):
        raise TypeError(f"value must be a RowTensor, got {type(value).__name__}")
    values = np.array(value.values, dtype=value.dtype.newbyteorder("="), order="C")
    return sparse_tensor(value.indices, as_tensor(values), value.shape, value.is_coalesced)


def as_rows(tensor: Tensor, name: str) -> rt.RowTensor:
    """Return a COO tensor as a RowTensor. PyTorch doesn't check its indices, so this does."""
    if tensor.sparse_dim() == 1:
        return from_entries(row_entries(tensor, name))
    if tensor.sparse_dim() == 0:
        return rt.RowTensor.from_dense(as_array(tensor.to_dense()))
    indices, values = tensor._indices().numpy().T, as_array(tensor._values())
    within_block = np.indices(values.shape[1:]).reshape(values.ndim - 1, int(np.prod(values.shape[1:]))).T
    elements = np.hstack([indices.repeat(len(within_block), 0), np.tile(within_block, (len(indices), 1))])
    return rt.COOTensor(elements, values.reshape(-1), tuple(tensor.shape)).to_row_tensor()


def row_entries(tensor: Tensor, name: str) -> Entries:
    """Return the entries of a COO tensor with one sparse dimension. They borrow its values."""
    rows = tensor.shape[0]
    indices = checked_ids(tensor._indices().numpy()[0], rows, name)
    return Entries(indices, rows, as_array(tensor._values()))


def summed_tensor(entries: Entries, dtype: torch.dtype) -> Tensor:
    """Return entries that are not marked as coalesced as a coalesced tensor with memory of its own.

    Autograd stores a gradient without a copy, and `div_`, GradScaler and DistributedDataParallel then write
    to it. Were it to borrow the incoming gradient, as that of a stock layer does, they would also change
    every other gradient that borrows it: both of those in `users(u) + items(i)`, for one.
    """
    summed = entries.summed(KERNEL_DTYPES[dtype])
    return sparse_tensor(summed.indices, as_tensor(summed.source), summed.shape, True)


def sparse_tensor(indices: np.ndarray, values: Tensor, shape: tuple[int, ...], is_coalesced: bool) -> Tensor:
    """Build a COO tensor of rows that are known to be in range. It copies `indices` and keeps `values`."""
    return torch.sparse_coo_tensor(
        torch.from_numpy(indices[None].copy()),
        values,
        shape,
        device="cpu",
        is_coalesced=is_coalesced,
        check_invariants=False,
    )
