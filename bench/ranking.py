"""The ranking models beside implicit's ALS, on Gowalla: `python -m bench.ranking DATA_DIR`.

DATA_DIR holds gowalla/train.txt.gz and test.txt.gz, in the split of the LightGCN paper. Each model is fitted
once, from the same sparse matrix, and lists 20 items. implicit has one BLAS thread while it trains, as it
asks; `python -m bench.setup implicit` installs it.
"""

from __future__ import annotations

import argparse
import importlib.util
import statistics
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
from threadpoolctl import threadpool_limits

from sparse_grad import recsys

K = 20
_QUERIES = 100


class Served(NamedTuple):
    """A trained model's answers: for one user, for one item, and the lists of many users as an array."""

    one_user: Callable[[int], Any]
    similar: Callable[[int], Any]
    many_users: Callable[[np.ndarray], np.ndarray]


def ours(model: Any, training: Any) -> Served:
    """Fit one of our models."""
    model.fit(training)
    return Served(
        partial(model.recommend, n=K),
        partial(model.similar_items, n=K),
        lambda users: model.recommend(users, K)["item"].to_numpy().reshape(-1, K),
    )


def peer(training: Any) -> Served:
    """Fit implicit's ALS. Its users' rows are cut out beforehand, so that a query's time is its own."""
    from implicit.cpu.als import AlternatingLeastSquares

    with threadpool_limits(1, "blas"):
        model = AlternatingLeastSquares(256, regularization=60, alpha=50, iterations=5, random_state=0)
        model.fit(training, show_progress=False)
    rows = [training[user] for user in range(_QUERIES)]
    return Served(
        lambda user: model.recommend(user, rows[user], K),
        partial(model.similar_items, N=K),
        lambda users: model.recommend(users, training[users], K)[0],
    )


MODELS: dict[str, Callable[[Any], Served]] = {
    "implicit": peer,
    "als-alike": partial(ours, recsys.ALS(dim=256, l2=60, alpha=50, epochs=5)),
    "als": partial(ours, recsys.ALS()),
    "two-tower": partial(ours, recsys.TwoTower()),
    "bpr": partial(ours, recsys.BPR(epochs=30)),
}


def matrices(*paths: Path) -> list[scipy.sparse.csr_matrix]:
    """Files of numbered users and items, as matrices of one shape."""
    pairs = [recsys.read_table(path, format="lists", typed=True).to_numpy(np.int32) for path in paths]
    shape = tuple(np.concatenate(pairs).max(axis=0) + 1)
    return [scipy.sparse.csr_matrix((np.ones(len(each), np.float32), tuple(each.T)), shape) for each in pairs]


def timed(function: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    """The result of a call, and its seconds."""
    started = time.perf_counter()
    return function(*arguments), time.perf_counter() - started


def measure(name: str, training: Any, test: Any, step: int) -> str:
    """A row of the table. The lists are those of every `step`-th user."""
    served, fit = timed(MODELS[name], training)
    one_user, similar = (
        1000 * statistics.median(timed(ask, number)[1] for number in range(_QUERIES))
        for ask in (served.one_user, served.similar)
    )
    users = np.arange(0, training.shape[0], step)
    lists, listing = timed(served.many_users, users)
    recall, ndcg = (metric(test[users], lists) for metric in (recsys.recall_at_k, recsys.ndcg_at_k))
    return (
        f"| {name} | {recall:.4f} | {ndcg:.4f} | {fit:.1f} | {one_user:.2f} | {similar:.2f} | {listing:.1f} |"
    )


def main() -> None:
    """Print a row for each model that the command line names."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path, metavar="DATA_DIR")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--every", type=int, default=1, metavar="N", help="list items for every N-th user")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", recsys.DataWarning)
    training, test = matrices(*(arguments.data / f"gowalla/{part}.txt.gz" for part in ("train", "test")))
    print(f"| model | Recall@{K} | NDCG@{K} | fit, s | one user, ms | similar items, ms | all lists, s |")
    print("|" + " --- |" * 7)
    for name in arguments.models:
        is_missing = name == "implicit" and not importlib.util.find_spec(name)
        print(
            f"| {name} | missing |" if is_missing else measure(name, training, test, arguments.every),
            flush=True,
        )


if __name__ == "__main__":
    main()
