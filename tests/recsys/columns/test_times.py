"""The order of times, however they are spelled, against the moments that they were written from."""

import numpy as np
import pandas as pd
import pytest

from sparse_grad.recsys import ALS, Table

HOURS = np.random.default_rng(0).permutation(300) * 31
MOMENTS = pd.Timestamp("2022-11-04 20:00", tz="UTC") + pd.to_timedelta(HOURS, "h")
MINUTES = pd.Timestamp("2023-11-05 06:00", tz="UTC") + pd.to_timedelta(HOURS // 31, "min")  # clocks go back
ZONES = ["America/Los_Angeles", "Asia/Tokyo", "Europe/Berlin", "America/New_York"]


def times_of(cells, name="when", time="when", **options):
    rows = np.arange(len(cells))
    table = Table({"user": rows % 7, "item": rows % 11, name: cells}, **options)
    return ALS().prepare(table, time=time).times


def assert_in_order(cells, **options):
    assert np.argsort(times_of(cells, **options)).tolist() == np.argsort(HOURS).tolist()


@pytest.mark.parametrize(
    "pattern",
    [
        "%Y-%m-%d",
        "%Y/%m/%d %H:%M",
        "%Y%m%d",
        "%Y%m%d%H",
        "%y%m%d%H%M",
        "%y%m%d",
        "%d/%m/%y",
        "%d-%m-%y",
        "%Y%m%d %H:%M:%S",
        "%Y%m%dT%H%M%S%z",
        "%Y%m%dT%H%M%SZ",
        "%d%m%Y",
        "%m%d%Y",
        "%d%m%Y%H%M",
        "%d/%m/%Y",
        "%m/%d/%y %I:%M %p",
        "%d.%m.%Y %H:%M",
        "%m %d, %Y",
        "%d-%b-%y",
        "%d%b%Y",
        "%B %d, %Y",
        "%A, %d %B %Y",
        "%a %b %d %H:%M:%S %Y",
        "%a %b %d %H:%M:%S %z %Y",
        "%a, %d %b %Y %H:%M:%S GMT",
        "%d/%b/%Y:%H:%M:%S %z",
    ],
)
def test_spellings(pattern):
    assert_in_order(MOMENTS.strftime(pattern), time="when" if pattern.startswith("%y") else True)


@pytest.mark.parametrize(
    "cells", [[201812, 201901, 201902], ["2018-12", "2019-01", "2019-02"], range(101100, 101200)]
)
def test_months_and_counters(cells):
    assert (np.diff(times_of(cells)) > 0).all()


def test_digits_that_lost_their_first_zero():
    assert_in_order(MOMENTS.strftime("%d%m%Y").astype(int))


@pytest.mark.parametrize("unit", ["s", "ms", "us", "ns"])
def test_times_since_1970(unit):
    assert_in_order(MOMENTS.as_unit(unit).asi8, time=True)
    assert_in_order(MOMENTS.as_unit(unit).asi8.astype(str), time=True)
    assert_in_order(MOMENTS.as_unit(unit), time=True)


@pytest.mark.parametrize(
    "spell",
    [
        lambda time: time.isoformat(),
        lambda time: time.strftime("%Y-%m-%d %H:%M:%S GMT%z"),
        lambda time: f"{time:%Y-%m-%d %H:%M} UTC{time.isoformat()[-6:]}",
        lambda time: f"{time:%Y-%m-%d %H:%M} UTC{time.utcoffset().total_seconds() / 3600:+.0f}",
        lambda time: time.strftime("%Y-%m-%d %H:%M:%S %Z"),
        lambda time: time.strftime("%Y-%m-%d %H:%M:%S %z %Z"),
        lambda time: time.strftime("%a %b %d %Y %H:%M:%S GMT%z (Local Time)"),
        lambda time: time.strftime("%a %b %d %H:%M:%S %Z %Y"),
        lambda time: time.strftime("%m/%d/%Y %I:%M %p %Z").replace("11/05/2023", "Nov 5, 2023"),
    ],
)
def test_zones(spell):
    cells = [spell(time.tz_convert(ZONES[row % 4])) for row, time in enumerate(MINUTES)]
    assert_in_order([cell.replace("11/04/2023", "Nov 4, 2023") for cell in cells])


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["01/02/2020", "03/01/2020"], "day or its month first"),
        (["01022020", "03012020"], "day or its month first"),
        (["13/02/2020", "02/13/2020"], "day or its month first"),
        (["21-02-20", "20-02-21"], "year first or last"),
        (["130220", "010320"], "its day, its month or its year first"),
        (MOMENTS.strftime("%d%m%y%H%M"), "its day, its month or its year first"),
        (MOMENTS.strftime("%y/%m/%d"), "year first or last"),
        (MOMENTS.strftime("%y-%b-%d"), "year first or last"),
        (MOMENTS.strftime("%Y%d%m"), "day before its month"),
        (MOMENTS.strftime("%y.%m.%d"), "year first or last"),
        (["0", "1600000000", "1500000000000"], "another unit"),
        (["1600000000", "1500000000000"], "another unit"),
        (["20200101", "1500000000"], "another unit"),
        (["2020-01-01 10:00 IST", "2020-01-01 10:00 UTC"], "zone that is in doubt"),
        (["2020-01-01", "2020-02-30"], "is not a date"),
        (["2020-01-02", "2020-13-01"], "is not a date"),
        (["2020-01-01", "soon"], "is not a date"),
        (["2020-01-01", ""], "is not a time"),
    ],
)
def test_doubt_names_the_column(cells, message):
    with pytest.raises(ValueError, match=f"column 'when' .*{message}"):
        times_of(cells)


def test_a_bad_time_can_be_skipped():
    with pytest.warns(UserWarning, match="skipped 1 row"):
        times = times_of(["2020-03-01", "soon", "2020-01-01"], skip_bad_rows=True)
    assert np.argsort(times).tolist() == [1, 0]
