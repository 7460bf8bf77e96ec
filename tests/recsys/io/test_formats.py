"""The field's own formats give the table that they stand for."""

import gzip
import json
import os
import threading

import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest

from sparse_grad.recsys import DataWarning, FactorizationMachine, MatrixFactorization, read_table

NAMES = ["user", "item", "rating"]
ROWS = [["3", "1", "4.5"], ["18446744073709551617", "1", "2"], ["3", "2", "1"]]
RECORDS = [dict(zip(NAMES, row, strict=True)) for row in ROWS]
FRAME = pd.DataFrame(RECORDS)
BARE = [f'{{"user": {user}, "item": {item}, "rating": {rating}}}' for user, item, rating in ROWS]
BANNER = "%%MatrixMarket matrix coordinate"


def table_of(frame):
    return [list(frame), *frame.to_numpy().tolist()]


SAME = {
    "json lines": "\n".join(BARE),
    "json lines with blanks": "\n" + "\r\n\r\n".join(map(json.dumps, RECORDS)),
    "json lines with a comment and commas": "// exported\n" + ",\n".join(BARE),
    "json lines with padded text": "\n".join(map(json.dumps, RECORDS)).replace('"3"', '" 3 "'),
    "json array": f"[{','.join(BARE)}]",
    "json array of lines": "[\n" + ",\n".join(BARE) + "\n]",
    "json array, indented, utf-16": json.dumps(RECORDS, indent=2).encode("utf-16"),
    "json array in an object": json.dumps({"version": 1, "data": RECORDS}),
    "json columns": FRAME.to_json(),
    "json lists": json.dumps(FRAME.to_dict("list")),
    "json split": FRAME.to_json(orient="split"),
    "python dicts": "\n".join(map(repr, RECORDS)),
    "python 2 dicts": "\n".join(line.replace('"', "'").replace("{", "{u") for line in BARE),
    "netflix": "1:\n3,4.5\n18446744073709551617,2\n\n2:\n3,1\n",
    "netflix with tabs": "1:\n3\t4.5\n18446744073709551617\t2\n9:\n2:\n3\t1\n",
}


@pytest.mark.parametrize("content", SAME.values(), ids=SAME)
def test_gives_the_table(read, content):
    assert table_of(read(content)) == [NAMES, *ROWS]


def test_records_may_lack_fields_and_hold_others(read):
    frame = read('{"user": "007", "tags": ["a"]}\n{"item": 1, "user": null}\n')
    assert frame.fillna("-").to_dict("list") == {
        "user": ["007", "-"],
        "tags": ["['a']", "-"],
        "item": ["-", "1"],
    }


def test_netflix_blocks_outlast_a_block_of_reading(read):
    frame = read("17:\n" + "1,5,2005-09-06\n" * 100_000 + "18:\n2,3,2005-09-07\n")
    assert table_of(frame[-2:])[1:] == [["1", "17", "5", "2005-09-06"], ["2", "18", "3", "2005-09-07"]]
    assert list(read("17:\n1,2005-09-06\n")) == ["user", "item", "date"]


@pytest.mark.parametrize("between", [" ", "\t", ",", ", ", ";"])
def test_adjacency_lists(read, between):
    with pytest.warns(DataWarning, match="a user and their items"):
        frame = read("1 7 8 9\n2\n\n3 7\n4 9 8\n".replace(" ", between))
    assert frame.to_numpy().tolist() == [list(pair) for pair in ("17", "18", "19", "37", "49", "48")]
    assert list(frame.index) == [1, 1, 1, 4, 5, 5]


def test_a_table_with_empty_cells_or_a_column_of_lists_is_not_lists(read):
    assert read("1\t7\t8\t9\n2\t7\t\t\n3\t7\t8\t\n").shape == (3, 4)
    assert read("1,5,7 8 9\n2,5,7\n3,6,7 8\n").shape == (3, 3)


def test_format_settles_lists_of_one_length(read):
    assert read("1 7 8\n2 7 9\n").shape == (2, 3)
    assert read("1 7 8\n2 7 9\n", format="lists").shape == (4, 2)


@pytest.mark.parametrize(
    ("content", "rows"),
    [
        (f"{BANNER} integer general\n% note\n3 4 2\n3 1 5\n1 4 0\n", [[3, 1, 5], [1, 4, 0]]),
        (f"{BANNER} integer general\n3 4 1\n3 1 4.5", [[3, 1, 4.5]]),
        (f"{BANNER} unsigned-integer general\n%\n1 3 1\n1 3 4000000000\n", [[1, 3, 4e9]]),
        ("%%MatrixMarket matrix array real general\n2 3\n0\n1\n0\n0\n5\n0\n", [[2, 1, 1], [1, 3, 5]]),
        (f"{BANNER} pattern symmetric\n3 3 1\n3 1\n", [[3, 1], [1, 3]]),
    ],
)
def test_matrix_market(read, content, rows):
    assert table_of(read(content)) == [NAMES[: len(rows[0])], *rows]


