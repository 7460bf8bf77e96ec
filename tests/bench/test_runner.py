import contextlib
import json
import subprocess
import sys
import venv
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from bench import ROOT, memory
from bench.__main__ import main
from bench.agreement import difference
from bench.cases import Case
from bench.data import fill_table
from bench.engines import ENGINES
from bench.process import Worker
from bench.runner import Runner, Settings
from bench.trial import step_result
from bench.workloads import LR, Step

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc and a compiler with OpenMP")
TINY = Step(rows=(500,), width=8, size=50, optimizer="sgd")


@pytest.fixture
def runner():
    with contextlib.closing(Runner(Settings(threads=1, rounds=2, seconds=0.001))) as runner:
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

            worker.begin_case(step)
            worker.receive()
            worker.call("choose", 0.001)
            (computed,) = worker.call("result")
            worker.end_case()
            assert computed.keys() == {"output", "table"}
            assert difference(step_result(step, batches[0], table)(dense), computed) < 1e-5


def test_an_engine_that_disagrees_is_not_timed(runner, monkeypatch):
    begin_case = Worker.begin_case
    workloads = iter([TINY, replace(TINY, optimizer="adagrad")])
    monkeypatch.setattr(Worker, "begin_case", lambda self, _: begin_case(self, next(workloads)))
    timings = runner.run(Case("steps/tiny/sgd", TINY, ("limit", "ours"))).timings
    assert len(timings["limit"].rounds) == 2
    assert (timings["ours"].status, timings["ours"].rounds) == ("failed", [])
    assert "differs from that of limit" in timings["ours"].reason


def test_the_run_goes_on_past_missing_unsupported_and_failed_engines(runner, monkeypatch):
    monkeypatch.setitem(ENGINES, "tensorflow", replace(ENGINES["tensorflow"], venv=".venv-absent"))
    engines = ("tensorflow", "by-hand", "ours")
    broken = runner.run(Case("steps/tiny/sgd", replace(TINY, dtype="float99"), engines)).timings
    assert [timing.status for timing in broken.values()] == ["missing", "unsupported", "failed"]
    assert "float99" in broken["ours"].reason
    assert list(runner.run(Case("steps/tiny/sgd", TINY, engines)).timed) == ["ours"]


def test_a_peer_whose_install_failed_is_missing(runner, monkeypatch, tmp_path):
    venv.create(tmp_path, symlinks=True)
    monkeypatch.setitem(ENGINES, "tensorflow", replace(ENGINES["tensorflow"], venv=str(tmp_path)))
    timings = runner.run(Case("steps/tiny/sgd", TINY, ("tensorflow",))).timings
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


def test_peak_memory_counts_the_output_but_not_table_or_state(runner):
    step = Step(rows=(200_000,), width=64, size=32_768, optimizer="adam")
    peak = runner.run(Case("steps/mid/adam", step, ("ours",))).timings["ours"].peak_bytes
    assert 32_768 * 64 * 4 * 0.9 < peak < 200_000 * 64 * 4


def test_engines_that_do_not_fit_in_memory_together_run_in_turn_and_are_still_compared(runner, monkeypatch):
    monkeypatch.setattr(memory, "available", lambda: 1)
    events = []
    for method in Worker.begin_case, Worker.end_case:
        monkeypatch.setattr(Worker, method.__name__, lambda *a, m=method: events.append(m.__name__) or m(*a))
    timings = runner.run(Case("steps/tiny/sgd", TINY, ("ours", "limit"))).timings
    assert events == ["begin_case", "end_case"] * 2
    assert timings["limit"].difference < 1e-5


def test_the_command_line_runs_and_writes_its_figures(tmp_path):
    selection = ["small/adam", "clip-and-scale", "mlp", "--engines", "ours,plain,by-hand,limit"]
    command = [
        sys.executable,
        "-m",
        "bench",
        *selection,
        "--quick",
        "--threads",
        "1",
        "--json",
        tmp_path / "a",
    ]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    timed = {
        case["name"]: list(case["summary"]) for case in json.loads((tmp_path / "a").read_text())["cases"]
    }
    assert timed == {
        "steps/small/adam": ["ours", "limit"],
        "training/mlp": ["ours", "by-hand"],
        "training/clip-and-scale": ["ours", "plain"],
    }


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("stpes", "no case matches 'stpes'"),
        ("--engines ours,jax", "no engine 'jax'"),
        ("--threads 0", "--threads must be positive, not 0"),
        ("--chart a.txt", "must end in .png or .svg"),
        ("--json absent/a.json", "no directory absent"),
        ("--load absent.json", "no file absent.json"),
    ],
)
def test_bad_options_are_refused_before_anything_runs(arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(arguments.split())
    assert message in capsys.readouterr().err
