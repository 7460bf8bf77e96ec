import re

import pytest

import sparse_grad as sg
from tests.distributed.launch import launch


def losses(ranks, name, *arguments):
    job = launch(ranks, f"examples/{name}.py", *arguments)
    assert job.returncode == 0, job.stderr
    return [float(loss) for loss in re.findall(r"loss (\S+)", job.stdout)]


@pytest.mark.parametrize("name", ["data_parallel", "sharded_dense", "pipeline"])
def test_two_ranks_learn_what_one_process_does(name):
    alone = losses(None, name)
    assert alone[-1] < 0.6 * alone[0]
    assert losses(2, name) == pytest.approx(alone, rel=0.01)


def test_sharded_tables_give_the_checkpoint_of_one_process(tmp_path):
    models = {None: {}, 3: {}}
    for ranks, model in models.items():
        losses(
            ranks,
            "data_parallel",
            "--steps=10",
            f"--checkpoint={tmp_path / 'file'}",
            *["--sharded"] * bool(ranks),
        )
        sg.load(tmp_path / "file", model=model)
    for name in ("users.weight", "items.weight", "offset"):
        assert models[3][name] == pytest.approx(models[None][name], abs=1e-3)