def test_libsvm_gives_amounts_and_fields(read):
    frame = read("+1 2:0.5 10:-3 20:1 31:1 # note\n-1\t10:1e3\t21:1\t30:1\n")
    assert table_of(frame) == [
        ["label", "feature_2", "feature_10", "field_1_id", "field_2_id"],
        ["+1", "0.5", "-3", "20", "31"],
        ["-1", "0", "1e3", "21", "30"],
    ]
    assert table_of(read("1 1:1 2:1\n0 2:1\n"))[1:] == [["1", "1", "1"], ["0", "0", "1"]]


@pytest.mark.filterwarnings("ignore:no row has 'feature_2'")
def test_an_index_that_a_later_libsvm_file_lacks_is_zero(read):
    model = FactorizationMachine(epochs=2).fit(
        read("".join(f"{n % 2} 1:{n % 7} 2:{n % 2 * 3}\n" for n in range(50)))
    )
    assert model.predict(read("0 1:4\n")) == model.predict(read("0 1:4 2:0\n"))


def test_libfm_ratings(read):
    with pytest.warns(DataWarning, match="the target as a rating"):
        frame = read("5 0:1 10:1\n3 1:1 10:1\n1 0:1 11:1\n")
    assert table_of(frame[NAMES])[1:] == [["0", "10", "5"], ["1", "10", "3"], ["0", "11", "1"]]


REFUSED = {
    "a cut json line": ("\n".join(BARE)[:-1], "line 3: .* not a JSON object"),
    "a cut json array": (json.dumps(RECORDS, indent=1)[:-2], "line 16: not valid JSON"),
    "deep json": ("[" * 100_000, "nested too deeply"),
    "a lone surrogate": ('[{"user": "\\ud800"}]', "not text"),
    "code in a dict": ("{'user': 1}\n{'user': print(1)}\n", "line 2: .* not a Python dict"),
    "a short tuple": ("(1, 2, 3)\n(1, 2)\n", "line 2: .* tuple like the first"),
    "a set": ("{'user': 1}\n{1, 2}\n", "line 2: .* not a Python dict"),
    **{
        f"a tuple such as {line}": (f"{line}\n" * 2, "line 1: .* tuple like the first.* --format")
        for line in ("(A1,B2,3.0)", "(1L, 2L)", "(np.int64(1), 2)")
    },
    "a list of tuples": ("[(1, 2), (3, 4)]", "not valid JSON"),
    "libffm without labels": ("0:1:1 1:5:1\n0:2:1 1:6:1\n", "line 1: .* libffm's 'label"),
    "an entry outside": (f"{BANNER} real general\n3 4 1\n4 1 5\n", "line 3: outside"),
    "complex entries": (f"{BANNER} complex general\n3 4 1\n3 1 5 1\n", "real Matrix Market"),
    **{
        f"an entry of {cell}": (
            f"{BANNER} real general\n3 4 1\n3 1 {cell}\n",
            "line 3: .* Matrix Market entry",
        )
        for cell in ("4,5", "4.5D+01", "4x", "4 5")
    },
    "a short netflix row": ("1:\n3,4,2005-01-01\n4,5\n", "line 3: '4,5' is not"),
    "too few entries": (f"{BANNER} real general\n3 4 2\n3 1 5\n", "Matrix Market"),
    "a libsvm word": ("1 1:2\n0 1:3\n1 1:x\n", "line 3: .* libsvm"),
    "a libsvm index twice": ("1 1:2\n0 1:3 1:4\n", "line 2: 'feature_1' comes twice"),
}


@pytest.mark.parametrize(("content", "message"), REFUSED.values(), ids=REFUSED)
def test_refuses_with_the_cause(read, content, message):
    with pytest.raises(ValueError, match=message):
        read(content)


@pytest.mark.parametrize("suffix", ["snappy.parquet", "csv"])
def test_a_directory_of_parts(tmp_path, suffix):
    for number, rows in enumerate([FRAME[:2], FRAME[:0], FRAME[2:]]):
        (folder := tmp_path / f"day=0{number}").mkdir()
        (rows.to_csv if suffix == "csv" else rows.to_parquet)(folder / f"part-0.{suffix}", index=False)
        (folder / f".part-0.{suffix}.crc").write_bytes(b"crc\0")
    (tmp_path / "_SUCCESS").touch()
    days = [[*row, day] for row, day in zip(ROWS, ["00", "00", "02"], strict=True)]
    assert table_of(read_table(tmp_path)) == [[*NAMES, "day"], *days]
    FRAME[["user"]].to_parquet(tmp_path / "part-1.parquet")
    with pytest.raises(ValueError, match=r"'part-1\.parquet' has other columns"):
        read_table(tmp_path)


