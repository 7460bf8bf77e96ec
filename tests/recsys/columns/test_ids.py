"""Ids in any container or type: in the main table, in filters, in side tables and in titles."""

import uuid
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.sparse

from sparse_grad.__main__ import main
from sparse_grad.recsys import ALS, DataWarning, Model, Table, Titles, TwoTower
from tests.recsys import samples

PLAYS = samples.plays(60, 50, 6)
SETTINGS = {"epochs": 2, "alpha": 5, "l2": 5}
MODEL = ALS(**SETTINGS).fit(PLAYS)
BEST = MODEL.recommend(7, 6)["item"].tolist()

TYPES = {
    "unsigned": lambda ids: pa.array(ids, pa.uint8()),
    "half floats": lambda ids: pa.array(np.array(ids, np.float16)),
    "decimals": lambda ids: pa.array(map(Decimal, ids), pa.decimal128(20, 0)),
    "bytes": lambda ids: pa.array([b"%d" % each for each in ids]),
    "views": lambda ids: pa.array(map(str, ids), pa.string_view()),
    "dictionary": lambda ids: pa.array(map(str, ids)).dictionary_encode(),
    "runs": lambda ids: pa.compute.run_end_encode(pa.array(ids)),
    "chunks": lambda ids: pa.chunked_array([ids[:1], ids[1:]]),
    "sparse": lambda ids: pd.Series(ids, dtype=pd.SparseDtype(int, ids[0])),
    "categories": lambda ids: pd.Series(ids, dtype="category"),
    "nullable": lambda ids: pd.array(ids, "Int64"),
}
CONTAINERS = {
    "set": set,
    "keys": dict.fromkeys,
    "generator": iter,
    "column vector": lambda ids: np.array(ids)[:, None],
    "rows of a database": lambda ids: [(each,) for each in ids],
    "scalars": lambda ids: list(pa.array(ids)),
    "index": pd.Index,
    "dict of columns": lambda ids: {"item": ids},
    "frame": lambda ids: pd.DataFrame({"any name": ids}),
    "earlier lists": lambda ids: pd.DataFrame({"user": 7, "item": ids, "score": 1.0}),
    "indexed frame": lambda ids: pd.DataFrame({"title": "a"}, pd.Index(ids, name="item")),
    "counts by item": lambda ids: pd.Series(1, pd.Index(ids, name="item")),
    "arrow table": lambda ids: pa.table({"item": ids}),
    "batch": lambda ids: pa.record_batch({"item": ids}),
    "table": lambda ids: Table({"item": ids}),
}


def table_of(**columns):
    is_arrow = any(isinstance(cells, pa.Array | pa.ChunkedArray) for cells in columns.values())
    return pa.table(columns) if is_arrow else pd.DataFrame(columns)


@pytest.mark.parametrize("name", TYPES | CONTAINERS)
def test_filters(name):
    held = (TYPES | CONTAINERS)[name]
    assert MODEL.recommend(7, 3, exclude=held(BEST[:3]))["item"].tolist() == BEST[3:]
    assert MODEL.recommend(7, 9, among=held(BEST[3:]))["item"].tolist() == BEST[3:]
    pd.testing.assert_frame_equal(MODEL.recommend_for(held(BEST)), MODEL.recommend_for(BEST))
    assert (
        MODEL.similar_items(held(BEST[:2]))["similar"].equals(MODEL.similar_items(BEST[:2])["similar"])
        or name == "set"
    )


@pytest.mark.parametrize(
    ("holder", "message"),
    [
        (np.ones(50, bool), "not a mask"),
        (np.ones((2, 2), int), r"shape \(2, 2\)"),
        (scipy.sparse.eye_array(50), r"shape \(50, 50\)"),
        ([[1, 2], [3]], "holds '.1, 2.'"),
        ([(7, 1), (7, 2)], r"holds '\(7, 1\)'"),
        (pd.MultiIndex.from_tuples([(7, 1)]), r"holds '\(7, 1\)'"),
        (pd.DataFrame({"a": [1], "b": [2]}), "has the columns 'a', 'b'"),
        (MODEL.similar_items(1), "has the columns 'item', 'similar'"),
        (pa.array([[1, 2]]), "holds lists or records"),
        (lambda item: True, "holds '<function"),
    ],
)
def test_what_holds_no_plain_ids_is_refused(holder, message):
    with pytest.raises(ValueError, match=f"exclude.*{message}"):
        MODEL.recommend(7, exclude=holder)


@pytest.mark.parametrize("name", TYPES)
def test_types_in_the_main_table_and_in_titles(name):
    model = ALS(**SETTINGS).fit(table_of(user=PLAYS["user"], item=TYPES[name](PLAYS["item"].tolist())))
    assert model.recommend(7, 6)["item"].astype(int).tolist() == BEST
    titles = Titles(table_of(item=TYPES[name](BEST), title=list("abcdef")), MODEL)
    assert titles.of([BEST[2], 999]).tolist() == ["c", None]


