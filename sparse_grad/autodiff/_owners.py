"""Which Parameter an array in a state dict is the data or the optimizer state of.

State dicts are plain, and users merge and nest them. A checkpoint must still learn of fields and shards.
"""

from weakref import ref

import numpy as np

from ._parameter import Parameter

_owners: dict[int, tuple[ref[np.ndarray], ref[Parameter]]] = {}


def owned(array: np.ndarray, owner: Parameter) -> np.ndarray:
    """Note the owner of `array`, for as long as both live, and return the array."""
    key, owners = id(array), _owners
    owners[key] = ref(array, lambda _: owners.pop(key, None)), ref(owner)
    return array


def owner_of(array: np.ndarray) -> Parameter | None:
    """Return the owner that was last noted."""
    entry = _owners.get(id(array))
    return None if entry is None else entry[1]()
