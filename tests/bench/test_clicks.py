"""The generated click logs, and how the suites `online` and `serving` measure."""

import re
import sys
import threading
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
from sklearn.metrics import log_loss

from bench.harness.command import run_module
from bench.harness.trial import Report
from bench.workloads.click_logs import CRITEO, SHAPES, Category, ClickLog
from bench.workloads.online import OnePass
from bench.workloads.serving import Candidates, ClickRecord, Serving

TWO_FIELDS = ClickLog(60_000, 20_000, 0, (), (Category(8, 0, skew=0),) * 2, (), 0)


def frame(log, is_test=False):
    return pa.concat_tables(log.blocks(is_test)).to_pandas()


def gain(log, columns):
    """How much log loss the training rows' click rates by `columns` save on the test rows."""
    training, test = frame(log), frame(log, is_test=True)
    rates = test.join(training.groupby(columns)["label"].mean().rename("rate"), on=columns)["rate"]
    return log_loss(test["label"], np.full(len(test), test["label"].mean())) - log_loss(test["label"], rates)


def test_the_raw_log_has_criteos_layout_and_size_and_repeats(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    work = OnePass(CRITEO, is_raw=True).shrunk()
    text, again, test = (work.text_file(is_test).read_text() for is_test in (False, False, True))
    assert re.fullmatch(r"(?:[01](?:\t\d*){13}(?:\t(?:[0-9a-f]{8})?){26}\n){2000}", text)
    assert len(text) / 2000 * CRITEO.rows == pytest.approx(722e6, rel=0.01)
    assert text == again
    assert set(text.splitlines()).isdisjoint(test.splitlines())


def test_a_file_of_several_blocks_has_one_header_and_goes_with_the_job(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    work = OnePass(TWO_FIELDS, runs=2)
    text = work.text_file(is_test=False).read_text()
    assert (text.count("label"), text.count("\n")) == (1, 60_001)
    job = work.job(lambda: {"seconds": 1}, lambda: {"log loss": 2})
    assert [job.run(0), job.run(1)] == [Report({"seconds": 1, "log loss": 2}), Report({"seconds": 1})]
    job.close()
    assert list(tmp_path.iterdir()) == []


def test_the_planted_effects_hold_on_the_test_rows_unless_they_drift():
    assert gain(TWO_FIELDS, ["C1", "C2"]) < 0.001
    single = replace(TWO_FIELDS, categories=(Category(8, 1, skew=0), Category(8, 0, skew=0)))
    assert gain(single, ["C1"]) > 0.02 > 0.001 > gain(single, ["C2"])
    assert gain(replace(single, drift=np.pi), ["C1"]) < 0
    paired = replace(TWO_FIELDS, pairs=((0, 1),), pair_effect=1)
    assert gain(paired, ["C1", "C2"]) > gain(paired, ["C1"]) + gain(paired, ["C2"]) + 0.02


def test_the_rare_log_has_few_clicks_and_categories_that_arrive_late():
    log = replace(SHAPES["rare"], rows=50_000, test_rows=10_000)
    training, test = frame(log), frame(log, is_test=True)
    assert 0.005 < training["label"].mean() < 0.02
    assert test["C2"].isin(training["C2"]).mean() < 0.95 < test["C6"].isin(training["C6"]).mean()


def test_served_models_meet_as_many_ids_as_their_cases_say():
    assert [len(set(ids)) for ids in Candidates(300, 70_000).training().values()] == [300, 70_000]
    work = ClickRecord(50_000, "fit", size=1)
    assert frame(work.log).filter(like="C").nunique().sum() == pytest.approx(50_000, rel=0.01)
    assert [len(record) for (record,) in work.requests()] == [39] * work.count


def test_no_timed_request_was_made_before_and_threads_must_agree():
    work, asked = Serving(size=3), []
    job = work.job(asked.append, range(work.count))
    timed = []
    for number in range(job.runs):
        before = len(asked)
        assert job.run(number).figures.keys() == {"seconds", "per second"}
        timed += asked[before + 3 : before + 6]
        assert set(timed[-3:]).isdisjoint(asked[: before + 3])
    assert len(set(timed)) == 15
    with pytest.raises(RuntimeError, match="other answers"):
        work.job(lambda _: threading.get_ident(), range(work.count)).run(0)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems count a peak in other ways")
def test_a_commands_peak_is_its_own_and_its_failure_is_raised(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "fill.py").write_text("import sys\nprint(len(b'x' * int(sys.argv[1])))")
    _held_by_the_parent = b"x" * 200_000_000
    small, large = (run_module("fill", size) for size in (1, 100_000_000))
    assert large.output == "100000000\n"
    assert small.figures["peak bytes"] < 50e6 < 100e6 < large.figures["peak bytes"] < 150e6
    with pytest.raises(RuntimeError, match=r"(?s)status 1:.*invalid literal"):
        run_module("fill", "many")


def test_vowpal_wabbit_gets_a_feature_for_each_cell_that_has_a_value():
    pytest.importorskip("vowpalwabbit")
    from bench.engines.vowpal_wabbit import lines

    block = {"label": [1, 0], "I1": [None, 100], "I2": [-2, 0], "C1": ["ab", None], "C2": ["ab", "0f"]}
    assert lines(pa.table(block)) == ["1 | b-3 cab dab", "-1 | a9 b0 d0f"]
