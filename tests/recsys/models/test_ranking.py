"""What ALS, TwoTower and BPR share: new users, more data, filters and weights."""

import copy
import functools
import pickle

import numpy as np
import pandas as pd
import pytest

from sparse_grad.recsys import ALS, BPR, DataWarning, MatrixFactorization, Model, TwoTower
from sparse_grad.recsys._models import user_item
from tests.recsys import samples

PLAYS = samples.plays(100, 60, 7)
SETTINGS = {ALS: {"l2": 8, "alpha": 5, "epochs": 4}, TwoTower: {"epochs": 2}, BPR: {"epochs": 15}}


@functools.cache
def trained(kind):
    return kind(dim=8, **SETTINGS[kind]).fit(PLAYS)


@pytest.fixture(params=SETTINGS, ids=lambda kind: kind.__name__)
def model(request):
    return copy.deepcopy(trained(request.param))


def in_own_group(best):
    return np.mean(best["user"] % 5 == best["item"] % 5)


def test_it_finds_the_groups_and_lists_its_best_predictions(model):
    best = model.recommend(model.users_, 3)
    assert in_own_group(best) > 0.95
    np.testing.assert_allclose(model.predict(best[["user", "item"]]), best["score"], atol=1e-5)


def test_a_new_user_gets_the_rest_of_their_group(model):
    best = model.recommend_for([2, "7", 12, 12, 17], 5)
    assert best.columns.tolist() == ["item", "score"]
    assert set(best["item"]) < set(range(22, 60, 5))
    with pytest.warns(DataWarning, match="1 of the 1 ids in items"):
        popular = model.recommend_for("new", 3)
    counts = PLAYS["item"].value_counts()
    assert counts[popular["item"]].tolist() == counts.tolist()[:3]


@pytest.mark.filterwarnings("ignore::sparse_grad.recsys.DataWarning")
@pytest.mark.parametrize("among", [None, [], [3], [*range(0, 60, 3), 999]])
def test_filters_keep_the_order_of_the_whole_list(model, among):
    exclude = [0, 6, 11, -4]
    for ask, column in [
        (functools.partial(model.recommend, 1), "item"),
        (functools.partial(model.recommend, "new"), "item"),
        (functools.partial(model.recommend_for, [1, 9]), "item"),
        (functools.partial(model.similar_items, 9), "similar"),
    ]:
        expected = [
            item for item in ask(60)[column] if item not in exclude and (among is None or item in among)
        ]
        assert ask(5, among=among, exclude=exclude)[column].tolist() == expected[:5]


def test_partial_fit_adds_users_and_items_and_forgets_nothing(model, tmp_path):
    model.save(tmp_path / "model")
    model = Model.load(tmp_path / "model").set_params(dim=3)
    more = samples.plays(30, 70, 7, seed=1).assign(user=lambda frame: frame["user"] + 100)
    before = model.users_, model.recommend_for([1, 6])
    assert model.partial_fit(more.astype(str)) is model
    assert model.users_[:100].tolist() == before[0].tolist()
    best = model.recommend(model.users_, 3)
    assert in_own_group(best[best["user"] < 100]) > 0.9 < in_own_group(best[best["user"] >= 100])
    assert best.merge(pd.concat([PLAYS, more])).empty
    assert model.similar_items(66, 1)["similar"][0] % 5 == 1
    assert model.dim == 3


def test_a_failed_partial_fit_changes_nothing(model, monkeypatch):
    before = pickle.dumps(model)
    train = type(model)._train

    def interrupted(*arguments):
        next(train(*arguments))
        raise KeyboardInterrupt

    monkeypatch.setattr(type(model), "_train", interrupted)
    with pytest.raises(KeyboardInterrupt):
        model.partial_fit({"user": [1, 500], "item": [500, 1]})
    pd.testing.assert_frame_equal(model.recommend([1, 2]), pickle.loads(before).recommend([1, 2]))
    assert (len(model.users_), len(model.items_)) == (100, 60)


@pytest.mark.parametrize("kind", SETTINGS)
def test_weights_decide_which_rows_count(kind):
    noise = PLAYS.assign(item=(PLAYS["item"] + PLAYS["user"] // 5 % 4 + 1) % 60, plays=[0, 0.01] * 350)
    model = kind(dim=8, weight="plays", **SETTINGS[kind]).fit(pd.concat([PLAYS.assign(plays=1), noise]))
    assert in_own_group(model.recommend(model.users_, 3)) > 0.9
    for bad, message in [(1e20, "not a weight"), (0, "above 0"), ("x", "not a finite number")]:
        with pytest.raises(ValueError, match=message):
            model.fit(PLAYS.assign(plays=bad))


def test_weights_in_a_ratings_model():
    good = samples.ratings(300, 20, 30).assign(trust=7)
    data = pd.concat([good, good.assign(rating=6 - good["rating"], trust=0)])
    errors = [
        MatrixFactorization(epochs=4, weight=weight).fit(data).score(good) for weight in ("trust", None)
    ]
    assert errors[0] > 0.8 * errors[1]


def test_one_query_through_the_sketch_is_exact(monkeypatch):
    model = ALS(dim=8, l2=1, alpha=5, epochs=2).fit(samples.plays(60, 400, 30))

    def answers():
        return [model.recommend(1, 3, exclude=[6]), model.similar_items(6, 3), model.recommend(2, 400)]

    expected = answers()
    monkeypatch.setattr(user_item, "_SKETCHED_BYTES", 1)
    monkeypatch.setattr(user_item, "_SKETCHED_WIDTH", 1)
    for found, wanted in zip(answers(), expected, strict=True):
        pd.testing.assert_frame_equal(found, wanted, atol=1e-5)
    last = expected[2]["item"].iloc[-1]
    network = model.network_
    network.items.weight.data[model.items_.tolist().index(last)] = 99 * network.users(
        model.users_.tolist().index(2)
    )
    assert model.recommend(2, 1)["item"][0] == last


@pytest.mark.parametrize(("kind", "l2"), [(ALS, 100), (ALS, 1e4), (ALS, 1e9), (BPR, 10)])
def test_a_crushing_penalty_is_reported_and_cosines_stay_cosines(kind, l2):
    with pytest.warns(DataWarning, match="shrinks the vectors to nearly zero"):
        model = kind(**SETTINGS[kind] | {"l2": l2}).fit(PLAYS)
    assert model.similar_items(model.items_)["score"].abs().max() <= 1


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", SETTINGS)
def test_a_usual_penalty_is_not_reported(kind):
    assert kind(**SETTINGS[kind] | {"epochs": 1}).fit(PLAYS).epochs_ == 1
