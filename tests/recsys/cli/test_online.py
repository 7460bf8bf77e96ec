"""`sparse-grad train --online`, as a user meets it."""

import json
import os
import re
import runpy
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from sparse_grad.__main__ import main
from sparse_grad.recsys import FactorizationMachine, Model, read_batches
from tests.recsys import samples

ROOT = Path(__file__).parents[3]
CLICKS = samples.clicks(4000)[0]
COMMAND = [sys.executable, "-m", "sparse_grad", "train"]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    CLICKS[:3000].to_csv("monday.csv", index=False)
    CLICKS[3000:].to_csv("tuesday.csv", index=False)


@pytest.fixture
def run(capsys):
    def run(line, status=0):
        assert main(line.split()) == status, capsys.readouterr().err
        output, errors = capsys.readouterr()
        return errors if status else json.loads(output) if "--json" in line else output

    return run


def test_a_log_is_learned_and_the_next_one_after_it(run):
    result = run("train monday.csv --online --out a --test tuesday.csv --plot curve.svg --json")
    assert (result["model"], result["rows"], result["test"]["rows"]) == ("fm", 3000, 1000)
    assert result["test"]["logloss"] < result["logloss"] < result["baseline"]["logloss"]
    assert result["test"]["logloss"] == run("evaluate a tuesday.csv --json")["logloss"]
    assert result["click_rate"] == pytest.approx(CLICKS["click"][:3000].mean())
    assert result["mean_prediction"] == pytest.approx(result["click_rate"], abs=0.02)
    assert all(title in Path("curve.svg").read_text() for title in ("calibration", "log loss"))

    text = run("train tuesday.csv --resume a --out a")
    assert re.search(r"Mean prediction 0\.\d+, click rate 0\.\d+\.\nSaved to a, trained on 4,000 rows", text)
    expected = FactorizationMachine()
    for batch in (*read_batches("monday.csv"), *read_batches("tuesday.csv")):
        expected.partial_fit(batch)
    assert np.array_equal(Model.load("a").predict(CLICKS), expected.predict(CLICKS))


def test_the_example_does_what_the_command_does(run, monkeypatch):
    for name, flag in (("monday.csv", "--online"), ("tuesday.csv", "--resume a")):
        monkeypatch.setattr(sys, "argv", ["online_clicks.py", name, "b"])
        runpy.run_path(str(ROOT / "examples/online_clicks.py"))
        run(f"train {name} {flag} --out a --max-rows 1000000")
    assert Path("a").read_bytes() == Path("b").read_bytes()


@pytest.mark.parametrize("bad", ["s1,3,dear,1", "s1,3,1.5,2", "s1,3", '"s1,3,1.5,1'])
def test_a_bad_row_ends_the_run_after_saving_unless_it_is_skipped(run, bad):
    lines = Path("monday.csv").read_text().splitlines()
    Path("bad.csv").write_text("\n".join([*lines[:2001], bad, *lines[2001:]]))
    errors = run("train bad.csv --online --out a", 2)
    assert "Learned 2,000 rows. Saved to a" in errors
    assert "error: bad.csv, line 2002: " in errors
    assert Model.load("a").rows_learned_ == 2000
    result = run("train bad.csv --online --skip-bad-rows --json")
    assert (result["rows"], result["skipped_rows"]) == (3000, 1)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--online --epochs 2", "--epochs doesn't apply with --online"),
        ("--online --model als", "for the click models, fm and dlrm, not for als"),
        ("--online --l2 1", "--l2 doesn't apply to --model fm"),
        ("--online --save-every nan", "--save-every needs --out and at least 0 seconds, got nan"),
        ("--online --test absent.csv", "absent.csv: No such file"),
        ("--online --lr 1e30 --prior 0", "training diverged"),
        ("--max-rows 100", "--max-rows applies only with --online"),
        ("--resume a --dim 4", "dim is 4, but the model was trained with 8"),
        ("--resume a --model dlrm", "--model is dlrm, but a holds fm"),
        ("--resume absent", "absent: No such file"),
    ],
)
def test_a_mistake_leaves_the_saved_model_as_it_was(run, flags, message):
    run("train tuesday.csv --online --out a")
    before = Path("a").read_bytes()
    assert message in run(f"train monday.csv {flags} --out a", 2)
    assert Path("a").read_bytes() == before


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_while_input_is_awaited_leaves_a_whole_model(number):
    header, _, rows = Path("monday.csv").read_text().partition("\n")
    command = [*COMMAND, "-", "--online", "--out", "a", "--save-every", "0.8"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        process.stdin.write(f"{header}\n{rows * 90}")
        process.stdin.flush()
        saved = next(line for line in process.stderr if "Saved to a" in line)
        process.send_signal(number)
        errors, status = process.stderr.read(), process.wait()
    learned = Model.load("a").rows_learned_
    assert learned >= int(re.search(r"Learned ([\d,]+) rows so far", saved)[1].replace(",", ""))
    if number != signal.SIGKILL:
        assert status == 130, errors
        assert errors.endswith(
            f"Learned {learned:,} rows. Saved to a, trained on {learned:,} rows in all.\n"
            "sparse-grad: interrupted\n"
        )


def test_a_bad_test_file_stops_the_run_at_once_and_saves_nothing(run):
    CLICKS[:100].iloc[:, 1:].to_csv("test.csv", index=False)
    assert CLICKS.columns[0] in run("train monday.csv --online --out a --test test.csv", 2)
    assert not Path("a").exists()


def test_ctrl_c_during_the_last_save_saves(run, monkeypatch):
    def interrupted(*_):
        monkeypatch.setattr(FactorizationMachine, "save", save)
        raise KeyboardInterrupt

    save = FactorizationMachine.save
    monkeypatch.setattr(FactorizationMachine, "save", interrupted)
    assert "Saved to a" in run("train monday.csv --online --out a", 130)
    assert run("train tuesday.csv --resume a --label click --json")["rows_learned"] == 4000


def test_several_ranks_refuse():
    pytest.importorskip("mpi4py")
    if not (mpiexec := shutil.which("mpiexec", path=Path(sys.executable).parent) or shutil.which("mpiexec")):
        pytest.skip("no mpiexec")
    command = [mpiexec, "-n", "2", *COMMAND, "monday.csv", "--online", "--out", "a"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 2
    assert done.stderr.count("in one process, but mpiexec started 2") == 1
    assert not Path("a").exists()
