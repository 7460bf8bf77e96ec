"""No fault of one rank leaves the others waiting for ever. Rank 1 is the one at fault."""

import pytest

from sparse_grad.distributed._timeout import timeout_seconds
from tests.distributed.launch import launch

PRELUDE = """
import os, signal, sys, time
faulty = int(os.environ.get("PMI_RANK") or os.environ["PMIX_RANK"]) == 1
def stop():
    os.kill(os.getpid(), signal.SIGSTOP)
"""
DIST = "from sparse_grad import distributed as dist"
MPI = "from mpi4py import MPI"
DUPLICATE = f"{MPI}; {DIST}; comm = MPI.COMM_WORLD.Dup()"
TIMEOUT = "ROWTENSOR_MPI_TIMEOUT"


def run(*lines, ranks=2, **variables):
    return launch(ranks, "-c", "\n".join([PRELUDE, *lines]), timeout=60, **variables)


def assert_ended(job, *words):
    assert job.returncode != 0
    assert [word for word in words if word not in job.stderr] == [], job.stderr


@pytest.mark.parametrize("start", ["import sparse_grad", f"import sparse_grad; {MPI}"])
def test_an_exception_before_distributed_is_imported(start):
    job = run(start, "1 / (not faulty)", DIST, "dist.allreduce(1)")
    assert_ended(job, "Traceback", "ZeroDivisionError")


def test_a_failing_child_of_a_rank_keeps_its_exit_status():
    child = "subprocess.run([sys.executable, '-c', 'import sparse_grad; 1 / 0'])"
    job = run("import subprocess", f"if faulty: print({child}.returncode)")
    assert (job.returncode, job.stdout) == (0, "1\n"), job.stderr


@pytest.mark.parametrize(
    ("start", "leave", "call"),
    [
        (DUPLICATE, "sys.exit(3)", "dist.allreduce(1, comm=comm)"),
        (f"{DUPLICATE}; dist.allreduce(dist.rank(), comm=comm)", "sys.exit()", "dist.recv(1, comm=comm)"),
        (f"{MPI}; {DIST}", "sys.exit()", "dist.allreduce(1)"),
        (f"{MPI}; {DIST}; dist.rank()", "MPI.Finalize()", "dist.allreduce(1)"),
    ],
    ids=["unused duplicate", "used duplicate", "unused world", "finalize"],
)
def test_a_rank_that_leaves(start, leave, call):
    assert_ended(run(start, f"{leave} if faulty else {call}"), "rank 1", "reached the end of its program")


def test_a_rank_may_leave_while_those_of_another_communicator_go_on():
    job = run(
        f"{MPI}; {DIST}; pair = MPI.COMM_WORLD.Split(faulty)",
        "if faulty: sys.exit()",
        "time.sleep(3 * pair.rank)",
        "assert dist.allreduce(1, comm=pair) == 2",
        ranks=3,
    )
    assert job.returncode == 0, job.stderr


def test_a_letter_outlives_its_communicator_and_its_sender_and_need_not_be_read():
    job = run(
        f"{DUPLICATE}; import numpy as np; x = np.arange(10**6)",
        "if faulty: dist.send(x, 0, comm=comm); dist.send(x, 0, 1, comm=comm); comm.Free(); sys.exit()",
        "time.sleep(0.5)",
        "assert np.array_equal(dist.recv(1, comm=comm), x)",
    )
    assert job.returncode == 0, job.stderr


# The ranks are in step before any wait of ours, so that a slow start isn't what the timeout ends.
WAITS = {
    "start": (["if faulty: stop()", DIST, "dist.rank()"], "the other ranks to start MPI"),
    "copying the world": ([DUPLICATE, "stop() if faulty else dist.rank()"], "in _join"),
    "collective": ([DUPLICATE, "dist.rank()", "stop() if faulty else dist.allreduce(1)"], "in allreduce"),
    "both receive": ([DUPLICATE, "dist.recv(1 - comm.rank, comm=comm)"], "in recv"),
    "exit": ([DUPLICATE, "dist.rank()", "if faulty: stop()"], "in wait_for_all_to_exit"),
    "finalize": ([DUPLICATE, "if faulty: stop()"], "the other ranks to finalize MPI"),
}


