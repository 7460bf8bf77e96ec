"""implicit's ALS, with one BLAS thread while it trains, as it asks."""

from functools import partial
from typing import Any

import implicit
from implicit.cpu.als import AlternatingLeastSquares
from threadpoolctl import threadpool_limits

from bench.harness.trial import Job, Unsupported
from bench.workloads.recommenders import Ranking, Served

VERSION = f"implicit {implicit.__version__}"


def ranking(work: Ranking, batches: list[Any]) -> Job:
    """The users' rows are cut out beforehand, so that a query's time is its own."""
    if work.model != "ALS" or "l2" not in work.settings:
        raise Unsupported("only ALS with given settings")
    dim, l2, alpha, epochs = (work.settings[name] for name in ("dim", "l2", "alpha", "epochs"))

    def fit(training: Any) -> Served:
        with threadpool_limits(1, "blas"):
            model = AlternatingLeastSquares(dim, l2, alpha, iterations=epochs, random_state=0)
            model.fit(training, show_progress=False)
        rows = [training[user] for user in range(work.queries)]
        return Served(
            lambda user: model.recommend(user, rows[user], work.top),
            partial(model.similar_items, N=work.top),
            lambda users: model.recommend(users, training[users], work.top)[0],
        )

    return work.job(fit)
