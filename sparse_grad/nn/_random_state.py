"""The state of a NumPy Generator: as a dict, and as bytes of a fixed length for a state dict of arrays."""

from __future__ import annotations

import copy
import io
import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from sparse_grad._migrations import SEEDS_MARK

_INTEGER_BYTES, _SEEDS_BYTES, _LARGEST_POOL = 16, 504, 1024
_SEEDS = "seed_sequence"  # what `spawn` draws on


def random_state(rng: np.random.Generator) -> dict[str, Any]:
    """Return all that the later draws and children of `rng` depend on."""
    seeds = rng.bit_generator.seed_seq
    if not isinstance(seeds, np.random.SeedSequence):
        return dict(rng.bit_generator.state)
    as_json = {name: np.asarray(value, object).tolist() for name, value in seeds.state.items()}
    return {**rng.bit_generator.state, _SEEDS: as_json}


def set_random_state(rng: np.random.Generator, state: Mapping[str, Any]) -> None:
    """Give `rng` what `random_state` returned."""
    bits, seeds = {key: state[key] for key in state if key != _SEEDS}, rng.bit_generator.seed_seq
    # NumPy takes these on trust, and would read out of bounds at the next draw.
    if bits["bit_generator"] == "MT19937" and not 0 <= bits["state"]["pos"] <= 624:
        raise ValueError(f"pos must be in [0, 624], got {bits['state']['pos']!r}")
    if bits["bit_generator"] == "Philox" and not 0 <= bits["buffer_pos"] <= 4:
        raise ValueError(f"buffer_pos must be in [0, 4], got {bits['buffer_pos']!r}")
    if _SEEDS in state:
        if state[_SEEDS].get("pool_size", 0) > _LARGEST_POOL:
            raise ValueError(f"pool_size must be at most {_LARGEST_POOL}, got {state[_SEEDS]['pool_size']}")
        seeds = np.random.SeedSequence(**state[_SEEDS])
    rng.bit_generator.state = bits
    rng.bit_generator.__setstate__((bits, seeds))  # type: ignore[attr-defined]  # as NumPy unpickles


def pack_state(rng: np.random.Generator) -> np.ndarray:
    """Return the state of `rng` as a uint8 array."""
    state = random_state(rng)
    seeds = json.dumps(state.pop(_SEEDS, None), separators=(",", ":"), default=int).encode()
    if len(seeds) > _SEEDS_BYTES:  # seeded by a long array, which has to be the same again
        seeds = b"%d" % rng.bit_generator.seed_seq.n_children_spawned  # type: ignore[attr-defined]
    return np.frombuffer(bytearray(_packed(state) + SEEDS_MARK + seeds.ljust(_SEEDS_BYTES)), np.uint8)


def unpack_state(rng: np.random.Generator, packed: np.ndarray, name: str) -> Any:
    """Return the state in `packed`, checked to suit `rng`, which is not changed."""
    trial = copy.deepcopy(rng)
    try:
        state = _unpacked(trial.bit_generator.state, io.BytesIO(packed.tobytes()))
        seeds = json.loads(packed[-_SEEDS_BYTES:].tobytes())
        if type(seeds) is int:
            seeds = random_state(rng)[_SEEDS] | {"n_children_spawned": seeds}
        set_random_state(trial, state if seeds is None else state | {_SEEDS: seeds})
    except (AttributeError, LookupError, OverflowError, TypeError, ValueError) as error:
        kind = type(trial.bit_generator).__name__
        raise ValueError(f"{name} is not the state of a {kind} generator: {error}") from None
    return random_state(trial)


def _packed(state: Any) -> bytes:
    if isinstance(state, dict):
        return b"".join(_packed(state[key]) for key in sorted(state))
    if isinstance(state, np.ndarray):
        return state.astype(state.dtype.newbyteorder("<")).tobytes()
    return b"" if isinstance(state, str) else int(state).to_bytes(_INTEGER_BYTES, "little")


def _unpacked(like: Any, stream: io.BytesIO) -> Any:
    if isinstance(like, dict):
        return {name: _unpacked(like[name], stream) for name in sorted(like)}
    if isinstance(like, np.ndarray):
        return np.frombuffer(stream.read(like.nbytes), like.dtype.newbyteorder("<")).astype(like.dtype)
    if isinstance(like, str):
        return like
    return int.from_bytes(stream.read(_INTEGER_BYTES), "little")
