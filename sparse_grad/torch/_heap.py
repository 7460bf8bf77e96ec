"""Finding objects that nobody hands us, without keeping any alive."""

import gc
from typing import TypeVar

T = TypeVar("T")


def instances(kind: type[T]) -> list[T]:
    """All that the garbage collector knows of. It can take a tenth of a second."""
    return [value for value in gc.get_objects() if issubclass(type(value), kind)]  # A proxy's class may lie.
