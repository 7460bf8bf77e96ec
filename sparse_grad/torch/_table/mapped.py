"""Recognising weights that lie in a private mapping of a file, as `from_pretrained` leaves them."""

import functools
import sys
from pathlib import Path

from torch import UntypedStorage

from .._heap import instances

_MAPPINGS = Path("/proc/self/maps")


def is_sole_reader(storage: UntypedStorage) -> bool:
    """Whether what is written to `storage` can be seen through no other, and never reaches a file.

    safetensors and `torch.load(mmap=True)` map a file as one storage, and give each tensor a slice of that.
    An array's memory has no such storage around it.
    """
    start, stop = storage.data_ptr(), storage.data_ptr() + storage.nbytes()
    if not _is_in_private_file_mapping(start):
        return False
    others = [
        other for other in instances(UntypedStorage) if other is not storage and _overlaps(other, start, stop)
    ]
    if len(others) != 1 or not others[0].is_shared():  # which is PyTorch's word for all that it has mapped
        return False
    return _references(others) <= _references_from_slices()  # An open file could give another slice.


def _is_in_private_file_mapping(address: int) -> bool:
    for line in _MAPPINGS.read_bytes().splitlines() if _MAPPINGS.exists() else ():
        addresses, permissions, _, _, inode, *_ = line.split()
        start, stop = (int(end, 16) for end in addresses.split(b"-"))
        if start <= address < stop:
            return permissions.endswith(b"p") and inode != b"0"
    return False


def _overlaps(storage: UntypedStorage, start: int, stop: int) -> bool:
    if storage.resizable() or storage.device.type != "cpu":  # Some of those have no address to ask for.
        return False
    return storage.data_ptr() < stop and start < storage.data_ptr() + storage.nbytes()


def _references(holder: list[UntypedStorage]) -> int:
    return sys.getrefcount(holder[0])


@functools.cache
def _references_from_slices() -> int:
    holder = [UntypedStorage(2)]
    _slice = holder[0][:1]
    return _references(holder)
