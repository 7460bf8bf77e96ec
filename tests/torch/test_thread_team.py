"""The kernels on PyTorch's threads: after a fork, and under its limit."""

import sys

import pytest

pytest.importorskip("torch")

from tests.rowtensor.samples import run_python

pytestmark = [pytest.mark.cpu_backend, pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")]


@pytest.mark.parametrize("before_the_fork", ["", "import rowtensor"])
def test_a_forked_child_may_be_the_first_to_import_the_drop_ins(before_the_fork):
    code = f"""
import os, signal
import numpy as np
import torch
{before_the_fork}
torch.set_num_threads(2)
torch.ones(1 << 22).exp()
if not (child := os.fork()):
    signal.alarm(100)
    import rowtensor as rt
    import sparse_grad.torch
    table, ids = np.arange(64_000.0).reshape(1000, 64), np.arange(50_000) % 1000
    os._exit(not np.array_equal(rt.embedding_lookup(table, ids), table[ids]))
print(os.waitpid(child, 0)[1])
"""
    assert run_python(code, OMP_NUM_THREADS="2") == "0"


def test_the_limit_of_pytorch_holds_in_a_new_thread():
    code = """
import os
from concurrent.futures import ThreadPoolExecutor
import torch
import sparse_grad.torch as sgt

def threads_started():
    before = set(os.listdir("/proc/self/task"))
    layer(ids)
    return len(set(os.listdir("/proc/self/task")) - before)

torch.set_num_threads(1)
layer, ids = sgt.Embedding(1000, 64, sparse=True), torch.arange(50_000) % 1000
with ThreadPoolExecutor(1) as pool:
    print(pool.submit(threads_started).result())
"""
    assert run_python(code, OMP_NUM_THREADS="4") == "0"
