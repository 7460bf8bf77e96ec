"""The shortcuts for small requests give the rows, notices and errors of the general path."""

import warnings

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import rowtensor as rt
from sparse_grad.recsys import MatrixFactorization
from sparse_grad.recsys._columns import answers, id_lists, pairs, plain_ids, vocabulary
from sparse_grad.recsys._columns.cells import Column
from sparse_grad.recsys._columns.vocabulary import Ids, Vocabulary

NUMBERS = list(range(-3, 300))
NAMES = ["a b", "\u00e9", "e\u0301", "1.5", "12.0", "3,000", "007", "x-1", "1e5", "\u00b2", "\u0663", "new"]
ODD = [
    "",
    " ",
    "a  b",
    " a b",
    "a\u00a0b",
    "a\u200bb",
    "a\tb",
    "a\0",
    "\udc80",
    "NA",
    "None",
    "-",
    "\\N",
    "?",
]
ODD += ["#N/A", "#DIV/0!", "#NAME?", "#tag", "a1e+12", "1.2e+01", "1,2E+15", "-1", "12,00", "12", "a b"]
ODD += [b"12", None, np.nan, True, (12,), [1], np.int8(12), np.timedelta64(12, "s")]
ODD += [12, 12.0, 1.5, np.inf, 2.0**24, 2.0**53, 2**63, 2**70, -(2**63)]
POOLS = [NUMBERS, list(map(str, NUMBERS)), list(map(float, NUMBERS)), NAMES, [2**63 + 1, 12], ODD]
TYPES = [object, str, "string", "category", "i4", "u8", "f4", "Int64", "int64[pyarrow]", "M8[ns]"]


@pytest.fixture(scope="module")
def model():
    users = [*map(str, NUMBERS[:-20]), *NAMES[:-1], "NA", "#tag", "a  b"]
    data = {"userId": users, "film": np.resize(NUMBERS[:-20], len(users)), "stars": np.arange(len(users)) % 5}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return MatrixFactorization(dim=2, epochs=1).fit(data)


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def some_cells(rng, length):
    pool = pick(rng, POOLS)
    cells = [pick(rng, pool) for _ in range(length)]
    if length and rng.random() < 0.3:
        cells[rng.integers(length)] = pick(rng, ODD)
    holders = [list, list, list, tuple, np.array, lambda cells: list(np.array(cells))]
    holders += [lambda cells: np.array(cells, object), lambda cells: pd.Series(cells, dtype=pick(rng, TYPES))]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        try:
            return pick(rng, holders)(cells)
        except Exception:  # no such holder takes these cells
            return cells


def some_table(rng):
    length = pick(rng, [0, 1, 2, 5, 40])
    names = pick(
        rng, [("userId", "film")] * 6 + [("item", "USER", "x"), ("1", "2"), ("user", "x"), (1, "film")]
    )
    columns = {name: some_cells(rng, length + (rng.random() < 0.03)) for name in names}
    if (form := rng.integers(3)) == 1:
        records = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=False)]
        return records + pick(rng, [[]] * 8 + [[{"film": 1}], [{"film": 1, "other": 2}]])
    try:
        return pd.DataFrame(columns) if form else columns
    except Exception:  # no frame takes these columns
        return columns


def outcome(call):
    with warnings.catch_warnings(record=True) as notices:
        warnings.simplefilter("always")
        try:
            result = pd.DataFrame(call())
        except (TypeError, ValueError) as error:
            return repr(error)
    return result.to_dict("list"), list(map(str, result.dtypes))[1:], [str(each.message) for each in notices]


def test_any_request_ends_as_it_does_without_the_shortcuts(model, monkeypatch):
    rng, calls, taken = np.random.default_rng(0), [], []
    for _ in range(300):
        table, users, items = some_table(rng), some_cells(rng, pick(rng, [1, 3, 40])), some_cells(rng, 40)
        calls += [
            lambda table=table: model.predict(table),
            lambda users=users: model.recommend(users, 2),
            lambda items=items: model.recommend(12, 40, among=items),
        ]

    def counted(cells):
        taken.append(plain_ids.plain_ids(cells))
        return taken[-1]

    def outcomes(shortcut):
        for module in (pairs, id_lists):
            monkeypatch.setattr(module, "plain_ids", shortcut)
        return list(map(outcome, calls))

    found = outcomes(counted)
    assert len(taken) / 5 < sum(ids is not None for ids in taken) < len(taken) * 4 / 5
    monkeypatch.setattr(pairs, "plain_columns", lambda *_: None)
    monkeypatch.setattr(vocabulary, "_FEW_IDS", np.inf)
    for ours, general in zip(found, outcomes(lambda _: None), strict=True):
        assert ours == general or "UnicodeEncodeError" in general  # pandas stops at any column with one


@pytest.mark.parametrize("others", [[], ["a b", "c"], list(map(str, range(19)))])
def test_no_id_is_plain_that_a_column_has_something_to_say_about(others):
    for name in (each for each in [*ODD, *NAMES] if isinstance(each, str)):
        if ids := plain_ids.plain_ids(cells := [name, name, *others]):
            with warnings.catch_warnings():
                warnings.simplefilter("error")
                checked = Column(pd.Series(cells, dtype=object)).ids()
            assert ids.text.take(ids.codes) == checked.text.take(checked.codes)


@pytest.mark.parametrize("blocks", [answers.create_dataframe_from_blocks, None])
@pytest.mark.parametrize(
    "users", [[1, 2], ["1", "2"], [1.0, 2.0], np.array([1, 2], np.int32), range(2), 1, "1"]
)
def test_the_answer_is_an_ordinary_frame(model, monkeypatch, users, blocks):
    monkeypatch.setattr(answers, "create_dataframe_from_blocks", blocks)
    found = model.recommend(users, 2)
    owners = np.repeat(users, 2)
    expected = pd.DataFrame(
        {"user": owners, "item": found["item"].tolist(), "score": found["score"].tolist()}
    )
    pd.testing.assert_frame_equal(found, expected)
    found.loc[0], found.columns.name = found.loc[1], "changed"
    found.insert(0, "rank", 1)
    pd.testing.assert_frame_equal(model.recommend(users, 2), expected)


@pytest.mark.parametrize("most_in_a_dict", [0, 1000])
@pytest.mark.parametrize(("twins", "collides"), [([], False), (["5.0"], False), ([], True)])
def test_the_index_finds_the_first_row_of_a_key_even_if_hashes_collide(
    monkeypatch, twins, collides, most_in_a_dict
):
    class Colliding(rt.KeyIndex):
        def find(self, keys):
            return super().find(keys if isinstance(keys, np.ndarray) else rt.hash_keys(keys) % 7)

        def add(self, keys):
            return super().add(rt.hash_keys(keys) % 7)

    if collides:
        monkeypatch.setattr(rt, "KeyIndex", Colliding)
    monkeypatch.setattr(vocabulary, "_MOST_AS_OBJECTS", most_in_a_dict)
    names = [*twins, *map(str, range(400))]
    known = Vocabulary(pa.array(names, pa.large_string()), False)
    keys = [name.removesuffix(".0") for name in names]
    for asked in (["5", "399"], ["0", "400", "6"]):
        expected = [keys.index(name) if name in keys else len(keys) for name in asked]
        ids = Ids(np.array([*range(len(asked)), -1]), pa.array(asked, pa.large_string()), False)
        assert known.rows(ids).tolist() == [*expected, len(keys) + 1]
        for name, row in zip(asked, expected, strict=True):
            assert known.row(name) == (row if name in keys else None) or (collides and not known.row(name))
