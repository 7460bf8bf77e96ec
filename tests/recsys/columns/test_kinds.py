"""What kind of feature a column is taken for, and which columns are no features."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from sparse_grad.recsys import DataWarning, FactorizationMachine, TableReader

pytestmark = pytest.mark.filterwarnings("error")

RNG = np.random.default_rng(0)
N = 300
CLICK = 1 * (RNG.random(N) < 0.3)
BASE = pd.DataFrame({"click": CLICK, "site": RNG.choice(list("abcd"), N)})
TAGS = [[f"tag {k}" for k in RNG.choice(12, RNG.integers(1, 4), replace=False)] for _ in range(N)]
HISTORIES = [RNG.choice(50, RNG.integers(1, 6), replace=False).tolist() for _ in range(N)]
VECTORS = RNG.normal(size=(N, 5)).round(4).astype(np.float32)


def prepared(cells, **settings):
    rows = FactorizationMachine(**settings).prepare(BASE.assign(x=cells))
    return rows.schema.features["x"], rows.features["x"]


def as_sets(lists):
    return [set(filter(None, cell.split("|"))) for cell in lists.text.take(lists.codes).to_pylist()]


@pytest.mark.parametrize(
    "spell",
    [
        list,
        tuple,
        set,
        np.array,
        repr,
        "|".join,
        ",".join,
        ", ".join,
        "; ".join,
        "/".join,
        "^".join,
        "\uff0c".join,
        lambda tags: "c(" + ", ".join(f'"{tag}"' for tag in tags) + ")",
        lambda tags: repr(tuple(tags)),
        lambda tags: str(np.array(tags)),
        lambda tags: "{" + ",".join(f'"{tag}"' for tag in tags) + "}",
    ],
)
def test_tags(spell):
    kind, lists = prepared([spell(tags) for tags in TAGS])
    assert kind.endswith("list")
    assert as_sets(lists) == [set(tags) for tags in TAGS]


@pytest.mark.parametrize(
    "spell",
    [
        list,
        repr,
        lambda ids: str(np.array(ids)),
        lambda ids: " ".join(map(str, ids)),
        lambda ids: ",".join(map(str, ids)),
    ],
)
def test_histories_of_ids(spell):
    kind, lists = prepared([spell(ids) for ids in HISTORIES])
    assert kind.endswith("list")
    assert as_sets(lists) == [set(map(str, ids)) for ids in HISTORIES]


@pytest.mark.parametrize(
    "names",
    [
        ["Paris, France", "Lyon, France", "Turin, Italy"],
        ["Smith, John", "Lee, Ann", "Madonna"],
        ["New York", "Oslo"],
    ],
)
def test_a_name_with_a_comma_or_a_space_is_one_category(names):
    assert prepared(RNG.choice(names, N))[0] == "categorical"


@pytest.mark.parametrize(
    ("cells", "kind"),
    [
        ([" ".join(map(str, RNG.choice(40, 3) + 100)) for _ in range(N)], "space list"),
        (
            [
                " ".join(tags).replace("tag ", "x").translate(str.maketrans("0123456789", "abcdefghij"))
                for tags in TAGS
            ],
            "space list",
        ),
        ([f"{number:,}".replace(",", " ") for number in RNG.integers(10**8, size=N)], "numeric"),
        (RNG.integers(-(2**40), 2**40, 30)[RNG.integers(30, size=(N, 3))].tolist(), "list"),
        ([[*ids, *[0] * (5 - len(ids))] for ids in HISTORIES], "list"),
        (RNG.choice(["1.5|2.5", "2.5|3.5"], N), "list"),
        (list(RNG.integers(256, size=(N, 64), dtype=np.uint8)), "vector"),
        (list(RNG.choice([-1, 1], (N, 8))), "vector"),
        (list(VECTORS.astype(object)), "vector"),
        (RNG.choice(["1.2.10", "1.3.11"], N), "categorical"),
        (RNG.choice(["2020-01", "2020-02"], N), "categorical"),
        (RNG.choice(["/news/a", "/shop/a", "/shop/b"], N), "categorical"),
    ],
    ids=range(12),
)
def test_kinds_that_look_like_others(cells, kind):
    assert prepared(cells)[0] == kind


def test_numeric_makes_lists_of_whole_numbers_vectors():
    counts = RNG.integers(1000, size=(N, 3)).tolist()
    for cells in (counts, list(map(str, counts))):
        np.testing.assert_array_equal(prepared(cells, numeric="x")[1], counts)


def test_the_values_of_a_list_are_spelled_as_saved_models_have_them():
    assert as_sets(prepared([np.float32([0.1, 2])] * N, categorical="x")[1])[0] == {"0.1", "2.0"}


@pytest.mark.parametrize("twin", ["DRAMA", "Drama.", "\uff24rama"])
@pytest.mark.parametrize("other", ["War", "War|Comedy"])
def test_categories_that_are_spelled_almost_alike_get_a_notice(twin, other):
    with pytest.warns(DataWarning, match=f"'Drama', '{twin}' in column 'x' count as two"):
        prepared(["Drama", twin, *RNG.choice(["Drama", other], N - 2)])


def test_categorical_keeps_text_whole():
    assert prepared([", ".join(tags) for tags in TAGS], categorical="x")[0] == "categorical"


@pytest.mark.parametrize(
    "cells",
    [
        list(VECTORS),
        VECTORS.tolist(),
        [str(row) for row in VECTORS],
        [repr(row) for row in VECTORS],
        [str(row) for row in VECTORS.tolist()],
        *([mark.join(map(str, row)) for row in VECTORS] for mark in ", |;"),
        pd.arrays.ArrowExtensionArray(pa.array(VECTORS.tolist(), pa.list_(pa.float32(), 5))),
        pd.arrays.ArrowExtensionArray(pa.FixedShapeTensorArray.from_numpy_ndarray(VECTORS)),
    ],
    ids=range(11),
)
def test_vectors(cells):
    kind, vectors = prepared(cells)
    assert kind == "vector"
    np.testing.assert_allclose(vectors, VECTORS, rtol=1e-5)


def test_a_missing_vector_is_allowed_and_a_damaged_one_is_not():
    assert np.isnan(prepared([None, *VECTORS[1:]])[1][0]).all()
    for damaged in (VECTORS[0, :4], np.array([np.inf, 0, 0, 0, 0])):
        with pytest.raises(ValueError, match=r"row 0: .* in column 'x' is not a vector of 5"):
            prepared([damaged, *VECTORS[1:]])
    with pytest.raises(ValueError, match="column 'x' is not a vector"):
        prepared([str(RNG.normal(size=2000))] * (N - 1) + [str(np.ones(2000) / 3)])


LATER = CLICK * (RNG.random(N) < 0.7)


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("conversion", LATER),
        ("event_type", np.where(CLICK, "click", "impression")),
        ("purchased_items", [["a"] * each for each in LATER]),
        ("nonclk", 1 - CLICK),
        ("is_purchase", LATER == 1),
        ("revenue", LATER * RNG.lognormal(size=N)),
        ("dwell_seconds", np.where(CLICK, RNG.integers(1, 99, N), np.nan)),
        ("order_id", np.where(LATER, RNG.integers(10**6, size=N), -1)),
    ],
)
def test_an_outcome_of_the_click_is_left_out(name, cells):
    table = BASE.assign(**{name: cells})
    with pytest.warns(DataWarning, match=f"leaving out '{name}'"):
        assert list(FactorizationMachine(label="click").prepare(table).features) == ["site"]
    assert name in FactorizationMachine(label="click", categorical=name).prepare(table).features


def test_any_other_column_that_only_clicks_have_gets_a_notice():
    with pytest.warns(DataWarning, match="a value in 'x' gives the label away"):
        assert prepared(LATER)[0] == "numeric"


def test_a_table_is_not_taken_for_sparse_lines(tmp_path):
    table = pd.DataFrame({"label": CLICK, "weight": VECTORS[:, 0], "feature_1": VECTORS[:, 1]})
    table.to_csv(path := tmp_path / "table.csv", index=False)
    schema = FactorizationMachine().prepare(TableReader(path).read()).schema
    assert list(schema.features) == ["weight", "feature_1"]
    table.drop(columns="feature_1").to_csv(path, index=False)
    with pytest.raises(ValueError, match="missing columns 'feature_1'"):
        schema.read(TableReader(path, columns=schema.names).read())


def test_a_purchase_in_the_past_is_a_feature():
    table = BASE.assign(purchases=RNG.poisson(0.3 + CLICK))
    assert "purchases" in FactorizationMachine().prepare(table).features
