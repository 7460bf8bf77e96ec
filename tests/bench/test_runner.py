import contextlib
import gzip
import os
import re
import shutil
import subprocess
import sys
import venv
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from bench import ROOT
from bench.__main__ import main
from bench.cases import Case
from bench.engines import ENGINES
from bench.harness import machine, memory
from bench.harness.agreement import difference
from bench.harness.process import Worker
from bench.harness.results import CaseResult, Measurement, Results, Settings
from bench.harness.runner import Runner
from bench.report import pages
from bench.workloads import LR
from bench.workloads.data import fill_table
from bench.workloads.loops import Bpr, Curve
from bench.workloads.steps import TableStep, step_result

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc and a compiler with OpenMP")
TINY = TableStep(rows=(500,), width=8, size=50, optimizer="sgd")
BRIEF = Settings(threads=1, rounds=2, seconds=0.001)


def measured(result):
    return [name for name, each in result.engines.items() if each.figures]


@pytest.fixture
def runner():
    with contextlib.closing(Runner(BRIEF)) as runner:
        yield runner


@pytest.mark.parametrize("engine", ["ours", "limit"])
def test_a_step_computes_what_dense_numpy_does(engine):
    steps = TINY, replace(TINY, rows=(3, 500, 40)), replace(TINY, bag=4, ragged=True, width=10)
    with contextlib.closing(Worker(engine, threads=3, ranks=1)) as worker:
        for step in steps:
            batches, table = step.batches(), fill_table(np.empty(step.shape, np.float32))

            def dense(number, step=step, batches=batches, table=table):
                ids, offsets = step.fused_ids(batches[number]), step.bag_offsets(batches[number])
                counts = np.zeros((len(offsets) - 1, len(table)))
                np.add.at(counts, (np.repeat(np.arange(len(counts)), np.diff(offsets)), ids), 1)
                out = counts @ table
                table -= LR * counts.T @ batches[number].dout.reshape(out.shape)
                return out

            worker.begin_case(step, BRIEF)
            worker.receive()
            computed = worker.call("prepare")[0].result
            worker.end_case()
            assert computed.keys() == {"output", "table"}
            assert difference(step_result(step, batches[0], table)(dense), computed) < 1e-5


def test_an_engine_that_disagrees_is_not_timed(runner, monkeypatch):
    begin_case = Worker.begin_case
    workloads = iter([TINY, replace(TINY, optimizer="adagrad")])
    monkeypatch.setattr(Worker, "begin_case", lambda self, *_: begin_case(self, next(workloads), BRIEF))
    timings = runner.run(Case("steps/tiny/sgd", TINY, ("limit", "ours"))).engines
    assert len(timings["limit"].figures["seconds"]) == 2
    assert (timings["ours"].status, timings["ours"].figures) == ("failed", {})
    assert "differs from that of limit" in timings["ours"].reason


def test_the_run_goes_on_past_missing_unsupported_and_failed_engines(runner, monkeypatch):
    monkeypatch.setitem(ENGINES, "tensorflow", replace(ENGINES["tensorflow"], venv="absent"))
    engines = ("tensorflow", "by-hand", "ours")
    broken = runner.run(Case("steps/tiny/sgd", replace(TINY, dtype="float99"), engines)).engines
    assert [timing.status for timing in broken.values()] == ["missing", "unsupported", "failed"]
    assert "float99" in broken["ours"].reason
    assert measured(runner.run(Case("steps/tiny/sgd", TINY, engines))) == ["ours"]


def test_a_peer_whose_install_failed_is_missing(runner, monkeypatch, tmp_path):
    venv.create(tmp_path, symlinks=True)
    monkeypatch.setitem(ENGINES, "tensorflow", replace(ENGINES["tensorflow"], venv=str(tmp_path)))
    timings = runner.run(Case("steps/tiny/sgd", TINY, ("tensorflow",))).engines
    assert timings["tensorflow"].status == "missing"


def test_only_the_engine_whose_turn_it_is_can_run(runner, monkeypatch):
    call, turns = Worker.call, []

    def spy(self, method, *arguments):
        replies = call(self, method, *arguments)
        if method == "round":
            pids = {name: runner.worker(name, 1, 1)._case_pids[0] for name in ("ours", "limit")}
            turns.append(
                [name for name, pid in pids.items() if ") T " not in Path(f"/proc/{pid}/stat").read_text()]
            )
        return replies

    monkeypatch.setattr(Worker, "call", spy)
    runner.settings = replace(runner.settings, seconds=0.05)  # Time for a stop to take effect.
    runner.run(Case("steps/tiny/sgd", TINY, ("ours", "limit")))
    assert turns == [["ours"], ["limit"], ["limit"], ["ours"]]


def test_peak_memory_counts_the_output_once_and_not_table_or_state(runner):
    step = TableStep(rows=(200_000,), width=64, size=32_768, optimizer="adam")
    peak = runner.run(Case("steps/mid/adam", step, ("ours",))).engines["ours"].value("peak bytes")
    assert 0.9 < peak / (32_768 * 64 * 4) < 1.9


