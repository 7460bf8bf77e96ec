"""The update of a keyed table, whose state grows and restarts with its rows."""

from typing import Any

from torch import Tensor

from rowtensor.lowlevel import Rule, Step

from .._arrays import as_array
from .._guarded import guard_state
from .._keyed_weight import KeyedWeight, TensorState
from .._sparse import as_rows

_KEYS = "keys"  # in a saved state, the fingerprint of its table


def follow(optimizer: Any, weight: KeyedWeight) -> TensorState:
    """Have the optimizer's present state for `weight` follow its rows."""
    followers, tensors = vars(optimizer).setdefault("_keyed_states", {}), optimizer.state[weight]
    if weight not in followers or followers[weight].tensors is not tensors:
        initial = {"sum": optimizer.defaults.get("initial_accumulator_value", 0)}
        followers[weight] = TensorState(tensors, optimizer._buffers, initial)
        followers[weight].is_loaded = bool(tensors)
        if _KEYS in tensors:
            followers[weight].loaded_for = f"{int(tensors.pop(_KEYS)) % 2**64:016x}"
        weight._ledger.synced().reattach(followers[weight])
    return followers[weight]


def saved_state(optimizer: Any, weight: KeyedWeight, state: dict[str, Any]) -> dict[str, Any]:
    """The `state` of `weight` for a state dict, in tensors that stay behind when the table moves."""
    fingerprint = weight._ledger.synced().fingerprint_for(follow(optimizer, weight))
    aliases = {name: value.detach() if isinstance(value, Tensor) else value for name, value in state.items()}
    # Tools expect numbers there, of int64 at most.
    return aliases | {_KEYS: int.from_bytes(bytes.fromhex(fingerprint or ""), "big", signed=True)}


def follow_all(optimizer: Any) -> None:
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if isinstance(parameter, KeyedWeight):
                follow(optimizer, parameter)


def add_keyed(
    step: Step,
    rule: Rule,
    weight: KeyedWeight,
    state: TensorState,
    buffers: dict[str, Tensor],
    **options: Any,
) -> None:
    store, gradient = weight._ledger.synced(), weight.grad
    state.in_use = buffers
    assert gradient is not None
    values = (
        as_rows(gradient, f"the gradient of {options['name']}") if gradient.is_sparse else as_array(gradient)
    )
    for buffer in buffers.values() if options["deferred"] else ():
        guard_state(buffer, weight._ledger)
    step.add(store, rule, values, state, **options)


def release_rows(optimizer: Any) -> None:
    """The step is over, whether or not it was applied."""
    for weight in vars(optimizer).get("_keyed_states", ()):
        weight._ledger.lookups.end_step()
        weight._ledger.synced().end_step(applied=False)
