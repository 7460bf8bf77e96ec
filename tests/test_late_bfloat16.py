"""ml_dtypes is slow to import, so bfloat16 must work in a process that imports it late, or never."""

from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

import sparse_grad as sg
from rowtensor._kernels import check_update
from rowtensor.lowlevel import dtypes
from tests.distributed.launch import launch

WITHOUT_IT = """
import sys
import numpy as np
import sparse_grad as sg
from sparse_grad import distributed as dist

def trained(dtype):
    table = sg.nn.Embedding(3, 2, init=lambda rng, shape: np.full(shape, 2.0), dtype=dtype)
    loss = sg.fuse(lambda ids: (table(ids) * table(ids)).sum())
    sg.TrainStep(loss, sg.optim.SGD(table, lr=0.125), clip_norm=100.0)(np.array([0, 2, 2]))
    assert table.weight.data.tolist() == [[1.5, 1.5], [2, 2], [1, 1]]
    sg.save(f"{sys.argv[1]}/{dist.rank()}", table=table)
    sg.load(f"{sys.argv[1]}/{dist.rank()}", table=table)
    return table, loss

def plan(table, loss):
    return loss.explain(np.array([0, 1])).replace(table.weight.dtype.name, "half")

float16 = trained(np.float16)
assert "ml_dtypes" not in sys.modules
"""


def run(program, folder, ranks=None):
    job = launch(ranks, "-c", WITHOUT_IT + program, folder)
    assert job.returncode == 0, job.stderr


@pytest.mark.parametrize("dtype", ["__import__('ml_dtypes').bfloat16", "'bfloat16'"], ids=["type", "name"])
def test_kernels_fusion_and_checkpoints_know_it_later(dtype, tmp_path):
    run(f"assert plan(*trained({dtype})) == plan(*float16)", tmp_path)


def test_a_checkpoint_brings_it(tmp_path):
    sg.save(tmp_path / "saved", part={"x": np.array([1.5, 2.0**100], ml_dtypes.bfloat16)})
    program = """
sg.load(f"{sys.argv[1]}/saved", part=(part := {}))
assert part["x"].dtype.name == "bfloat16" and part["x"].tolist() == [1.5, 2.0**100]
"""
    run(program, tmp_path)


def test_another_rank_brings_it(tmp_path):
    program = """
x = None
if dist.rank() == 0:
    import ml_dtypes
    x = np.array([1.5, 2.0**100], ml_dtypes.bfloat16)
x = dist.broadcast(x)
assert x.dtype.name == "bfloat16" and x.tolist() == [1.5, 2.0**100]
"""
    run(program, tmp_path, ranks=2)


@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e5m2", "int4", "V2", "uint16"])
def test_no_other_type_is_taken_for_it(name):
    other = np.zeros((2, 2), getattr(ml_dtypes, name, name))
    assert not dtypes.is_half(other.dtype)
    assert not dtypes.has_kernel(other.dtype)
    with pytest.raises(TypeError, match="must be float16, bfloat16"):
        check_update(SimpleNamespace(state=()), other, other, (), "table")
