"""No row is lost in silence, wherever in a file the fault is."""

import random

import pandas as pd
import pytest

from sparse_grad.recsys import DataWarning, MatrixFactorization

HEADER = "user,item,rating,review\n"


def reviews(count, remarks, separator=","):
    rows = [f"{n % 50},{n},{n % 5},{remarks.get(n, 'fine')}\n" for n in range(count)]
    return (HEADER + "".join(rows)).replace(",", separator)


@pytest.mark.parametrize("separator", [",", ";", "\t", "::"])
@pytest.mark.parametrize("last", [6, 800, 90_000])
def test_rows_between_two_stray_quotes(read, separator, last):
    content = reviews(last + 5, {5: '"Best of the year', last: 'fits a shelf of 12"'}, separator)
    with pytest.raises(ValueError, match=r"line 7: a quote .* look like rows.* 'unquoted'"):
        read(content, skip_bad_rows=True)
    assert len(read(content, format="unquoted")) == last + 5


@pytest.mark.parametrize("opening", ['"Best, by far', 'x"y,"Best'], ids=["with a comma", "in another column"])
def test_rows_between_stray_quotes_whose_own_lines_are_misshapen(read, opening):
    with pytest.raises(ValueError, match="line 7: a quote opens"):
        read(reviews(50, {5: opening, 40: '12"'}))


@pytest.mark.parametrize(
    "rows",
    [
        [["ann", "Dear all\nWell, yes"], ["bob", "fine"]],
        [["ann", "tags\nwar,drama"], ["bob", "fine"]],
        [["1", "sizes\n2,3"], ["4", "small, too"]],
        [["1", "Ode" + "\nThe sun, the sea" * 8], ["2", "fine"]],
    ],
)
def test_a_field_that_may_be_rows_is_read_with_one_notice(read, rows):
    content = pd.DataFrame(rows * 2, columns=["user", "item"]).to_csv(index=False)
    with pytest.warns(DataWarning, match="line 2: a quote .* look like rows") as notices:
        assert read(content).to_numpy().tolist() == rows * 2
    assert len(notices) == 1


def test_the_format_settles_that_a_field_holds_a_table(read):
    table = "sales" + "\n1,2,3,4" * 9
    with pytest.raises(ValueError, match="'csv' if the field is right"):
        read(reviews(3, {1: f'"{table}"'}))
    with pytest.warns(DataWarning, match="line 3: a quote"):
        assert read(reviews(3, {1: f'"{table}"'}), format="csv")["review"].tolist() == ["fine", table, "fine"]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("separator", [",", ", ", ";", "\t", " "])
def test_no_pair_of_stray_quotes_passes_in_silence(read, separator):
    rng = random.Random(0)
    for _ in range(30):
        rows = [rng.choices(["7", "0.5", "ann", "9f", "-"], k=3) for _ in range(10)]
        (first, last), column = sorted(rng.sample(range(10), 2)), rng.randrange(3)
        rows[first][column], rows[last][column] = '"Best', '12"'
        with pytest.raises((ValueError, DataWarning), match=f"line {first + 2}: a quote opens"):
            read("".join(separator.join(row) + "\n" for row in [["user", "item", "note"], *rows]))


def test_reviews_of_several_lines_keep_their_text_and_line_across_blocks(read):
    review = 'Well, yes, no, maybe\n\nI said "so", twice, or thrice, even\n1,2'
    quoted = '"' + review.replace('"', '""') + '"'
    frame = read(reviews(30_000, dict.fromkeys(range(30_000), quoted)))
    assert set(frame["review"]) == {review}
    assert list(frame.index) == list(range(2, 120_002, 4))


def test_one_row_may_be_mostly_its_review(read):
    assert read(reviews(1, {0: '"a;\nb\nc\nd"'})).shape == (1, 4)


