"""Vectors as features of clicks and of items."""

import pickle

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

from sparse_grad.recsys import DLRM, FactorizationMachine, Model, TwoTower, auc
from tests.recsys import samples

PLAYS = samples.plays(100, 60, 7)


def embeddings(topics, width, rng):
    """Like those of texts: a common offset, a few strong directions, noise, and a length of 1."""
    vectors = topics @ rng.normal(size=(topics.shape[1], width)) + 3 * rng.normal(size=width)
    vectors += rng.normal(size=vectors.shape)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def clicks(n, width):
    """One topic raises the clicks everywhere, and another only on one site."""
    rng = np.random.default_rng(0)
    topics, site = rng.normal(size=(n, 4)), rng.choice([-1, 1], n)
    chance = expit(topics[:, 0] + 2 * site * topics[:, 1])
    columns = {"site_id": site, "text": list(embeddings(topics, width, rng)), "click": rng.random(n) < chance}
    return pd.DataFrame(columns), chance


def items(width=384):
    vectors = embeddings(np.eye(5)[np.arange(80) % 5], width, np.random.default_rng(0))
    return pd.DataFrame({"item": range(80), "text": list(vectors)})


def new_items_in_own_group(model):
    best = model.recommend(model.users_, 3, among=range(60, 80))
    return np.mean(best["user"] % 5 == best["item"] % 5)


@pytest.mark.parametrize("kind", [FactorizationMachine, DLRM])
def test_a_click_model_learns_from_a_wide_vector(kind, tmp_path):
    data, chance = clicks(2000, 384)
    training, test = samples.split(data)
    model = kind(epochs=4).fit(training)
    assert model.features_["text"] == "vector"
    assert model.score(test) > auc(test["click"], chance[test.index]) - 0.03
    model.save(tmp_path / "model")
    for stored in (Model.load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        np.testing.assert_array_equal(stored.predict(test), model.predict(test))


def test_the_units_of_the_elements_do_not_matter():
    data = clicks(300, 3)[0]
    other = data.assign(text=[np.append(each * [1e4, 1e-3, 1] + [5e3, 0, -1], 7.5) for each in data["text"]])
    data = data.assign(text=[np.append(each, 0) for each in data["text"]])
    first, second = (FactorizationMachine(epochs=2).fit(rows).predict(rows) for rows in (data, other))
    np.testing.assert_allclose(first, second, atol=1e-3)


def test_a_missing_vector_is_a_value_of_its_own():
    data = clicks(400, 6)[0][["text", "click"]]
    data.loc[::4, "text"], data.loc[::4, "click"] = None, True
    model = FactorizationMachine(epochs=10).fit(data)
    predicted = model.predict(data)
    assert predicted[0] > 0.8 > 0.6 > predicted[1::4].mean()
    assert model.predict({"text": [None]}) == pytest.approx(predicted[0])


def test_another_width_is_refused():
    message = "column 'text' holds vectors of 5 numbers, but the model was trained on vectors of 6"
    with pytest.raises(ValueError, match=message):
        DLRM(epochs=1).fit(clicks(100, 6)[0]).predict(clicks(10, 5)[0])
    model = TwoTower(dim=4, epochs=1, temperature=0.2).fit(PLAYS, item_features=items(6))
    with pytest.raises(ValueError, match=message):
        model.partial_fit(PLAYS, item_features=items(5))


def test_new_items_reach_their_group_by_their_vectors(tmp_path):
    model = TwoTower(dim=8, epochs=1, temperature=0.2).fit(PLAYS, item_features=items()[:70])
    model.save(tmp_path / "model")
    loaded = Model.load(tmp_path / "model")
    pd.testing.assert_frame_equal(loaded.recommend([1, 2]), model.recommend([1, 2]))
    loaded.partial_fit(PLAYS[:1], item_features=items()[70:], epochs=1)
    assert new_items_in_own_group(loaded) > 0.95
