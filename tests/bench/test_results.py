import json

import numpy as np
import pytest

from bench import tables
from bench.__main__ import main
from bench.agreement import difference
from bench.engines import ENGINES
from bench.results import CaseResult, Results, Timing, geometric_means
from bench.workloads import Step


def case(name, **seconds):
    timings = {
        engine: Timing(ENGINES[engine].role, rounds=[0.9 * t, 1.3 * t, t], queued=[0, 0, 0], peak_bytes=10**7)
        for engine, t in seconds.items()
    }
    return CaseResult(name, 2, {}, {"id": 1000, "byte": 10**6}, timings)


@pytest.fixture
def results():
    cases = [
        case("steps/bag-zipf/sgd", ours=1e-3, pytorch=2e-3, fbgemm=9e-3, limit=5e-4, **{"drop-in": 1.6e-3}),
        case("steps/small/sgd", ours=1e-3, pytorch=9e-3, fbgemm=8e-3, limit=1e-5),
        case("sweeps/width/8", ours=1e-3),
    ]
    cases[2].timings["pytorch"] = Timing("peer", status="missing", reason="torch is not installed")
    return Results({"cpu": "a processor"}, {"threads": 2}, {"ours": "1.0"}, cases)


def test_speedup_is_over_the_fastest_peer_and_never_over_the_limit(results):
    assert [c.speedup("ours") for c in results.cases] == pytest.approx([2, 8, None])
    assert results.cases[0].timings["ours"].spread == pytest.approx(0.2)


def test_means_are_geometric_and_say_how_many_workloads_they_cover(results):
    peers, limit, drop_in = ((m.mean, m.worst, m.cases, m.expected) for m in geometric_means(results.cases))
    assert peers == pytest.approx((4, 2, 2, 5))
    assert limit == pytest.approx((2, 2, 1, 4))
    assert drop_in == pytest.approx((1.25, 1.25, 1, 4))
    assert "2 of 5" in tables.summary(results)


def test_json_holds_the_whole_run(results, tmp_path):
    results.save(tmp_path / "run.json")
    assert Results.load(tmp_path / "run.json") == results
    written = json.loads((tmp_path / "run.json").read_text())
    assert written["cases"][0]["summary"]["ours"]["speedup"] == pytest.approx(2)


def test_lines_show_rates_contention_and_missing_peers(results):
    sweep = results.cases[2]
    ours, pytorch = tables.case_lines(sweep)
    assert ours.endswith("1.00 µs/id, 1.0 GB/s")
    assert pytorch.endswith("missing: torch is not installed")
    sweep.timings["ours"].queued = [0.5, 0.5, 0]
    assert next(tables.case_lines(sweep)).endswith("CONTENDED")


@pytest.mark.parametrize(
    ("seconds", "text"), [(12.34, "12.3 s"), (0.25, "250 ms"), (0.0009999, "1.00 ms"), (4e-9, "4.00 ns")]
)
def test_durations_have_three_digits(seconds, text):
    assert tables.duration(seconds) == text


@pytest.mark.parametrize(
    ("suite", "shown", "left_out"), [("steps", "bag-zipf", "width"), ("sweeps", "width", "small")]
)
def test_a_saved_run_is_drawn_and_tabulated_again(results, tmp_path, suite, shown, left_out):
    run, chart, table = (tmp_path / name for name in ("run.json", "chart.svg", "table.md"))
    results.save(run)
    assert main([suite, "--load", str(run), "--chart", str(chart), "--markdown", str(table)]) == 0
    assert f"<!-- {shown}" in chart.read_text(encoding="utf-8")
    assert f"<!-- {left_out}" not in chart.read_text(encoding="utf-8")
    assert f"| {shown}" in table.read_text(encoding="utf-8")


def test_agreement_allows_rounding_only():
    values = np.random.default_rng(0).standard_normal((4096, 8)).astype(np.float32)
    reference = {"values": values, "indices": np.arange(10**6, 10**6 + 4096)}
    assert difference(reference, {"values": values * (1 + 1e-6)}) < Step.tolerance
    one_row_lost = values * (np.arange(4096) != 7)[:, None]
    for wrong in (
        {"values": one_row_lost},
        {"values": values[1:]},
        {"values": values * np.nan, "indices": reference["indices"]},
        {"values": values, "indices": reference["indices"] + 1},
        {"other": values},
    ):
        assert difference(reference, wrong) > Step.tolerance
    assert difference({"values": 0 * values}, {"values": 0 * values}) > Step.tolerance
