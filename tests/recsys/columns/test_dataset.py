"""The steps of `sparse-grad train`, taken from Python."""

import json
import pickle

import numpy as np
import pytest

from sparse_grad import recsys
from sparse_grad.__main__ import main
from tests.recsys import samples

RATINGS, PLAYS, CLICKS = samples.ratings(1000, 50, 40), samples.plays(60, 50, 6), samples.clicks(800)[0]


@pytest.mark.parametrize(("frame", "kind"), [(RATINGS, "mf"), (PLAYS, "als"), (CLICKS, "fm")])
def test_python_gets_what_the_command_gets(frame, kind, tmp_path, capsys):
    frame.to_csv(path := tmp_path / "data.csv", index=False)
    assert main(["train", str(path), "--json", "--out", str(tmp_path / "model")]) == 0
    result = json.loads(capsys.readouterr().out)

    table = recsys.TableReader(path).read()
    model = recsys.choose_model(table)
    training, test = (rows := model.prepare(table)).split()
    scores = model.fit(training).assess(test)
    assert (model.kind, len(test), scores.baseline) == (kind, result["test_rows"], result["baseline"])
    assert scores.metrics == model.evaluate(test) == {name: result[name] for name in scores.metrics}
    np.testing.assert_array_equal(
        model.refit(rows).predict(table), recsys.Model.load(tmp_path / "model").predict(table)
    )
    assert not table.frame.attrs
    assert not recsys.read_table(path, skip_bad_rows=True).attrs


@pytest.mark.parametrize(("frame", "kind"), [(RATINGS, "mf"), (PLAYS, "bpr"), (CLICKS, "dlrm")])
def test_selected_rows_train_like_the_rows_of_the_table(frame, kind):
    model = recsys.choose_model(frame, kind, epochs=1)
    rows = pickle.loads(pickle.dumps(model.prepare(frame)))
    expected = model.fit(frame[50:]).predict(frame[50:])
    np.testing.assert_array_equal(model.fit(rows[50:]).predict(rows[50:]), expected)


def test_rows_that_were_prepared_for_another_model_are_refused():
    rows = recsys.MatrixFactorization().prepare(RATINGS)
    with pytest.raises(ValueError, match="prepared with weight=None, but this model has 'rating'"):
        recsys.MatrixFactorization(weight="rating").fit(rows)
    for model in (recsys.ALS(), recsys.FactorizationMachine()):
        with pytest.raises(ValueError, match="not prepared for training"):
            model.fit(rows)
    with pytest.raises(ValueError, match="y must be None"):
        recsys.MatrixFactorization().fit(rows, RATINGS["rating"])
    with pytest.raises(
        ValueError, match="by must be 'random', or 'time' for rows that were prepared with one"
    ):
        rows.split("time")


def test_a_table_names_itself_in_messages():
    table = recsys.Table(RATINGS.assign(rating=["x"] + [1] * 999), name="today")
    with pytest.raises(ValueError, match="today, row 0: 'x' in column 'rating'"):
        recsys.MatrixFactorization().fit(table)