@pytest.mark.parametrize("wait", WAITS)
def test_the_timeout_ends_a_wait(wait):
    lines, place = WAITS[wait]
    assert_ended(run(*lines, **{TIMEOUT: "1"}), f"{TIMEOUT}=1 seconds", place)


def test_the_timeout_ends_the_wait_for_a_rank_that_failed_before_any_import():
    assert_ended(run("1 / (not faulty)", DIST, "dist.rank()", **{TIMEOUT: "1"}), "ZeroDivisionError")


def test_a_healthy_job_is_not_disturbed_by_the_timeout():
    job = run(DIST, "assert dist.allreduce(1) == 2", **{TIMEOUT: "50"})
    assert (job.returncode, job.stderr) == (0, "")


def test_a_bad_timeout_ends_the_job():
    assert_ended(run(DIST, "dist.rank()", **{TIMEOUT: "5m"}), "ValueError", TIMEOUT, "'5m'")


FAST_CLOCK = "import time; clock = time.monotonic; time.monotonic = lambda: 5000 * clock()"


def test_a_stuck_job_ends_after_half_an_hour_by_default():
    job = run(DIST, "other = 1 - dist.rank()", FAST_CLOCK, "dist.recv(other)")
    assert_ended(job, f"{TIMEOUT}=1800 seconds")


@pytest.mark.parametrize(("last_line", "variables"), [("", {}), ("dist.allreduce(1)", {TIMEOUT: "0"})])
def test_no_limit_holds_at_exit_or_if_it_is_lifted(last_line, variables):
    job = run(DIST, "dist.rank()", FAST_CLOCK, "time.sleep(faulty)", last_line, **variables)
    assert job.returncode == 0, job.stderr


@pytest.mark.parametrize("text", ["-1", "nan", "soon"])
def test_a_timeout_must_be_a_positive_number(text, monkeypatch):
    monkeypatch.setenv(TIMEOUT, text)
    with pytest.raises(ValueError, match=f"{TIMEOUT} must be a positive number of seconds.*'{text}'"):
        timeout_seconds()


def test_a_program_that_initializes_and_finalizes_mpi_itself():
    job = run(
        f"import mpi4py; mpi4py.rc.initialize = False; {MPI}; {DIST}",
        "from concurrent.futures import ThreadPoolExecutor",
        "def refused(call, words):",
        "    error = ThreadPoolExecutor().submit(call).exception()",
        "    assert isinstance(error, RuntimeError) and words in str(error), error",
        "refused(lambda: dist.allreduce(1), 'initialize MPI')",
        "refused(lambda: dist.rank(MPI.COMM_SELF), 'initialize MPI')",
        "MPI.Init_thread(MPI.THREAD_FUNNELED)",
        "assert dist.allreduce(1) == 2",
        "refused(lambda: dist.allreduce(1), 'thread_level')",
        "dist.send([0.0] * 10**5, 1 - dist.rank())",
        "MPI.Finalize()",
        "assert dist.size() == 2",
        "for call in (dist.allreduce, dist.recv, lambda _: dist.send(1, 0)):",
        "    refused(lambda: call(0), 'finalized')",
    )
    assert (job.returncode, job.stderr) == (0, "")


def test_a_job_that_never_needs_mpi_may_leave_it_uninitialized():
    job = run("import mpi4py; mpi4py.rc.initialize = False", DIST)
    assert (job.returncode, job.stderr) == (0, "")


def test_mpi_that_is_never_initialized():
    job = run("import mpi4py; mpi4py.rc.initialize = False", DIST, "dist.allreduce(1)")
    assert_ended(job, "RuntimeError", "initialize MPI")
