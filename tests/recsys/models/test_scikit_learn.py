"""Every model in scikit-learn's tools."""

import numpy as np
import pytest
import scipy.sparse

from sparse_grad.recsys import ALS, BPR, DLRM, FactorizationMachine, MatrixFactorization, TwoTower
from tests.recsys import samples

selection = pytest.importorskip("sklearn.model_selection")
metrics = pytest.importorskip("sklearn.metrics")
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


@pytest.mark.parametrize("classes", [[-1, 1], ["no", "yes"], [False, True]])
def test_classes_are_the_labels_of_training(classes, tmp_path):
    features, labels = CLICKS.drop(columns="click"), np.array(classes)[CLICKS["click"]]
    FactorizationMachine(epochs=1).fit(features, labels).save(tmp_path / "model")
    model = FactorizationMachine.load(tmp_path / "model")
    assert model.classes_.tolist() == classes
    theirs = metrics.get_scorer("neg_log_loss")(model, features, labels)
    assert -theirs == pytest.approx(model.evaluate(features, labels)["logloss"])


def test_a_click_whose_label_sorts_first():
    features, labels = CLICKS.drop(columns="click"), np.where(CLICKS["click"], "liked", "not interested")
    model = FactorizationMachine(epochs=1).fit(features, labels)
    assert metrics.get_scorer("roc_auc")(model, features, labels) == pytest.approx(
        model.score(features, labels)
    )


def test_ratings_are_a_regression():
    assert pytest.importorskip("sklearn.base").is_regressor(MatrixFactorization())


def test_folds_of_a_matrix_are_refused_since_each_numbers_its_users_from_zero():
    matrix = scipy.sparse.csr_array((np.ones(len(PLAYS)), (PLAYS["user"], PLAYS["item"])))
    with pytest.raises(TypeError, match="score takes no sparse matrix"):
        selection.cross_val_score(BPR(epochs=1), matrix, cv=2, error_score="raise")
