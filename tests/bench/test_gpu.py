"""The suite `gpu`, without one: its loops on the CPU, and the driver with a made-up device."""

import contextlib
import gc
import re
import sys
import weakref
from dataclasses import replace
from importlib import import_module

import numpy as np
import pytest

from bench.__main__ import main
from bench.cases import Case, select
from bench.harness import machine
from bench.harness.results import CaseResult, Measurement, Results, Settings
from bench.harness.runner import Runner
from bench.harness.schedules import LongRun
from bench.harness.trial import Missing
from bench.report import pages, tables
from bench.workloads.data import SPREAD
from bench.workloads.gpu import GpuBpr

needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="the runner needs /proc")
BRIEF = Settings(threads=1, rounds=2, seconds=0.001)
CARD = {"gpu": "a card", "gpu bytes": 80 * 2**30}
SMALL = GpuBpr((40_000, 20_000), steps=6, untimed_steps=3, width=16, size=32, device="cpu")


@pytest.fixture
def engine(monkeypatch):
    pytest.importorskip("torch")
    engine = import_module("bench.engines.gpu")
    # This process is no fork, so the library needs no help with its threads.
    monkeypatch.setattr(engine.drop_in, "library", lambda: import_module("sparse_grad.torch"))
    return engine


@pytest.fixture
def no_gpu(monkeypatch):
    def gpu():
        raise Missing("there is no card")

    monkeypatch.setattr(machine, "gpu", gpu)


@pytest.fixture
def cases_run(monkeypatch, tmp_path):
    """Nothing is measured or drawn, and the records and the manual are in `tmp_path`."""
    cases = []

    def run(self, case):
        cases.append(case)
        figures = {"seconds": [0.004], "device bytes": [3e9]}
        return CaseResult({name: Measurement(figures=figures) for name in case.engines})

    monkeypatch.setattr(Runner, "run", run)
    for chart in ("draw_models", "draw_curve"):
        monkeypatch.setattr(f"bench.report.charts.{chart}", lambda *_: None)
    (tmp_path / "cpu.json").write_text(pages.RESULTS.read_text())
    (tmp_path / "page.md").write_text("On <!--bench-gpu gpu--><!--/-->\n<!--bench-gpu table gpu--><!--/-->")
    monkeypatch.setattr(pages, "RESULTS", tmp_path / "cpu.json")
    monkeypatch.setattr(pages, "paths", lambda: [tmp_path / "page.md"])
    return cases


def finish(trial, work):
    run = LongRun(trial, len(work.batches()), trial.flush, BRIEF)
    run.prepare()
    plan = run.plan()
    for number in range(plan.rounds):
        run.round(number, plan)
    return run.conclude().figures


@pytest.mark.parametrize("skew", [0, 0.7, 1.05])
def test_ids_follow_the_power_law(engine, skew):
    engine.torch.manual_seed(0)
    counts = np.bincount(engine.power_law_ids(50, (200_000,), skew, "cpu"), minlength=50)
    density = np.linspace(1, 51, 50_000, endpoint=False).reshape(50, -1) ** -skew
    by_rank = counts[np.arange(50) * SPREAD % 50] / 200_000
    assert by_rank == pytest.approx(density.sum(1) / density.sum(), rel=0.1)


def test_checksums_see_one_bit_and_changes_that_cancel_across_rows(engine):
    model = engine.nn.Linear(3, 4)
    before, bits = engine.checksums(model), model.weight.detach().view(engine.torch.int32)
    bits[0, 0] += 1
    assert engine.checksums(model) != before
    bits[1, 0] -= 1
    assert engine.checksums(model) != before
    bits[:2, 0] -= engine.torch.tensor([1, -1])
    assert engine.checksums(model) == before


def test_ours_rehearses_every_step_on_a_model_that_is_gone_before_the_timed_run(engine, monkeypatch):
    step, tables_seen, batches_seen = engine._Training.step, [], []

    def spy(self, number):
        tables_seen.append(weakref.ref(self.model.tables[0].weight.untyped_storage()))
        batches_seen.append(self.inputs[number][0].numpy().tobytes())
        return step(self, number)

    monkeypatch.setattr(engine._Training, "step", spy)
    gc.disable()
    try:
        trial = engine.gpu_loop(SMALL, SMALL.batches(), fused=True, accelerate=True)
        assert [table() for table in tables_seen] == [None] * 9
    finally:
        gc.enable()
    assert finish(trial, SMALL)["same bits"] == 1
    assert batches_seen[:9] == batches_seen[9:]
    assert len(set(batches_seen)) == 9


def test_a_run_that_ends_with_other_bits_says_so(engine):
    trial = engine.gpu_loop(SMALL, SMALL.batches(), fused=True, accelerate=True)
    trial.methods[""](0)
    assert finish(trial, SMALL)["same bits"] == 0


@needs_linux
def test_each_kind_of_case_runs_and_agrees_with_stock_pytorch():
    pytest.importorskip("torch")
    pytest.importorskip("triton")
    with contextlib.closing(Runner(BRIEF)) as runner:
        for case in select(["coupled-decay", "bag-tables", "host-table"], 1):
            work = case.workload.shrunk().on_cpu()
            result = runner.run(replace(case, workload=work, engines=("gpu-fused", "gpu-accelerate")))
            ours = result["gpu-accelerate"]
            assert (ours.status, ours.is_one_run) == ("", True), ours.reason
            assert ours.difference < 1e-4
            assert ours.value("same bits") == 1
            assert ours.value("sparse tables") == ours.value("tables") == len(work.rows)


