"""Every usual spelling of a file gives the rows of the clean one; every other gives a message."""

import bz2
import gzip
import io
import lzma
import re
import warnings
import zipfile

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from sparse_grad.recsys import DataWarning, MatrixFactorization

ROWS = [
    ("007", "Amélie", 4.5),
    ("7", "Léon", 3.0),
    ("007", "Léon", 0.5),
    ("18446744073709551615", "Amélie", 2.0),
    ("ann", "Up", 5.0),
    ("7", "Up", 1.5),
]
HEADER = "userId,movieId,rating,timestamp\n"
BODY = "".join(f"{user},{item},{rating},{964982703 + n}\n" for n, (user, item, rating) in enumerate(ROWS))
CLEAN = HEADER + BODY
LINES = CLEAN.splitlines()
SEMICOLONS = CLEAN.replace(",", ";")


def each_line(change, lines=LINES):
    return "".join(change(line) + "\n" for line in lines)


def with_line(number, line):
    return each_line(str, [*LINES[: number - 1], line, *LINES[number - 1 :]])


def quoted(line, separator=","):
    return separator.join(f'"{cell}"' for cell in line.split(","))


def parquet():
    return pd.DataFrame(ROWS, columns=["user", "item", "rating"]).astype({"item": "category"}).to_parquet()


def zipped(members):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def rows_of(frame, **settings):
    """The rows as a model gets them."""
    data = MatrixFactorization(**settings).prepare(frame)
    users, items = (ids.text.take(ids.codes).to_pylist() for ids in (data.users, data.items))
    return list(zip(users, items, data.targets, strict=True))


SAME = {
    "clean": CLEAN,
    "semicolons": SEMICOLONS,
    "tabs": CLEAN.replace(",", "\t"),
    "spaces between": CLEAN.replace(",", " "),
    "spaces and decimal commas": CLEAN.replace(",", " ").replace(".", ","),
    "spaces below a title": "Ratings, all\n" + CLEAN.replace(",", " "),
    "lists in a column": each_line(lambda line: line.replace(",", "\t") + "\ta;b;c;d;e;f;g"),
    "aligned": each_line(lambda line: "".join(cell.rjust(22) for cell in line.split(",")) + " "),
    "spaces between quotes": each_line(lambda line: quoted(line, " ")),
    "recbole": "user_id:token\titem_id:token\trating:float\ttimestamp:float\n" + BODY.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "double colons": CLEAN.replace(",", "::"),
    "decimal commas": SEMICOLONS.replace(".", ","),
    "quoted decimal commas": each_line(quoted).replace(".", ","),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.rstrip(),
    "bom": CLEAN.encode("utf-8-sig"),
    "joined files with marks": each_line(lambda line: "\ufeff" + line),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-32": CLEAN.encode("utf-32"),
    "bzip2": bz2.compress(CLEAN.encode()),
    "xz": lzma.compress(CLEAN.encode()),
    "zstd": pa.compress(CLEAN.encode(), "zstd", asbytes=True),
    "zip": zipped(
        {"data/": "", "data/ratings.csv": CLEAN, "README.txt": "Hello", "__MACOSX/._ratings.csv": "x"}
    ),
    "zstd after a skippable frame": b"\x5a\x2a\x4d\x18\2\0\0\0no" + pa.compress(CLEAN.encode(), "zstd", True),
    "gzip members": b"".join(gzip.compress(bytes([byte])) for byte in CLEAN.encode()),
    "gzip": gzip.compress(CLEAN.encode()),
    "parquet": parquet(),
    "gzipped parquet": gzip.compress(parquet()),
    "quotes": each_line(quoted),
    "spaces around quotes": each_line(lambda line: quoted(line, " , ") + " "),
    "spaces": CLEAN.replace(",", ", "),
    "blank rows": "\n" + with_line(3, "") + "  \n,,,\n,\n\n",
    "title": "Ratings, all of them\n\n" + CLEAN,
    "padded title": "Report 2024,,,\n,,,\n" + CLEAN,
    "comments": '# Exported: 2024-01-02\n# by "me\n' + CLEAN,
    "markdown fence": f"```csv\n{CLEAN}```\n",
    "commented header": "# " + CLEAN,
    "group names": "Who,,What,\n" + CLEAN,
    "separator hint": "sep=;\n" + SEMICOLONS,
    "letter case": "USER ID,Movie_Id,Rating (0-5),Time\n" + BODY,
    "reversed": each_line(lambda line: ",".join(line.split(",")[::-1])),
    "trailing separators": each_line(lambda line: line + ","),
    "trailing separators below the header": HEADER + BODY.replace("\n", ",\n"),
    "pandas index": "," + HEADER + "".join(f"{n},{line}\n" for n, line in enumerate(LINES[1:])),
    "r row names": HEADER + "".join(f"{n},{line}\n" for n, line in enumerate(LINES[1:])),
    "review over two lines": HEADER.replace("\n", ",text\n") + BODY.replace("\n", ',"a, ""b""\nc"\n'),
    "stray quotes between tabs": each_line(lambda line: line + ",x")
    .replace(",", "\t")
    .replace("3\tx", '3\t"x'),
    "inches among quotes": each_line(lambda line: quoted(line, ";") + ';"a,b,c,d,e,f,g"').replace(
        '"a,b,c,d,e,f,g"', '12"', 1
    ),
    "exponents": CLEAN.replace("4.5", "+45e-1"),
}


