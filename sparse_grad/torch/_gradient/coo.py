"""PyTorch's sparse COO tensors as `Rows`, and back."""

import math

import torch
from torch import Tensor

from .._backend import TABLE_DTYPES, Rows
from .rows import summed


def lists_rows(gradient: Tensor) -> bool:
    """Whether it is a COO tensor of whole rows, of a table's dtype."""
    return gradient.is_sparse and gradient.sparse_dim() == 1 and gradient.dtype in TABLE_DTYPES


def rows_of(tensor: Tensor, name: str) -> Rows:
    """View a COO tensor. One that lists parts of rows is copied into whole rows."""
    depth = tensor.sparse_dim()
    if depth == 1:
        return Rows(tensor.shape[0], tensor._indices()[0], tensor._values(), unchecked=name)
    if depth == 0:
        return rows_of(tensor.detach().to_dense().to_sparse(1), name)
    parts, per_row = summed(parts_of(tensor, name)), math.prod(tensor.shape[1:depth])
    indices, places = torch.unique_consecutive(parts.indices // per_row, return_inverse=True)
    values = parts.values.new_zeros((len(indices), per_row, *tensor.shape[depth:]))
    values[places, parts.indices % per_row] = parts.values
    return Rows(tensor.shape[0], indices, values.view(len(indices), *tensor.shape[1:]), is_summed=True)


def parts_of(tensor: Tensor, name: str) -> Rows:
    """The rows of a COO tensor once all its sparse dimensions are flattened into one."""
    sizes, coordinates = tensor.shape[: tensor.sparse_dim()], tensor._indices()
    indices = coordinates.new_zeros(coordinates.shape[1])
    for size, coordinate in zip(sizes, coordinates, strict=True):
        if len(outside := coordinate[(coordinate < 0) | (coordinate >= size)]):
            raise IndexError(f"{name} has the index {outside[0]}, out of range for shape {tuple(sizes)}")
        indices = indices * size + coordinate
    return Rows(math.prod(sizes), indices, tensor._values())


def as_coo(rows: Rows) -> Tensor:
    """View Rows without sources or weights. PyTorch writes to gradients, so nothing else may keep them."""
    return coo_tensor(rows.indices[None], rows.values, rows.shape, rows.is_summed)


def coo_tensor(indices: Tensor, values: Tensor, shape: tuple[int, ...], is_coalesced: bool) -> Tensor:
    return torch.sparse_coo_tensor(
        indices, values, shape, device=values.device, is_coalesced=is_coalesced, check_invariants=False
    )


def empty_coo(like: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Zeros with the dtype and the row shape of the COO tensor `like`."""
    return coo_tensor(like._indices()[:, :0], like._values()[:0], shape, True)