def test_what_only_a_late_row_shows_needs_a_flag(read):
    content = reviews(100_000, {99_998: r'"12\" disc, \\ and \"x\""', 99_999: "café €"}).encode("cp1252")
    with pytest.raises(ValueError, match=r"line 100001: not valid utf-8.* --encoding"):
        read(content, format="escaped")
    with pytest.raises(ValueError, match=r"line 100000: .* 'escaped'"):
        read(content, encoding="cp1252")
    frame = read(content, encoding="cp1252", format="escaped")
    assert list(frame["review"][-2:]) == ['12" disc, \\ and "x"', "café €"]


@pytest.mark.parametrize("cell", [r'"a \"b\" c"', r'"12\""', r'"\"a\", b"', '"Heat" (1995)', '"a" "b"'])
def test_no_quote_is_dropped_from_a_cell(read, cell):
    with pytest.raises(ValueError, match=r"line 3: .* 'unquoted' .* 'escaped'"):
        read(reviews(5, {1: cell, 3: '"x"'}))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("shift", range(4))
def test_the_start_may_end_inside_a_character(read, encoding, shift):
    frame = read(reviews(2, {0: "x" * shift + "😀" * 300_000}).encode(encoding))
    assert frame["review"].tolist() == ["x" * shift + "😀" * 300_000, "fine"]


def test_a_backslash_may_end_a_field(read):
    assert read(reviews(3, {0: '"C:\\dir\\"', 1: '"x"'}))["review"].tolist() == ["C:\\dir\\", "x", "fine"]


@pytest.mark.parametrize("separator", ["\t", "::"])
def test_a_stray_quote_between_tabs_makes_quotes_text_if_it_comes_early(read, separator):
    remarks = {1: '"Heat"', 2: '"Up" (2009)'}
    assert read(reviews(4, remarks, separator))["review"].tolist() == ["fine", *remarks.values(), "fine"]
    late = reviews(100_000, {1: '"Heat"', 99_999: '"Hea'}, separator)
    with pytest.raises(ValueError, match=r"line 100001: .* 'unquoted'"):
        read(late)
    assert read(late, format="unquoted")["review"].iloc[[1, -1]].tolist() == ['"Heat"', '"Hea']


def test_skipping_finds_stray_quotes_that_hide_each_other(read):
    with pytest.warns(DataWarning, match="skipped 500 row"):
        frame = read(reviews(1000, dict.fromkeys(range(1, 1000, 2), '"open')), skip_bad_rows=True)
    assert frame["item"].astype(int).tolist() == list(range(0, 1000, 2))


BAD = {3: "a,b", 70_000: '"open', 70_001: "\0", 80_000: f"fine\n{HEADER.strip()}", 90_000: '"a" b'}


@pytest.mark.parametrize("row", BAD)
def test_each_bad_row_is_an_error(read, row):
    with pytest.raises(ValueError, match=f"line {row + 2 + (row == 80_000)}:"):
        read(reviews(100_000, {row: BAD[row]}))


def test_skipping_counts_the_bad_rows_and_keeps_all_others(read):
    with pytest.warns(
        DataWarning, match="skipped 5 row.* line 5, 70002, 70003, 80003, 90003. Line 5: 5 field"
    ):
        frame = read(reviews(100_000, BAD), skip_bad_rows=True)
    assert frame["item"].astype(int).tolist() == [n for n in range(100_000) if n not in BAD or n == 80_000]


def test_skipping_also_drops_bad_cells_from_training_but_not_from_predictions(read):
    frame = read(reviews(30, {}) + "1,31,good,x\n,32,3,x\n", skip_bad_rows=True)
    with pytest.warns(DataWarning, match="skipped 2 row.* line 32, 33"):
        model = MatrixFactorization(epochs=1).fit(frame)
    assert model.items_.tolist() == [str(n) for n in range(30)]
    with pytest.raises(ValueError, match="line 33"):
        model.predict(frame)
    with pytest.raises(ValueError, match="every row has a bad cell"):
        model.evaluate(frame[-2:])
