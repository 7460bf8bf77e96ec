"""Input that is easily misread: it gives the result of its plain form, a notice or an error."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

from sparse_grad import recsys

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture
def clicks():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"price": rng.integers(1, 6, 400) / 7, "site": rng.choice(["news", "shop"], 400)})
    return frame.assign(bought=rng.random(400) < frame["price"])


def click_model(data, y=None, **settings):
    return recsys.FactorizationMachine(epochs=2, **settings).fit(data, y)


def rating_model(users, kind=recsys.MatrixFactorization):
    return kind(epochs=1).fit({"user": users, "item": range(len(users)), "rating": range(len(users))})


@pytest.mark.parametrize("trained_in", [np.float32, np.float64])
def test_amounts_mean_the_same_in_both_precisions(clicks, trained_in):
    model = click_model(clicks.astype({"price": trained_in}), label="bought")
    assert_array_equal(model.predict(clicks.astype({"price": np.float32})), model.predict(clicks))


def test_durations_are_amounts(clicks):
    durations = clicks.assign(price=pd.to_timedelta(clicks["price"], "h"))
    expected = click_model(clicks, label="bought").predict(clicks)
    assert_allclose(click_model(durations, label="bought").predict(durations), expected)


def test_the_column_given_as_y_is_no_feature(clicks):
    assert set(click_model(clicks, clicks["bought"]).features_) == {"price", "site"}


def test_a_column_without_a_known_category_gets_a_notice(clicks):
    model = click_model(clicks, label="bought")
    with pytest.warns(recsys.DataWarning, match="no value of 'site'"):
        model.predict(clicks.assign(site=clicks["site"].str.upper()))
    assert len(model.predict({"price": [0.5], "site": ["blog"]})) == 1


def test_numbered_columns_may_be_rearranged(clicks):
    numbered = clicks.set_axis([0, 1, 2], axis=1)
    model = click_model(numbered, label=2)
    assert_array_equal(model.predict(numbered[[1, 0]]), model.predict(numbered))
    assert model.evaluate(numbered[[2, 1, 0]]) == model.evaluate(numbered)


def test_a_property_of_the_user_is_not_an_id(clicks):
    model = click_model(clicks.rename(columns={"price": "user (age)"}), label="bought")
    assert model.features_["user (age)"] == "numeric"


def test_thousands_are_not_decimals():
    assert rating_model(["3", "3,000", "3.000", "3.0"]).users_.tolist() == ["3", "3,000", "3.000"]


def test_bytes_come_back_as_their_text():
    assert rating_model([b"ann", b"\xff"]).users_.tolist() == ["ann", "b'\\xff'"]


def test_a_subclass_loads_its_own_file(tmp_path):
    class Mine(recsys.MatrixFactorization):
        pass

    rating_model([1, 2], Mine).save(tmp_path / "model")
    assert type(Mine.load(tmp_path / "model")) is Mine


def test_a_sparse_matrix_is_its_own_target():
    matrix, model = (
        scipy.sparse.coo_array(([4, 5, 1], ([1, 1, 0], [0, 0, 1]))),
        recsys.MatrixFactorization(epochs=1),
    )
    with pytest.raises(ValueError, match="y must be None"):
        model.fit(matrix, [1, 2])
    with pytest.warns(recsys.DataWarning, match="repeat a pair"):
        model.fit(matrix)


def test_a_dense_matrix_is_not_lists_of_items():
    with pytest.raises(TypeError, match="exclude looks like a dense matrix"):
        recsys.top_k(np.ones((2, 2)), np.ones((4, 2)), 1, exclude=np.eye(2, 4, dtype=int))


def test_rows_above_the_header_do_not_vanish(tmp_path):
    path, table = tmp_path / "log.csv", "user,item\nann,tea\nbob,rye\n"
    path.write_text("ann,jam\n" + table)
    with pytest.raises(ValueError, match="line 1: a row of data stands above the header"):
        recsys.read_table(path)
    path.write_text("Exported,today\n" + table)
    with pytest.warns(recsys.DataWarning, match="line 1: 'Exported' was taken for a title"):
        assert len(recsys.read_table(path)) == 2


def test_a_title_may_hold_separators_and_numbers(tmp_path):
    (tmp_path / "log.csv").write_text("Ratings, March 3, 2024\nuser,item,rating\nann,tea,4\nbob,rye,5\n")
    with pytest.warns(recsys.DataWarning, match="taken for a title"):
        assert recsys.read_table(tmp_path / "log.csv")["user"].tolist() == ["ann", "bob"]


def test_a_note_in_brackets_does_not_hide_a_role():
    table = {"user_idx (0-based)": [0, 1], "Item (SKU)": [7, 8], "Artist": ["a", "b"], "Rating": [1, 2]}
    assert recsys.MatrixFactorization(epochs=1).fit(table).columns_["item"] == "Item (SKU)"


def test_ids_with_three_decimals_are_their_integers():
    model = rating_model(["3.000", "12.000"])
    assert_array_equal(*(model.predict({"user": [user], "item": [0]}) for user in (3, "3.000")))