@pytest.mark.parametrize("content", SAME.values(), ids=SAME)
def test_reads_like_the_clean_file(read, content):
    with warnings.catch_warnings():
        warnings.simplefilter("error", DataWarning)
        assert rows_of(read(content)) == ROWS


WITH_NOTICE = {
    "latin-1": (CLEAN.encode("latin-1"), "read as windows-1252"),
    "no header": (BODY, "1 as the user, 2 as the item, 3 as the rating"),
    "no header, double colons": (BODY.replace(",", "::"), "3 as the rating"),
    "no header, decimal commas": (BODY.replace(",", ";").replace(".", ","), "3 as the rating"),
    "no header, time first": (re.sub(r"([\d.]+),(\d+)\n", r"\2,\1\n", BODY), "4 as the rating"),
    "no header, a separator hint": ("sep=,\n" + BODY, "3 as the rating"),
    "no header, a title": ("My ratings\n" + BODY, "'My ratings' was taken for a title"),
}


@pytest.mark.parametrize(("content", "notice"), WITH_NOTICE.values(), ids=WITH_NOTICE)
def test_says_what_it_assumed(read, content, notice):
    with pytest.warns(DataWarning) as caught:
        assert rows_of(read(content)) == ROWS
    assert any(notice in str(warning.message) for warning in caught)