def test_engines_that_do_not_fit_in_memory_together_run_in_turn_and_are_still_compared(runner, monkeypatch):
    monkeypatch.setattr(memory, "available", lambda: 1)
    events = []
    for method in Worker.begin_case, Worker.end_case:
        monkeypatch.setattr(Worker, method.__name__, lambda *a, m=method: events.append(m.__name__) or m(*a))
    timings = runner.run(Case("steps/tiny/sgd", TINY, ("ours", "limit"))).engines
    assert events == ["begin_case", "end_case"] * 2
    assert timings["limit"].difference < 1e-5


def test_the_command_line_runs_and_writes_its_figures(tmp_path):
    selection = ["small/adam", "clip-and-scale", "mlp", "--engines", "ours,plain,by-hand,limit"]
    options = ["--quick", "--threads", "1", "--json", tmp_path / "a"]
    done = subprocess.run(
        [sys.executable, "-m", "bench", *selection, *options], cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert {name: measured(case) for name, case in Results.load(tmp_path / "a").cases.items()} == {
        "small/adam": ["ours", "limit"],
        "training/mlp": ["ours", "by-hand"],
        "training/clip-and-scale": ["ours", "plain"],
    }


def test_deferred_updates_are_one_run_that_agrees_with_the_sweep(runner):
    work = Bpr((3000, 2000), 6, "SGD", {"lr": 1, "momentum": 0.9})
    result = runner.run(Case("deferred/tiny", work, ("swept", "ours", "lazy")))
    assert [each.is_one_run for each in result.engines.values()] == [False, True, True]
    assert result["ours"].difference < work.tolerance


def test_a_case_is_skipped_until_it_has_its_data(runner, tmp_path):
    case = Case("curve/tiny", Curve().shrunk(), ("swept", "ours"))
    runner.data = tmp_path
    assert [each.status for each in runner.run(case).engines.values()] == ["skipped", "skipped"]
    (tmp_path / "gowalla").mkdir()
    (tmp_path / "gowalla/train.txt.gz").write_bytes(gzip.compress(b"0 0 1\n1 2\n2 3 4\n"))
    first, last = runner.run(case)["ours"].figures["loss"]
    assert last < first < np.log(2)


def test_against_runs_the_library_of_the_other_checkout(tmp_path, capsys):
    for package in ("rowtensor", "sparse_grad"):
        shutil.copytree(ROOT / package, tmp_path / package, copy_function=os.symlink)
    arguments = [
        "small/sgd",
        "--quick",
        "--threads",
        "1",
        "--only-ours",
        "--engines",
        "ours,limit",
        "--against",
        str(tmp_path),
    ]
    assert main(arguments) == 0
    output = capsys.readouterr().out
    assert "OF THE OTHER'S TIME" in output
    assert "\nsmall        all " in output
    assert "limit" not in output

    (tmp_path / "sparse_grad/__init__.py").unlink()
    (tmp_path / "sparse_grad/__init__.py").write_text("raise ImportError('this is the other library')")
    assert main(arguments) == 1
    assert "this is the other library" in capsys.readouterr().out


def test_part_of_a_run_is_recorded_only_beside_figures_like_it(tmp_path, monkeypatch, capsys):
    page, arguments = tmp_path / "page.md", ["memory/history", "--quick", "--threads", "1", "--record"]
    monkeypatch.setattr(pages, "RESULTS", tmp_path / "results.json")
    monkeypatch.setattr(pages, "paths", lambda: [page])
    page.write_text(
        "A <!--bench value small/sgd ours--><!--/--> "
        "<!--bench value memory/history ours 'resident bytes'--><!--/-->"
    )
    earlier = {"small/sgd": CaseResult({"ours": Measurement(figures={"seconds": [2.0]})})}
    Results(machine.describe(), Settings(1, 2, 0.001, quick=True), cases=earlier).save(pages.RESULTS)
    assert main(arguments) == 0
    assert list(Results.load(pages.RESULTS).cases) == ["small/sgd", "memory/history"]
    assert re.fullmatch(r"A 2.00 s [\d.]+ MB", re.sub("<!--.*?-->", "", page.read_text()))

    recorded, elsewhere = pages.RESULTS.read_text(), machine.describe() | {"cpu": "another processor"}
    monkeypatch.setattr(machine, "describe", lambda: elsewhere)
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert "cpu is another processor" in capsys.readouterr().err
    assert pages.RESULTS.read_text() == recorded


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("stpes", "no case matches 'stpes'"),
        ("--engines ours,jax", "no engine 'jax'"),
        ("--threads 0", "--threads must be positive, not 0"),
        ("--data absent", "--data must be a directory, not absent"),
        ("--against absent", "kernels built in place, not absent"),
        ("--json absent/a.json", "no directory absent"),
        ("--record --only-ours", "--record needs each case's own engines"),
    ],
)
def test_bad_options_are_refused_before_anything_runs(arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(arguments.split())
    assert message in capsys.readouterr().err
