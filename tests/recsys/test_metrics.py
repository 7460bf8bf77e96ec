"""The metrics and top_k against their definitions."""

import math
import tracemalloc

import numpy as np
import pytest
import scipy.sparse

from sparse_grad.recsys import _top_k, auc, log_loss, ndcg_at_k, recall_at_k, rmse, top_k


def test_rmse_and_log_loss():
    assert rmse([1, 2], [4, 6]) == pytest.approx(math.sqrt(12.5))
    assert log_loss([1, 0], [0.5, 0.75]) == pytest.approx(math.log(8) / 2)
    assert log_loss([1], [0]) == pytest.approx(-math.log(1e-15))


def test_auc_counts_pairs_and_halves_ties():
    rng = np.random.default_rng(0)
    target, score = rng.integers(2, size=200), rng.integers(10, size=200)
    pairs = score[target == 1][:, None] - score[target == 0]
    assert auc(target, score) == pytest.approx(np.mean(np.sign(pairs) + 1) / 2)


@pytest.mark.parametrize("sparse", [False, True])
def test_ranking_metrics(sparse):
    relevant, ranked = [[1, 2, 7, 8], [], [4]], [[2, 9, 1], [0, 1, 2], [3, 4, -1]]
    if sparse:
        relevant = scipy.sparse.coo_matrix(([1, 1, 1, 1, 0, 5], ([0, 0, 0, 0, 1, 2], [1, 2, 7, 8, 0, 4])))
    second = 1 / math.log2(3)
    assert ndcg_at_k(relevant, ranked) == pytest.approx((1.5 / (1.5 + second) + second) / 2)
    assert recall_at_k(relevant, ranked) == pytest.approx(0.75)
    assert (ndcg_at_k(relevant, ranked, 1), recall_at_k(relevant, ranked, 1)) == (0.5, 0.125)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: rmse([1, 2], [[1], [2]]), "one shape"),
        (lambda: rmse([], []), "empty"),
        (lambda: auc([0, 1], [0, np.nan]), "score is NaN at position 1"),
        (lambda: auc([1, 1], [0, 1]), "both labels"),
        (lambda: auc([-1, 1], [0, 1]), "0 or 1, got -1"),
        (lambda: log_loss([1], [2.5]), "from 0 to 1"),
        (lambda: ndcg_at_k([[1]], [[1, 1]]), "twice"),
        (lambda: ndcg_at_k([[1]], [[1]], 2), "k must"),
        (lambda: recall_at_k([[]], [[1]]), "no user"),
        (lambda: top_k([[1, 2]], [[1]], 1), "dim"),
        (lambda: top_k([[1]], [[1]], 0), "k must"),
        (lambda: top_k([[1]], [[1], [np.nan]], 1), "item 1 is NaN"),
        (lambda: top_k([[1]], [[1]], 1, [[-1]]), "item -1"),
        (lambda: top_k([[1]], [[1]], 1, [[0], [0]]), "1 lists"),
        (lambda: top_k([[1]], [[1]], 1, scipy.sparse.eye(2)), "shape"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((ValueError, IndexError), match=message):
        call()


@pytest.mark.parametrize("seed", range(30))
def test_top_k_equals_a_stable_sort(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    monkeypatch.setattr(_top_k, "_BLOCK_QUERIES", int(rng.choice([1, 3, 50])))
    monkeypatch.setattr(_top_k, "_BLOCK_SCORES", 500)
    n, m, k = rng.integers(0, 9), rng.choice([0, 3, 400]), rng.choice([1, 2, 10])
    queries, items = rng.integers(-3, 4, (n, 2)), rng.integers(-9, 10, (m, 2))  # many ties
    excluded = rng.random((n, m)) < rng.choice([0, 0.3, 0.99])
    exclude = scipy.sparse.csc_array(excluded) if seed % 2 else [set(np.flatnonzero(row)) for row in excluded]

    found, scores = top_k(queries, items, k, exclude)

    dense = np.pad(np.where(excluded, -np.inf, queries @ items.T), ((0, 0), (0, k)), constant_values=-np.inf)
    order = np.argsort(-dense, axis=1, kind="stable")[:, :k]
    np.testing.assert_array_equal(scores, np.take_along_axis(dense, order, axis=1))
    np.testing.assert_array_equal(found, np.where(scores == -np.inf, -1, order))


def test_top_k_holds_no_full_matrix():
    vectors = np.random.default_rng(0).standard_normal((10_000, 4), np.float32)
    tracemalloc.start()
    top_k(vectors, vectors, 5)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10_000**2 * 4 / 5