@pytest.mark.parametrize(
    "encode",
    [
        lambda ids: ids.dictionary_encode(),
        lambda ids: ids.cast(pa.string()).cast(pa.string_view()),
        lambda ids: ids.cast(pa.string()).cast(pa.string_view()).dictionary_encode(),
    ],
    ids=["dictionary", "views", "dictionary of views"],
)
def test_arrow_encodings_keep_the_type_of_ids(tmp_path, encode):
    ids = encode(pa.array([98, 7, 98]))
    table = pa.table([ids, ids, [1, 2, 3]], NAMES)
    sources = [table, table.to_pandas(types_mapper=pd.ArrowDtype)]
    if ids.type == pa.string_view() and int(pa.__version__.partition(".")[0]) >= 21:  # which can write them
        pyarrow.parquet.write_table(table, tmp_path / "ids")
        sources.append(read_table(tmp_path / "ids"))
    for data in sources:
        assert MatrixFactorization(epochs=1).fit(data).items_.tolist() == ids.to_pylist()[:2]


def test_the_content_counts_and_not_the_name(read):
    assert read("user,item\n1,2\n", name="unpacked.csv.gz").shape == (1, 2)


def test_a_pipe(tmp_path):
    os.mkfifo(path := tmp_path / "pipe")
    threading.Thread(target=path.write_text, args=[FRAME.to_csv(index=False)], daemon=True).start()
    assert table_of(read_table(path)) == [NAMES, *ROWS]


def test_python_tuples(read):
    frame = read("(3, 'Up, again', 4.5),\n(u'007', \"it's\", None)\n")
    assert table_of(frame.fillna("-")) == [["1", "2", "3"], ["3", "Up, again", "4.5"], ["007", "it's", "-"]]


@pytest.mark.parametrize("first", [None, True, (1, 2)])
def test_a_tuple_may_start_with_any_literal(read, first):
    assert read(f"{(first, 7)}\n(3, 8)\n")["2"].tolist() == ["7", "8"]


@pytest.mark.parametrize(("entry", "name"), [("9", "value"), (["9"], "value"), ({"year": 9}, "year")])
def test_a_json_object_whose_keys_are_ids(read, entry, name):
    ids, cell = ["tt007", "1", "B0X"], "['9']" if entry == ["9"] else "9"
    frame = read(json.dumps(dict.fromkeys(ids, entry)))
    assert table_of(frame) == [["id", name], *([key, cell] for key in ids)]


def test_json_columns_that_outnumber_their_rows_stay_columns(read):
    frame = pd.DataFrame([["a", "b", "c"]])
    assert table_of(read(frame.to_json())) == [["0", "1", "2"], ["a", "b", "c"]]
    assert list(read(json.dumps(frame.add_prefix("C").to_dict("list")))) == ["C0", "C1", "C2"]


def test_a_json_list_keeps_its_numbers_apart_from_its_words(read):
    assert read('{"a": [0.10, 2], "b": ["1", "x"]}\n' * 2).iloc[0].tolist() == ["[0.10, 2]", "['1', 'x']"]


@pytest.mark.parametrize("ids", [pd.RangeIndex(5, 140_005, 2), pd.Index([7, 1, 3])], ids=["range", "column"])
def test_an_index_in_parquet_comes_first_unless_it_only_counts(read, ids):
    films = pd.DataFrame({"minutes": 90}, ids)
    stored = [] if isinstance(ids, pd.RangeIndex) else ["__index_level_0__"]
    assert list(read(films.to_parquet())) == [*stored, "minutes"]
    assert table_of(read(films.rename_axis("item").to_parquet())) == [
        ["item", "minutes"],
        *([k, 90] for k in ids),
    ]


@pytest.mark.filterwarnings("ignore:.*can't tell whether")
@pytest.mark.parametrize("header", ["user,item", "Kunde,Ware"])
def test_empty_parts_are_passed_over(tmp_path, header):
    contents = [b"", f"{header}\n".encode(), gzip.compress(b""), f"{header}\n1,2\n".encode(), b"\n"]
    for number, content in enumerate(contents):
        (tmp_path / f"part-{number}").write_bytes(content)
    assert table_of(read_table(tmp_path)) == [header.split(","), ["1", "2"]]


@pytest.mark.parametrize(
    ("kind", "log"),
    [("Delta", "_delta_log/0.json"), ("Hudi", ".hoodie/1.commit"), ("Iceberg", "metadata/v1.metadata.json")],
)
@pytest.mark.parametrize("given", ["", "table", "table/data", "table/data/day=1"])
def test_a_table_with_a_log_of_its_files_is_refused(tmp_path, kind, log, given):
    for name in (log, "data/day=1/part-0.parquet"):
        (path := tmp_path / "table" / name).parent.mkdir(parents=True)
        FRAME.to_parquet(path)
    with pytest.raises(ValueError, match=f"{kind} tables keep the files of deleted rows"):
        read_table(tmp_path / given)
