"""Where a tensor's memory is, and whether anything but that tensor and its store can reach it."""

import functools
import sys

import torch
from torch import Tensor

from .._internals import storage_users


class Memory:
    def __init__(self, tensor: Tensor) -> None:
        self.storage = tensor.untyped_storage()
        self._place = tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype

    def is_under(self, tensor: Tensor) -> bool:
        return (tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype) == self._place

    def tensor(self) -> Tensor:
        """A new alias, which counts as a holder."""
        address, shape, strides, dtype = self._place
        offset = (address - self.storage.data_ptr()) // dtype.itemsize
        empty = torch.empty(0, dtype=dtype, device=self.storage.device)
        return empty.set_(self.storage, offset, shape, strides)

    def has_other_holders(self, own_aliases: int = 0) -> bool:
        users, references = _holders_of_lone_memory()
        return storage_users(self.storage) > users + own_aliases or sys.getrefcount(self.storage) > references


@functools.cache
def _holders_of_lone_memory() -> tuple[int, int]:
    tensor = torch.empty(1, device="cpu")
    alias = tensor.detach()  # as a store has
    memory = Memory(alias)
    return storage_users(memory.storage), sys.getrefcount(memory.storage)
