"""Finding objects that nobody hands us, without keeping any alive."""

import functools
import gc
import sys
from typing import TypeVar

T = TypeVar("T")


def instances(kind: type[T]) -> list[T]:
    """All that the garbage collector knows of. It can take a tenth of a second."""
    return [value for value in gc.get_objects() if issubclass(type(value), kind)]  # A proxy's class may lie.


def has_instances(kind: type) -> bool:
    """Each instance refers to its class, so the heap is searched again only if that count has changed."""
    return _has_instances(kind, sys.getrefcount(kind))


@functools.lru_cache(1)
def _has_instances(kind: type, references: int) -> bool:
    return bool(instances(kind))
