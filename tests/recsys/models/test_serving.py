"""Requests to the models of users and items: their cost, threads, vectors and `include_met`."""

import copy
import functools
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pyarrow.compute as pc
import pytest

from sparse_grad.recsys import ALS, BPR, DataWarning, MatrixFactorization, TwoTower, _top_k
from sparse_grad.recsys._cache import Caching, cached
from sparse_grad.recsys._models import user_item
from tests.costs import bytes_allocated_by
from tests.recsys import samples

pytestmark = pytest.mark.filterwarnings("ignore::sparse_grad.recsys.DataWarning")

SETTINGS = {
    MatrixFactorization: {},
    ALS: {"l2": 1, "alpha": 5},
    BPR: {"candidates": 2},
    TwoTower: {"temperature": 0.2, "negatives": 16},
}
GRUMPY, UNKNOWN = 1000, 1001
PLAYS = pd.concat(
    [
        samples.plays(300, 300, 4).assign(liked=True),
        pd.DataFrame({"user": [GRUMPY, GRUMPY, 3], "item": [0, 1, 7], "liked": False}),
    ],
    ignore_index=True,
)


def fitted(kind, data):
    model = kind(dim=4, epochs=1, **SETTINGS[kind])
    if kind is MatrixFactorization:
        return model.fit(data.assign(rating=(data["user"] + data["item"]) % 5))
    if kind is not TwoTower:
        return model.fit(data)
    ids = {role: data[role].unique() for role in ("user", "item")}
    tables = {role: {role: each, "group": np.array(list("abcde"))[each % 5]} for role, each in ids.items()}
    return model.fit(data, user_features=tables["user"], item_features=tables["item"])


@functools.cache
def trained(kind):
    return fitted(kind, PLAYS)


@pytest.fixture(params=SETTINGS, ids=lambda kind: kind.__name__)
def model(request):
    return copy.deepcopy(trained(request.param))


def small_requests(model):
    items, pairs = list(range(20)), {"user": [3, UNKNOWN, -1], "item": [5, 6, -1]}
    requests = [
        lambda: model.predict(pairs),
        lambda: model.predict(pd.DataFrame(pairs).astype(float).map("{:.1f}".format)),
        lambda: model.recommend(3, among=items, exclude=[(4,), (8,)]),
        lambda: model.recommend([3, 4, GRUMPY, -1], among=items),
        lambda: model.recommend(items, among=items),
        lambda: model.recommend(-1, among=items, include_met=True),
        lambda: model.similar_items([3, -1], among=items),
        lambda: model.user_vectors([3, -1]),
        lambda: model.item_vectors(items),
    ]
    if hasattr(model, "recommend_for"):
        requests += [lambda met=met: model.recommend_for(met, among=items) for met in ([1, 6], [-1])]
    return requests


@pytest.mark.parametrize("kind", SETTINGS)
def test_a_request_costs_no_more_in_a_large_model(kind, monkeypatch):
    more = np.arange(2000, 42_000)
    small = trained(kind)
    large = fitted(kind, pd.concat([PLAYS, pd.DataFrame({"user": more, "item": more, "liked": True})]))
    monkeypatch.delattr(pc, "index_in")  # its table of all ids is in memory that Python doesn't trace
    for requests in zip(small_requests(small), small_requests(large), strict=True):
        few, many = (bytes_allocated_by(request) for request in requests if request() is not None)
        assert many < few + len(more) / 2


