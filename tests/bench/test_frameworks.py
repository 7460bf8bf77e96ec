"""The timing of users' scripts, on one in plain PyTorch, so that no framework need be installed."""

import dataclasses
import os
import tempfile
from pathlib import Path

import numpy as np
import pytest

from bench import ROOT, setup
from bench.engines import frameworks
from bench.harness.agreement import difference
from bench.harness.results import CaseResult, Measurement, Results, Settings
from bench.report import tables
from bench.workloads import CRITEO_ROWS
from bench.workloads.frameworks import PARTS, UNTIMED_STEPS, Script, SizedScript

SCRIPT = """
import torch

from bench.scripts import stopwatch

options = stopwatch.parser("").parse_args()
torch.manual_seed(0)
model = torch.nn.ModuleList(torch.nn.Embedding(100_000, 16) for _ in range(2))
optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
with stopwatch.timing(model, options), options.data.open("w") as log:
    for _ in range(int(options.model)):
        optimizer.zero_grad()
        loss = model[0](torch.randint(100_000, (256,))).square().mean() + model[1].weight.sin().mean()
        loss.backward()
        print(loss.item(), int(bool(optimizer.param_groups[0]["fused"])), file=log)
        optimizer.step()
"""


@dataclasses.dataclass(frozen=True)
class Plain(Script):
    """`framework` is a folder for the script and its log, and `model` the steps that its loop would take."""

    @property
    def path(self):
        return Path(self.framework, "train.py")

    def data_arguments(self, folder):
        return [self.path.with_name("log")]


@pytest.fixture
def work(tmp_path, monkeypatch):
    pytest.importorskip("torch")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    (tmp_path / "train.py").write_text(SCRIPT)
    return Plain(str(tmp_path), "1000", steps=2 * PARTS)


def run(work, **variant):
    job = frameworks.script(work, [], **variant)
    *_, last = map(job.run, range(job.runs))
    job.close()
    return last, np.loadtxt(work.path.with_name("log"))


def test_a_script_is_stopped_after_its_steps_and_gives_one_result_fused_or_launched(work):
    (fused, fused_log), (launched, log) = run(work, fused=True), run(work, launcher=True)
    assert len(log) == len(fused_log) == UNTIMED_STEPS + work.steps
    assert fused_log[1:, 1].all()
    assert not log[:, 1].any()
    assert launched.result["losses"] == pytest.approx(log[UNTIMED_STEPS:, 0].reshape(PARTS, 2).mean(1))
    assert difference(fused.result, launched.result) < work.tolerance
    assert (launched.figures["sparse tables"], launched.figures["tables"]) == (1, 2)
    assert "tables" not in fused.figures


def test_a_script_that_takes_too_few_steps_has_no_time(work):
    with pytest.raises(RuntimeError, match="training ended after 3 of the 20 steps"):
        run(dataclasses.replace(work, model=str(UNTIMED_STEPS + 3)))


def test_a_generated_log_reaches_the_last_row_of_each_table(tmp_path):
    path, *rest = SizedScript("torchrec", "DLRM", PARTS, rows=3_000_000).data_arguments(tmp_path)
    log = np.genfromtxt(path, delimiter=",", names=True)
    assert [log[f"C{n}"].max() + 1 for n in range(1, 27)] == np.minimum(CRITEO_ROWS, 3_000_000).tolist()
    assert rest == ["--rows", 3_000_000]


def test_a_jobs_row_compares_with_fused_adam_even_where_that_is_not_the_fastest():
    engines = {
        "as-written": Measurement(figures={"seconds": [2.0]}),
        "fused-adam": Measurement(figures={"seconds": [3.0]}),
        "launcher": Measurement(figures={"seconds": [1.0], "tables": [26], "sparse tables": [8]}),
    }
    results = Results({"cores": 2}, Settings(2, 5, 0.1))
    results.add("frameworks/five/torchrec-dlrm", CaseResult(engines))
    row = "| TorchRec, DLRM | 2.00 s | 3.00 s | 1.00 s | 3.0\N{MULTIPLICATION SIGN} | 8 of 26 |"
    assert tables.markdown(results, "jobs").endswith(row)


def test_the_frameworks_are_not_installed_where_pip_would_have_to_fetch_pytorch(monkeypatch, capsys):
    def version(name):
        raise setup.metadata.PackageNotFoundError(name)

    monkeypatch.setattr(setup.metadata, "version", version)
    monkeypatch.setattr(setup, "_pip_install", lambda *_: pytest.fail("pip was run"))
    assert not setup.install("frameworks")
    assert "need PyTorch" in capsys.readouterr().err
