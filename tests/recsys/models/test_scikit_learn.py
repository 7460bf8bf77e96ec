"""Every model in scikit-learn's tools."""

import numpy as np
import pytest

from sparse_grad.recsys import ALS, BPR, DLRM, FactorizationMachine, MatrixFactorization, TwoTower
from tests.recsys import samples

selection = pytest.importorskip("sklearn.model_selection")
pytestmark = pytest.mark.filterwarnings("ignore::sparse_grad.recsys.DataWarning")

PLAYS, CLICKS = samples.plays(50, 40, 6), samples.clicks(400)[0]


@pytest.mark.parametrize(
    ("model", "data", "bad"),
    [
        (MatrixFactorization(epochs=2), samples.ratings(600, 30, 25), {"bias_lr": 0}),
        (ALS(epochs=3, alpha=5, l2=8), PLAYS, {"dim": 1}),
        (BPR(epochs=2), PLAYS, {"lr": 0}),
        (TwoTower(epochs=1), PLAYS, {"dim": 1}),
        (FactorizationMachine(epochs=1, lr=0), CLICKS, {"linear_lr": 0}),
        (DLRM(epochs=1, lr=0, mlp_lr=0), CLICKS, {"linear_lr": 0}),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_grid_search_prefers_the_better_settings(model, data, bad):
    grid = [{name: [value] for name, value in bad.items()}, {}]
    search = selection.GridSearchCV(model, grid, cv=2, refit=False, error_score="raise").fit(data)
    assert search.best_params_ == {}


def test_click_models_are_classifiers():
    features, labels = CLICKS.drop(columns="click"), CLICKS["click"]
    model = FactorizationMachine(epochs=1)
    own, theirs = (
        selection.cross_val_score(model, features, labels, cv=2, scoring=way) for way in (None, "roc_auc")
    )
    np.testing.assert_allclose(own, theirs)
    chances = model.fit(features, labels).predict_proba(features)
    np.testing.assert_array_equal(
        chances, np.column_stack([1 - model.predict(features), model.predict(features)])
    )
