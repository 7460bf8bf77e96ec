"""ALS against dense NumPy, and what it chooses."""

import numpy as np
import pandas as pd
import pytest

import rowtensor as rt
from sparse_grad.recsys import ALS, Model
from sparse_grad.recsys._models import least_squares
from sparse_grad.recsys._models.tuning import climb
from tests.recsys import samples

PLAYS = samples.plays(60, 40, 5)


def test_it_minimises_the_weighted_squares():
    data = PLAYS.assign(plays=1 + np.arange(300) % 3)
    model = ALS(dim=5, epochs=150, l2=3, alpha=4, weight="plays").fit(data)
    users, items = (
        table.weight.data[:-1].astype(float) for table in (model.network_.users, model.network_.items)
    )
    weights = (
        data.pivot(index="user", columns="item", values="plays").loc[model.users_, model.items_].to_numpy()
    )
    liked, confidence = ~np.isnan(weights), np.nan_to_num(4 * weights, nan=1)
    error = users @ items.T - liked
    np.testing.assert_allclose(confidence * error @ items, -3 * users, atol=0.02)
    np.testing.assert_allclose((confidence * error).T @ users, -3 * items, atol=0.02)
    loss = (confidence * error**2).sum() + 3 * ((users**2).sum() + (items**2).sum())
    assert model.history_[-1]["loss"] == pytest.approx(loss / confidence[liked].sum(), rel=1e-4)


def test_a_new_user_with_a_known_history_is_that_user():
    model = ALS(dim=5, epochs=100, l2=3, alpha=4, user_discount=0.5, item_discount=0.3).fit(PLAYS[:260])
    known = model.recommend(7, 40).set_index("item")["score"]
    new = model.recommend_for(PLAYS[:260].query("user == 7")["item"], 40).set_index("item")["score"]
    np.testing.assert_allclose(new[known.index], known, atol=0.01)


def test_threads_change_no_bit(monkeypatch):
    monkeypatch.setattr(least_squares, "_BLOCK_ROWS", 16)
    data, before, tables = samples.plays(300, 100, 10), rt.get_num_threads(), []
    try:
        for threads in (1, 3):
            rt.set_num_threads(threads)
            tables.append(ALS(dim=32, epochs=2, l2=1, alpha=3).fit(data).network_.items.weight.data)
    finally:
        rt.set_num_threads(before)
    np.testing.assert_array_equal(*tables)


def test_trials_choose_what_is_unset_and_the_choice_repeats(tmp_path):
    training, test = samples.split(samples.plays())
    model = ALS().fit(training)
    assert model.evaluate(test)["recall@10"] > 0.9
    model.save(tmp_path / "model")
    assert Model.load(tmp_path / "model").settings_ == model.settings_
    pd.testing.assert_frame_equal(ALS(**model.settings_).fit(training).recommend(3), model.recommend(3))
    assert model.get_params() == ALS().get_params()
    assert ALS(alpha=7, l2=1).fit(training).settings_.items() >= {"alpha": 7, "item_discount": 0}.items()


@pytest.mark.filterwarnings("ignore:a penalty of 1e.09")
@pytest.mark.parametrize("settings", [{}, {"l2": 0, "dim": 50}, {"l2": 1e9}])
@pytest.mark.parametrize("rows", [1, 9])
def test_degenerate_problems_stay_finite(settings, rows):
    model = ALS(**settings).fit(PLAYS[:rows])
    assert np.isfinite(model.predict(PLAYS[:rows])).all()
    assert np.isfinite(model.recommend_for(model.items_[0])["score"]).all()


@pytest.mark.parametrize("setting", [{"alpha": 0}, {"l2": -1}, {"dim": 0}, {"item_discount": np.nan}])
def test_bad_settings_are_named(setting):
    with pytest.raises(ValueError, match=f"{next(iter(setting))} must"):
        ALS(**setting).fit(PLAYS)


def test_climbing_reaches_a_far_peak_within_its_trials():
    calls = []

    def quality(point):
        calls.append(point)
        return -abs(point[0] - 9) - abs(point[2] + 1)

    assert climb(quality, [True, False, True], 20) == (9, 0, -1)
    assert len(set(calls)) == len(calls) <= 20
    calls.clear()
    assert (climb(quality, [True] * 3, 3), len(calls)) == ((3, 0, 0), 3)