@needs_linux
def test_an_engine_that_runs_out_of_device_memory_is_a_cell_that_says_so(monkeypatch, tmp_path):
    pytest.importorskip("torch")
    (tmp_path / "too_large.py").write_text(
        "import torch\n"
        "from bench.workloads.gpu import GpuBpr\n"
        "class TooLarge(GpuBpr):\n"
        "    def batch(self, rng):\n"
        "        raise torch.OutOfMemoryError('CUDA out of memory. Tried to allocate 9 GiB. GPU 0 has 8')\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    work = import_module("too_large").TooLarge((50, 50), device="cpu")
    with contextlib.closing(Runner(BRIEF)) as runner:
        result = runner.run(Case("gpu/users-40m", work, ("gpu-default",)))
        assert runner.run(Case("gpu/small", SMALL, ("gpu-default",)))["gpu-default"].value() > 0
    assert result["gpu-default"].reason == "CUDA out of memory. Tried to allocate 9 GiB"
    results = Results({"cores": 1}, BRIEF, cases={"gpu/users-40m": result})
    assert "batch 2,048 | out of memory |" in tables.markdown(results, "gpu")


@needs_linux
@pytest.mark.parametrize(("name", "heats"), [("users-1m", "4"), ("users-10m", "22"), ("users-40m", "1111")])
def test_engines_share_the_device_only_if_they_fit_in_it(name, heats, monkeypatch):
    sizes = []
    monkeypatch.setattr(machine, "gpu", lambda: CARD)
    monkeypatch.setattr("bench.harness.runner._Heat.measure", lambda self: sizes.append(len(self.workers)))
    monkeypatch.setattr(
        "bench.harness.runner._Heat.build", lambda self, names: self.workers.update(dict.fromkeys(names))
    )
    Runner(BRIEF).run(*select([name], 1))
    assert "".join(map(str, sizes)) == heats


def test_without_a_gpu_a_full_run_leaves_the_suite_out(no_gpu, cases_run, capsys):
    assert main([]) == 0
    assert "The suite gpu is left out: there is no card." in capsys.readouterr().out
    assert cases_run == [case for case in select((), machine.cores()) if not case.name.startswith("gpu/")]


@pytest.mark.parametrize("arguments", ["gpu", "small gpu/users-1m", "host-table", "gpu --quick --record"])
def test_without_a_gpu_the_suite_is_refused_by_name(arguments, no_gpu, cases_run, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(arguments.split())
    assert "needs a GPU, but there is no card" in capsys.readouterr().err
    assert cases_run == []


def test_without_a_gpu_a_quick_run_is_interpreted_and_the_other_suites_are_not(no_gpu, cases_run):
    assert main(["--quick"]) == 0
    interpreted = [case for case in cases_run if case.workload.environment().get("TRITON_INTERPRET") == "1"]
    assert interpreted == [case for case in cases_run if case.name.startswith("gpu/")] != []
    assert not any(case.needs_gpu for case in cases_run)


def test_a_gpu_is_recorded_apart_from_the_cpu(cases_run, monkeypatch, tmp_path, capsys):
    of_cpu, page = pages.RESULTS.read_text(), tmp_path / "page.md"
    assert main(["--pages"]) == 0
    assert page.read_text().count("not measured") == 1 + 4 * 12

    monkeypatch.setitem(sys.modules, "bench.report.charts", None)  # As if there were no Matplotlib.
    monkeypatch.delattr("bench.report.charts")
    monkeypatch.setattr(machine, "gpu", lambda: CARD)
    for name in ("users-1m", "host-table"):
        assert main([name, "--record", "--threads", "7"]) == 0
    assert list(Results.load(pages.results_file("gpu")).cases) == ["gpu/users-1m", "gpu/host-table"]
    assert "| 1,000,000 users | 4.00 ms, 3,000 MB |" in page.read_text()

    monkeypatch.setattr(machine, "gpu", lambda: CARD | {"gpu": "another card"})
    with pytest.raises(SystemExit, match="2"):
        main(["users-1m", "--record", "--threads", "7"])
    assert "gpu is another card, not a card" in capsys.readouterr().err
    assert main(["gpu", "--record"]) == 0
    assert "another card" in page.read_text()
    assert "not measured" not in page.read_text()
    assert pages.RESULTS.read_text() == of_cpu


def test_a_suite_of_the_cpu_is_recorded_apart_too(cases_run, monkeypatch, tmp_path, capsys):
    shared, page = pages.RESULTS.read_text(), tmp_path / "page.md"
    page.write_text(
        "A <!--bench-serving host--><!--/--> <!--bench-serving value serving/pairs/1000 recsys--><!--/-->"
        " <!--bench-online host--><!--/-->"
    )
    elsewhere = machine.describe() | {"cpu": "X1"}
    monkeypatch.setattr(machine, "describe", lambda: elsewhere)
    assert main(["serving", "--record"]) == 0
    assert re.fullmatch(r"A .* X1; .* 4.00 ms \(not measured\)", re.sub("<!--.*?-->", "", page.read_text()))
    assert pages.RESULTS.read_text() == shared
    with pytest.raises(SystemExit, match="2"):
        main(["serving/pairs", "--record", "--rounds", "2"])
    assert "only the whole suite serving can be recorded" in capsys.readouterr().err


def test_a_full_run_with_a_gpu_fills_every_file(cases_run, monkeypatch):
    monkeypatch.setattr(machine, "gpu", lambda: CARD)
    assert main(["--record"]) == 0
    cpu, gpu = Results.load(pages.RESULTS), Results.load(pages.results_file("gpu"))
    assert list(gpu.cases) == [case.name for case in select(["gpu"], 1)]
    apart = [
        name for suite in ("online", "serving") for name in Results.load(pages.results_file(suite)).cases
    ]
    assert [*cpu.cases, *apart, *gpu.cases] == [case.name for case in cases_run]
    assert (cpu.machine.get("gpu"), gpu.machine["gpu"]) == (None, "a card")
