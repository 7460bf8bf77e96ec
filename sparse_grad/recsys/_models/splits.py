"""Rows to hold out, such that none of them is trained on under another row number."""

from __future__ import annotations

import numpy as np
import pandas as pd


def hold_out(keys: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """A mask of about `count` random rows. Rows with equal keys, which are int64, stay together."""
    is_new = _are_new(np.sort(keys))
    if is_new.all():
        held = np.zeros(len(keys), bool)
        held[rng.choice(len(keys), count, replace=False)] = True
        return held
    # Hashing shuffles the keys in a fraction of the memory that a table of them would take.
    draws = pd.util.hash_array(keys ^ rng.integers(2**63))
    ordered = np.sort(draws)
    return draws < ordered[_are_new(ordered)][is_new.sum() * count // len(keys)]


def _are_new(ordered: np.ndarray) -> np.ndarray:
    return np.append(True, ordered[1:] != ordered[:-1])
