"""Tensors that have a shape but no memory, until something needs it."""

import copy
from typing import Any

from torch import Tensor

from .._internals import RAW_READS, delegate_raw_reads


class Hollow(Tensor):
    """Whatever reads memory without an operator gets the plain tensor that this one stands for."""

    def _plain(self) -> Tensor:
        raise NotImplementedError

    def materialize(self) -> None:
        """Give this tensor real memory, for code that takes it without calling us."""
        self.data = self._plain()

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return copy.deepcopy(self._plain(), memo)


delegate_raw_reads(Hollow, (*RAW_READS, "data_ptr", "untyped_storage", "share_memory_", "apply_"))