def test_a_uuid_is_one_id_in_all_its_types():
    ids = [uuid.UUID(int=item << 120) for item in range(50)]
    typed = pa.array([each.bytes for each in ids], pa.uuid())
    model = ALS(**SETTINGS).fit(pa.table({"user": PLAYS["user"], "item": typed.take(PLAYS["item"].tolist())}))
    for banned in (ids[BEST[0]], str(ids[BEST[0]]), typed.take([BEST[0]]), typed[BEST[0]]):
        assert model.recommend(7, 1, exclude=banned)["item"][0] == str(ids[BEST[1]])


FILMS = pd.DataFrame(
    {"item": range(60), "genre": list("abcde") * 12, "title": [f"Film {k}" for k in range(60)]}
)
FILMS = FILMS.sample(frac=1, random_state=0, ignore_index=True)
LEAST = min(set(range(50)) - set(BEST))


def in_own_group(model):
    lists = model.recommend(range(20), 2, among=range(50, 60))
    return (lists["item"].astype(int) % 5 == lists["user"] % 5).mean()


@pytest.mark.parametrize(
    "table",
    [
        FILMS.set_index("item"),
        FILMS.reset_index(),
        FILMS.set_index(["item", "title"]),
        FILMS[FILMS["item"] != LEAST].reset_index(drop=True).reset_index(names="id"),
        FILMS.rename(columns={"item": "movieId"}).reset_index().reset_index(names="Unnamed: 0"),
        FILMS.rename(columns={"item": "movie_id"})[["title", "movie_id", "genre"]].reset_index(
            names="row_nr"
        ),
        FILMS.rename(columns={"item": "movieId"}).reset_index(names="userId"),
        FILMS.sort_values("item")
        .set_axis(["Unnamed: 0", "genre", "title"], axis=1)
        .assign(artist_id=np.arange(60) % 20),
        FILMS.rename(columns={"item": "id"}).reset_index(),
        FILMS.rename(columns={"item": "sku", "title": "Film Title"}).reset_index(names="Unnamed: 0"),
        FILMS[["title", "genre", "item"]],
        FILMS.rename(columns={"item": "id"})[["title", "id", "genre"]],
        FILMS.assign(genre=FILMS["genre"].map(lambda genre: [genre, "film"])).explode("genre"),
    ],
    ids=range(13),
)
@pytest.mark.filterwarnings("ignore:.*(ids repeat|taking column|have no row)")
def test_where_a_side_table_has_its_ids(table):
    assert in_own_group(TwoTower(epochs=2).fit(PLAYS, item_features=table)) > 0.9
    assert Titles(table, MODEL).of(BEST).tolist() == [f"Film {item}" for item in BEST]


@pytest.mark.parametrize(
    ("how", "flags"),
    [
        ({}, ""),
        ({"header": False, "index": False}, ""),
        ({"index": False, "encoding": "cp1251"}, "--encoding cp1251"),
        ({"index": False, "sep": "~"}, "--separator ~"),
    ],
)
def test_side_tables_are_read_as_the_main_table_is(tmp_path, monkeypatch, capsys, how, flags):
    monkeypatch.chdir(tmp_path)
    PLAYS.to_csv("plays", **how)
    FILMS.assign(title="Фильм " + FILMS["item"].astype(str))[["item", "title", "genre"]].to_csv(
        "films", **how
    )
    assert main(f"train plays --item-features films --epochs 2 --out model {flags}".split()) == 0
    assert in_own_group(Model.load("model")) > 0.9
    assert main(f"recommend model --item 3 -n 60 --titles films {flags}".split()) == 0
    assert any(
        line.startswith("41 ") and line.endswith("Фильм 41") for line in capsys.readouterr()[0].split("\n")
    )


def test_without_names_the_first_column_wins_a_tie():
    table = np.column_stack([range(60), FILMS["item"], np.arange(60) % 5])
    with pytest.warns(DataWarning, match="taking column '1' for the ids, not '2'"):
        assert in_own_group(TwoTower(epochs=2).fit(PLAYS, item_features=table)) > 0.9


@pytest.mark.filterwarnings("ignore:.*ids repeat")
@pytest.mark.parametrize(
    ("table", "message"),
    [
        (
            FILMS.rename(columns={"item": "work"}).reset_index(),
            "first column or in 'work'; to choose, call one 'item'",
        ),
        (pd.get_dummies(FILMS["genre"], dtype=int), "'a', repeats and has few of the items' ids"),
        (
            FILMS[["item"]]
            .merge(pd.Series(range(4), name="tagId"), how="cross")
            .assign(relevance=np.arange(240) / 240),
            "a row for each 'tagId'",
        ),
    ],
)
def test_a_side_table_in_doubt_is_refused(table, message):
    with pytest.raises(ValueError, match=message):
        TwoTower(epochs=1).fit(PLAYS, item_features=table)


def test_the_flags_of_the_main_file_spare_a_side_table_that_needs_none(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    PLAYS.to_csv("plays", sep="~", index=False, header=False, encoding="utf-16-le")
    FILMS.to_csv("films", index=False)
    flags = "--separator ~ --no-header --encoding utf-16-le"
    assert main(f"train plays --item-features films --epochs 2 --out model {flags}".split()) == 0
    assert in_own_group(Model.load("model")) > 0.9
