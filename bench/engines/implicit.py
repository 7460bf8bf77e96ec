"""implicit's ALS, with one BLAS thread while it trains, as it asks."""

from functools import partial
from typing import Any

import implicit
from implicit.cpu.als import AlternatingLeastSquares
from threadpoolctl import threadpool_limits

from bench.harness.trial import Job, Unsupported
from bench.workloads.recommenders import Ranking, Served
from bench.workloads.serving import Catalogue

VERSION = f"implicit {implicit.__version__}"


def _fitted(training: Any, dim: int, l2: float, alpha: float, epochs: int) -> AlternatingLeastSquares:
    with threadpool_limits(1, "blas"):
        model = AlternatingLeastSquares(dim, l2, alpha, iterations=epochs, random_state=0)
        model.fit(training, show_progress=False)
    return model


def ranking(work: Ranking, batches: list[Any]) -> Job:
    """The users' rows are cut out beforehand, so that a query's time is its own."""
    if work.model != "ALS" or "l2" not in work.settings:
        raise Unsupported("only ALS with given settings")

    def fit(training: Any) -> Served:
        model = _fitted(training, **work.settings)
        rows = [training[user] for user in range(work.queries)]
        return Served(
            lambda user: model.recommend(user, rows[user], work.top),
            partial(model.similar_items, N=work.top),
            lambda users: model.recommend(users, training[users], work.top)[0],
        )

    return work.job(fit)


def catalogue(work: Catalogue, batches: list[Any]) -> Job:
    """Here too the users' rows are cut out beforehand. Threads that ask at once get one BLAS thread each."""
    training = work.training()
    model = _fitted(training, **work.settings)
    model.num_threads = 1  # They would share out the users, and there is one.
    requests = [(user, training[user]) for user in work.requests()]
    sharing = partial(threadpool_limits, 1, "blas")
    return work.job(lambda request: model.recommend(*request, work.top)[0], requests, sharing)
