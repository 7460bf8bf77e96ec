"""A setting changes only what it names, and `settings_` repeats a model without its trials."""

import functools
import pickle

import numpy as np
import pandas as pd
import pytest

from sparse_grad.recsys import ALS, BPR, DLRM, FactorizationMachine, MatrixFactorization, Model, TwoTower
from tests.recsys import samples

pytestmark = pytest.mark.filterwarnings("ignore:the weights in column")


def interactions():
    rng = np.random.default_rng(0)
    fields, vectors = rng.integers(20, size=(4, 1800)), rng.normal(size=(4, 20, 3))
    a, b, c, d = (each[ids] for each, ids in zip(vectors, fields, strict=True))
    return pd.DataFrame({f"f{n}_id": ids for n, ids in enumerate(fields)} | {"y": (a * b + c * d).sum(1) > 0})


def plays():
    """Popularity explains much of them, which calls for a high temperature."""
    rng = np.random.default_rng(0)
    pairs = {"user": rng.integers(150, size=1500), "item": rng.geometric(0.04, 1500)}
    return pd.DataFrame(pairs | {"plays": rng.zipf(1.7, 1500)})


CASES = {
    FactorizationMachine: (interactions(), {"max_epochs": 3}),
    DLRM: (interactions(), {"max_epochs": 3}),
    MatrixFactorization: (samples.ratings(600, 30, 25), {"max_epochs": 3}),
    ALS: (plays(), {"weight": "plays"}),
    TwoTower: (plays(), {"weight": "plays", "max_epochs": 1}),
    BPR: (plays(), {"weight": "plays", "max_epochs": 3}),
}


@functools.cache
def chosen(kind):
    data, settings = CASES[kind]
    return kind(**settings).fit(data)


@pytest.mark.parametrize("kind", CASES)
def test_the_chosen_settings_give_the_same_model_without_trials(kind, tmp_path, monkeypatch):
    data = CASES[kind][0]
    chosen(kind).save(tmp_path / "model")
    loaded = Model.load(tmp_path / "model")
    assert loaded.settings_ == chosen(kind).settings_
    monkeypatch.setattr(Model, "_start_validating", lambda *_: pytest.fail("rows were set aside"))
    unpickled = pickle.loads(pickle.dumps(chosen(kind)))
    for again in (kind(**loaded.settings_).fit(data), loaded.refit(data), unpickled.refit(data)):
        np.testing.assert_array_equal(again.predict(data), chosen(kind).predict(data))


@pytest.mark.parametrize(
    ("kind", "given", "other", "start"),
    [
        (FactorizationMachine, "epochs", "prior", 5),
        (FactorizationMachine, "prior", "dim", 8),
        (FactorizationMachine, "dim", "prior", 5),
        (DLRM, "epochs", "prior", 1),
        (TwoTower, "epochs", "temperature", 0.11),
        (ALS, "alpha", "item_discount", 0),
    ],
)
def test_giving_one_setting_leaves_the_others_to_the_trials(kind, given, other, start):
    (data, settings), value = CASES[kind], chosen(kind).settings_[given]
    found = kind(**settings, **{given: value}).fit(data).settings_
    assert found[given] == value
    assert found[other] != start


def test_one_discount_leaves_the_other_to_the_trials(monkeypatch):
    tried, train = set(), ALS._train

    def spy(model, *arguments):
        tried.add((model._weighting.user_discount, model._weighting.item_discount))
        return train(model, *arguments)

    monkeypatch.setattr(ALS, "_train", spy)
    ALS(item_discount=0.1, l2=3).fit(plays())
    assert tried == {(0, 0.1), (0.3, 0.1)}