REFUSED = {
    "a word for a rating": (with_line(4, "1,2,good,3"), "line 4: 'good' in column 'rating'"),
    "no rating": (with_line(4, "1,2,,3"), "line 4: an empty cell in column 'rating'"),
    "nan": (with_line(2, "1,2,NaN,3"), "line 2: 'NaN'"),
    "infinity": (with_line(2, "1,2,1e999,3"), "line 2: '1e999'"),
    "no user": (with_line(5, ",2,3,4"), "line 5: an empty cell in column 'userId'"),
    "NA among numbers": ("user,item,rating\n1,2,3\nNA,2,3\n", "line 3: 'NA' .* not an id"),
    "spreadsheet error": (with_line(3, "1,#REF!,3,4"), "line 3: '#REF!' .* not an id"),
    "rounded id": (with_line(3, "1.23457E+17,2,3,4"), "line 3: .* rounded"),
    "a bad first row without header": ("a,b,n/a,964982703\n" + BODY, "line 1: 'n/a'"),
    "short row": (with_line(3, "1,2,3"), "line 3: 3 field"),
    "short first row without header": ("1,2\n" + BODY, "line 1: 2 field"),
    "unquoted decimal comma": (with_line(3, "1,2,3,5,4"), "line 3: 5 field"),
    "lines count through blanks and quotes": (
        f'Title\n\n{HEADER}1,"a\nb",3,4\n\n \n{BODY}1,2,x,4\n',
        "line 14: 'x'",
    ),
    "open quote": (with_line(3, '1,2,3,"4'), "line 3: a quote"),
    "two open quotes": (with_line(3, '1,2,3,"4\n1,2,3,"5'), "line 3: a quote"),
    "second header": (CLEAN + CLEAN, "line 8: the header comes again"),
    "second header after a mark": (CLEAN.encode("utf-8-sig") * 2, "line 8: the header comes again"),
    "second header in capitals": (CLEAN + CLEAN.upper(), "line 8: the header comes again"),
    "second header in another order": ("user,item,rating\na,b,1\nitem,user,rating\n", "line 3: the header"),
    "totals": (CLEAN + "Total,,16.5,\n", "line 8: 'Total'"),
    "thousands or decimals": ('user,item,rating\n1,2,"1,250"\n1,3,7\n', "line 2: '1,250' .* --decimal"),
    "points between semicolons": ("user;item;rating\n1;2;1.250\n1;3;7\n", "line 2: '1.250' .* --decimal"),
    "two decimal marks": (SEMICOLONS.replace("0.5", "0,5"), "line 4: '0,5' .* --decimal"),
    "unknown names": ("Kunde,Ware,Note\n1,2,3\n", "'Kunde', 'Ware', 'Note' .* --user"),
    "no rating column": ("user,item,timestamp\n1,2,964982703\n", "--rating"),
    "only a timestamp left": (re.sub(r",[\d.]+,(\d+)\n", r",\1\n", BODY), "--rating"),
    "two candidates": ("user,song_id,artist_id,rating\n1,2,3,4\n", "'song_id', 'artist_id' .* --item"),
    "reversed without header": (each_line(lambda line: ",".join(line.split(",")[::-1]), LINES[1:]), "--user"),
    "names or a row": ("ann,up\nbob,her\n", "--header or --no-header"),
    "numbers for names": ("0,1,2\n5,6,3\n", "--header or --no-header"),
    "too many names": ("id," + CLEAN, "line 1: 5 names for rows of 4 field"),
    "too few names": ("user,item,rating\n" + BODY, "line 1: 3 names for rows of 4 field"),
    "repeated name": ("user,item,rating,rating\n1,2,3,4\n", "2 columns are called 'rating'"),
    "another separator": (CLEAN.replace(",", "~"), "--separator"),
    "empty": ("", "no rows"),
    "only a header": (HEADER, "no rows"),
    "neither utf-8 nor western": (CLEAN.encode().replace(b"Up,5", b"\x81p,5"), "--encoding"),
    "utf-16 without a mark": (CLEAN.encode("utf-16-le"), "utf-16-le.* --encoding"),
    "backslashes": (
        HEADER.replace("\n", ",text\n") + BODY.replace("\n", ',"a \\"b\\", 12\\""\n'),
        "'escaped'",
    ),
    "a word among numbers for names": ("Ziel,101,121\n1,4,2\n0,3,3\n", "--header or --no-header"),
    "a row above the header": ("1,2,3,4\n" + CLEAN, "line 1: a row of data stands above the header"),
    "nul": (with_line(3, "1,\0,3,4"), "line 3: a NUL"),
    "cut gzip": (gzip.compress(CLEAN.encode())[:-9], "packed data is damaged"),
    "cut parquet": (parquet()[:-20], "can't be read as Parquet"),
    "cut xz": (lzma.compress(CLEAN.encode())[:-20], "packed data is damaged"),
    "cut bzip2": (bz2.compress(CLEAN.encode())[:-20], "packed data is damaged"),
    "cut zstd": (pa.compress(CLEAN.encode(), "zstd", asbytes=True)[:-9], "packed data is damaged"),
    "zip of two": (zipped({"a.csv": CLEAN, "b.csv": CLEAN}), "zip archive of 2 files; .* 'a.csv', 'b.csv'"),
    "xlsx": (zipped({"[Content_Types].xml": "", "xl/workbook.xml": ""}), "Excel"),
    "workbook": (b"PK\x03\x04....", "Excel"),
}


@pytest.mark.filterwarnings("ignore::sparse_grad.recsys.DataWarning")
@pytest.mark.parametrize(("content", "message"), REFUSED.values(), ids=REFUSED)
def test_refuses_with_the_cause(read, content, message):
    with pytest.raises(ValueError, match=message):
        rows_of(read(content))


