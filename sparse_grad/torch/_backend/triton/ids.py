"""As in PyTorch, a bad id trips an assertion on the device, and no memory is touched for it."""

import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def checked(ids: tl.tensor, is_id: tl.tensor, length: tl.tensor) -> tuple[tl.tensor, ...]:
    """The rows, and which of them exist."""
    row = ids.to(tl.int64)
    is_row = is_id & (row >= 0) & (row < length)
    tl.device_assert(is_row == is_id, "an id is out of range for its table")
    return row, is_row


def check_on_host(ids: Tensor, least: int, length: int, name: str) -> None:
    """For tensors in main memory, since the interpreter passes over assertions."""
    if ids.is_cpu and len(outside := ids[(ids < least) | (ids >= length)]):
        raise IndexError(f"{name} has the id {outside[0]}, which is out of range for {length} rows")
