"""How good predictions and rankings are."""

from __future__ import annotations

import numpy as np
import scipy
from numpy.typing import ArrayLike

from ._top_k import ItemSets, as_item_sets


def _paired(target: ArrayLike, other: ArrayLike, name: str) -> tuple[np.ndarray, np.ndarray]:
    target, other = np.asarray(target, np.float64), np.asarray(other, np.float64)
    if target.shape != other.shape or not target.size:
        raise ValueError(
            f"target and {name} must have one shape and not be empty, got {target.shape} and {other.shape}"
        )
    for array, label in ((target, "target"), (other, name)):
        if np.isnan(array).any():
            raise ValueError(f"{label} is NaN at position {np.isnan(array).argmax()}")
    return target.ravel(), other.ravel()


def _positives(target: np.ndarray) -> np.ndarray:
    if (other := (target != 0) & (target != 1)).any():
        raise ValueError(f"target must be 0 or 1, got {target[other.argmax()]} at position {other.argmax()}")
    return target == 1


def rmse(target: ArrayLike, prediction: ArrayLike) -> float:
    """The root of the mean squared error."""
    target, prediction = _paired(target, prediction, "prediction")
    return float(np.sqrt(np.mean((prediction - target) ** 2)))


def auc(target: ArrayLike, score: ArrayLike) -> float:
    """The area under the ROC curve: the chance that a 1 scores above a 0, with ties counting half."""
    target, score = _paired(target, score, "score")
    positive = _positives(target)
    ones, zeros = np.sort(score[positive]), np.sort(score[~positive])
    if not len(ones) or not len(zeros):
        raise ValueError(f"AUC needs both labels, but every target is {target[0]:g}")
    wins = np.searchsorted(zeros, ones, "left") + np.searchsorted(zeros, ones, "right")
    return float(wins.mean() / (2 * len(zeros)))


def log_loss(target: ArrayLike, probability: ArrayLike) -> float:
    """The mean of minus the log of the probability given to the true label, taken as at least 1e-15."""
    target, probability = _paired(target, probability, "probability")
    if (outside := (probability < 0) | (probability > 1)).any():
        raise ValueError(f"probability must be from 0 to 1, got {probability[outside.argmax()]}")
    of_truth = np.where(_positives(target), probability, 1 - probability)
    return float(-np.mean(np.log(np.maximum(of_truth, 1e-15))))


def ndcg_at_k(relevant: ItemSets, ranked: ArrayLike, k: int | None = None) -> float:
    """Normalised discounted cumulative gain of the first `k` items, averaged over users.

    `ranked` is (users, n) item numbers, best first and -1 for none, as `top_k` gives them; `k` defaults to n.
    `relevant` is a SciPy sparse matrix of users by items, or one list of item numbers per user. Every
    relevant item has a gain of 1, and users with none don't count.
    """
    hits, n_relevant = _hits(relevant, ranked, k)
    discounts = 1 / np.log2(np.arange(hits.shape[1]) + 2)
    ideal = np.cumsum(discounts)[np.minimum(n_relevant, len(discounts)) - 1]
    return float(np.mean(hits @ discounts / ideal))


def recall_at_k(relevant: ItemSets, ranked: ArrayLike, k: int | None = None) -> float:
    """The share of a user's relevant items that are among the first `k`, averaged as in `ndcg_at_k`."""
    hits, n_relevant = _hits(relevant, ranked, k)
    return float(np.mean(hits.sum(axis=1) / n_relevant))


def _hits(relevant: ItemSets, ranked: ArrayLike, k: int | None) -> tuple[np.ndarray, np.ndarray]:
    """For the users with relevant items: which ranks are hits, and how many such items there are."""
    ranked = np.asarray(ranked)
    if ranked.ndim != 2 or ranked.dtype.kind not in "iu":
        raise ValueError(
            f"ranked must be a 2-D array of item numbers, got {ranked.dtype} of shape {ranked.shape}"
        )
    k = ranked.shape[1] if k is None else k
    if not 1 <= k <= ranked.shape[1]:
        raise ValueError(f"k must be from 1 to the {ranked.shape[1]} columns of ranked, got {k}")
    ranked = ranked[:, :k].astype(np.int64)
    ordered = np.sort(ranked, axis=1)
    if (repeats := (ordered[:, 1:] == ordered[:, :-1]) & (ordered[:, 1:] >= 0)).any():
        raise ValueError(f"ranked lists an item twice in row {repeats.any(axis=1).argmax()}")
    sets: scipy.sparse.csr_array = as_item_sets(relevant, len(ranked), None, "relevant")
    n_relevant = np.diff(sets.indptr)
    if not n_relevant.any():
        raise ValueError("no user has a relevant item")
    users, ranks = np.nonzero((ranked >= 0) & (ranked < sets.shape[1]))
    hits = np.zeros(ranked.shape, bool)
    if len(users):
        hits[users, ranks] = sets[users, ranked[users, ranks]]
    return hits[n_relevant > 0], n_relevant[n_relevant > 0]