def test_threads_may_ask_at_once_from_the_first_request_on(model, monkeypatch):
    monkeypatch.setattr(_top_k, "_BLOCK_QUERIES", 16)  # so that a batch limits BLAS, and starts threads
    monkeypatch.setattr(user_item, "_SKETCHED_BYTES", 1)
    monkeypatch.setattr(user_item, "_SKETCHED_WIDTH", 1)

    def requests_to(model):
        return [*small_requests(model), lambda: model.recommend(7), lambda: model.recommend(range(40))]

    expected = [pd.DataFrame(request()) for request in requests_to(copy.deepcopy(model))]
    requests, start = requests_to(model), threading.Barrier(6)

    def ask(thread):
        start.wait()
        return [(n, requests[n]()) for n in np.roll(range(len(requests)), thread // 2 * 3)]

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(start.parties) as pool:
            answers = [answer for some in pool.map(ask, range(start.parties)) for answer in some]
    finally:
        sys.setswitchinterval(interval)
    for n, answer in answers:
        pd.testing.assert_frame_equal(pd.DataFrame(answer), expected[n], atol=1e-6)


def test_threads_that_ask_at_once_fill_a_cache_once():
    calls, start = [], threading.Barrier(4)

    class Slow(Caching):
        @cached
        def result(self):
            calls.append(threading.Event().wait(0.05))
            return 7

    def ask(slow):
        start.wait()
        return slow.result()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(ask, [Slow()] * 4)) == [7] * 4
    assert len(calls) == 1


@pytest.mark.parametrize("filters", [{}, {"exclude": range(50)}, {"among": range(40, 140), "exclude": [44]}])
def test_a_batch_gets_the_lists_that_each_user_gets_alone(model, filters):
    users = [UNKNOWN, *range(20), GRUMPY, 3]
    alone = pd.concat([model.recommend(user, 4, **filters) for user in users], ignore_index=True)
    pd.testing.assert_frame_equal(model.recommend(users, 4, **filters), alone, atol=1e-5)


def test_the_vectors_rank_as_recommend_does(model):
    users, items = [*model.users_[:20], GRUMPY, UNKNOWN], pd.Index(model.items_)
    products = model.user_vectors(users) @ model.item_vectors().T
    for user, scores in zip(users, products, strict=True):
        best = model.recommend(user, len(items))
        in_order = scores[items.get_indexer(best["item"])]
        assert len(best) > 250
        assert (np.diff(in_order) < 1e-6).all()
        assert np.ptp(in_order) > 1e-3
        if not isinstance(model, MatrixFactorization):
            np.testing.assert_allclose(in_order, best["score"], atol=1e-5)


def test_vectors_are_float32_copies_in_the_order_of_the_ids(model):
    for vectors_of, ids in ((model.user_vectors, model.users_), (model.item_vectors, model.items_)):
        vectors = vectors_of()
        kept = vectors.copy()
        assert (vectors.dtype, len(vectors), vectors.flags.carray) == (np.float32, len(ids), True)
        vectors[:] = 0
        np.testing.assert_array_equal(vectors_of(), kept)
        np.testing.assert_allclose(vectors_of([str(ids[9]), ids[2], ids[9]]), kept[[9, 2, 9]], atol=1e-6)
        np.testing.assert_allclose(vectors_of(ids[4]), kept[4:5], atol=1e-6)
        assert vectors_of([]).shape == (0, kept.shape[1])


def test_vectors_of_unknown_ids(model):
    with pytest.warns(DataWarning, match="user 'x' was not seen"):
        model.user_vectors("x")
    with pytest.raises(ValueError, match=r"1 of the 2 ids in items .* the first is 'x'"):
        model.item_vectors(["5", "x"])
    for method in (type(model)().user_vectors, type(model)().item_vectors):
        with pytest.raises(ValueError, match="not trained yet"):
            method()


@pytest.mark.parametrize("users", [[3], [GRUMPY], [3, 4, GRUMPY], [*range(20), GRUMPY]])
@pytest.mark.parametrize("among", [None, range(150)])
def test_include_met_adds_what_was_met_but_no_dislikes(model, users, among):
    def pairs(table):
        return set(zip(table["user"], table["item"], strict=True))

    met = PLAYS[PLAYS["user"].isin(users) & PLAYS["item"].isin(among or model.items_)]
    met = met if isinstance(model, MatrixFactorization) else met[met["liked"]]
    usual, more = (model.recommend(users, 300, among=among, include_met=each) for each in (False, True))
    assert pairs(more) == pairs(usual) | pairs(met)
    assert len(more) == len(usual) + len(met)


def test_include_met_for_a_visitor_and_beside_exclude():
    model, history = trained(ALS), {"item": [5, 10, 15, 20], "liked": [True, True, True, False]}
    listed = model.recommend_for(history, 300, exclude=[10], include_met=True)["item"]
    assert set(model.items_) - set(listed) == {10, 20}
    with pytest.raises(TypeError, match="include_met must be True or False, got 'no'"):
        model.recommend(3, include_met="no")
