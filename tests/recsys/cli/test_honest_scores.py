"""What `train` takes a file for, which rows it scores, and what it compares the score with."""

import json
from collections import Counter

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

from sparse_grad import recsys
from sparse_grad.__main__ import main
from tests.recsys import samples

RATINGS = samples.ratings(1500, 50, 40)
PLAYS = samples.plays(60, 50, 6)
DAYS = pd.Series(pd.date_range("2020-01-01", periods=len(RATINGS))).sample(
    frac=1, random_state=0, ignore_index=True
)


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(line, frame=None, status=0, **how):
        if frame is not None:
            frame.to_csv("data", index=False, **how)
        assert main(line.split()) == status
        output, errors = capsys.readouterr()
        return json.loads(output) if "--json" in line and not status else output, errors

    return run


def test_the_random_split_follows_the_seed(run):
    first, again, other = (
        run(f"train data --epochs 1 --json --seed {seed}", RATINGS)[0]["baseline"] for seed in (0, 0, 1)
    )
    assert first == again != other


@pytest.mark.parametrize("copies", [2, 5])
def test_repeated_rows_do_not_flatter(run, copies):
    noise = RATINGS.assign(rating=np.random.default_rng(0).normal(size=len(RATINGS)))
    repeated = pd.concat([noise] * copies).sample(frac=1, random_state=0)
    result, _ = run("train data --json", repeated)
    assert result["test_rows"] == len(repeated) // 5
    assert result["rmse"] > 0.98 * result["baseline"]["rmse"]
    assert "repeat a pair that was trained on" in run("train data --test data --epochs 1")[1]


def test_repeated_clicks_do_not_flatter(run):
    rng = np.random.default_rng(0)
    noise = pd.DataFrame(
        {"a_id": np.arange(600), "site": rng.choice(["x", "y"], 600), "click": rng.integers(2, size=600)}
    )
    assert run("train data --epochs 5 --json", pd.concat([noise] * 3))[0]["auc"] < 0.65


def test_a_period_in_the_rows_does_not_bias_the_split(run):
    rows = pd.DataFrame({"site": ["a", "b", "b", "b", "b"] * 60, "click": [1, 0, 0, 0, 0] * 60})
    assert run("train data --epochs 3 --json", rows)[0]["auc"] == 1


@pytest.mark.parametrize("spelling", ["%Y-%m-%d", "%d/%m/%Y", "%m/%d/%Y 10:00", "%Y%m%d", "%d %b %Y", "%s"])
def test_the_time_split_scores_the_latest_rows(run, spelling):
    when = (DAYS - pd.Timestamp(0)).dt.days * 86400 if spelling == "%s" else DAYS.dt.strftime(spelling)
    result, _ = run("train data --split time --epochs 1 --json", RATINGS.assign(when=when))
    past, future = np.split(RATINGS["rating"].to_numpy()[DAYS.argsort()], [1200])
    assert result["baseline"]["rmse"] == pytest.approx(np.sqrt(np.mean((future - past.mean()) ** 2)))


@pytest.mark.parametrize(
    ("flags", "extra", "message"),
    [
        ("--split time", {}, "needs a time column"),
        ("--split time", {"date": DAYS, "created_at": DAYS}, "'date', 'created_at'"),
        ("--split time --time day", {"day": 3}, "the same time"),
        ("--split time", {"date": "01/02/2021"}, "line 2: .* day or its month first"),
        ("--split random --test data", {}, "--split doesn't apply"),
        ("--test data --test other", {}, "--test is given twice"),
        ("-k 5", {}, "-k doesn't apply"),
        ("--model bpr -k 0", {}, "k must be"),
        ("--format xml", {}, "format must be"),
    ],
)
def test_what_can_not_be_scored_as_asked(run, flags, extra, message):
    errors = run(f"train data {flags}", RATINGS.assign(**extra), status=2)[1]
    assert pd.Series([errors]).str.contains(message).all()


@pytest.mark.parametrize("k", [3, 1000])
def test_the_ranking_baseline_is_popularity(run, k):
    training, test = samples.split(PLAYS)
    test.to_csv("test", index=False)
    result, _ = run(f"train data --test test -k {k} --epochs 1 --out model --json", training)
    popular = [item for item, _ in Counter(training["item"]).most_common()]
    recalls = []
    for user, rows in test[test["item"].isin(popular)].groupby("user"):
        met = set(training["item"][training["user"] == user])
        recalls.append(rows["item"].isin([item for item in popular if item not in met][:k]).mean())
    assert result["baseline"][f"recall@{k}"] == pytest.approx(np.mean(recalls))
    again, _ = run(f"evaluate model test -k {k} --json")
    assert (again["baseline"], again[f"ndcg@{k}"]) == (result["baseline"], result[f"ndcg@{k}"])


