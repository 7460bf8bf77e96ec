"""TwoTower's features."""

import pickle

import numpy as np
import pandas as pd
import pytest

from sparse_grad.recsys import DataWarning, Model, TwoTower
from tests.recsys import samples

PLAYS = samples.plays(100, 60, 7)
IDS = np.arange(80)
NEW_ITEMS = IDS[60:]
FEATURES = {
    "categories": [f"g{n % 5}" for n in IDS],
    "numbers": IDS % 5 * 1000.5,
    "text lists": [f"g{n % 5}|x{n % 3}" for n in IDS],
    "printed lists": [str([f"g{n % 5}", "a b"]) for n in IDS],
    "lists": [[n % 5, 7][: 1 + n % 2] for n in IDS],
}
ITEMS = pd.DataFrame({"id": IDS, "title": [f"Film {n}" for n in IDS], "kind": FEATURES["text lists"]})


def in_own_group(best):
    return np.mean(best["user"] % 5 == best["item"] % 5)


@pytest.mark.parametrize("form", FEATURES)
def test_items_without_interactions_reach_their_group(form):
    model = TwoTower(dim=8, epochs=1).fit(PLAYS, item_features=ITEMS.assign(kind=FEATURES[form]))
    assert in_own_group(model.recommend(model.users_, 3, among=NEW_ITEMS)) > 0.9
    assert model.similar_items(61, 1)["similar"][0] % 5 == 1


def test_users_without_interactions_and_storing(tmp_path):
    users = {"id": np.arange(1, 120), "group": np.arange(1, 120) % 5}
    with pytest.warns(DataWarning, match="some users have no row"):
        model = TwoTower(dim=8, max_epochs=1).fit(PLAYS, user_features=users, item_features=ITEMS)
    best = model.recommend(range(100, 120))
    assert in_own_group(best) > 0.9
    model.save(tmp_path / "model")
    for stored in (Model.load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        pd.testing.assert_frame_equal(stored.recommend(range(100, 120)), best)


def test_partial_fit_takes_the_features_of_new_items():
    model = TwoTower(dim=8, epochs=1).fit(PLAYS, item_features=ITEMS[:60])
    model.partial_fit(PLAYS[:1], item_features=ITEMS[55:], epochs=1)
    assert in_own_group(model.recommend(model.users_, 3, among=NEW_ITEMS)) > 0.9
    with pytest.raises(ValueError, match="trained without user_features"):
        model.partial_fit(PLAYS, user_features=ITEMS)
    with pytest.raises(ValueError, match="lacks the columns 'kind'"):
        model.partial_fit(PLAYS, item_features=ITEMS[["id", "title"]])


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (ITEMS[["id"]], "an id and more columns"),
        (ITEMS[["id", "title"]], "no column has values that several ids share"),
        (ITEMS[["kind", "title"]], "besides the ids in 'kind'"),
        (ITEMS[["title", "kind"]], "no item of the data"),
    ],
)
def test_useless_features_are_refused(table, message):
    with pytest.raises(ValueError, match=message):
        TwoTower(epochs=1).fit(PLAYS, item_features=table)


def test_partial_fit_ranks_new_items_as_a_fresh_model_does():
    rng = np.random.default_rng(0)
    user = rng.integers(300, size=4000)
    data = pd.DataFrame({"user": user, "item": 3 * (rng.geometric(0.05, 4000) % 90) + user % 3})
    training, test = samples.split(data.drop_duplicates())
    is_new, is_asked_new = (rows["item"] // 3 % 4 == 1 for rows in (training, test))
    settings = {"dim": 8, "epochs": 1, "temperature": 0.3}
    fresh = TwoTower(**settings).fit(training)
    grown = TwoTower(**settings).fit(training[~is_new]).partial_fit(training[is_new])
    with pytest.warns(DataWarning, match="leave out"):
        new, whole = (grown.score(rows) / fresh.score(rows) for rows in (test[is_asked_new], test))
    assert 0.85 < new < 1.3  # more would be at the old items' cost
    assert whole > 0.95
