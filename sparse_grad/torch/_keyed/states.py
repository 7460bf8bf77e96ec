"""An optimizer's state for keyed tables, which grows and restarts with their rows."""

from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from rowtensor.lowlevel import rules

from .store import TensorState
from .weight import KeyedWeight

_KEYS = "keys"  # in a saved state, the fingerprint of its table


class KeyedStates:
    """Those of one optimizer, which keeps them alive."""

    def __init__(self, algorithm: rules.Algorithm) -> None:
        self._algorithm = algorithm
        self._states: dict[KeyedWeight, TensorState] = {}

    def follow(self, optimizer: Optimizer, weight: KeyedWeight) -> TensorState:
        """Have the optimizer's present state for `weight` follow its rows."""
        state, tensors = self._states.get(weight), optimizer.state[weight]
        if state is None or state.tensors is not tensors:
            initial = self._algorithm.initial(optimizer.defaults)
            state = self._states[weight] = TensorState(tensors, self._algorithm.state, initial)
            state.is_loaded = bool(tensors)
            if _KEYS in tensors:
                state.loaded_for = f"{int(tensors.pop(_KEYS)) % 2**64:016x}"
            weight._table.synced().reattach(state)
        return state

    def follow_all(self, optimizer: Optimizer) -> None:
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                if isinstance(parameter, KeyedWeight):
                    self.follow(optimizer, parameter)

    def saved(self, optimizer: Optimizer, weight: KeyedWeight, state: dict[str, Any]) -> dict[str, Any]:
        """The `state` of `weight` for a state dict, in tensors that stay behind when the table moves."""
        fingerprint = weight._table.synced().fingerprint_for(self.follow(optimizer, weight))
        aliases = {name: x.detach() if isinstance(x, Tensor) else x for name, x in state.items()}
        # Tools expect numbers there, of int64 at most.
        return aliases | {_KEYS: int.from_bytes(bytes.fromhex(fingerprint or ""), "big", signed=True)}

    def end_step(self) -> None:
        """The step is over, whether or not it was applied."""
        for weight in self._states:
            weight._table.lookups.end_step()
            weight._table.synced().end_step(applied=False)
