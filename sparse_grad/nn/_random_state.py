"""The state of a NumPy Generator as bytes of a fixed length, so that a state dict holds only arrays."""

from __future__ import annotations

import copy
import io
from typing import Any

import numpy as np

_INTEGER_BYTES = 16
# NumPy indexes its buffers with these, unchecked.
_POSITION_LIMITS = {"pos": 624, "buffer_pos": 4}


def pack_state(rng: np.random.Generator) -> np.ndarray:
    """Return the state of `rng` as a uint8 array."""
    return np.frombuffer(bytearray(_packed(rng.bit_generator.state)), np.uint8)


def unpack_state(rng: np.random.Generator, packed: np.ndarray, name: str) -> Any:
    """Return the state in `packed`, checked to suit `rng`, which is not changed."""
    trial = copy.deepcopy(rng.bit_generator)
    try:
        trial.state = _unpacked(trial.state, io.BytesIO(packed.tobytes()), "")
    except (ValueError, OverflowError) as error:
        raise ValueError(f"{name} is not the state of a {type(trial).__name__} generator: {error}") from None
    return trial.state


def _packed(state: Any) -> bytes:
    if isinstance(state, dict):
        return b"".join(_packed(state[key]) for key in sorted(state))
    if isinstance(state, np.ndarray):
        return state.astype(state.dtype.newbyteorder("<")).tobytes()
    return b"" if isinstance(state, str) else int(state).to_bytes(_INTEGER_BYTES, "little")


def _unpacked(like: Any, stream: io.BytesIO, key: str) -> Any:
    if isinstance(like, dict):
        return {name: _unpacked(like[name], stream, name) for name in sorted(like)}
    if isinstance(like, np.ndarray):
        return np.frombuffer(stream.read(like.nbytes), like.dtype.newbyteorder("<")).astype(like.dtype)
    if isinstance(like, str):
        return like
    number = int.from_bytes(stream.read(_INTEGER_BYTES), "little")
    if number > _POSITION_LIMITS.get(key, number):
        raise ValueError(f"{key} is {number}")
    return number
