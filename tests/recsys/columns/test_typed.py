"""`read_table(typed=True)` converts what it can without loss."""

from datetime import datetime, timezone

import pandas as pd
import pytest

from sparse_grad.recsys import DataWarning, read_table


@pytest.fixture
def typed(tmp_path):
    def typed(cells, name="value"):
        rows = "".join(f"1;2;{cell}\n" for cell in cells)
        (tmp_path / "data").write_text(f"user;item;{name}\n{rows}")
        return [
            None if cell is pd.NA else cell
            for cell in read_table(tmp_path / "data", typed=True)[name].tolist()
        ]

    return typed


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["1000037651", "999817821", "", "-3"], [1000037651, 999817821, None, -3]),
        ([str(2**64 - 1), "0"], [2**64 - 1, 0]),
        (["4,5", "3", "NA"], [4.5, 3.0, None]),
        (["0.30000000000000004", "1.000000000000000056e-01"], [0.1 + 0.2, 0.1]),
        (["2021-03-01", "2021-12-31 10:00", ""], [datetime(2021, 3, 1), datetime(2021, 12, 31, 10), None]),
        (["01/03/2021", "13/03/2021"], [datetime(2021, 3, 1), datetime(2021, 3, 13)]),
        (["01/03/2021 1:00 PM", "3/13/21"], [datetime(2021, 1, 3, 13), datetime(2021, 3, 13)]),
        (["01.03.2021", "2 Mar 2021"], [datetime(2021, 3, 1), datetime(2021, 3, 2)]),
        (["2021-03-01T02:00:00+02:00"], [datetime(2021, 3, 1, tzinfo=timezone.utc)]),
    ],
)
def test_numbers_and_dates(typed, cells, values):
    assert typed(cells) == values
    assert isinstance(typed(cells)[0], type(values[0]))


@pytest.mark.parametrize(
    "cells",
    [
        ["007", "7"],
        [str(2**64), "1"],
        [str(2**53 + 1), "0.5"],
        ["0.1234567890123456789"],
        ["1", "x"],
        ["true"],
    ],
)
def test_what_would_lose_something_stays_text(typed, cells):
    assert typed(cells) == cells


def test_ids_do_not_become_floats(typed):
    assert typed(["1.1", "1.10"], "section_id") == ["1.1", "1.10"]


@pytest.mark.parametrize("cells", [["01/02/2021", "03/04/2021"], ["1,250", "7"], ["2021-02-30"]])
def test_what_is_ambiguous_stays_text_with_a_notice(typed, cells):
    with pytest.warns(DataWarning, match="line 2: .* stays text"):
        assert typed(cells) == cells