def test_the_click_baseline_is_the_rate_of_training(run):
    training, test = samples.split(samples.clicks(500)[0])
    test.to_csv("test", index=False)
    run("train data --test test --epochs 1 --out model", training)
    loss = recsys.log_loss(test["click"], np.full(len(test), training["click"].mean()))
    assert run("evaluate model test --json")[0]["baseline"] == pytest.approx({"auc": 0.5, "logloss": loss})
    assert f"the click rate: auc 0.5000, logloss {loss:.4f}" in run("evaluate model test")[0]


def test_a_model_that_loses_to_the_baseline_gets_a_notice(run):
    RATINGS.assign(rating=6 - RATINGS["rating"]).to_csv("opposite", index=False)
    assert "does not beat" in run("train data --test opposite --epochs 2", RATINGS)[1]
    assert "does not beat" not in run("train data --epochs 2")[1]


COUNTS = np.random.default_rng(0).zipf(1.8, len(RATINGS))


@pytest.mark.parametrize(
    ("third", "header", "kind"),
    [
        ({"rating": 1}, True, "als"),
        ({"rating": "5.0"}, False, "als"),
        ({"day": DAYS.dt.strftime("%Y%m%d")}, False, "als"),
        ({"year": DAYS.dt.year}, False, "als"),
        ({"plays": COUNTS}, False, "als"),
        ({"percent": (RATINGS["rating"] * 12).round()}, False, "mf"),
        ({"liked": RATINGS["rating"] > 3}, True, "fm"),
        ({"opinion": np.where(RATINGS["rating"] > 3, 1, -1)}, True, "fm"),
        ({"event": np.where(RATINGS["rating"] > 3, "like", "dislike")}, True, "fm"),
        ({"on_phone": RATINGS["rating"] > 3}, True, "als"),
    ],
)
def test_the_values_must_fit_the_meaning(run, third, header, kind):
    result, notes = run(
        "train data --epochs 1 --json", RATINGS[["user", "item"]].assign(**third), header=header
    )
    assert result["model"] == kind
    assert "note:" in notes


@pytest.mark.parametrize(("top", "code"), [(100, 255), (5, 99), (5, -1), (10, -999), (5, None), (100, None)])
def test_a_code_among_the_ratings_gets_a_notice(run, top, code):
    ratings = np.random.default_rng(0).integers(1, top + 1, len(RATINGS))
    ratings[::50] = code or 1
    notes = run("train data --epochs 1", RATINGS.assign(rating=ratings))[1]
    assert f"holds {code} in 30 row" in notes if code else "off its scale" not in notes


def test_many_new_categories_get_a_notice(run):
    training, test = samples.split(samples.clicks(1000)[0])
    run("train data --epochs 1 --out model", training)
    assert "training saw no" not in run("evaluate model data", test)[1]
    renamed = test.assign(site=test["site"].where(np.arange(len(test)) % 2 == 0, "new"))
    assert "in 100 of 200 rows, training saw no value of 'site'" in run("evaluate model data", renamed)[1]


def test_skipped_rows_are_counted(run):
    dated = RATINGS.assign(date=DAYS).to_csv(index=False)
    with open("data", "w") as file:
        file.write(dated + "1,2,3\n1,2,x,\n")
    result, notes = run("train data --skip-bad-rows --split time --epochs 1 --json")
    assert (result["rows"], result["skipped_rows"]) == (len(RATINGS), 2)
    assert "line 1502" in notes
    assert "line 1503" in notes


def test_printed_ids_stay_text(run):
    odd = ["\x1b[2Jred", "two\nlines", "\u202eevil", "\x9b31m"]
    run("train data --epochs 1 --out model", RATINGS.replace({"item": dict(enumerate(odd))}))
    lines = run("recommend model --user new -n 99")[0].splitlines()
    assert len(lines) == 40
    assert all(line.isprintable() for line in lines)
    assert set(odd) <= set(run("recommend model --user new -n 99 --json")[0]["items"])
    assert "--user is given twice" in run("recommend model --user 1 --user 2", status=2)[1]


def test_only_entries_above_zero_are_likes():
    def matrix(value):
        return scipy.sparse.coo_array(([1, 1, value], ([0, 1, 1], [0, 1, 2])))

    with pytest.raises(ValueError, match=r"NaN at \(1, 2\)"):
        recsys.BPR(epochs=1).fit(matrix(np.nan))
    with pytest.warns(recsys.DataWarning, match="1 of 3 rows are dislikes, such as a negative entry"):
        assert recsys.BPR(epochs=1).fit(matrix(-1)).recommend(1)["item"].tolist() == [0]