@pytest.mark.filterwarnings("ignore::sparse_grad.recsys.DataWarning")
def test_options_settle_what_is_ambiguous(read):
    content = "user;item;rating\n1;2;1.250\n"
    assert rows_of(read(content, decimal=","))[0][2] == 1250
    assert rows_of(read(content, decimal="."))[0][2] == 1.25
    assert read("ann,up\nbob,her\n", header=False).shape == (2, 2)
    assert list(read("ann,up\nbob,her\n", header=True)) == ["ann", "up"]
    assert rows_of(read("0,1,2\n5,6,3\n", header=True)) == [("5", "6", 3)]
    assert rows_of(read(CLEAN.replace(",", " "), separator=" ")) == ROWS
    assert read("user,item\nЮля,1\n".encode("cp1251"), encoding="cp1251").iloc[0, 0] == "Юля"
    assert rows_of(read(CLEAN.encode("utf-16-be"), encoding="utf-16-be")) == ROWS
    assert read('user,item\n1,"a \\"b\\", 12\\""\n', format="escaped").iloc[0, 1] == 'a "b", 12"'
    with pytest.raises(ValueError, match="line 6: not valid utf-8"):
        read(CLEAN.encode().replace(b"Up,5", b"\xffp,5"), encoding="utf-8")
    assert rows_of(read("Ware,Kunde,Note\n1,2,3\n"), user="kunde", item=1, rating="3") == [("2", "1", 3)]


@pytest.mark.parametrize(("users", "odd"), [(["ann", "bob"], "None"), (range(30), "about 3")])
def test_an_odd_id_is_kept_with_a_notice(read, users, odd):
    content = "user,item,rating\n" + "".join(
        f"{user},1,{2 + n % 2}\n" for n, user in enumerate([odd, *users])
    )
    with pytest.warns(DataWarning, match=f"line 2: '{odd}' in column 'user' is unlike"):
        assert rows_of(read(content))[0] == (odd, "1", 2)


def test_ids_that_differ_only_in_their_spaces_get_a_notice(read):
    with pytest.warns(DataWarning, match="line 3: .* only in its spaces"):
        assert len(set(rows_of(read("user,item,rating\n1,Top Gun,3\n1,Top\u00a0Gun,3\n")))) == 2


def test_one_decimal_comma_settles_the_thousands_of_another_column(read):
    assert rows_of(read("user;item;rating;price\n1;2;1.250;3,5\n"))[0][2] == 1250


@pytest.mark.filterwarnings("ignore::sparse_grad.recsys.DataWarning")
@pytest.mark.parametrize("shuffled", [False, True])
def test_a_row_number_is_not_taken_for_an_id(read, shuffled):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.integers([30, 30, 1], [60, 60, 6], (50, 3)))
    frame = frame.sample(frac=1, random_state=0) if shuffled else frame
    assert rows_of(read(frame.to_csv(header=False))) == [(str(u), str(i), r) for u, i, r in frame.to_numpy()]


def test_parquet_keeps_large_ids_beside_a_missing_one(read):
    buffer = io.BytesIO()
    pd.DataFrame({"user": pd.array([2**63 - 1, None]), "item": 1, "rating": 2}).to_parquet(buffer)
    frame = read(buffer.getvalue())
    assert rows_of(frame[:1]) == [(str(2**63 - 1), "1", 2)]
    with pytest.raises(ValueError, match="row 2: an empty cell in column 'user'"):
        rows_of(frame)


