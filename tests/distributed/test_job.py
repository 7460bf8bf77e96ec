"""How a job starts and ends."""

import os

import pytest

from sparse_grad import _job
from tests.distributed.launch import is_open_mpi, launch

PREAMBLE = "import os, sys, numpy as np; from sparse_grad import distributed as dist\n"
LAUNCHED_RANK = "int(os.environ.get('PMI_RANK') or os.environ['PMIX_RANK'])"
WITHOUT_MPI4PY = """
import sys
class Missing:
    def find_spec(self, name, *_):
        if name == "mpi4py":
            raise ModuleNotFoundError(name=name)
sys.meta_path.insert(0, Missing())
"""


def run(ranks, program, before="", **variables):
    return launch(ranks, "-c", before + PREAMBLE + program, timeout=60, **variables)


def test_a_plain_run_is_a_world_of_one_without_mpi4py():
    job = run(None, "print(dist.rank(), dist.size(), dist.allreduce([1, 2]))", WITHOUT_MPI4PY)
    assert job.stdout == "0 1 [1 2]\n", job.stderr


def test_a_launched_run_without_mpi4py_says_what_to_install():
    job = run(None, "dist.size()", WITHOUT_MPI4PY, OMPI_COMM_WORLD_SIZE="2")
    assert 'pip install ".[mpi]"' in job.stderr


def test_the_launcher_of_another_mpi_is_noticed():
    pytest.importorskip("mpi4py")
    job = run(None, "dist.size()", MV2_COMM_WORLD_SIZE="2")
    assert "started 2 processes, but MPI sees a world of one" in job.stderr


@pytest.mark.parametrize(
    "program",
    [
        "1 / dist.rank(); dist.allreduce(1.0)",
        "1 / dist.rank(); import time; time.sleep(100)",
        f"1 / {LAUNCHED_RANK}; dist.allreduce(1.0)",
    ],
    ids=["others in a collective", "others at work", "before MPI has started"],
)
def test_an_uncaught_exception_ends_the_job(program):
    job = run(2, program)
    assert job.returncode != 0
    assert "Traceback" in job.stderr
    assert "ZeroDivisionError" in job.stderr


@pytest.mark.parametrize("waiting", ["dist.allreduce(1.0)", "dist.recv(1)"])
def test_a_rank_that_exits_does_not_hang_the_others(waiting):
    job = run(2, f"sys.exit() if dist.rank() else {waiting}")
    assert job.returncode != 0
    assert "reached the end of its program" in job.stderr


def test_a_rank_that_exits_before_its_first_call_does_not_hang_the_others():
    job = run(2, f"sys.exit('no data') if {LAUNCHED_RANK} else dist.allreduce(1.0)")
    assert job.returncode != 0
    assert "no data" in job.stderr


def test_one_rank_alone_may_ask_for_its_number_and_a_child_is_no_rank():
    if is_open_mpi():
        pytest.skip("Open MPI ends a job in which only some ranks start MPI")
    child = f"subprocess.run([sys.executable, '-c', {PREAMBLE!r}], check=True, close_fds=False)"
    job = run(2, f"import subprocess; {child} if {LAUNCHED_RANK} else print(dist.rank(), dist.size())")
    assert (job.returncode, job.stdout) == (0, "0 2\n"), job.stderr


def test_a_job_ends_cleanly_with_messages_unread_and_a_forked_child():
    program = (
        "dist.send(np.ones(10**6), 1 - dist.rank()); os.wait() if os.fork() else os._exit(0); sys.exit(2)"
    )
    job = run(2, program, PYTHONWARNINGS="ignore:This process:DeprecationWarning")  # MPI has threads
    assert job.returncode == 2
    assert "Traceback" not in job.stderr if is_open_mpi() else job.stderr == ""  # it reports the status


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
def test_ranks_on_a_host_divide_its_cores():
    pytest.importorskip("threadpoolctl")
    program = """
import rowtensor, threadpoolctl
alone = rowtensor.get_num_threads()
cores = dist.allgather([sorted(os.sched_getaffinity(0))[0]])
share = max(1, alone // 2) if cores[0] == cores[1] else alone
blas = [pool["num_threads"] for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "blas"]
assert rowtensor.get_num_threads() == share and max(blas, default=1) <= share, (alone, blas)

from concurrent.futures import ThreadPoolExecutor
ThreadPoolExecutor().submit(threadpoolctl.threadpool_limits, 3, "blas").result()
pools = [pool for pool in threadpoolctl.threadpool_info() if pool.get("threading_layer") == "pthreads"]
assert all(pool["num_threads"] == 3 for pool in pools), "another thread can still set the count"
"""
    job = run(2, program, OMP_NUM_THREADS=None, OPENBLAS_NUM_THREADS=None)
    assert job.returncode == 0, job.stderr


@pytest.mark.parametrize(
    ("variables", "has_others"),
    [
        ({"SLURM_STEP_NUM_TASKS": "1"}, False),
        ({"SLURM_STEP_NUM_TASKS": "1", "PMIX_NAMESPACE": "slurm.pmix.7.0"}, False),
        ({"SLURM_STEP_NUM_TASKS": "2"}, True),
        ({"SLURM_STEP_NUM_TASKS": "1", "PMIX_NAMESPACE": "prterun-host-7@1"}, True),
        ({"SLURM_STEP_NUM_TASKS": "1", "PMI_SIZE": "4"}, True),
    ],
)
def test_only_slurms_own_step_of_one_task_is_alone(variables, has_others, monkeypatch):
    monkeypatch.setattr(os, "environ", {"PMIX_RANK": "0", **variables})
    assert _job.launched_with_others() == has_others
