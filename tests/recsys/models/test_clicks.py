"""The click models: what they learn, and what they make of each column."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

from sparse_grad.recsys import DLRM, DataWarning, FactorizationMachine, auc, read_table
from tests.recsys import samples

SMALL = samples.clicks(300)[0]
NO_TRIALS = {"prior": 5.0, "dim": 8, "lr": 0.1}


@pytest.mark.parametrize("kind", [FactorizationMachine, DLRM])
def test_learns_an_interaction(kind):
    data, chance = samples.clicks()
    training, test = samples.split(data)
    model = kind().fit(training)
    # The price alone gives 0.62.
    assert model.evaluate(test)["auc"] > auc(test["click"], chance[test.index]) - 0.025
    assert model.predict(test).mean() == pytest.approx(test["click"].mean(), abs=0.05)


def test_fm_is_the_sum_over_pairs():
    network = FactorizationMachine(epochs=1).fit(SMALL).network_
    vectors = np.random.default_rng(0).normal(size=(5, 4, 3))
    pairs = sum((vectors[:, i] * vectors[:, j]).sum(axis=1) for i in range(4) for j in range(i))
    np.testing.assert_allclose(network.interactions(vectors, None), pairs)


@pytest.mark.parametrize("kind", [FactorizationMachine, DLRM])
@pytest.mark.parametrize("feature", ["site", "price"])
def test_one_kind_of_column_is_enough(kind, feature):
    assert kind(epochs=1).fit(SMALL[[feature, "click"]]).predict(SMALL).std() > 0


def test_row_numbers_timestamps_and_constants_are_no_features():
    rng, rows = np.random.default_rng(0), np.arange(len(SMALL))
    extra = {
        "Id": rng.permutation(10**6)[rows],
        "line": rows + 5,
        "when": rng.integers(1.6e12, 1.7e12, len(rows)),
        "day": pd.Series(pd.date_range("2024", periods=len(rows))).astype(str),
        "Timestamp": rng.integers(99, size=len(rows)),
        "remark": "checked",
        "empty": np.nan,
    }
    with pytest.warns(DataWarning, match="leaving out " + ", ".join(map(repr, extra))):
        model = FactorizationMachine(epochs=1).fit(SMALL.assign(**extra))
    assert model.features_ == {"site": "categorical", "ad_id": "categorical", "price": "numeric"}
    model.set_params(numeric=["when"], categorical="price", ignore=["site"]).fit(
        SMALL.assign(when=extra["when"])
    )
    assert model.features_ == {"when": "numeric", "price": "categorical", "ad_id": "categorical"}


def test_numbers_that_are_codes_are_found_out():
    rng = np.random.default_rng(0)
    shop = rng.integers(100, size=3000)
    training, test = samples.split(pd.DataFrame({"shop": shop, "click": rng.integers(2, size=100)[shop]}))
    assert FactorizationMachine(epochs=2).fit(training).evaluate(test)["auc"] > 0.99
    assert FactorizationMachine(epochs=2, numeric=["shop"]).fit(training).evaluate(test)["auc"] < 0.8


@pytest.mark.parametrize("rare", [0, 1])
def test_a_rare_flag_counts(rare):
    flag = np.where(np.arange(400) % 80, 1 - rare, rare)
    data = pd.DataFrame({"flag": flag, "click": flag})
    assert FactorizationMachine(epochs=1, numeric=["flag"]).fit(data).evaluate(data)["auc"] == 1


def test_hashes_and_leading_zeros_are_categories_but_a_stray_word_is_reported():
    hashes, zips = ["68123456"] * 299 + ["05db9164"], ["02139", "10001"] * 150
    model = FactorizationMachine(epochs=1).fit(SMALL.assign(device=hashes, area=zips))
    assert model.features_["device"] == model.features_["area"] == "categorical"
    dirty = SMALL.astype({"price": object})
    dirty.loc[3, "price"], dirty.loc[5, "price"] = "n/a", "about 3"
    with pytest.raises(ValueError, match=r"row 5: 'about 3' in column 'price' .* --categorical"):
        model.fit(dirty)


@pytest.mark.parametrize("form", ["${}", "{} €", "{}%", "({})", "{}-", "{} kg"])
def test_decorated_numbers_do_not_pass_for_categories(form):
    with pytest.raises(ValueError, match="in column 'price' is not a finite number"):
        FactorizationMachine().fit(SMALL.assign(price=SMALL["price"].fillna(0).map(form.format)))


def test_unknown_categories_share_a_prediction_and_missing_columns_are_named():
    model = DLRM(epochs=1).fit(SMALL)
    new, other, known = model.predict({"site": ["new", "other", "s1"], "ad_id": 1, "price": 1e300})
    assert new == pytest.approx(other, abs=1e-7)
    assert 0 < new != known
    with pytest.raises(ValueError, match="missing columns 'price'"):
        model.predict(SMALL.drop(columns="price"))


def test_labels():
    expected = FactorizationMachine(epochs=1).fit(SMALL).predict(SMALL)
    for words in ([False, True], ["No", "YES"], ["0.0", "1"], [-1, 1], ["-1", "+1"], ["dislike", "like"]):
        data = SMALL.assign(click=np.array(words)[SMALL["click"]])
        np.testing.assert_array_equal(FactorizationMachine(epochs=1).fit(data).predict(SMALL), expected)
    with pytest.raises(ValueError, match="'-1' in column 'click' is not a label"):
        FactorizationMachine().fit(SMALL.assign(click=np.arange(len(SMALL)) % 3 - 1))
    with pytest.raises(ValueError, match="every label is 1"):
        FactorizationMachine().fit(SMALL.assign(click=1))


@pytest.mark.filterwarnings("ignore::sparse_grad.recsys.DataWarning")
@pytest.mark.parametrize(
    "options", [{"sep": "\t", "header": False}, {"sep": ";", "decimal": ",", "na_rep": "NA"}]
)
def test_a_file_gives_the_model_of_its_frame(options, tmp_path):
    data = SMALL[["click", "site", "price"]]
    data.to_csv(tmp_path / "clicks", **options)
    table = read_table(tmp_path / "clicks")
    expected = FactorizationMachine(epochs=1).fit(data).predict(data)
    np.testing.assert_array_equal(FactorizationMachine(epochs=1).fit(table).predict(table), expected)


@pytest.mark.parametrize("names", ["price", {"price"}, np.array(["price"])])
def test_columns_are_named_by_any_collection(names, tmp_path):
    model = FactorizationMachine(epochs=1, ignore=names, numeric=None).fit(samples.clicks(200)[0])
    model.save(tmp_path / "model")
    assert list(FactorizationMachine.load(tmp_path / "model").features_) == ["site", "ad_id"]


def test_evaluate_refuses_a_role_that_the_model_lacks_and_no_rows():
    frame = samples.clicks(200)[0]
    model = FactorizationMachine(epochs=1).fit(frame)
    with pytest.raises(ValueError, match="needs no 'rating' column"):
        model.evaluate(frame, columns={"rating": "click"})
    with pytest.raises(ValueError, match="no rows"):
        model.evaluate(frame[:0])


@pytest.mark.parametrize(("name", "y_name", "label"), [("None", None, None), (0, 0, None), ("1", None, 1)])
def test_a_flag_that_only_shares_a_name_with_y_is_a_feature(name, y_name, label):
    data = pd.DataFrame({name: np.arange(len(SMALL)) % 2, "site": SMALL["site"]})
    for y in (SMALL["click"].to_numpy(), SMALL["click"].rename(y_name)):
        assert list(FactorizationMachine(epochs=1, label=label).fit(data, y).features_) == [str(name), "site"]


def test_another_label_is_left_out_with_a_notice_unless_it_is_wanted():
    data, y = SMALL[["site"]].assign(target=np.arange(len(SMALL)) % 2), SMALL["click"]
    with pytest.warns(DataWarning, match="leaving out 'target'"):
        assert list(FactorizationMachine(epochs=1).fit(data, y).features_) == ["site"]
    assert "target" in FactorizationMachine(epochs=1, categorical="target").fit(data, y).features_


def test_strong_interactions_get_a_weaker_prior_unless_it_is_given(tmp_path):
    rng = np.random.default_rng(0)
    fields, vectors = rng.integers(25, size=(4, 2500)), rng.normal(size=(4, 25, 3))
    a, b, c, d = (each[ids] for each, ids in zip(vectors, fields, strict=True))
    labels = (a * b + c * d).sum(axis=1) > 0
    training, test = samples.split(
        pd.DataFrame({f"f{n}_id": ids for n, ids in enumerate(fields)} | {"y": labels})
    )
    chosen, given = (FactorizationMachine(max_epochs=4, **more).fit(training) for more in ({}, NO_TRIALS))
    assert chosen.settings_["prior"] < given.settings_["prior"] == 5
    assert chosen.settings_["dim"] > given.settings_["dim"] == 8
    assert chosen.settings_["lr"] > given.settings_["lr"] == 0.1
    assert chosen.score(test) > given.score(test) + 0.05
    chosen.save(tmp_path / "model")
    np.testing.assert_array_equal(
        FactorizationMachine.load(tmp_path / "model").predict(test), chosen.predict(test)
    )


@pytest.mark.parametrize("kind", [FactorizationMachine, DLRM])
@pytest.mark.parametrize("spell", [list, "|".join])
def test_a_column_of_lists(kind, spell, tmp_path):
    rng = np.random.default_rng(0)
    tags = [rng.choice(list("abcdefghijkl"), rng.integers(4), replace=False).tolist() for _ in range(400)]
    model = kind(epochs=3).fit(pd.DataFrame({"tags": map(spell, tags)}), ["a" in each for each in tags])
    model.save(tmp_path / "model")
    asked = pd.DataFrame({"tags": [["a", "b"], "b|a", ["c", "b", "new"], None]})
    both, again, without, none = kind.load(tmp_path / "model").predict(asked)
    assert model.features_ == {"tags": "list"}
    assert both == pytest.approx(again)
    assert both > max(without, none) + 0.05


def test_a_new_category_gets_the_rate_of_an_unknown_one():
    rng = np.random.default_rng(0)
    site = rng.choice(10, 8000, p=[0.55] + [0.05] * 9)
    clicks = rng.random(8000) < np.where(site == 0, 0.6, 0.01)
    model = FactorizationMachine(epochs=10).fit({"site_id": site}, clicks)
    assert model.predict({"site_id": [99]})[0] == pytest.approx(clicks.mean(), abs=0.07)


def test_weights_count_as_rows_and_are_no_feature():
    data = pd.DataFrame(
        {"site": ["a", "a", "b", "b"] * 50, "click": [0, 1] * 100, "views": [1, 3, 3, 1] * 50}
    )
    model = FactorizationMachine(epochs=10, weight="views", linear_prior=0).fit(data)
    assert model.features_ == {"site": "categorical"}
    np.testing.assert_allclose(model.predict({"site": ["a", "b"]}), [0.75, 0.25], atol=0.04)


@pytest.mark.parametrize(("kind", "sign"), [(FactorizationMachine, 1), (FactorizationMachine, -1), (DLRM, 1)])
def test_probabilities_follow_the_tail_of_a_number(kind, sign):
    rng = np.random.default_rng(0)
    rate = expit(rng.normal(-4, 1.8, 30_000))
    data = pd.DataFrame({"past_rate": sign * rate, "click": rng.random(30_000) < rate})
    predicted, top = (
        kind(epochs=6, **NO_TRIALS).fit(data).predict(data),
        rate > np.quantile(rate, 0.99),
    )
    assert predicted[top].mean() == pytest.approx(rate[top].mean(), rel=0.2)


def test_a_tail_that_says_nothing_gets_no_more_ranges():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"price": rng.lognormal(size=20_000), "click": rng.random(20_000) < 0.1})
    model = FactorizationMachine(epochs=1, bins=4, **NO_TRIALS).fit(data)
    assert len(model.network_.weights) == 4 + 1  # the last is for a missing value
