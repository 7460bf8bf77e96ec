"""The dict that Modules and optimizers give for their state."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from ._parameter import Parameter


class StateDict(dict[str, Any]):
    """A dict that knows which Parameter each of its arrays is the data or the optimizer state of.

    So a checkpoint learns of fields and shards, also where the dict is nested in the state of a user's class.
    """

    def __init__(self, state: Mapping[str, Any], owners: Iterable[tuple[np.ndarray, Parameter]] = ()) -> None:
        super().__init__(state)
        self.owners = list(owners)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)  # a copy's arrays belong to no Parameter
