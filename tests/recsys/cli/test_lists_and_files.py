"""The commands' lists of items, and the files that they write."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from sparse_grad.__main__ import main
from sparse_grad.recsys import ALS, BPR, Model, TwoTower
from sparse_grad.recsys._cli import saved
from tests.recsys import samples

ODD_IDS = {0: "=1+1", 1: "007", 2: "-5", 3: "@a,b"}
PLAYS = samples.plays(30, 20, 3).map(lambda n: ODD_IDS.get(n, f"n{n}"))
FILMS = pd.DataFrame({"id": PLAYS["item"].unique()[1:], "genre": ["a|b"] * 9 + ["b"] * 10})
FILMS["Title"] = "=" + FILMS["id"] + "\x1b"


@pytest.fixture(autouse=True)
def run(tmp_path, monkeypatch, capsys):
    def run(line, status=0):
        assert main(line.split()) == status
        output, errors = capsys.readouterr()
        return errors if status else json.loads(output) if "--json" in line else output + errors

    monkeypatch.chdir(tmp_path)
    PLAYS.to_csv("plays.csv", index=False)
    FILMS.to_csv("films.csv", index=False)
    run("train plays.csv --epochs 2 --out model")
    return run


def test_all_lists_go_to_a_file_in_parts(run, monkeypatch):
    monkeypatch.setattr(saved, "_PART_ROWS", 14)
    model = Model.load("model")
    expected = model.recommend(model.users_, 2)
    for suffix in ("csv", "parquet"):
        assert run(f"recommend model --all -n 2 --out all.{suffix} --json")["rows"] == 60
    pd.testing.assert_frame_equal(pd.read_parquet("all.parquet"), expected, check_dtype=False, atol=1e-5)
    written = pd.read_csv("all.csv", dtype={"user": str, "item": str})
    quoted = expected.replace({"=1+1": "'=1+1", "@a,b": "'@a,b"})
    pd.testing.assert_frame_equal(written, quoted, check_dtype=False, atol=1e-5)


def test_titles_stay_text(run):
    best = run("recommend model --user 007 -n 20 --titles films.csv --json")
    assert best["titles"] == [f"={item}\x1b" if item in set(FILMS["id"]) else None for item in best["items"]]
    assert "\\x1b\n" in run("recommend model --item 007 --titles films.csv")
    run("recommend model --item 007 --titles films.csv --out like.csv")
    assert pd.read_csv("like.csv")["title"].dropna().str.startswith("'=").all()


def test_predict_scores_each_row(run):
    PLAYS[["item", "user"]].to_csv("pairs.csv", index=False)
    run("predict model pairs.csv --out scores.parquet")
    expected = PLAYS.assign(score=Model.load("model").predict(PLAYS))
    pd.testing.assert_frame_equal(pd.read_parquet("scores.parquet"), expected, check_dtype=False)

    clicks = samples.clicks(100)[0]
    clicks.to_csv("clicks.csv", index_label="id")
    run("train clicks.csv --epochs 1 --out model")
    run("predict model clicks.csv --out scores.csv")
    scores = pd.read_csv("scores.csv")
    assert scores.columns.tolist() == ["id", "click", "score"]
    np.testing.assert_allclose(scores["score"], Model.load("model").predict(clicks))


@pytest.mark.parametrize(
    ("flags", "kind"),
    [
        ("plays.csv", "als"),
        ("plays.csv --model bpr --lr 0.1", "bpr"),
        ("plays.csv --item-features films.csv", "two-tower"),
        ("rated.csv --weight rating", "als"),
    ],
)
def test_flags_choose_the_model(run, flags, kind):
    PLAYS.assign(rating=np.arange(90) % 5).to_csv("rated.csv", index=False)
    assert run(f"train {flags} --epochs 1 --out model --json")["model"] == kind
    assert type(Model.load("model")) is {"als": ALS, "bpr": BPR, "two-tower": TwoTower}[kind]


def test_a_ratings_model_says_what_it_ranks_by(run):
    samples.ratings(100, 10, 20).to_csv("ratings.csv", index=False)
    run("train ratings.csv --epochs 1 --out model")
    assert "--model als" in run("recommend model --user 1").partition("ranks by predicted rating")[2]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("recommend model --all", "--all needs --out"),
        ("recommend model --all --out all.xlsx", ".csv or .parquet"),
        ("recommend model --all -n 0 --out all.csv", "n must"),
        ("predict model plays.csv --out plays.csv", "would overwrite"),
        ("train plays.csv --model als --lr 1", "--lr doesn't apply"),
        ("train plays.csv --lr 1", "--lr doesn't apply to --model als"),
        ("train plays.csv --model bpr --item-features films.csv", "--item-features doesn't apply"),
        ("train plays.csv --weight plays", "no column 'plays'"),
    ],
)
def test_bad_flags_write_nothing(run, line, message):
    assert message in run(line, status=2)
    assert sorted(path.name for path in Path().iterdir()) == ["films.csv", "model", "plays.csv"]