TABLES = {
    "a label and field numbers": ("click,101,121\n1,4,2\n0,3,3\n", ["click", "101", "121"], 2),
    "ids and a vector": ("id,0,1\na,0.5,2\nb,3,3\n", ["id", "0", "1"], 2),
    "an id and years": ("item,2019,2020\na,4,2\nb,3,3\n", ["item", "2019", "2020"], 2),
    "a row of the numbers among the names": ("id,0,1\n0,1,0\n1,1,1\n", ["id", "0", "1"], 2),
    "a title in brackets": ('(500) Days\n"(Un)done, or not (2009)"\n', ["1"], 2),
    "usual names and numbers": ("user,item,7,9\nann,up,3,3\n", ["user", "item", "7", "9"], 1),
    "a title that is a usual name": ("1,Video,3\n2,Heat,4\n", ["1", "2", "3"], 2),
    "ids below a name": ("item\ntt1\ntt2\n", ["item"], 2),
    "numbers below any name": ("banned\n1\n2\n", ["banned"], 2),
    "words below an id's name": ("shopId\nann\nbob\n", ["shopId"], 2),
    "numbers alone": ("0\n1\n2\n", ["1"], 3),
    "a series that pandas saved": (",item\n0,5\n1,7\n", ["1", "item"], 2),
    "a series without a name": (",0\n0,5\n1,7\n", ["1", "0"], 2),
    "ids in json": ('["a", "b", 3]', ["1"], 3),
    "a list on each line": ("[1, 2, 3]\n[4, 5, 6]\n", ["1", "2", "3"], 2),
    "one id": ("tt1", ["1"], 1),
    "titles alone": ('Up\nTop Gun\n"Good, Bad"\nThe Big Sleep\nHeat\n', ["1"], 5),
    "ids and words": ("tt01,Heat\ntt02,Up\n", ["1", "2"], 2),
    "hashes and words": ("9f3a\tHeat, The\nb77c\tUp, The\n", ["1", "2"], 2),
    "names above words": ("id,name\na,Heat\nb,Up\n", ["id", "name"], 2),
    "movies.dat": ("1::Heat (1995)::Action|Crime\n2::Big, The (1946)::Crime|Noir\n", ["1", "2", "3"], 2),
    "u.item": (
        "1|Toy Story (1995)|01-Jan-1995||http://a.b/c?d=e|0\n2|Net, The|01-Jan-1995||x|1\n",
        [*"123456"],
        2,
    ),
    "padded bars": ("1 | 2 | 3\n4 | 5 | 1\n", ["1", "2", "3"], 2),
    "lists of one length": ("key,tags\n1,a|b|c|d\n2,a|c|d|e\n", ["key", "tags"], 2),
    "a vector after a tab": ("1\t0.1,0.2,0.3\n2\t0.3,0.1,0.2\n", ["1", "2"], 2),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("content", "names", "n_rows"), TABLES.values(), ids=TABLES)
def test_finds_the_header_and_the_separator(read, content, names, n_rows):
    frame = read(content)
    assert (list(frame), len(frame)) == (names, n_rows)


@pytest.mark.parametrize(
    ("cells", "options", "expected"),
    [
        (["1.250", "1,250", "3,5", "12.500,5", ""], {}, ["1250", "1,2500", "3,5", "12.500,5", ""]),
        (["1,250", "1.250", "3.5"], {}, ["1250", "1.250", "3.5"]),
        (["-1.250", "1,250"], {"decimal": ","}, ["-1250", "1,2500"]),
        (["1,250", "1.250"], {"decimal": "."}, ["1250", "1.250"]),
        (["0.123", "1.250"], {"decimal": ","}, ["0.123", "1.250"]),
        (["0,123", "1,250"], {"decimal": "."}, ["0,123", "1,2500"]),
        (["1.250", "one", "two"], {"decimal": ","}, ["1.250", "one", "two"]),
    ],
)
def test_only_numbers_with_two_readings_are_respelled(read, cells, options, expected):
    frame = read("item;price\n" + "".join(f"1.250;{cell}\n" for cell in cells), **options)
    assert frame.to_dict("list") == {"item": ["1.250"] * len(cells), "price": expected}


@pytest.mark.parametrize(("first", "decimal", "last"), [("3,5", None, "1250"), ("3.5", ",", "1.250")])
def test_the_first_rows_settle_the_decimal_mark_for_all(read, first, decimal, last):
    content = f"item;price\n1;{first}\n" + "1;7\n" * 400_000 + "1;1.250\n"
    assert read(content, decimal=decimal)["price"].iloc[-1] == last


@pytest.mark.filterwarnings("ignore:.*read as windows-1252")
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_the_style_of_a_text_does_not_decide_its_encoding(read, encoding):
    for first in "#$~7aÉ€":
        for cell in ("Zoë", "½™ÄÖÜ", "charset=cp1252 é", *["Я", "★"] * (encoding != "cp1252")):
            content = f"{first},{cell}\n" * 3
            assert read(content.encode(encoding), header=False).to_numpy().tolist() == [[first, cell]] * 3
