"""The models of users and items: what they learn, their ids and their recommendations."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

from sparse_grad.recsys import ALS, BPR, DataWarning, MatrixFactorization, Model
from tests.recsys import samples

SMALL = samples.ratings(300, 20, 30)


@pytest.fixture(params=[MatrixFactorization, BPR, ALS])
def kind(request):
    return request.param


@pytest.mark.parametrize("scale", [1, 100])
def test_mf_comes_near_the_noise_on_any_scale(scale):
    data = samples.ratings()
    training, test = samples.split(data.assign(rating=data["rating"] * scale))
    # Biases alone give 0.75.
    assert MatrixFactorization().fit(training).evaluate(test)["rmse"] < 1.5 * samples.NOISE * scale


def test_bpr_finds_the_groups():
    training, test = samples.split(samples.plays())
    model = BPR(max_epochs=10).fit(training)
    best = model.recommend(model.users_, 5)
    assert np.mean(best["user"] % 5 == best["item"] % 5) > 0.95
    assert model.evaluate(test)["recall@10"] > 0.8


@pytest.mark.parametrize(("given", "size"), [({}, 5000), ({"batch_size": 4096}, 4096)])
def test_bpr_takes_larger_batches_of_large_data_unless_their_size_is_given(given, size, tmp_path):
    rows = np.arange(64 * 5000)
    BPR(dim=1, epochs=1, **given).fit({"user": rows // 800, "item": rows % 800}).save(tmp_path / "model")
    assert Model.load(tmp_path / "model").settings_["batch_size"] == size


def test_a_user_who_has_met_everything_has_no_negative_and_no_list():
    data = pd.concat([samples.plays(10, 20, 3), pd.DataFrame({"user": 99, "item": np.arange(20)})])
    once, twice = (BPR(epochs=epochs).fit(data) for epochs in (1, 2))
    is_still = (once.network_.users.weight.data == twice.network_.users.weight.data)[:-1].all(axis=1)
    np.testing.assert_array_equal(is_still, once.users_ == 99)
    assert once.recommend(99).empty


def test_recommendations_are_the_best_predictions_among_unmet_items(kind):
    model = kind(epochs=2).fit(SMALL)
    for user in (3, 11):
        unmet = np.setdiff1d(SMALL["item"], SMALL["item"][SMALL["user"] == user])
        scores = model.predict({"user": user, "item": unmet})
        best = model.recommend(user, 10**12)
        np.testing.assert_array_equal(best["item"], unmet[np.argsort(-scores)])
        np.testing.assert_allclose(best["score"], np.sort(scores)[::-1], atol=1e-5)
    both = pd.concat([model.recommend(11, 3), model.recommend(3, 3)], ignore_index=True)
    pd.testing.assert_frame_equal(model.recommend([11, 3], 3), both, atol=1e-5)
    assert model.recommend([]).empty


def test_similar_items_by_cosine_shrunk_for_rare_ones(kind):
    model = kind(epochs=2).fit(SMALL)
    vectors = model.network_.items.weight.data[:-1]
    cosines = vectors @ vectors[4] / np.linalg.norm(vectors, axis=1) / np.linalg.norm(vectors[4])
    users = SMALL["item"].value_counts()[model.items_].to_numpy()
    cosines = np.where(np.arange(len(users)) == 4, -1, cosines * users / (users + 5))
    order = np.argsort(-cosines)[:3]
    similar = model.similar_items(model.items_[4], 3)
    np.testing.assert_array_equal(similar["similar"], model.items_[order])
    np.testing.assert_allclose(similar["score"], cosines[order], rtol=1e-5)


@pytest.mark.parametrize(
    "spell",
    [
        lambda ids: ids.map(lambda n: "0" * n + "7"),
        lambda ids: ids.map("日本{}".format).astype("category"),
        lambda ids: ids + np.iinfo(np.int64).min,
        lambda ids: ids.astype(np.uint64) + np.uint64(2**64 - 99),
    ],
    ids=["leading zeros", "categories", "int64", "uint64"],
)
def test_own_ids_go_in_and_come_out(kind, spell, tmp_path):
    expected = kind(epochs=1).fit(SMALL).recommend(3)
    kind(epochs=1).fit(SMALL.assign(user=spell(SMALL["user"]), item=spell(SMALL["item"]))).save(
        tmp_path / "m"
    )
    best = Model.load(tmp_path / "m").recommend(spell(expected["user"]).iloc[0])
    assert best["item"].tolist() == spell(expected["item"]).tolist()


def test_spellings_of_one_id():
    data = pd.DataFrame(
        {"user": ["12", "1.2e+01", "012", "\u00e9", "e\u0301"], "item": range(5), "rating": 1}
    )
    model = MatrixFactorization(epochs=1).fit(data)
    assert model.users_.tolist() == ["12", "012", "\u00e9"]
    assert set(model.recommend(12)["item"]) == set(model.recommend(12.0)["item"]) == {2, 3, 4}
    with pytest.raises(ValueError, match="too large for a float"):
        model.fit(data.assign(item=2.0**60))


def test_mf_falls_back_to_the_biases():
    model = MatrixFactorization(epochs=2).fit(SMALL)
    mean, deviation, net = SMALL["rating"].mean(), SMALL["rating"].std(ddof=0), model.network_
    with pytest.warns(DataWarning, match="in 2 of 3 rows the (user|item) was not seen"):
        scores = model.predict({"user": [model.users_[0], -1, -1], "item": [-1, model.items_[0], -1]})
    np.testing.assert_allclose(scores, mean + deviation * np.array([net.user_bias[0], net.item_bias[0], 0]))
    with pytest.warns(DataWarning, match="user 'new' was not seen"):
        assert model.recommend("new")["item"][0] == model.items_[net.item_bias.data[:-1].argmax()]


def test_bpr_falls_back_to_popularity():
    model, counts = BPR(epochs=1).fit(SMALL), SMALL["item"].value_counts()
    with pytest.warns(DataWarning, match="popularity"):
        best, similar = model.recommend("new", 5), model.similar_items("new", 5)
    assert counts[best["item"]].tolist() == counts[similar["similar"]].tolist() == counts.tolist()[:5]


def test_bpr_says_which_rows_its_metrics_leave_out():
    model = BPR(epochs=1).fit(SMALL)
    best = model.recommend(3, 1)
    test = pd.concat([best, SMALL[:2], best.assign(user=-1)])[["user", "item"]]
    with pytest.warns(DataWarning, match="3 of 4 rows: 1 whose .* 2 that repeat"):
        assert model.evaluate(test) == {"ndcg@10": 1, "recall@10": 1}


@pytest.mark.parametrize("form", [scipy.sparse.csr_matrix, scipy.sparse.coo_array, scipy.sparse.csc_array])
def test_a_sparse_matrix_trains_like_its_entries(kind, form):
    data = SMALL.sort_values(["user", "item"]).assign(rating=lambda frame: frame["rating"].round())
    matrix = form((data["rating"], (data["user"], data["item"])))
    assert (data["rating"] == 0).any()  # a rating for mf, but no positive for bpr
    expected = kind(epochs=1).fit(data[data["rating"] != 0] if kind is not MatrixFactorization else data)
    entries = matrix.tocoo()
    np.testing.assert_array_equal(
        kind(epochs=1).fit(matrix).predict(matrix),
        expected.predict({"user": entries.row, "item": entries.col}),
    )
