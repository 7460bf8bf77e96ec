"""`python -m sparse_grad.torch` runs a program as Python would, and then reports."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("torch")

import sparse_grad
from tests.torch.ranks import PROGRAMS, TORCHRUN, launch

pytestmark = pytest.mark.cpu_backend

PROGRAM = """\
import atexit, pickle, sys
import torch
import neighbour

class Own:
    pass

print(sys.argv, sys.path[0], __name__, __file__, __spec__ and __spec__.name, sys.stdin.read())
atexit.register(lambda: print(type(pickle.loads(pickle.dumps(Own())))))
torch.manual_seed(0)
model = torch.nn.ModuleList(torch.nn.Embedding(rows, 16) for rows in (100_000, 100_000, 5, 6))
optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
for step in range(5):
    optimizer.zero_grad()
    sum(table(torch.tensor([step])).sum() for table in model).backward()
    optimizer.step()
    model[1].weight.data.clamp_(-1, 1)
print(round(model[0].weight[0, 0].item(), 4))
if "--fail" in sys.argv:
    raise KeyError("failed")
sys.exit(3)
"""


def run(*arguments, folder):
    environment = os.environ | {"PYTHONPATH": str(Path(sparse_grad.__file__).parents[1])}
    options = {"cwd": folder, "env": environment, "input": "typed", "capture_output": True, "text": True}
    return subprocess.run([sys.executable, *arguments], **options)


@pytest.mark.parametrize(
    ("command", "place", "status"),
    [
        (["job/train.py", "-m", "--help"], "job/train.py", 3),
        (["-m", "train", "--fail"], "train.py", 1),
        (["job", "a b"], "job/__main__.py", 3),
    ],
    ids=["script", "module", "folder"],
)
def test_a_program_runs_as_under_python(command, place, status, tmp_path):
    program = tmp_path / place
    program.parent.mkdir(exist_ok=True)
    program.write_text(PROGRAM)
    program.with_name("neighbour.py").touch()
    plain, launched = (run(*way, *command, folder=tmp_path) for way in ([], ["-m", "sparse_grad.torch"]))
    assert (launched.returncode, plain.returncode) == (status, status), launched.stderr
    assert launched.stdout == plain.stdout
    assert ("KeyError: 'failed'" in launched.stderr) == (status == 1)
    assert launched.stderr.splitlines()[-4:] == [
        "sparse_grad.torch:",
        "0.weight  sparse",
        f"1.weight  dense: all of it is read or replaced between steps, at {program}:17",
        "2 other tables are too small to gain",
    ]


SPAWNING = """\
import multiprocessing
from statistics import OWN

class Result:
    pass

def work(_):
    return Result()

if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(type(pool.apply_async(work, [0]).get(60)) is Result, OWN)
"""


def test_spawned_workers_and_a_module_that_is_named_like_one_of_pythons(tmp_path):
    (job := tmp_path / "job").mkdir()
    (job / "train.py").write_text(SPAWNING)
    (job / "statistics.py").write_text("OWN = 7")
    result = run("-m", "sparse_grad.torch", "job/train.py", folder=tmp_path)
    assert result.stdout == "True 7\n", result.stderr


def test_torchrun(tmp_path):
    output = launch(*TORCHRUN, "-m", "sparse_grad.torch", PROGRAMS / "on_torchrun.py", folder=tmp_path)
    for rank in 0, 1:
        assert (
            f"sparse_grad.torch on rank {rank}:\nmodule.users.weight  sparse\nmodule.items.weight  sparse\n"
            in output
        )


def test_the_example_for_torchrun_learns(tmp_path):
    output = launch(*TORCHRUN, Path(__file__).parents[3] / "examples/torch_ddp.py", folder=tmp_path)
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", output)]
    assert losses[-1] < 0.5 * losses[0]
    assert output.count("weight  sparse") == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [([], "name a script"), (["-m"], "a module after -m"), (["-u", "x"], "'-u'"), (["no.py"], "'no.py'")],
)
def test_a_bad_command_line(arguments, message, capsys):
    from sparse_grad.torch.__main__ import main

    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert message in capsys.readouterr().err
