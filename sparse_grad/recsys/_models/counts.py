"""Telling counts, such as plays, from weights that are meant as they are."""

from __future__ import annotations

import numpy as np
import scipy

from .._columns.dataset import Dataset
from .._columns.vocabulary import Vocabulary

POWERS = (0.0, 0.25, 0.5, 1.0)
"""Those to try on counts, in this order. The first gives the model without weights."""

_MOST_GRADES = 5  # a scale that someone chose, such as 1 for a view and 20 for a purchase
_LONG_TAIL = 5


def pair_weights(data: Dataset) -> np.ndarray:
    """For each pair of a user and an item, its rows' total weight, or their number."""
    users, items = (Vocabulary.of(ids).rows(ids) for ids in (data.users, data.items))
    weights = np.ones(len(data), np.float32) if data.weights is None else data.weights
    return scipy.sparse.csr_array((weights, (users, items))).data


def are_counts(weights: np.ndarray) -> bool:
    """Whether weights have a long tail above 1. Taken as they are, a few pairs would outweigh the rest."""
    weights = weights[weights > 0]
    if not len(weights) or weights.max() <= max(_LONG_TAIL * np.median(weights), 1):
        return False
    return len(np.unique(weights)) > _MOST_GRADES
