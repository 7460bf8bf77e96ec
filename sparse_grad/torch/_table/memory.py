"""Where a tensor's memory is, and whether anything but that tensor and its store can reach it."""

import functools
import sys

import torch
from torch import Tensor

from .._internals import storage_users


class Memory:
    def __init__(self, tensor: Tensor) -> None:
        self.storage, self._place = tensor.untyped_storage(), _place(tensor)

    def is_under(self, tensor: Tensor) -> bool:
        return _place(tensor) == self._place

    def has_other_holders(self, own_aliases: int = 0) -> bool:
        users, references = self._holders()
        lone_users, lone_references = _holders_of_lone_memory()
        return users > lone_users + own_aliases or references > lone_references

    def _holders(self) -> tuple[int, int]:
        return storage_users(self.storage), sys.getrefcount(self.storage)


@functools.cache
def _holders_of_lone_memory() -> tuple[int, int]:
    tensor = torch.empty(1, device="cpu")
    alias = tensor.detach()  # as a store has
    return Memory(alias)._holders()


def _place(tensor: Tensor) -> tuple[int, torch.Size, tuple[int, ...], torch.dtype]:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
