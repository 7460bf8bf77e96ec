"""Starting MPI jobs from tests, with MPICH or Open MPI.

To use another MPI than the environment's, set MPIEXEC to its launcher and MPI4PY_LIBMPI to its library.
"""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
MPIEXEC = (
    os.environ.get("MPIEXEC")
    or shutil.which("mpiexec", path=os.path.dirname(sys.executable))
    or shutil.which("mpiexec")
)
# Open MPI 5 and 4 otherwise refuse more ranks than cores.
OVERSUBSCRIBE = {
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
}


def is_open_mpi():
    return MPIEXEC is not None and b"open-mpi" in subprocess.check_output([MPIEXEC, "--version"]).lower()


def launch(ranks, *arguments, timeout=120, **variables):
    """Run Python on `ranks` processes, or without mpiexec if that is None. A variable of None is unset."""
    command = [sys.executable, *map(str, arguments)]
    if ranks is not None:
        pytest.importorskip("mpi4py")
        if MPIEXEC is None:
            pytest.skip("mpiexec is not installed")
        command = [MPIEXEC, "-n", str(ranks), *command]
    settings = {
        **os.environ,
        **OVERSUBSCRIBE,
        "PYTHONPATH": str(ROOT),
        "OPENBLAS_NUM_THREADS": "1",  # its idle threads spin while a rank starts
    }
    env = {name: value for name, value in {**settings, **variables}.items() if value is not None}
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, env=env, cwd=ROOT, text=True, **pipes) as job:
        try:
            out, err = job.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            job.send_signal(signal.SIGTERM)  # unlike a kill, this makes mpiexec end its ranks
            out, err = job.communicate(timeout=30)
            pytest.fail(f"the job hung\n{out}\n{err}")
    return subprocess.CompletedProcess(command, job.returncode, out, err)
