"""The click models: what they learn, and what they make of each column."""

import numpy as np
import pandas as pd
import pytest

from sparse_grad.recsys import DLRM, DataWarning, FactorizationMachine, auc, read_table
from tests.recsys import samples

SMALL = samples.clicks(300)[0]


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
    for words in ([False, True], ["No", "YES"], ["0.0", "1"]):
        data = SMALL.assign(click=np.array(words)[SMALL["click"]])
        np.testing.assert_array_equal(FactorizationMachine(epochs=1).fit(data).predict(SMALL), expected)
    with pytest.raises(ValueError, match="'-1' in column 'click' is not a label"):
        FactorizationMachine().fit(SMALL.assign(click=2 * SMALL["click"] - 1))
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
    with pytest.raises(ValueError, match="fm has no 'rating' column"):
        model.evaluate(frame, columns={"rating": "click"})
    with pytest.raises(ValueError, match="no rows"):
        model.evaluate(frame[:0])
